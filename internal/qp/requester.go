package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// requester is the sending side of a connected QP. Its places in the send queue
// keep the order head <= next <= begun <= tail.
type requester struct {
	next    uint32 // the request to send now,
	offset  uint32 // and how much of it has gone
	begun   uint32 // the first request of which nothing has ever gone
	nextMSN framing.MSN
	fetches int  // reads and atomics between head and next
	started bool // this connection has carried OpStart

	// A local fault in the request at next waits here until that is the oldest.
	status verbs.Status
	why    error

	waiting  bool // for the peer to post a receive
	refusals int  // of the oldest request, less those that OpReady forgave
	result   sink // of the read or atomic that is being answered
}

// Outstanding reports whether some request waits on the peer.
func (q *QP) Outstanding() bool {
	return q.sq.Len() > 0 && (q.attr.State == verbs.StateRTS || q.draining())
}

// InFlight reports whether the peer may have seen part of an unfinished request.
func (q *QP) InFlight() bool { return q.sq.Head() != q.req.begun }

func (q *QP) draining() bool { return q.attr.State == verbs.StateSQD && q.InFlight() }

// sendable returns the request at next, if its turn has come.
func (q *QP) sendable() *sendWQE {
	r := &q.req
	if r.next == q.sq.Tail() || r.waiting || r.why != nil || q.attr.State != verbs.StateRTS && r.next == r.begun {
		return nil
	}
	w := q.sq.At(r.next)
	if r.fetches > 0 && (w.flags&verbs.SendFence != 0 || w.class == fetching && r.fetches >= int(q.attr.MaxRdAtomic)) {
		return nil
	}
	return w
}

// advance does whatever needs no connection: datagrams, local requests, and the
// faults of requests that have become the oldest.
func (q *QP) advance() {
	if q.config.Type == verbs.UD {
		q.sendDatagrams()
	}
	r := &q.req
	for w := q.sendable(); w != nil && w.class == local; w = q.sendable() {
		if r.next == r.begun { // and not passed again after a refusal
			if r.status, r.why = verbs.MWBindErr, q.carryOutLocal(w); r.why != nil {
				break
			}
			r.begun++
		}
		r.next++
	}
	for q.sq.Head() != r.next && q.sq.Front().class == local {
		q.finishSend(verbs.Success)
	}
	if why := r.why; why != nil && q.sq.Head() == r.next {
		r.why = nil
		q.FailSend(r.status, why)
	}
	if q.attr.NotifySQDrained && q.attr.State == verbs.StateSQD && !q.InFlight() {
		q.attr.NotifySQDrained = false
		q.owner.Raise(verbs.EventSQDrained)
	}
}

func (q *QP) carryOutLocal(w *sendWQE) error {
	if w.op == verbs.OpBindMW {
		return q.user.Bind(&w.rare.bind)
	}
	return q.user.Invalidate(w.key, false)
}

// checkLocal finds the faults that keep a request from starting.
func (q *QP) checkLocal(w *sendWQE, limit uint64) (verbs.Status, error) {
	var want verbs.Access
	if w.class == fetching {
		want = verbs.AccessLocalWrite
	}
	switch {
	case w.total > limit:
		return verbs.LocLenErr, fmt.Errorf("%d bytes are more than the %d that a message can have", w.total, limit)
	case w.class == fetching && w.op != verbs.OpRead && w.total != 8:
		return verbs.LocLenErr, fmt.Errorf("the result takes 8 bytes, not %d", w.total)
	}
	if w.class == carrying && w.total <= copyLimit { // it is one frame, and making that checks the keys
		return verbs.LocProtErr, nil
	}
	return verbs.LocProtErr, checkList(&q.user, w.list.get(), uint32(w.total), want)
}

// sendRequest adds the next frame of a request, and reports whether there was one.
func (q *QP) sendRequest(out *Output) bool {
	r := &q.req
	w := q.sendable()
	if w == nil {
		return false
	}
	if r.offset == 0 {
		r.status, r.why = q.checkLocal(w, framing.MaxMessage)
	}
	if r.why == nil {
		r.why = q.frameRequest(out, w)
	}
	if r.why != nil || r.next != q.sq.Tail() && q.sq.At(r.next).class == local {
		q.advance()
	}
	return true
}

func (q *QP) frameRequest(out *Output, w *sendWQE) error {
	r, op := &q.req, &operations[w.op]
	if !r.started && q.config.Type == verbs.RC {
		r.started = true
		q.control(out, &framing.Header{Opcode: framing.OpStart, PSN: q.attr.SQPSN})
	}
	var h framing.Header // a literal would be built elsewhere and copied
	h.Opcode, h.MSN, h.Offset, h.Ack = op.only, w.msn, r.offset, q.resp.ack()
	h.Addr, h.Key, h.Total, h.Value, h.Compare, h.Imm = w.addr, w.key, uint32(w.total), w.value, w.compare, w.imm
	if w.class == carrying {
		h.Length = out.payload(h.Total - r.offset)
		h.Opcode = op.frameOpcode(r.offset, h.Length, h.Total)
	}
	ends := h.Opcode.Ends()
	if ends && w.flags&verbs.SendSignaled != 0 && q.config.Type == verbs.RC {
		h.Flags |= framing.FlagAckWanted
	}
	if ends && w.flags&verbs.SendSolicited != 0 {
		h.Flags |= framing.FlagSolicited
	}
	if h.Opcode == framing.OpWriteFirst && w.op == verbs.OpWriteImm {
		h.Flags |= framing.FlagTakesReceive
	}
	if len(w.inline) > 0 {
		out.buf = append(h.Append(out.buf), w.inline[r.offset:][:h.Length]...)
	} else if err := out.frame(&h, q, w.list.get(), 0); err != nil {
		r.status = verbs.LocProtErr
		return err
	}
	q.resp.told(h.Ack)

	if r.next == r.begun {
		r.begun++
	}
	if r.offset += h.Length; ends {
		r.next, r.offset = r.next+1, 0
		if w.class == fetching {
			r.fetches++
		}
	}
	return nil
}

// rewind makes the requester go on from a byte of an earlier request.
func (q *QP) rewind(pos, offset uint32) {
	r := &q.req
	if pos != r.next {
		r.why = nil // it will be found again
	}
	r.next, r.offset, r.fetches = pos, offset, 0
	for at := q.sq.Head(); at != pos; at++ {
		if q.sq.At(at).class == fetching {
			r.fetches++
		}
	}
}

// msnAt returns the MSN of the first request, from pos on, that has one.
func (q *QP) msnAt(pos uint32) framing.MSN {
	if pos == q.sq.Tail() {
		return q.req.nextMSN
	}
	return q.sq.At(pos).msn
}
