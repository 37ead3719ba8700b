package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has arriving bytes that reach memory by steps. They gather in buffers, and each that is full is
// copied while the next fills.

// room returns the rest of the buffer that is filling.
func (s *Sink) room() []byte {
	if s.buffer == nil {
		size := s.total - s.done
		if size > mem.BufferSize { // the message's end stays in one piece
			size = s.cut(s.done+min(size-wordSize, mem.BufferSize)) - s.done
		}
		s.buffer, s.filled = mem.NewBuffer(int(size)), 0
	}
	return s.buffer.Bytes[s.filled:]
}

// cut returns where a copy may end, at or before n. Under check the CPU makes the copies, and must tear no word.
func (s *Sink) cut(n uint32) uint32 {
	if s.steps.q.check != nil {
		return s.boundary(n)
	}
	return min(n, s.total-min(s.total, wordSize))
}

func (s *Sink) stage(p []byte) {
	for len(p) > 0 && s.open {
		n := copy(s.room(), p)
		p = p[n:]
		s.staged(n)
	}
}

// staged accounts for n bytes that have been put into the room.
func (s *Sink) staged(n int) {
	s.filled, s.done = s.filled+n, s.done+uint32(n)
	buffer := s.buffer
	if s.filled < len(buffer.Bytes) {
		return
	}
	s.buffer = nil
	start := s.done - uint32(s.filled)
	end := max(start, s.cut(s.done))
	pieces := []check.Piece{{Offset: start, Length: end - start}}
	if s.scatters {
		pieces = s.steps.q.check.Scatter(pieces[0], s.list[0].Addr+uint64(start))
	}
	for i, piece := range append(pieces, check.Piece{Offset: end, Length: s.done - end}) { // the last word is a later copy
		if s.scatters && i == len(pieces)-1 {
			s.steps.add(pause())
		}
		bytes := buffer.Bytes[piece.Offset-start:]
		for sge := range slice(s.list, piece.Offset, piece.Length) {
			buffer.Retain()
			s.steps.add(&step{user: s.user, at: sge, want: s.want, copy: mem.Copy{Buffer: buffer, Bytes: bytes[:sge.Length], Store: true}})
			bytes = bytes[sge.Length:]
		}
	}
	buffer.Release()
	s.steps.run()
}

// close makes the sink take no more of its message.
func (s *Sink) close() {
	s.open = false
	if s.buffer != nil {
		s.buffer.Release()
		s.buffer = nil
	}
}

// Blocked reports whether the peer's responses and acknowledgements must wait, while a result goes to memory.
func (r *Requester) Blocked() bool { return r.landing || r.result.steps.bytes >= maxStaged }

// Blocked reports whether a part of a request must wait for those before it to reach memory.
func (r *Responder) Blocked(op verbs.Opcode, begins bool) bool {
	s := &r.sink.steps
	if s.idle() {
		return false
	}
	abandons := begins && !(*s.queue.At(s.queue.Tail() - 1)).ends // and its receive may go to another QP
	return operations[op].class != Carrying || s.bytes >= maxStaged || abandons
}

// Lag returns how many of the last requests in Count are not yet in memory. They must not be
// acknowledged, and no NAK may pass them.
func (r *Responder) Lag() int { return r.lag }

// A landing is a request that has wholly arrived, and has steps left.
type landing struct {
	op        verbs.Opcode
	cq        *queue.CQ // of its receive, if it has one
	e         queue.CQE
	solicited bool
}

// land completes a request, and with e its receive, once the steps so far and then last have finished.
func (r *Responder) land(last *step, e *queue.CQE, solicited bool) {
	l := landing{op: r.op, solicited: solicited}
	if r.takesReceive {
		if r.held.claim != nil {
			r.tagReceive(e)
		}
		l.cq, l.e = r.q.config.RecvCQ, *e
		l.e.ID, l.e.QPN, r.holding, r.takesReceive = r.held.id, r.q.config.Num, false, false
	}
	*r.landings.Push() = l
	r.lag++
	last.ends, last.then = true, func(err error) {
		if err != nil {
			r.unplaced(err)
			return
		}
		r.landings.Pop().complete()
		r.lag = min(r.lag, r.landings.Len())
	}
	r.sink.steps.add(last)
	r.sink.steps.run()
}

func (l *landing) complete() {
	if l.cq != nil {
		e := l.cq.Reserve()
		*e = l.e
		l.cq.Commit(e, l.solicited)
	}
}

// unplaced refuses the request of a step that has failed, and undoes those after it.
func (r *Responder) unplaced(err error) {
	r.sink.steps.cancel()
	if r.landings.Len() == 0 {
		if r.sink.open {
			r.misplaced(err)
		}
		return
	}
	l := r.landings.Front()
	r.Seek(r.count - uint64(r.lag))
	r.refusal = &Refusal{Code: framing.NakAccess, Why: fmt.Errorf("refused the peer's %v: %w", l.op, err), status: verbs.LocAccessErr}
	if l.op == verbs.OpSend {
		r.refusal = &Refusal{Code: framing.NakOperation, Why: fmt.Errorf("the receive with wr_id %#x: %w", l.e.ID, err), status: verbs.LocProtErr}
	}
	r.op, r.refusal.late, l.e.Status = l.op, l.cq != nil, uint32(r.refusal.status)
	r.Enforce()
}

// flushLandings fails the receives of requests that will never reach memory.
func (r *Responder) flushLandings() {
	r.sink.steps.cancel()
	for r.landings.Len() > 0 {
		l := r.landings.Pop()
		if l.e.Status == uint32(verbs.Success) {
			l.e.Status = uint32(verbs.WRFlushErr)
		}
		if l.cq != nil {
			r.q.Counts.ReceiveFailed(verbs.Status(l.e.Status))
		}
		l.complete()
	}
}
