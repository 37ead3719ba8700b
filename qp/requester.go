package qp

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// requester is the sending side of a connected QP. Its places in the send queue
// keep the order head <= next <= begun <= tail.
type requester struct {
	next    uint64 // the request to send now,
	offset  uint32 // and how much of it has gone
	begun   uint64 // the first request of which nothing has ever gone
	nextMSN framing.MSN
	fetches int  // reads and atomics between head and next
	long    int  // those of them that the peer does not carry out as they arrive
	started bool // this connection has carried OpStart

	// A local fault in the request at next waits here until that is the oldest.
	status verbs.Status
	why    error

	waiting  bool // for the peer to post a receive
	stall    stall
	refusals int     // of the oldest request, less those that OpReady forgave
	result   sink    // of the read or atomic that is being answered
	word     [8]byte // an atomic's, on its way there
}

// Outstanding reports whether some request waits on the peer.
func (q *QP) Outstanding() bool {
	return q.sq.Len() > 0 && (q.attr.State == verbs.StateRTS || q.draining())
}

// InFlight reports whether the peer may have seen part of an unfinished request.
func (q *QP) InFlight() bool { return q.sq.Head() != q.req.begun }

func (q *QP) draining() bool { return q.attr.State == verbs.StateSQD && q.InFlight() }

// sendable returns the request at next, if its turn has come.
func (q *QP) sendable() *queue.SendWQE {
	r := &q.req
	if r.next == q.sq.Tail() || r.waiting || r.why != nil || q.attr.State != verbs.StateRTS && r.next == r.begun {
		return nil
	}
	w := q.sq.At(r.next)
	if r.fetches > 0 && (w.Has(verbs.SendFence) || w.Class == fetching && !q.mayFetch(w)) {
		return nil
	}
	return w
}

// mayFetch reports whether a read or an atomic may join those in flight. Short ones are carried out
// as they arrive, so a program that has asked for the most cannot tell if more are on their way.
func (q *QP) mayFetch(w *queue.SendWQE) bool {
	r := &q.req
	return r.fetches < int(q.attr.MaxRdAtomic) ||
		q.agreed(framing.FeatureDeepReads) && q.attr.MaxRdAtomic == framing.MaxReads && r.fetches < framing.MaxDeepReads && r.long == 0 && w.Total <= copyLimit
}

// count adds a read or an atomic to those in flight, or with -1 takes it away.
func (r *requester) count(w *queue.SendWQE, change int) {
	if r.fetches += change; w.Total > copyLimit {
		r.long += change
	}
}

