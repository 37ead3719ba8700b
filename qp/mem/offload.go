package mem

import (
	"sync"
	"sync/atomic"
)

// This file has memory that the CPU cannot touch, such as a GPU's. Its bytes move by copies that finish later.

// Offloaded is a Backing of that kind. Its Begin always fails, and its Close waits for the copies that have started.
type Offloaded interface {
	Backing
	// Engine returns what does the copying. One engine's copies finish in the order in which they started.
	Engine() any
	// Start starts a copy without waiting, and sees to it that Finish is called.
	Start(c *Copy)
}

// anyOffloaded says that the process has registered such memory.
var anyOffloaded atomic.Bool

// AnyOffloaded reports whether a span may be Offloaded.
func AnyOffloaded() bool { return anyOffloaded.Load() }

// Offloaded returns the span's memory if it is of that kind, and otherwise nil.
func (s Span) Offloaded() Offloaded {
	if s.grant == nil {
		return nil
	}
	o, _ := s.grant.Backing.(Offloaded)
	return o
}

// Copy moves bytes between such memory and a Buffer.
type Copy struct {
	Addr   uintptr
	Buffer *Buffer
	Bytes  []byte // in that
	Store  bool
	// Change, if set, makes it an atomic: the word is loaded, and replaced before the engine does anything else.
	Change func(old uint64) uint64

	done chan struct{}
	err  error
}

// Start starts a copy of a span that is Offloaded.
func (s Span) Start(c *Copy) {
	c.Addr, c.done = s.addr(), make(chan struct{})
	c.Buffer.Retain()
	s.Offloaded().Start(c)
}

// Finish says that the memory has the bytes or has given them, or why not.
func (c *Copy) Finish(err error) {
	c.err = err
	c.Buffer.Release()
	close(c.done)
}

// Wait returns once the copy has finished.
func (c *Copy) Wait() { <-c.done }

// Result reports whether the copy has finished, and why it failed if it did.
func (c *Copy) Result() (finished bool, _ error) {
	select {
	case <-c.done:
		return true, c.err
	default:
		return false, nil
	}
}

// BufferSize bounds a Buffer. It is small enough for one copy to overlap the transfer of the next.
const BufferSize = 256 << 10

// Buffer is host memory through which such bytes pass.
type Buffer struct {
	Bytes  []byte
	pinned bool
	users  atomic.Int32
}

var pool struct {
	sync.Mutex
	free []*Buffer
}

// AddPinned gives NewBuffer memory that engines copy fastest, for good.
func AddPinned(memory []byte) {
	pool.Lock()
	defer pool.Unlock()
	for ; len(memory) >= BufferSize; memory = memory[BufferSize:] {
		pool.free = append(pool.free, &Buffer{Bytes: memory[:BufferSize:BufferSize], pinned: true})
	}
}

// NewBuffer returns n bytes, for one user. When all pinned memory is in use it gives ordinary memory: to wait
// would let a few peers that stop in the middle of a message hold up all the others.
func NewBuffer(n int) *Buffer {
	var b *Buffer
	pool.Lock()
	if last := len(pool.free) - 1; last >= 0 {
		b, pool.free = pool.free[last], pool.free[:last]
	}
	pool.Unlock()
	if b == nil {
		b = &Buffer{Bytes: make([]byte, n)}
	}
	b.Bytes = b.Bytes[:n]
	b.Retain()
	return b
}

// Retain adds a user.
func (b *Buffer) Retain() { b.users.Add(1) }

// Release takes one away. A nil Buffer has none.
func (b *Buffer) Release() {
	if b != nil && b.users.Add(-1) == 0 && b.pinned {
		pool.Lock()
		defer pool.Unlock()
		pool.free = append(pool.free, b)
	}
}
