package qp

import (
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// receive is a copy of a receive that a message has taken. The usual list, of one
// element, needs no memory of its own.
type receive struct {
	id   uint64
	room uint64
	one  [1]verbs.SGE
	many []verbs.SGE
}

func (h *receive) set(w *queue.RecvWQE) {
	if h.id = w.ID; w.Count == 1 {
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

// RecvQueue holds posted receives. A shared one is safe for concurrent use,
// since its QPs may be under different locks.
type RecvQueue struct {
	shared  bool
	user    mem.User
	onLimit func()

	mu       sync.Mutex // taken only if shared, and after any lock of a QP
	ring     queue.Recv
	limit    uint32
	traced   uint64        // the first receive that is not in the trace
	returned []receive     // by QPs that were reset in the middle of a message
	starved  map[*QP]Owner // found it empty since the last post
}

// NewShared returns a shared receive queue. It calls onLimit, with its lock
// held, when it falls below its limit.
func NewShared(d *mem.Domain, attr verbs.SRQAttr, onLimit func()) (*RecvQueue, error) {
	if attr.MaxSGE > MaxSGE {
		return nil, fault.Limit(syscall.EINVAL, "a receive takes at most %d elements, not %d", MaxSGE, attr.MaxSGE)
	}
	r := &RecvQueue{shared: true, user: mem.User{Domain: d}, onLimit: onLimit, starved: map[*QP]Owner{}}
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
	r.ring.Clear()
	r.ring.Close()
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

// Starved answers the doorbell of a shared queue. It returns the owners of the
// QPs that have gone without, each of which is due a call of Replenished.
func (r *RecvQueue) Starved() []Owner {
	r.lock()
	defer r.unlock()
	starved := slices.Collect(maps.Values(r.starved))
	clear(r.starved)
	r.ring.Ignore()
	return starved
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
	if r.ring.Listen(); r.shared {
		r.starved[q] = q.owner
	}
}

// leave forgets a QP that is being reset.
func (r *RecvQueue) leave(q *QP) {
	r.lock()
	defer r.unlock()
	if !r.shared {
		r.ring.Shared.Takes.Store(0)
		r.ring.Clear()
		return
	}
	delete(r.starved, q)
	if q.resp.holding {
		r.returned = append(r.returned, q.resp.held)
	}
}

// takeReceive makes sure that the responder holds a receive, if there is one.
// One that an unfinished message took is used again.
func (q *QP) takeReceive() bool {
	r, s := q.rq, &q.resp
	switch {
	case s.holding:
	case r.shared || r.ring.Len() == 0:
		q.takeReceiveSlowly()
	default:
		s.held.set(r.ring.Front())
		r.ring.Pop()
		s.holding = true
	}
	return s.holding
}

func (q *QP) takeReceiveSlowly() {
	r, s := q.rq, &q.resp
	r.lock()
	if s.holding = r.ring.Len() > 0 || r.available(q); s.holding {
		if len(r.returned) == 0 {
			s.held.set(r.ring.Front())
			r.ring.Pop()
		} else {
			s.held, r.returned = r.returned[0], r.returned[1:]
		}
		if r.limit > 0 && r.count() < int(r.limit) {
			r.limit = 0
			r.onLimit()
		}
	}
	r.unlock()
}

// finishReceive starts the completion of the receive that the responder holds. The caller commits it.
func (q *QP) finishReceive(opcode verbs.WCOpcode, length, from uint32) *queue.CQE {
	e := q.config.RecvCQ.Reserve()
	e.ID, e.Opcode, e.ByteLen, e.QPN, e.SrcQPN = q.resp.held.id, uint32(opcode), length, q.config.Num, from
	q.resp.holding = false
	return e
}

func (q *QP) failReceive(status verbs.Status) {
	e := q.finishReceive(verbs.WCRecv, 0, 0)
	e.Status = uint32(status)
	q.config.RecvCQ.Commit(e, false)
}

// Replenished tells the QP that a receive has been posted for it.
func (q *QP) Replenished() {
	if !q.rq.shared {
		q.rq.ring.Ignore()
	}
	if q.impatient = false; q.tracer() != nil {
		q.probe.bells++
		q.TracePosts()
	}
	switch s := &q.resp; {
	case q.attr.State == verbs.StateErr:
		q.flushReceives()
	case s.starved:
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
	q.rq.lock()
	defer q.rq.unlock()
	q.rq.await(q)
	q.impatient = true
}