// advance does whatever needs no connection: datagrams, local requests, and the
// faults of requests that have become the oldest.
func (q *QP) advance() {
	if q.config.Type == verbs.UD {
		q.sendDatagrams()
	}
	r := &q.req
	for w := q.sendable(); w != nil && w.Class == local; w = q.sendable() {
		if r.next == r.begun { // and not passed again after a refusal
			if q.injectIntoRequest(w) {
				break
			}
			if r.status, r.why = verbs.MWBindErr, q.carryOutLocal(w); r.why != nil {
				break
			}
			r.begun++
		}
		r.next++
	}
	for q.sq.Head() != r.next && q.sq.Front().Class == local {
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

func (q *QP) carryOutLocal(w *queue.SendWQE) error {
	if w.Op == verbs.OpBindMW {
		return q.user.Bind(w.Bind())
	}
	return q.user.Invalidate(w.Key, false)
}

// checkLocal finds the faults that keep a request from starting.
func (q *QP) checkLocal(w *queue.SendWQE, limit uint64) (verbs.Status, error) {
	var want verbs.Access
	if w.Class == fetching {
		want = verbs.AccessLocalWrite
	}
	switch {
	case w.Total > limit:
		return verbs.LocLenErr, fmt.Errorf("%d bytes are more than the %d that a message can have", w.Total, limit)
	case w.Op == verbs.OpFlush && !q.agreed(framing.FeatureFlush):
		return verbs.RemInvReqErr, errors.New("the peer's release has no FLUSH")
	case w.Class == fetching && w.Op != verbs.OpRead && w.Total != 8:
		return verbs.LocLenErr, fmt.Errorf("the result takes 8 bytes, not %d", w.Total)
	}
	if q.Strict() {
		if err := q.checkAgainstPeer(w); err != nil {
			return verbs.RemInvReqErr, err
		}
	}
	if w.Class == carrying && w.Total <= copyLimit { // it is one frame, and making that checks the keys
		return verbs.LocProtErr, nil
	}
	return verbs.LocProtErr, checkList(&q.user, w.List(), uint32(w.Total), want)
}

// sendRequest adds the next frame of a request, and reports whether there was one.
func (q *QP) sendRequest(out *Output) bool {
	r := &q.req
	w := q.sendable()
	if w == nil {
		return false
	}
	if r.next == r.begun && q.probe != nil && q.injectIntoRequest(w) {
		q.advance()
		return true
	}
	if r.offset == 0 {
		r.status, r.why = q.checkLocal(w, framing.MaxMessage)
	}
	if r.why == nil {
		r.why = q.frameRequest(out, w)
	}
	if r.why != nil || r.next != q.sq.Tail() && q.sq.At(r.next).Class == local {
		q.advance()
	}
	return true
}

func (q *QP) frameRequest(out *Output, w *queue.SendWQE) error {
	r, op := &q.req, &operations[w.Op]
	if !r.started && q.config.Type == verbs.RC {
		r.started = true
		q.control(out, &framing.Header{Opcode: framing.OpStart, PSN: q.attr.SQPSN})
	}
	if q.typ == verbs.XRCSend && r.offset == 0 {
		q.control(out, &framing.Header{Opcode: framing.OpSelect, PSN: *w.SRQN() & psnMask})
	}
	var h framing.Header // a literal would be built elsewhere and copied
	h.Opcode, h.MSN, h.Offset, h.Ack = op.only, w.MSN, r.offset, q.resp.ack()
	h.Addr, h.Key, h.Total, h.Value, h.Compare, h.Imm = w.Addr, w.Key, uint32(w.Total), w.Value, w.Compare, w.Imm
	if w.Class == carrying {
		h.Length = out.payload(h.Total - r.offset)
		h.Opcode = op.frameOpcode(r.offset, h.Length, h.Total)
		if h.Length >= DirectFrom && q.config.Type == verbs.UC && slow(out.distance(&h, w.List())) {
			h.Length, h.Opcode = copyWidth, op.frameOpcode(r.offset, copyWidth, h.Total)
		}
	}
	ends := h.Opcode.Ends()
	if ends && w.Has(verbs.SendSignaled) && q.config.Type == verbs.RC {
		h.Flags |= framing.FlagAckWanted
	}
	if ends && w.Has(verbs.SendSolicited) {
		h.Flags |= framing.FlagSolicited
	}
	if h.Opcode == framing.OpWriteFirst && w.Op == verbs.OpWriteImm {
		h.Flags |= framing.FlagTakesReceive
	}
	if w.Count == 0 {
		out.buf = append(h.Append(out.buf), w.Inline()[r.offset:][:h.Length]...)
	} else if err := out.frame(&h, q, w.List(), 0); err != nil {
		r.status = verbs.LocProtErr
		return err
	}
	q.resp.told(h.Ack)

	if r.next == r.begun {
		r.begun++
	}
	if r.offset += h.Length; ends {
		r.next, r.offset = r.next+1, 0
		if w.Class == fetching {
			r.count(w, 1)
		}
	}
	return nil
}

// rewind makes the requester go on from a byte of an earlier request.
func (q *QP) rewind(pos uint64, offset uint32) {
	r := &q.req
	if pos != r.next {
		r.why = nil // it will be found again
	}
	r.next, r.offset, r.fetches, r.long = pos, offset, 0, 0
	for at := q.sq.Head(); at != pos; at++ {
		if w := q.sq.At(at); w.Class == fetching {
			r.count(w, 1)
		}
	}
}

// msnAt returns the MSN of the first request, from pos on, that has one.
func (q *QP) msnAt(pos uint64) framing.MSN {
	if pos == q.sq.Tail() {
		return q.req.nextMSN
	}
	return q.sq.At(pos).MSN
}
