package qp

import (
	"cmp"
	"container/list"
	"sync"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// RecvQueue holds posted receives. A shared one is safe for concurrent use,
// since its QPs may be under different locks.
type RecvQueue struct {
	shared  bool
	plain   bool // it is neither that nor under check
	check   *check.Receives
	user    mem.User
	onLimit func()
	// Card, if set, limits resizing.
	Card *like.Card

	mu       sync.Mutex // taken only if shared, and after any lock of a QP
	ring     queue.Recv
	limit    uint32
	traced   uint64    // the first receive that is not in the trace
	noted    uint64    // or of which the check has not heard
	returned []receive // by QPs that did not finish their messages

	// The QPs that have found a shared queue empty. Those whose peers wait to hear of a receive are in line.
	waiting    map[*QP]*list.Element
	line       list.List
	dropping   map[*QP]struct{}
	offered    uint64 // the first receive of which no peer has been told
	rechecking bool
}

// NewShared returns a shared receive queue. It calls onLimit, with its lock
// held, when it falls below its limit.
func NewShared(d *mem.Domain, attr verbs.SRQAttr, onLimit func()) (*RecvQueue, error) {
	if attr.MaxSGE > MaxSGE {
		return nil, fault.Limit(syscall.EINVAL, "a receive takes at most %d elements, not %d", MaxSGE, attr.MaxSGE)
	}
	r := &RecvQueue{shared: true, user: mem.User{Domain: d}, onLimit: onLimit, waiting: map[*QP]*list.Element{}, dropping: map[*QP]struct{}{}}
	if err := r.ring.Init(0, max(attr.MaxSGE, 1)); err != nil {
		return nil, err
	}
	r.ring.Shared.Takes.Store(1)
	return r, r.Modify(&attr.MaxWR, &attr.Limit)
}

// Ring returns what posters share with the queue.
func (r *RecvQueue) Ring() *queue.WorkRing { return r.ring.Shared }

// Close frees a queue that no QP uses.
func (r *RecvQueue) Close() {
	r.lock()
	defer r.unlock()
	r.clear()
	r.ring.Close()
}

func (r *RecvQueue) clear() {
	r.ring.Clear()
	r.check.Clear()
	for _, held := range r.returned {
		held.claim.Drop()
	}
	r.noted, r.returned = r.ring.Head(), nil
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
	return r.count()
}

func (r *RecvQueue) count() int { return r.ring.Len() + len(r.returned) }

// Query returns the queue's attributes.
func (r *RecvQueue) Query() verbs.SRQAttr {
	r.lock()
	defer r.unlock()
	return r.attr()
}

func (r *RecvQueue) attr() verbs.SRQAttr {
	return verbs.SRQAttr{MaxWR: r.ring.Shared.Depth, MaxSGE: r.ring.Shared.MaxSGE, Limit: r.limit}
}

// Modify sets whichever of the size and the limit is not nil. Nobody may write to the ring meanwhile.
func (r *RecvQueue) Modify(maxWR, limit *uint32) error {
	r.lock()
	defer r.unlock()
	next := r.attr()
	if maxWR != nil {
		if err := cmp.Or(r.Card.Need(like.SRQResize), r.Card.Check(like.MaxSRQWR, "max_wr", uint64(*maxWR))); err != nil {
			return err
		}
		next.MaxWR = *maxWR
	}
	if limit != nil {
		next.Limit = *limit
	}
	switch {
	case r.ring.Shared.Takes.Load() == 0:
		return fault.ErrClosed
	case next.MaxWR < 1 || next.MaxWR > MaxWR:
		return fault.Limit(syscall.EINVAL, "an SRQ takes 1 to %d receives, not %d", MaxWR, next.MaxWR)
	case int(next.MaxWR) < r.ring.Len():
		return fault.Invalid("the SRQ holds %d receives, more than the new size of %d", r.ring.Len(), next.MaxWR)
	case next.Limit > next.MaxWR:
		return fault.Invalid("the limit of %d is above the SRQ's size of %d", next.Limit, next.MaxWR)
	case next.MaxWR != r.ring.Shared.Depth:
		if err := r.ring.Resize(next.MaxWR); err != nil {
			return err
		}
	}
	r.limit = next.Limit
	return nil
}

// Waiters answers the doorbell of a shared queue. It returns the owners of QPs that have gone without,
// each of which is due a call of Replenished.
//
// A peer that hears of a receive sends its message again, so no more are told than there are new receives.
// One may never come for its own. So if later is set, call again after a moment, with again set.
func (r *RecvQueue) Waiters(again bool) (owners []Owner, later bool) {
	r.lock()
	defer r.unlock()
	r.notePosts()
	for q := range r.dropping {
		owners = append(owners, q.owner)
	}
	clear(r.dropping)
	posted, n := r.ring.Posted(), r.count()
	if again {
		r.rechecking = false
	} else {
		n = min(n, int(posted-r.offered))
	}
	r.offered = posted
	for ; n > 0 && r.line.Len() > 0; n-- {
		q := r.line.Front().Value.(*QP)
		r.forget(q)
		owners = append(owners, q.owner)
	}
	if r.line.Len() == 0 {
		r.ring.Ignore()
	} else if !r.rechecking && r.count() > 0 {
		r.rechecking, later = true, true
	}
	return owners, later
}

// available reports whether there is a receive for q. If not, the next post
// rings the doorbell. The caller has locked r.
func (r *RecvQueue) available(q *QP) bool {
	if r.count() == 0 {
		r.await(q)
	}
	return r.count() > 0
}

func (r *RecvQueue) await(q *QP) {
	r.offered = max(r.offered, r.ring.Head())
	r.ring.Listen()
	switch {
	case !r.shared:
	case q.config.Type != verbs.RC:
		r.dropping[q] = struct{}{}
	case r.waiting[q] == nil:
		r.waiting[q] = r.line.PushBack(q)
	}
}

// forget takes q out of the line. The caller has locked r.
func (r *RecvQueue) forget(q *QP) {
	if place := r.waiting[q]; place != nil {
		r.line.Remove(place)
		delete(r.waiting, q)
	}
}

// take moves the oldest receive, if there is one, to held.
func (r *RecvQueue) take(q *QP, held *receive) bool {
	r.lock()
	defer r.unlock()
	if r.ring.Len() == 0 && !r.available(q) {
		return false
	}
	if len(r.returned) == 0 {
		held.set(r.ring.Front())
		if r.check != nil {
			r.notePosts()
			held.claim = r.check.Take()
		}
		r.ring.Pop()
	} else {
		*held, r.returned = r.returned[0], r.returned[1:]
	}
	if r.line.Len() > 0 {
		r.forget(q)
	}
	if r.limit > 0 && r.count() < int(r.limit) {
		r.limit = 0
		r.onLimit()
	}
	return true
}

// leave forgets a QP that has no more use for a shared queue, and takes back any receive that it holds.
func (r *RecvQueue) leave(q *QP) {
	r.lock()
	defer r.unlock()
	r.forget(q)
	delete(r.dropping, q)
	if s := &q.Responder; s.holding {
		// Its list goes with it, or the next QP to take it would share that with this one.
		r.returned, s.held, s.holding = append(r.returned, s.held), receive{}, false
	}
}
