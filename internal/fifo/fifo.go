// Package fifo is a queue whose memory follows its greatest length rather than
// its limit: programs ask for far deeper queues than they fill.
package fifo

// Queue is a ring of T. Positions count every element ever pushed, and wrap.
// A slot keeps its contents when it is popped, so that buffers in it can be
// used again. The zero value is empty.
type Queue[T any] struct {
	slots      []T // a power of two long
	head, tail uint32
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// Head returns the position of the oldest element.
func (q *Queue[T]) Head() uint32 { return q.head }

// Tail returns the position that the next element will have.
func (q *Queue[T]) Tail() uint32 { return q.tail }

// At returns the element at a position. The pointer is good until Push.
func (q *Queue[T]) At(pos uint32) *T { return &q.slots[pos&uint32(len(q.slots)-1)] }

// Front returns the oldest element.
func (q *Queue[T]) Front() *T { return q.At(q.head) }

// Push adds an element and returns it, holding whatever its slot last held.
func (q *Queue[T]) Push() *T {
	if q.Len() == len(q.slots) {
		q.grow()
	}
	q.tail++
	return q.At(q.tail - 1)
}

func (q *Queue[T]) grow() {
	old := *q
	q.slots = make([]T, max(2, 2*len(old.slots)))
	for pos := q.head; pos != q.tail; pos++ {
		*q.At(pos) = *old.At(pos)
	}
}

// Pop removes the oldest element and returns it. The pointer is good until Push.
func (q *Queue[T]) Pop() *T {
	q.head++
	return q.At(q.head - 1)
}

// Remove takes out the elements that match, and returns how many it took.
func (q *Queue[T]) Remove(match func(*T) bool) int {
	kept := q.head
	for pos := q.head; pos != q.tail; pos++ {
		if !match(q.At(pos)) {
			*q.At(kept), *q.At(pos) = *q.At(pos), *q.At(kept)
			kept++
		}
	}
	removed := int(q.tail - kept)
	q.tail = kept
	return removed
}
