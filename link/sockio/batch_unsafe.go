// Package sockio makes system calls on many sockets at once: it waits for them with epoll, and sends and
// receives through io_uring or plain calls. It knows nothing of what they carry.
//
// It is no promised API, and may change in any release.
package sockio

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/link/sockio/internal/ring"
)

// BatchSize is how many operations a Batch takes.
const BatchSize = 16

type operation struct {
	fd    int
	send  bool
	flags uint32
	parts []unix.Iovec
	msg   unix.Msghdr
}

// Batch does sends and receives on many sockets, none of which blocks: with one
// system call on io_uring, or else with one each. One thread at a time may use it.
type Batch struct {
	ring    *ring.Ring // or nil
	lost    error      // why it has a ring no longer
	n       int
	ops     [BatchSize]operation
	results [BatchSize]int32
}

// NewBatch returns a batch on io_uring, or on plain system calls. The former is
// never freed, so keep it for use again.
func NewBatch(uring bool) (b *Batch, err error) {
	b = new(Batch)
	if uring {
		b.ring, err = ring.New(BatchSize)
	}
	return b, err
}

// Send queues a send of up to 1024 parts, none empty. With zeroCopy it is MSG_ZEROCOPY.
func (b *Batch) Send(fd int, parts [][]byte, zeroCopy bool) {
	op := b.queue(fd, parts)
	op.send, op.flags = true, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL
	if zeroCopy {
		op.flags |= unix.MSG_ZEROCOPY
	}
}

// Receive queues a receive into parts, none empty.
func (b *Batch) Receive(fd int, parts [][]byte) {
	op := b.queue(fd, parts)
	op.send, op.flags = false, unix.MSG_DONTWAIT
}

func (b *Batch) queue(fd int, parts [][]byte) *operation {
	op := &b.ops[b.n]
	b.n++
	op.fd, op.parts = fd, op.parts[:0]
	for _, p := range parts {
		op.parts = append(op.parts, unix.Iovec{Base: &p[0]})
		op.parts[len(op.parts)-1].SetLen(len(p))
	}
	if len(parts) > 1 {
		op.msg = unix.Msghdr{Iov: &op.parts[0]}
		op.msg.SetIovlen(len(parts))
	}
	return op
}

// Run carries out the queued operations, and empties the batch. A few cost less as plain calls.
func (b *Batch) Run() {
	const ringFrom = 3
	b.run(b.n >= ringFrom)
}

func (b *Batch) run(onRing bool) {
	ops, ran := b.ops[:b.n], 0
	b.n = 0
	if b.ring != nil && onRing {
		for i := range ops {
			ops[i].describe(b.ring.Queue())
		}
		if ran, b.lost = b.ring.Run(b.results[:]); b.lost != nil { // a seccomp filter came later, say
			b.ring = nil
		}
	}
	for i := ran; i < len(ops); i++ {
		b.results[i] = ops[i].call()
	}
}

// Lost says why the batch has given up its ring for plain calls, if it has.
func (b *Batch) Lost() error { return b.lost }

// Result returns the outcome of the last Run's operation i.
func (b *Batch) Result(i int) (n int, errno unix.Errno) {
	r := b.results[i]
	if r < 0 {
		return 0, unix.Errno(-r)
	}
	return int(r), 0
}

func (op *operation) describe(r *ring.Request) {
	r.FD, r.MsgFlags = int32(op.fd), op.flags
	if len(op.parts) == 1 {
		r.Addr, r.Len = uint64(uintptr(unsafe.Pointer(op.parts[0].Base))), uint32(op.parts[0].Len)
		r.Opcode = ring.OpRecv
		if op.send {
			r.Opcode = ring.OpSend
		}
		return
	}
	r.Addr, r.Len = uint64(uintptr(unsafe.Pointer(&op.msg))), 1
	r.Opcode = ring.OpRecvmsg
	if op.send {
		r.Opcode = ring.OpSendmsg
	}
}

// call uses package syscall, since unix reaches it through two more frames.
func (op *operation) call() int32 {
	simple, vectored := uintptr(unix.SYS_RECVFROM), uintptr(unix.SYS_RECVMSG)
	if op.send {
		simple, vectored = unix.SYS_SENDTO, unix.SYS_SENDMSG
	}
	var n uintptr
	var errno unix.Errno
	if p := &op.parts[0]; len(op.parts) == 1 {
		n, _, errno = syscall.RawSyscall6(simple, uintptr(op.fd), uintptr(unsafe.Pointer(p.Base)), uintptr(p.Len), uintptr(op.flags), 0, 0)
	} else {
		n, _, errno = syscall.RawSyscall(vectored, uintptr(op.fd), uintptr(unsafe.Pointer(&op.msg)), uintptr(op.flags))
	}
	if errno != 0 {
		return -int32(errno)
	}
	return int32(n)
}

// Send is one plain send, which does not block.
func Send(fd int, p []byte) (int, unix.Errno) {
	return plainCall(unix.SYS_SENDTO, fd, p, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// Receive is one plain receive, which does not block.
func Receive(fd int, p []byte) (int, unix.Errno) {
	return plainCall(unix.SYS_RECVFROM, fd, p, unix.MSG_DONTWAIT)
}

func plainCall(trap uintptr, fd int, p []byte, flags uintptr) (int, unix.Errno) {
	n, _, errno := syscall.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}
