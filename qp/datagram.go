package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Datagrams beyond these many bytes, unsent, are dropped.
const (
	MaxQueuedPerPath = 8 << 20
	MaxQueuedPerQP   = 64 << 20
	// Every path may queue this much, whatever the slow ones hold.
	pathReserve = 64 << 10
)

// Path is the Stream between a UD queue pair and one other, or a multicast group.
type Path struct {
	q        *QP
	from, to verbs.GID // of what arrives

	queue   []byte // whole frames
	count   uint64 // of them
	decoder framing.Decoder
	midway  bool
	partial []byte // the payload so far, where the stream cut it
}

// NewPath returns a path between one of the port's GIDs and a peer's.
func (q *QP) NewPath(own, peer verbs.GID) *Path { return &Path{q: q, from: peer, to: own} }

// sendDatagrams copies each posted datagram to its path, and completes it.
func (q *QP) sendDatagrams() {
	for q.attr.State == verbs.StateRTS && q.sq.Len() > 0 && !q.req.waiting {
		w, limit := q.sq.Front(), uint64(framing.MaxDatagram)
		if q.Strict() {
			limit = mtuBytes(q.probe.ActiveMTU())
		}
		status, err := q.checkLocal(w, limit)
		switch rule := q.judge(q.sq.Head(), w); {
		case q.req.waiting:
			return
		case err != nil:
		case rule == nil:
			err = q.sendDatagram(w)
		case rule.Effect == inject.Drop:
			q.stats.Dropped++
		default:
			status, err = rule.Status, ErrInjected
		}
		if err != nil {
			q.FailSend(status, err)
			return
		}
		q.finishSend(verbs.Success)
		q.req.next, q.req.begun = q.sq.Head(), q.sq.Head()
	}
}

func (q *QP) sendDatagram(w *queue.SendWQE) error {
	const ownQKey = 1 << 31
	dest := w.Dest()
	p := q.owner.Route(dest)
	if p == nil || len(p.queue) >= MaxQueuedPerPath || q.queued >= MaxQueuedPerQP && len(p.queue) >= pathReserve {
		q.stats.Dropped++
		return nil
	}
	h := framing.Header{Opcode: framing.OpDatagram, Length: uint32(w.Total), QKey: dest.QKey, SrcQPN: q.config.Num, Imm: w.Imm}
	if h.Ack = framing.MSN(dest.TrafficClass); w.Op == verbs.OpSendImm {
		h.Opcode = framing.OpDatagramImm
	}
	if w.Has(verbs.SendSolicited) {
		h.Flags = framing.FlagSolicited
	}
	if dest.QKey&ownQKey != 0 {
		h.QKey = q.attr.QKey
	}
	if q.tracer() != nil { // a receiver ignores it
		h.MSN = w.MSN
		q.traceMessages(trace.Sent, dest.QPN, w.MSN, 1)
	}
	frames, err := q.gather(h.Append(p.queue), w)
	if err != nil {
		return err
	}
	q.queued += len(frames) - len(p.queue)
	p.queue = frames
	p.count++
	return nil
}

// gather appends a request's payload to b.
func (q *QP) gather(b []byte, w *queue.SendWQE) ([]byte, error) {
	if w.Count == 0 {
		return append(b, w.Inline()...), nil
	}
	for _, sge := range w.List() {
		span, ok := q.user.Resolve(sge, 0)
		if ok {
			b, ok = load(b, span, sge.Length)
		}
		if !ok {
			return nil, q.user.Explain(sge, 0)
		}
	}
	return b, nil
}

// Urgency implements Stream.
func (p *Path) Urgency() Urgency {
	if len(p.queue) > 0 {
		return Frames
	}
	return Nothing
}

// Fill implements Stream.
func (p *Path) Fill(out *Output) {
	const worthTrading = 16 << 10
	if len(out.buf) > 0 || len(p.queue) < worthTrading {
		out.Append(p.queue)
		p.empty()
		return
	}
	p.q.queued -= len(p.queue)
	out.buf, p.queue, p.count = p.queue, out.buf, 0
}

// Drop discards the datagrams that wait, and their buffer.
func (p *Path) Drop() {
	p.q.stats.Dropped += p.count
	p.empty()
	p.queue = nil
}

func (p *Path) empty() {
	const keep = 1 << 20
	p.q.queued -= len(p.queue)
	if p.queue, p.count = p.queue[:0], 0; cap(p.queue) > keep {
		p.queue = nil
	}
}

// Sent implements Stream.
func (p *Path) Sent() {}

// Target implements Stream. Datagrams are too short for it.
func (p *Path) Target(parts [][]byte) ([][]byte, bool) { return parts, false }

// Placed implements Stream.
func (p *Path) Placed(int) {}

// Receive implements Stream.
func (p *Path) Receive(b []byte) (int, error) {
	h := p.decoder.Header()
	for done := 0; done < len(b); {
		if !p.midway && p.q.wouldOutrun() {
			return done, nil
		}
		piece, n, err := p.decoder.Next(b[done:])
		if piece.Start && h.Opcode != framing.OpDatagram && h.Opcode != framing.OpDatagramImm {
			err = violation("%v is not for a UD QP", h.Opcode)
		}
		if done += n; err != nil {
			return done, err
		}
		payload := piece.Payload
		if p.midway = !piece.End; p.midway || len(p.partial) > 0 {
			p.partial = append(p.partial, payload...)
			payload = p.partial
		}
		if piece.End {
			p.q.Deliver(p.from, p.to, h, payload)
			p.partial = p.partial[:0]
		}
	}
	return len(b), nil
}

// Deliver gives a datagram to the QP, which drops it if it has no use for it.
func (q *QP) Deliver(from, to verbs.GID, h *framing.Header, payload []byte) {
	if q.TracePosts(); !q.admit(h.QKey, verbs.GRHSize+len(payload)) {
		return
	}
	grh := routeHeader(from, to, h)
	if q.traceMessages(trace.Arrived, h.SrcQPN, h.MSN, 1); !q.placeWhole(grh[:], payload) {
		return
	}
	e := q.finishReceive(verbs.WCRecv, verbs.GRHSize+uint32(len(payload)), h.SrcQPN)
	if e.Flags, e.SLID, e.SL = uint32(verbs.WCGRH), from.LID(), packetType(&grh); h.Opcode.HasImm() {
		e.SetImm(h.Imm)
	}
	q.config.RecvCQ.Commit(e, h.Flags&framing.FlagSolicited != 0)
	q.carriedOut(h.Flags, uint32(len(payload)))
}

// placeWhole puts a message of two parts into the receive that it has been admitted to, or else ends the QP.
func (q *QP) placeWhole(first, second []byte) bool {
	s := &q.resp
	err := s.sink.open(&q.rq.user, s.held.list(), uint32(len(first)+len(second)), verbs.AccessLocalWrite)
	if q.judgeArrival(verbs.OpSend) != nil {
		err = ErrInjected
	}
	if err == nil && len(first) > 0 {
		err = s.sink.put(first)
	}
	if err == nil {
		err = s.sink.put(second)
	}
	if err != nil {
		q.cause = q.report(verbs.LocProtErr, fmt.Errorf("the receive with wr_id %#x: %w", s.held.id, err))
		q.failReceive(verbs.LocProtErr)
		q.enterError()
	}
	return err == nil
}
