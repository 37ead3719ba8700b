package tcpbind

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/tcpbind/internal/ring"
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
	n       int        // operations on sockets
	taken   int        // on any link
	ops     [BatchSize]operation
	results [2 * BatchSize]int32 // the sockets', and then the others'
	places  [BatchSize]uint8     // in results
}

// NewBatch returns a batch on io_uring, or on plain system calls. The former is
// never freed, so keep it for use again.
func NewBatch(uring bool) (b *Batch, err error) {
	if b = new(Batch); uring {
		b.ring, err = ring.New(BatchSize)
	}
	return b, err
}

// Send queues a send of up to 1024 parts, none empty. With zeroCopy, a Socket
// has them in use until ZeroCopy.Reap says otherwise.
func (b *Batch) Send(l Link, parts [][]byte, zeroCopy bool) {
	s, ok := l.(Socket)
	if !ok {
		b.record(l.(Gatherer).Gather(parts, zeroCopy))
		return
	}
	op := b.queue(s, parts)
	if op.send, op.flags = true, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL; zeroCopy {
		op.flags |= unix.MSG_ZEROCOPY
	}
}

// Receive queues a receive into parts, none empty.
func (b *Batch) Receive(l Link, parts [][]byte) {
	s, ok := l.(Socket)
	if !ok {
		if own, ok := l.(Scatterer); ok {
			b.record(own.Scatter(parts))
			return
		}
		s = Socket(l.FD())
	}
	op := b.queue(s, parts)
	op.send, op.flags = false, unix.MSG_DONTWAIT
}

// record notes the result of an operation that needs no system call of the batch's.
func (b *Batch) record(n int, errno unix.Errno) {
	b.places[b.taken], b.results[BatchSize+b.taken] = uint8(BatchSize+b.taken), int32(n)-int32(errno)
	b.taken++
}

func (b *Batch) queue(s Socket, parts [][]byte) *operation {
	op := &b.ops[b.n]
	b.places[b.taken] = uint8(b.n)
	b.n++
	b.taken++
	op.fd, op.parts = int(s), op.parts[:0]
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
	if b.n, b.taken = 0, 0; b.ring != nil && onRing {
		for i := range ops {
			ops[i].describe(b.ring.Queue())
		}
		if ran, b.lost = b.ring.Run(b.results[:BatchSize]); b.lost != nil { // a seccomp filter came later, say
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
	r := b.results[b.places[i]]
	if r < 0 {
		return 0, unix.Errno(-r)
	}
	return int(r), 0
}

func (op *operation) describe(r *ring.Request) {
	r.FD, r.MsgFlags = int32(op.fd), op.flags
	if len(op.parts) == 1 {
		r.Addr, r.Len = uint64(uintptr(unsafe.Pointer(op.parts[0].Base))), uint32(op.parts[0].Len)
		if r.Opcode = ring.OpRecv; op.send {
			r.Opcode = ring.OpSend
		}
		return
	}
	r.Addr, r.Len = uint64(uintptr(unsafe.Pointer(&op.msg))), 1
	if r.Opcode = ring.OpRecvmsg; op.send {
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

func plainCall(trap uintptr, fd int, p []byte, flags uintptr) (int, unix.Errno) {
	n, _, errno := syscall.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}
