package queue

import (
	"math"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// RecvWQE is a receive. Its scatter-gather list follows it.
type RecvWQE struct {
	ID    uint64
	Count uint64 // of the list's elements
}

// List returns the scatter-gather list.
func (w *RecvWQE) List() []verbs.SGE { return unsafe.Slice(w.First(), w.Count) }

// First returns the first element of a list that has one.
func (w *RecvWQE) First() *verbs.SGE {
	return (*verbs.SGE)(unsafe.Add(unsafe.Pointer(w), unsafe.Sizeof(*w)))
}

// Recv is a receive queue. A post rings the doorbell only after Listen.
type Recv struct {
	ring
	head uint64
	// Attentive makes Listen last.
	Attentive bool
}

// Init makes a queue that takes no posts yet. A list has room for at least one element.
func (r *Recv) Init(depth, maxSGE uint32) error {
	*r = Recv{ring: ring{Shared: &WorkRing{MaxSGE: maxSGE}}}
	r.Ignore()
	return r.allocate(depth, uint32(unsafe.Sizeof(RecvWQE{}))+maxSGE*sgeSize)
}

// Ignore undoes Listen.
func (r *Recv) Ignore() {
	if !r.Attentive {
		publish(&r.Shared.Quiet, math.MaxUint64)
	}
}

// Len returns the number of receives.
func (r *Recv) Len() int { return int(r.Posted() - r.head) }

// Head returns the position of the oldest.
func (r *Recv) Head() uint64 { return r.head }

// At returns the receive at a position.
func (r *Recv) At(pos uint64) *RecvWQE { return (*RecvWQE)(r.entry(pos)) }

// Claim returns the slot for a post at pos, or nil if the queue is full.
func (r *Recv) Claim(pos uint64) *RecvWQE {
	if pos-r.head >= uint64(r.Shared.Depth) {
		return nil
	}
	return r.At(pos)
}

// Front returns the oldest receive, which is good until Pop.
func (r *Recv) Front() *RecvWQE { return r.At(r.head) }

// Pop frees the oldest receive's slot.
func (r *Recv) Pop() {
	r.head++
	publish(&r.Shared.Head, r.head)
}

// Clear drops every receive.
func (r *Recv) Clear() {
	r.head = r.Posted()
	publish(&r.Shared.Head, r.head)
}

// Resize moves the receives, which must fit, to a ring of another depth. Nobody may post meanwhile.
func (r *Recv) Resize(depth uint32) error {
	old := r.ring
	if err := r.allocate(depth, uint32(old.stride)); err != nil {
		return err
	}
	for pos := r.head; pos != r.Posted(); pos++ {
		copy(unsafe.Slice((*byte)(r.entry(pos)), r.stride), unsafe.Slice((*byte)(old.entry(pos)), r.stride))
	}
	old.free()
	return nil
}
