package progress

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the doorbells, and the Go API's posts, which ring them as C does.

// PostSend posts requests up to the first that is refused, and returns how many it took.
func (q *QP) PostSend(wrs []verbs.SendWR) (n int, err error) {
	g, ring := q.Lock(), false
	if q.Closed {
		err = fault.ErrClosed
	} else if n, ring, err = q.Machine.PostSend(wrs); ring {
		g.lease.posted(q)
	}
	g.Unlock()
	return n, err
}

// RingSend is the send queue's doorbell.
func (q *QP) RingSend() {
	g := q.Lock()
	g.lease.posted(q)
	g.Unlock()
}

// PostRecv posts receives up to the first that is refused, and returns how many it took.
func (q *QP) PostRecv(wrs []verbs.RecvWR) (n int, err error) {
	g, ring := q.Lock(), false
	if q.Closed {
		err = fault.ErrClosed
	} else if n, ring, err = q.Machine.PostRecv(wrs); ring {
		q.replenished(g)
	}
	g.Unlock()
	return n, err
}

// RingRecv is the receive queue's doorbell.
func (q *QP) RingRecv() {
	g := q.Lock()
	q.replenished(g)
	g.Unlock()
}

// PostShared is PostRecv for a shared queue.
func PostShared(srq *qp.RecvQueue, wrs []verbs.RecvWR) (int, error) {
	n, ring, err := srq.Post(wrs)
	if ring {
		RingShared(srq)
	}
	return n, err
}

// RingShared is a shared queue's doorbell. It wakes the QPs that went without, each
// of whose qp.Owner must embed its QP.
func RingShared(srq *qp.RecvQueue) { wakeWaiters(srq, false) }

func wakeWaiters(srq *qp.RecvQueue, again bool) {
	// patience is how long a peer that has heard of a receive gets to come for it, before another hears too.
	const patience = 10 * time.Millisecond
	owners, later := srq.Waiters(again)
	for _, owner := range owners {
		owner.(interface{ RingRecv() }).RingRecv()
	}
	if later {
		time.AfterFunc(patience, func() { wakeWaiters(srq, true) })
	}
}

// take starts on the requests that have been posted.
func (q *QP) take(g *Group) {
	if n := q.Machine.TakeSends(); n > 0 {
		g.lease.Took(n)
		q.owner.Posted(g)
	}
}

// replenished tells a peer that waits for a receive to try again.
func (q *QP) replenished(g *Group) {
	q.Machine.Replenished()
	if l := q.Conn; l != nil && !l.listed[link.Frames] && l.Protocol.Urgency() == link.Frames {
		// A program that polls is likely to post more first, which spares a second refusal.
		g.Note(l)
		if !g.lease.Leased() {
			g.Flush(link.Frames)
		}
	}
}
