package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the doorbells, and the Go API's posts, which ring them as C does.

// PostSend posts requests up to the first that is refused, and returns how many it took.
func (q *QP) PostSend(wrs []verbs.SendWR) (n int, err error) {
	g, ring := q.lock(), false
	if err = fault.ErrClosed; !q.closed {
		if n, ring, err = q.machine.PostSend(wrs); ring {
			g.posted(q)
		}
	}
	g.unlock()
	return n, err
}

// RingSend is the send queue's doorbell.
func (q *QP) RingSend() {
	g := q.lock()
	g.posted(q)
	g.unlock()
}

// PostRecv posts receives up to the first that is refused, and returns how many it took.
func (q *QP) PostRecv(wrs []verbs.RecvWR) (n int, err error) {
	g, ring := q.lock(), false
	if err = fault.ErrClosed; !q.closed {
		if n, ring, err = q.machine.PostRecv(wrs); ring {
			q.replenished(g)
		}
	}
	g.unlock()
	return n, err
}

// RingRecv is the receive queue's doorbell.
func (q *QP) RingRecv() {
	g := q.lock()
	q.replenished(g)
	g.unlock()
}

// PostShared is PostRecv for a shared queue.
func PostShared(srq *qp.RecvQueue, wrs []verbs.RecvWR) (int, error) {
	n, ring, err := srq.Post(wrs)
	if ring {
		RingShared(srq)
	}
	return n, err
}

// RingShared is a shared queue's doorbell. It wakes the QPs that went without.
func RingShared(srq *qp.RecvQueue) {
	for _, owner := range srq.Starved() {
		(*QP)(owner.(*qpOwner)).RingRecv()
	}
}

// take starts on the requests that have been posted.
func (q *QP) take(g *group) {
	if n := q.machine.TakeSends(); n > 0 {
		g.rules.Took(n)
		q.kick(g)
	}
}

// replenished tells a peer that waits for a receive to try again.
func (q *QP) replenished(g *group) {
	q.machine.Replenished()
	if l := q.session.link; l != nil && !l.listed[qp.Frames] && l.stream.Urgency() == qp.Frames {
		// A program that polls is likely to post more first, which spares a second refusal.
		if g.note(l); !g.rules.Leased() {
			g.flush(qp.Frames)
		}
	}
}

// kick lists the QP's output, or dials for it.
func (q *QP) kick(g *group) {
	if q.kind == datagram {
		q.paths.kick(q, g)
		return
	}
	if g.note(q.session.link); q.machine.Outstanding() {
		if g.watch(q); q.session.link == nil {
			q.dial()
		}
	}
}
