package qp

import (
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/internal/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

type recvWQE struct {
	id   uint64
	room uint64
	list sgList
}

// RecvQueue holds posted receives. A shared one is safe for concurrent use,
// since its QPs may be under different locks.
type RecvQueue struct {
	shared  bool
	user    mem.User
	onLimit func()

	mu      sync.Mutex // taken only if shared, and after any lock of a QP
	attr    verbs.SRQAttr
	entries fifo.Queue[recvWQE]
	starved map[*QP]Owner // found it empty since the last post

	tray    *Tray // or nil; its receives come after those in entries
	allowed int   // the slots of it that may be filled
}

// NewShared returns a shared receive queue. It calls onLimit, with its lock
// held, when it falls below its limit.
func NewShared(d *mem.Domain, attr verbs.SRQAttr, onLimit func()) (*RecvQueue, error) {
	if attr.MaxSGE > MaxSGE {
		return nil, fault.Limit(syscall.EINVAL, "a receive takes at most %d elements, not %d", MaxSGE, attr.MaxSGE)
	}
	r := &RecvQueue{shared: true, user: mem.User{Domain: d}, onLimit: onLimit, starved: map[*QP]Owner{}}
	r.attr.MaxSGE = max(attr.MaxSGE, 1)
	return r, r.Modify(&attr.MaxWR, &attr.Limit)
}

func (r *RecvQueue) lock() {
	if r.shared {
		r.mu.Lock()
	}
}

func (r *RecvQueue) unlock() {
	if r.shared {
		r.mu.Unlock()
	}
}

// Len returns the number of receives.
func (r *RecvQueue) Len() int {
	r.lock()
	defer r.unlock()
	r.closeTray()
	return r.entries.Len()
}

// Query returns the queue's attributes.
func (r *RecvQueue) Query() verbs.SRQAttr {
	r.lock()
	defer r.unlock()
	return r.attr
}

// Modify sets whichever of the size and the limit is not nil.
func (r *RecvQueue) Modify(maxWR, limit *uint32) error {
	r.lock()
	defer r.unlock()
	next := r.attr
	if maxWR != nil {
		next.MaxWR = *maxWR
	}
	if limit != nil {
		next.Limit = *limit
	}
	switch {
	case next.MaxWR < 1 || next.MaxWR > MaxWR:
		return fault.Limit(syscall.EINVAL, "an SRQ takes 1 to %d receives, not %d", MaxWR, next.MaxWR)
	case int(next.MaxWR) < r.entries.Len():
		return fault.Invalid("the SRQ holds %d receives, more than the new size of %d", r.entries.Len(), next.MaxWR)
	case next.Limit > next.MaxWR:
		return fault.Invalid("the limit of %d is above the SRQ's size of %d", next.Limit, next.MaxWR)
	}
	r.attr = next
	return nil
}

// Post is QP.PostRecv for a shared queue. It also returns the owners of the QPs
// that have gone without, each of which is due a call of Replenished.
func (r *RecvQueue) Post(wrs []verbs.RecvWR) (n int, starved []Owner, err error) {
	r.lock()
	defer r.unlock()
	if n, err = r.post(wrs); n > 0 && len(r.starved) > 0 {
		starved = slices.Collect(maps.Values(r.starved))
		clear(r.starved)
	}
	return n, starved, err
}

func (r *RecvQueue) post(wrs []verbs.RecvWR) (int, error) {
	r.closeTray()
	for i := range wrs {
		switch wr := &wrs[i]; {
		case len(wr.SGList) > int(r.attr.MaxSGE):
			return i, fault.Invalid("%d elements are more than the queue's limit of %d", len(wr.SGList), r.attr.MaxSGE)
		case r.entries.Len() >= int(r.attr.MaxWR):
			return i, errRecvQueueFull
		default:
			r.push(wr.ID, wr.SGList)
		}
	}
	return len(wrs), nil
}

func (r *RecvQueue) push(id uint64, list []verbs.SGE) {
	w := r.entries.Push()
	w.id, w.room = id, w.list.set(list)
}

// available reports whether there is a receive for q. The caller has locked r.
func (r *RecvQueue) available(q *QP) bool {
	switch {
	case r.entries.Len() > 0:
	case r.shared:
		r.starved[q] = q.owner
	default:
		r.closeTray()
	}
	return r.entries.Len() > 0
}

// leave forgets a QP that is being reset.
func (r *RecvQueue) leave(q *QP) {
	r.lock()
	defer r.unlock()
	if !r.shared {
		r.closeTray()
		r.entries = fifo.Queue[recvWQE]{}
		return
	}
	delete(r.starved, q)
	if q.resp.holding {
		*r.entries.Push() = q.resp.held
	}
}

// takeReceive makes sure that the responder holds a receive, if there is one.
// One that an unfinished message took is used again.
func (q *QP) takeReceive() bool {
	r, s := q.rq, &q.resp
	if s.holding {
		return true
	}
	r.lock()
	if s.holding = r.available(q); s.holding {
		w := r.entries.Pop()
		s.held, *w = *w, s.held
		if r.entries.Len() < int(r.attr.Limit) {
			r.attr.Limit = 0
			r.onLimit()
		}
	}
	r.unlock()
	return s.holding
}

// finishReceive completes the receive that the responder holds.
func (q *QP) finishReceive(wc *verbs.WC, solicited bool) {
	wc.ID, wc.QPN, q.resp.holding = q.resp.held.id, q.config.Num, false
	q.config.RecvCQ.Push(wc, solicited, nil, 0)
}

// Replenished tells the QP that a receive has been posted for it.
func (q *QP) Replenished() {
	q.impatient = false
	if s := &q.resp; s.starved {
		s.starved, s.ready = false, true
	}
}

// wouldOutrun reports whether an unreliable message should wait for a receive
// rather than be dropped. One read brings hundreds of messages at once, which a
// NIC would have spread over the time that the program takes to post again. So
// they wait while it has completions still to see.
func (q *QP) wouldOutrun() bool {
	if q.impatient || q.resp.holding || q.config.RecvCQ.Len() == 0 || !q.Receiving() {
		return false
	}
	q.rq.lock()
	defer q.rq.unlock()
	return !q.rq.available(q)
}

// StopWaiting makes messages that find no receive drop at once, until one is posted.
func (q *QP) StopWaiting() {
	q.rq.closeTray()
	q.impatient = true
}
