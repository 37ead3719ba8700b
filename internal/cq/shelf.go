package cq

import (
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// A Shelf shows a queue's only completion to pollers that hold no lock. The
// completion stays in the queue until the queue notices that it was taken.
//
// Turn is odd while there is an offer. A poller reads Turn, copies the completion,
// and has it if it can then swap Turn for the next number. The queue withdraws an
// offer by the same swap, so just one of them succeeds.
type Shelf struct {
	Turn *atomic.Uint64
	Put  func(*verbs.WC) // writes where the pollers copy from
}

// SetShelf gives a new queue a shelf.
func (q *Queue) SetShelf(s Shelf) { q.shelf = s }

// Offer shows the queue's completion on its shelf, if it has just one. The next to
// arrive withdraws it, since a poll that comes back short must leave a queue empty.
func (q *Queue) Offer() {
	if q.shelf.Turn != nil && q.Len() == 1 && q.offer == 0 {
		q.shelf.Put(&q.entries.Front().wc)
		q.offer = q.shelf.Turn.Add(1)
	}
}

// Notice drops the completion that was on offer, if a poller has taken it.
func (q *Queue) Notice() {
	if q.offer != 0 && q.taken() {
		q.endOffer()
	}
}

// withdraw leaves nothing on offer.
func (q *Queue) withdraw() {
	if q.offer != 0 {
		q.endOffer()
	}
}

func (q *Queue) taken() bool { return q.shelf.Turn.Load() != q.offer }

func (q *Queue) endOffer() {
	if q.taken() || !q.shelf.Turn.CompareAndSwap(q.offer, q.offer+1) {
		q.pop()
	}
	q.offer = 0
}
