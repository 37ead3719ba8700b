// Package shmbind is the link between QPs of one host: a ring each way in shared memory, and a
// Unix socket that wakes a sleeper and tells of the other end's death. docs/wire.md has the formats.
//
// The other end can write anything to the memory at any time. So every length and position is
// read once and checked, and one that cannot be right fails the link with EPROTO.
//
// It is no promised API, and may change in any release.
package shmbind

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	controlSize = 4096
	ringSize    = 256 << 10
	memorySize  = controlSize + 2*ringSize

	// A record is a header, a gap and a payload, padded to a multiple of align. It never wraps. The header
	// is 0 until the record has come, and then the length of those two, with the gap's from gapShift up.
	headerSize, align = 8, 2 * cacheLine
	cacheLine         = 64
	gapShift          = 32
	// maxRecord lets the reader copy one record while the writer fills the next.
	maxRecord = 32 << 10
	// A writer that has found its ring full waits for this much room.
	roomStep = ringSize / 8
)

// What an end wants to be woken for.
const (
	wakeForInput = 1 << iota
	wakeForRoom
)

// control is what one end tells the other. Each word has cache lines to itself.
type control struct {
	wake atomic.Uint32 // the other end clears it, and writes a byte to the socket
	_    [124]byte
	head atomic.Uint64 // how far this end has read
	_    [120]byte
}

// Link is one end, a link.Peeker. One caller at a time may use it.
type Link struct {
	ours, theirs *control
	in, out      unsafe.Pointer // the rings
	reader
	writer

	// Grew hears, during a send, that Trim has memory to give back.
	Grew func()

	memory []byte
	socket int
	ended  bool
}

// newLink makes end 0 or 1 of the memory, whose other end is the one given.
func newLink(memory []byte, end, other, socket int) *Link {
	base := unsafe.Pointer(&memory[0])
	controls := (*[2]control)(base)
	l := &Link{
		ours: &controls[end], theirs: &controls[other], memory: memory, socket: socket,
		in: unsafe.Add(base, controlSize+other*ringSize), out: unsafe.Add(base, controlSize+end*ringSize),
	}
	l.moveTo(0)
	return l
}

func word(ring unsafe.Pointer, pos uint64) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Add(ring, pos%ringSize))
}

// bytesAt returns n bytes of a ring, which do not pass its end.
func bytesAt(ring unsafe.Pointer, pos, n uint64) []byte {
	return (*[ringSize]byte)(ring)[pos%ringSize:][:n]
}

// publish stores a word after what it covers. An atomic store would also be a full fence on
// amd64, where stores keep their order without one.
func publish(w *atomic.Uint64, value uint64) {
	if runtime.GOARCH == "amd64" {
		*(*uint64)(unsafe.Pointer(w)) = value
	} else {
		w.Store(value)
	}
}

func recordSize(payload uint64) uint64 { return (headerSize + payload + align - 1) &^ (align - 1) }

// FD returns the socket's descriptor.
func (l *Link) FD() int { return l.socket }

// Listen asks the other end to make the descriptor readable, once, when there is input or room.
// It reports whether there is already, in which case it may not.
func (l *Link) Listen(input, room bool) (ready bool) {
	var wake uint32
	if input {
		wake = wakeForInput
	}
	if room {
		wake |= wakeForRoom
	}
	l.ours.wake.Store(wake)
	return input && l.Pending() || room && l.Room()
}

// Ignore undoes Listen, for a caller that will poll.
func (l *Link) Ignore() { l.ours.wake.Store(0) }

// Answer takes what has made the descriptor readable.
func (l *Link) Answer() {
	var bells [64]byte
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(l.socket), uintptr(unsafe.Pointer(&bells)), uintptr(len(bells)), unix.MSG_DONTWAIT, 0, 0)
	l.ended = l.ended || n == 0 || errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR
}

// wake follows a full fence, so that this end sees the wish or the other sees the change.
func (l *Link) wake(reason uint32) {
	if l.theirs.wake.Load()&reason != 0 {
		l.ring()
	}
}

// ring ignores failure: a full socket wakes its reader anyway, and Answer tells of a closed one.
func (l *Link) ring() {
	if l.theirs.wake.Swap(0) != 0 {
		var bell byte
		_, _, _ = syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(l.socket), uintptr(unsafe.Pointer(&bell)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	}
}
