package provider

import (
	"context"
	"math/bits"
	"runtime"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// maxIdleStaging bounds the memory that a send queue's free slots keep for later calls.
	maxIdleStaging = 16 << 20
	// maxGathered is the longest request that waits for others, to share a system call.
	maxGathered = 32 << 10
)

// sends shares a send queue among goroutines. It has none of its own, since a hand-over costs more than a
// message does: one of those that wait polls for all, until its own request completes.
type sends struct {
	qp      *QP
	room    chan struct{} // has a token for each slot in use
	polling chan struct{} // has a token while somebody polls
	batch   [64]verbs.WC  // the poller's

	posting   sync.Mutex
	pending   []verbs.SendWR
	gathering bool   // somebody is about to post those
	taken     uint32 // a bit for each opcode that the QP has taken

	mu     sync.Mutex
	slots  []*slot // by ID; each is set before its first post
	made   int
	free   []*slot // a stack, so that few of them come to have memory
	idle   int     // bytes of staging in those
	closed bool
}

// A slot is a place in the send queue, from before a post until after its completion.
type slot struct {
	id      uint64
	done    chan verbs.WC
	staging staging // changed under sends.mu
	list    [1]verbs.SGE
	inline  []byte
}

func (q *sends) init(qp *QP) {
	depth := qp.granted.MaxSendWR
	q.qp, q.room, q.polling, q.slots = qp, make(chan struct{}, depth), make(chan struct{}, 1), make([]*slot, depth)
}

// take puts a token in a channel, in its turn.
func take(ctx context.Context, tokens chan<- struct{}) error {
	select {
	case tokens <- struct{}{}: // this costs far less than the select below
		return nil
	default:
	}
	select {
	case tokens <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (q *sends) acquire(ctx context.Context) (*slot, error) {
	if cap(q.room) == 0 {
		return nil, fault.Invalid("the QP's MaxSendWR is 0")
	}
	if err := take(ctx, q.room); err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if last := len(q.free) - 1; last >= 0 {
		s := q.free[last]
		q.free, q.idle = q.free[:last], q.idle-len(s.staging.bytes)
		return s, nil
	}
	s := &slot{id: uint64(q.made), done: make(chan verbs.WC, 1)}
	q.slots[q.made] = s
	q.made++
	return s, nil
}

func (q *sends) release(s *slot) {
	q.mu.Lock()
	if q.closed || q.idle+len(s.staging.bytes) > maxIdleStaging {
		s.staging.free()
		s.staging = staging{}
	}
	q.free, q.idle = append(q.free, s), q.idle+len(s.staging.bytes)
	q.mu.Unlock()
	<-q.room
}

// grow gives a slot room for size bytes.
func (q *sends) grow(s *slot, size int) error {
	if size <= maxIdleStaging {
		size = max(1<<bits.Len(uint(size-1)), 1<<10)
	}
	larger, err := newStaging(q.qp.domain, size)
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		larger.free()
		return ErrClosed
	}
	s.staging.free()
	s.staging = larger
	return nil
}

// postCopy posts a request with a copy of its payload, or with room for its result in the slot's staging.
func (q *sends) postCopy(s *slot, wr verbs.SendWR, payload []byte, result int) error {
	size := len(payload) + result
	if size == 0 {
		return q.post(s, wr, true)
	} else if result == 0 && size <= int(q.qp.granted.MaxInline) {
		s.inline = append(s.inline[:0], payload...) // the call may return before the post
		wr.Inline = s.inline
		return q.post(s, wr, true)
	}
	if size > len(s.staging.bytes) {
		if err := q.grow(s, size); err != nil {
			return err
		}
	}
	copy(s.staging.bytes, payload)
	s.list[0] = s.staging.sge(0, size)
	wr.SGList = s.list[:]
	return q.post(s, wr, size <= maxGathered)
}

// post posts a request, after any that are pending. With gather, and other calls under way, it lets those run
// first, and one posts for all. Otherwise a caller that never blocks comes to have the only request in flight.
//
// Nobody would hear of a gathered request's refusal. So it must be valid, and of an opcode that the QP has taken
// before. Then only a QP whose CQ has closed or failed refuses it, which await reports.
func (q *sends) post(s *slot, wr verbs.SendWR, gather bool) error {
	wr.ID, wr.Flags = s.id, wr.Flags|verbs.SendSignaled
	q.posting.Lock()
	defer q.posting.Unlock()
	q.pending = append(q.pending, wr)
	opcode := uint32(1) << wr.Opcode
	gather = gather && q.taken&opcode != 0 && len(q.room) > 1
	if gather {
		if q.gathering {
			return nil
		}
		q.gathering = true
		q.posting.Unlock()
		runtime.Gosched()
		q.posting.Lock()
		q.gathering = false
	}
	_, err := q.qp.shim.PostSend(q.pending)
	q.pending = q.pending[:0]
	if err != nil && !gather {
		return err
	}
	q.taken |= opcode
	return nil
}

// await returns the slot's completion. After any error but that of ctx, none will come.
func (q *sends) await(ctx context.Context, s *slot) (own verbs.WC, _ error) {
	select {
	case q.polling <- struct{}{}:
	default:
		select {
		case q.polling <- struct{}{}:
		case wc := <-s.done:
			return wc, nil
		case <-ctx.Done():
			return verbs.WC{}, ctx.Err()
		}
	}
	defer func() { <-q.polling }()
	if len(s.done) > 0 {
		return <-s.done, nil
	}
	for found := false; !found; {
		n, err := q.qp.sendCQ.shim.Wait(ctx, q.batch[:])
		if err != nil {
			return own, err
		}
		for _, wc := range q.batch[:n] {
			if wc.ID == s.id {
				own, found = wc, true
			} else {
				q.slots[wc.ID].done <- wc
			}
		}
	}
	return own, nil
}

// abandon takes the place of a caller that has left its request in flight.
func (q *sends) abandon(s *slot) {
	_, _ = q.await(context.Background(), s) // later calls report a failure
	q.release(s)
}

// abort flushes every request.
func (q *sends) abort(why error) { q.qp.shim.With(func(m *qp.QP) { m.Abort(why) }) }

func (q *sends) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	for _, s := range q.slots[:q.made] {
		s.staging.free()
	}
	for _, s := range q.free {
		s.staging = staging{}
	}
}
