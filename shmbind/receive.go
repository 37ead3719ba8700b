package shmbind

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// reader is the receiving half of a Link.
type reader struct {
	head uint64         // the position of the record being read, or awaited
	next *atomic.Uint64 // its header
	// length is that of its payload, once that has been checked, and taken is how much of it has been read.
	length, taken uint64

	borrower
}

// Pending reports whether there is input.
func (l *Link) Pending() bool { return l.next.Load() != 0 }

// Receive implements link.Receiver.
func (l *Link) Receive(p []byte) (n int, errno unix.Errno) {
	for l.length == 0 {
		length := l.next.Load()
		if length-1 >= min(uint64(len(p)-n), l.longest()) {
			break
		}
		n += copy(p[n:], bytesAt(l.in, l.head+headerSize, length))
		l.finish(length)
	}
	if n == 0 {
		return l.Scatter([][]byte{p})
	}
	return n, 0
}

// longest returns what a record at the head can hold.
func (l *Link) longest() uint64 { return min(ringSize-l.head%ringSize, maxRecord) - headerSize }

// finish moves on from the record at the head.
func (l *Link) finish(payload uint64) {
	before := l.head
	l.head += recordSize(payload)
	l.next = word(l.in, l.head)
	if before/roomStep == l.head/roomStep {
		publish(&l.ours.head, l.head)
	} else {
		l.ours.head.Store(l.head)
		l.wake(wakeForRoom)
	}
}

// Scatter implements link.Receiver.
func (l *Link) Scatter(parts [][]byte) (n int, errno unix.Errno) {
	c := cursor{parts: parts}
	if !mem.Guard(func() { errno = l.scatter(&c, &n) }) {
		errno = unix.EFAULT
	}
	if n > 0 || errno == unix.EAGAIN && l.ended {
		return n, 0
	}
	return 0, errno
}

func (l *Link) scatter(c *cursor, got *int) unix.Errno {
	for start := l.head; !c.done(); {
		if l.length == 0 {
			header := l.next.Load()
			switch length := header &^ isLoan; {
			case header == 0, l.head-start > ringSize: // a ring full of loans that bring nothing has no end
				return unix.EAGAIN
			case length-1 >= l.longest(), header&isLoan != 0 && !l.beginLoan(length):
				return unix.EPROTO
			default:
				l.length, l.taken = length, 0
			}
		}
		var n int
		finished := false
		switch {
		case l.borrowed == nil:
			n = copy(c.front(), bytesAt(l.in, l.head+headerSize, l.length)[l.taken:])
			l.taken += uint64(n)
			finished = l.taken == l.length
		case *got > 0: // it may be the header that says where the loan's bytes belong
			return 0
		default:
			n, finished = l.borrow(c)
		}
		c.skip(n)
		if *got += n; finished {
			l.finish(l.length)
			l.length = 0
		}
	}
	return 0
}
