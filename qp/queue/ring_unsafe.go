// Package queue has the send, receive and completion queues: rings of fixed-size entries that
// the C front, the Go API and the engine all use in place. provider/cabi/rings.h gives C the
// same layouts.
//
// Positions count every entry that a ring has had, and never wrap. The engine's side of a queue
// takes no lock of its own: one caller at a time may use it.
package queue

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
)

// WorkRing is what a work queue's poster and the engine share.
type WorkRing struct {
	Tail atomic.Uint64 // the position of the next post; only the poster writes it
	// Quiet is how far Tail may go with no doorbell. The engine lowers it and then reads Tail,
	// and a poster raises Tail and then reads it, so one of the two sees the other.
	Quiet atomic.Uint64
	Head  atomic.Uint64 // of a receive queue: the oldest entry that the engine has not taken

	Entries           uintptr
	Mask              uint64
	Stride, Depth     uint32
	MaxSGE, MaxInline uint32
	// Takes is 0 while the queue takes no posts. A send queue has a bit for each opcode that it takes.
	Takes     atomic.Uint32
	MaxHeader uint32 // for TSO
}

// publish stores a position after the entries that it covers. An atomic store would
// also be a full fence on amd64, where stores keep their order without one.
func publish(word *atomic.Uint64, value uint64) {
	if runtime.GOARCH == "amd64" && !raceDetector {
		*(*uint64)(unsafe.Pointer(word)) = value
	} else {
		word.Store(value)
	}
}

// ring is a WorkRing with its memory.
type ring struct {
	Shared *WorkRing
	base   unsafe.Pointer
	mask   uint64
	stride uint64
	mapped []byte // or nil, if base is on the heap
}

// mapFrom is the size from which a ring is mapped: only the pages that it reaches
// then take memory, and a refusal is an error rather than the end of the process.
const mapFrom = 32 << 10

// allocate gives the ring new memory for depth entries.
func (r *ring) allocate(depth, stride uint32) error {
	slots := uint64(1) << bits.Len32(max(depth, 1)-1)
	if size := int(slots) * int(stride); size < mapFrom {
		r.base, r.mapped = unsafe.Pointer(&make([]uint64, size/8)[0]), nil
	} else {
		mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return fault.New(syscall.ENOMEM, "no memory for a queue of %d bytes: %v; check ulimit -v and ulimit -d", size, err)
		}
		r.base, r.mapped = unsafe.Pointer(&mapped[0]), mapped
	}
	r.mask, r.stride = slots-1, uint64(stride)
	s := r.Shared
	s.Entries, s.Mask, s.Stride, s.Depth = uintptr(r.base), r.mask, stride, depth
	return nil
}

func (r *ring) entry(pos uint64) unsafe.Pointer { return unsafe.Add(r.base, (pos&r.mask)*r.stride) }

// Close frees the entries of a queue that has none in use.
func (r *ring) Close() {
	r.Shared.Takes.Store(0)
	r.free()
}

func (r *ring) free() {
	if r.mapped != nil {
		_ = unix.Munmap(r.mapped) // it is whole, and ours
	}
	r.base, r.mapped = nil, nil
}

// Posted returns the position after the last entry that has been posted.
func (r *ring) Posted() uint64 { return r.Shared.Tail.Load() }

// Post publishes the n entries after those that were posted, and reports whether to ring
// the doorbell. It is for a poster that holds the engine's lock.
func (r *ring) Post(n int) (doorbell bool) {
	tail := r.Posted() + uint64(n)
	publish(&r.Shared.Tail, tail)
	return tail > r.Shared.Quiet.Load()
}

// Defer lets n more entries be posted with no doorbell.
func (r *ring) Defer(n uint64) { publish(&r.Shared.Quiet, r.Posted()+n) }

// Listen asks for a doorbell at the next post. Call Posted after it, for those that did not ring.
func (r *ring) Listen() {
	if r.Shared.Quiet.Load() != 0 {
		r.Shared.Quiet.Store(0)
	}
}
