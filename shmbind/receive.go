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
	// Words in its second cache line, and in the line after that unless that is in another page, which may be absent.
	second, third *atomic.Uint64
	// length is that of its gap and payload, once it has been checked, and taken is how much of those is done with.
	length, taken uint64
}

func (l *Link) moveTo(head uint64) {
	const smallestPage = 4096
	l.head, l.next, l.second = head, word(l.in, head), word(l.in, head+cacheLine)
	l.third = l.second
	if (head+align)%smallestPage != 0 {
		l.third = word(l.in, head+align)
	}
}

// Pending reports whether there is input. It also fetches the other lines that a short record is read
// from, so that they cross from the writer's core beside the header, and not one after another.
func (l *Link) Pending() bool {
	l.second.Load()
	l.third.Load()
	return l.next.Load() != 0
}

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
	l.moveTo(before + recordSize(payload))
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
	for !c.done() {
		if l.length == 0 {
			header := l.next.Load()
			switch gap, length := header>>gapShift, uint64(uint32(header)); {
			case header == 0:
				return unix.EAGAIN
			case gap >= length, length > l.longest():
				return unix.EPROTO
			default:
				l.length, l.taken = length, gap
			}
		}
		n := copy(c.front(), bytesAt(l.in, l.head+headerSize, l.length)[l.taken:])
		c.skip(n)
		*got, l.taken = *got+n, l.taken+uint64(n)
		if l.taken == l.length {
			l.finish(l.length)
			l.length = 0
		}
	}
	return 0
}
