package qp

import (
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the responder's side of its receive queue.

// receive is a copy of a receive that a message has taken. The usual list, of one
// element, needs no memory of its own.
type receive struct {
	id    uint64
	room  uint64
	one   [1]verbs.SGE
	many  []verbs.SGE
	claim *check.Claim // or nil
}

func (h *receive) set(w *queue.RecvWQE) {
	h.id = w.ID
	if w.Count == 1 {
		h.one[0] = *w.First()
		h.room = uint64(h.one[0].Length)
		h.many = h.many[:0]
	} else {
		h.setList(w.List())
	}
}

func (h *receive) setList(list []verbs.SGE) {
	h.one[0], h.room, h.many = verbs.SGE{}, 0, append(h.many[:0], list...)
	for _, sge := range list {
		h.room += uint64(sge.Length)
	}
}

func (h *receive) list() []verbs.SGE {
	if len(h.many) > 0 {
		return h.many
	}
	return h.one[:]
}

// takeReceive makes sure that the responder holds a receive, if there is one.
// One that an unfinished message took is used again.
func (r *Responder) takeReceive() bool {
	switch rq := r.rq; {
	case r.holding:
	case !rq.plain || rq.ring.Len() == 0:
		r.holding = rq.take(r.q, &r.held)
	default:
		r.held.set(rq.ring.Front())
		rq.ring.Pop()
		r.holding = true
	}
	return r.holding
}

// complete completes the receive that the responder holds, with the rest of e.
func (r *Responder) complete(e *queue.CQE, solicited bool) {
	cq := r.q.config.RecvCQ
	if r.held.claim != nil {
		cq.Tag = r.tagReceive(e)
	}
	slot := cq.Reserve()
	*slot = *e
	slot.ID, slot.QPN, r.holding = r.held.id, r.q.config.Num, false
	cq.Commit(slot, solicited)
}

func (r *Responder) failReceive(status verbs.Status) {
	r.q.Counts.ReceiveFailed(status)
	r.complete(&queue.CQE{Opcode: uint32(verbs.WCRecv), Status: uint32(status)}, false)
}

func (r *Responder) flush() {
	for r.holding || !r.rq.shared && r.takeReceive() {
		r.failReceive(verbs.WRFlushErr)
	}
}

// Replenished tells the QP that a receive has been posted for it.
func (q *QP) Replenished() {
	r := &q.Responder
	if !r.rq.shared {
		r.rq.ring.Ignore()
		r.rq.notePosts()
	}
	r.impatient = false
	q.probe.traceDoorbell()
	switch {
	case q.attr.State == verbs.StateErr:
		r.flush()
	case r.starved:
		r.starved = false
		q.protocol.Replenished()
	}
}

// MustWait reports whether an unreliable message should wait for a receive
// rather than be dropped. One read brings hundreds of messages at once, which a
// NIC would have spread over the time that the program takes to post again. So
// they wait while it has completions still to see.
func (r *Responder) MustWait() bool {
	if r.impatient || r.holding || r.q.config.RecvCQ.Len() == 0 || !r.q.Receiving() {
		return false
	}
	r.rq.lock()
	defer r.rq.unlock()
	return !r.rq.available(r.q)
}

// StopWaiting makes unreliable messages that find no receive drop at once, until one is posted.
func (r *Responder) StopWaiting() {
	if r.q.config.Type != verbs.RC {
		r.rq.lock()
		defer r.rq.unlock()
		r.rq.await(r.q)
		r.impatient = true
	}
}

// PassImpatience applies any StopWaiting of a hash QP to the work queue for which its frame waits.
func (r *Responder) PassImpatience(to *Responder) {
	if r.impatient {
		r.impatient = false
		to.StopWaiting()
	}
}
