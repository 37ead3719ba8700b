// Package ring is as much of io_uring as the engine needs: requests that finish
// inside the call that submits them. So a ring belongs to no thread, though only
// one may use it at a time.
//
// Registering the ring and the sockets gains under 1%, and is not done. The package is our own because
// hodgesds/iouring-go has had no commit since 2020, hides errors, and confuses one request's completion with another's.
package ring

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// The opcodes of <linux/io_uring.h> that are used.
const (
	OpSendmsg = 9
	OpRecvmsg = 10
	OpSend    = 26
	OpRecv    = 27
)

const (
	offRings       = 0
	offEntries     = 0x10000000
	featSingleMmap = 1 << 0
	enterGetEvents = 1 << 0
)

// Request is struct io_uring_sqe. The collector does not see Addr, so the caller
// keeps what it points to alive, and on the heap, until Run returns.
type Request struct {
	Opcode   uint8
	_        [3]uint8
	FD       int32
	_        uint64
	Addr     uint64
	Len      uint32
	MsgFlags uint32
	userData uint64
	_        [3]uint64
}

// completion is struct io_uring_cqe.
type completion struct {
	userData uint64
	result   int32
	_        uint32
}

// params is struct io_uring_params.
type params struct {
	sqEntries, cqEntries uint32
	_                    [3]uint32
	features             uint32
	_                    [4]uint32
	sq                   struct {
		head, tail, _, _, _, _, array uint32
		_                             [3]uint32
	}
	cq struct {
		head, tail, _, _, _, entries uint32
		_                            [4]uint32
	}
}

// Ring is one io_uring instance. It is never closed, since that would interrupt
// every thread that has used it.
type Ring struct {
	fd             int
	sqTail         *uint32 // needs no fence: the kernel reads it only inside our own call
	sqHead         *atomic.Uint32
	cqHead, cqTail *atomic.Uint32
	requests       []Request
	completions    []completion
	tail, queued   uint32
}

// New returns a ring for size requests at a time, a power of two.
func New(size int) (*Ring, error) {
	var p params
	fd, err := fds.Open(func() (int, error) {
		raw, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
		if errno != 0 {
			return -1, errno
		}
		return int(raw), nil
	})
	if err != nil {
		return nil, os.NewSyscallError("io_uring_setup", err)
	}
	r := &Ring{fd: fd}
	if err := r.mapQueues(&p); err != nil {
		_ = fds.Close(r.fd)
		return nil, err
	}
	return r, nil
}

func (r *Ring) mapQueues(p *params) error {
	if p.features&featSingleMmap == 0 {
		return errors.New("this kernel's io_uring is too old")
	}
	rings, err := r.mmap(offRings, max(p.sq.array+4*p.sqEntries, p.cq.entries+uint32(unsafe.Sizeof(completion{}))*p.cqEntries))
	if err != nil {
		return err
	}
	entries, err := r.mmap(offEntries, uint32(unsafe.Sizeof(Request{}))*p.sqEntries)
	if err != nil {
		_ = unix.Munmap(rings)
		return err
	}
	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&rings[offset])) }
	r.sqHead, r.cqHead, r.cqTail = word(p.sq.head), word(p.cq.head), word(p.cq.tail)
	r.sqTail = (*uint32)(unsafe.Pointer(&rings[p.sq.tail]))
	r.requests = unsafe.Slice((*Request)(unsafe.Pointer(&entries[0])), p.sqEntries)
	r.completions = unsafe.Slice((*completion)(unsafe.Pointer(&rings[p.cq.entries])), p.cqEntries)
	for i := range p.sqEntries { // slot i always names entry i
		word(p.sq.array + 4*i).Store(i)
	}
	return nil
}

func (r *Ring) mmap(offset int64, size uint32) ([]byte, error) {
	m, err := unix.Mmap(r.fd, offset, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(m, unix.MADV_DONTFORK) // otherwise a child merely keeps the ring alive
	return m, nil
}

// Queue adds a request, and returns it zeroed.
func (r *Ring) Queue() *Request {
	req := &r.requests[(r.tail+r.queued)&uint32(len(r.requests)-1)]
	*req = Request{userData: uint64(r.queued)}
	r.queued++
	return req
}

// Run carries out the queued requests, and stores each result, a count or a
// negated errno, in their order. It returns how many ran. If that is not all,
// the rest never will, and the ring must not be used again.
func (r *Ring) Run(results []int32) (ran int, err error) {
	first, count := r.tail, r.queued
	r.tail, r.queued = first+count, 0
	*r.sqTail = r.tail
	var reaped uint32
	for taken := uint32(0); reaped < count; {
		var wait, flags uintptr
		if taken == count { // none should be left running, but none may be abandoned
			wait, flags = 1, enterGetEvents
		}
		_, _, errno := syscall.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(count-taken), wait, flags, 0, 0)
		taken = r.sqHead.Load() - first
		reaped += r.reap(results)
		if errno != 0 && errno != unix.EINTR && reaped == taken && taken < count {
			return int(taken), os.NewSyscallError("io_uring_enter", errno)
		}
	}
	return int(count), nil
}

func (r *Ring) reap(results []int32) uint32 {
	head, tail := r.cqHead.Load(), r.cqTail.Load()
	for at := head; at != tail; at++ {
		c := &r.completions[at&uint32(len(r.completions)-1)]
		results[c.userData] = c.result
	}
	r.cqHead.Store(tail) // last: the kernel may now overwrite those slots
	return tail - head
}
