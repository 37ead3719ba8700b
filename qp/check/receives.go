package check

import (
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Receives checks a receive queue.
type Receives struct {
	checker   *Checker
	user      *mem.User
	qp        *QP // or nil, if it is shared
	listeners int // the QPs whose messages can take its receives

	headroom uint64 // the GRH of a datagram, which programs put anywhere

	claims fifo.Queue[*Claim]
	posts  uint64
	thread int // that has posted lately
}

// NewReceives returns the check of a shared queue, or nil unless c is Full.
func (c *Checker) NewReceives(user *mem.User) *Receives {
	if !c.Checks() {
		return nil
	}
	return &Receives{checker: c, user: user}
}

// OwnReceives returns the same for a QP's own queue.
func (q *QP) OwnReceives() *Receives {
	if q.Receives = q.NewReceives(q.User); q.Receives != nil {
		q.Receives.qp, q.Receives.headroom = q, uint64(q.grh())
	}
	return q.Receives
}

// Posted hears of each receive, in order.
func (r *Receives) Posted(w *queue.RecvWQE) {
	c := &Claim{checker: r.checker, receives: r, role: target, id: w.ID, user: r.user, stack: Here()}
	all.Lock()
	defer all.Unlock()
	c.number, *r.claims.Push() = r.posts, c
	r.posts++
	c.take(w.List())
	var ordinal, grh uint32
	if r.qp != nil {
		ordinal, grh = r.qp.Ordinal, r.qp.grh()
	}
	if r.checker.dice(watching, uint64(ordinal), c.number).sampled(c.number) && c.stack != nil {
		r.thread = unix.Gettid()
		c.watchStart(r.thread, grh)
	}
}

// grh returns how many bytes of a receive come before its message.
func (q *QP) grh() uint32 {
	if q.Type == verbs.UD {
		return verbs.GRHSize
	}
	return 0
}

// Take returns the claim of the oldest.
func (r *Receives) Take() *Claim {
	all.Lock()
	defer all.Unlock()
	slot := r.claims.Pop()
	c := *slot
	*slot = nil
	return c
}

// Clear drops them all.
func (r *Receives) Clear() {
	for r != nil && r.claims.Len() > 0 {
		r.Take().Drop()
	}
}

// Drop ends a claim, which may be nil, that has had no message.
func (c *Claim) Drop() {
	if c != nil {
		all.Lock()
		defer all.Unlock()
		c.drop()
	}
}

func (c *Claim) drop() {
	c.unwatch()
	c.shadow, c.shadowed = nil, false
	c.release()
}
