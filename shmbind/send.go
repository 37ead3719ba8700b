package shmbind

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp/mem"
)

var pageSize = uint64(os.Getpagesize())

// writer is the sending half of a Link. Positions count every byte of the ring's records, and never wrap.
type writer struct {
	tail  uint64
	limit uint64 // how far the ring was last seen to have room
	// Short of easy there is room, in a page that is surely there: an absent one can fault.
	easy uint64

	cleared uint64 // a place beyond the tail whose header is known to be 0

	trimmed, looked uint64 // the tail when Trim last gave memory back, and when it last looked
	grown           bool

	lines copier
}

// Send implements link.Sender.
func (l *Link) Send(p []byte) (int, unix.Errno) {
	n := uint64(len(p))
	if l.tail+recordSize(n) >= l.easy {
		return l.Gather([][]byte{p})
	}
	copy(bytesAt(l.out, l.tail+headerSize, n), p)
	l.commit(0, n)
	// The next record is likely to be short. Clearing the header after it now lets the reader keep that line.
	if ahead := l.tail + align; ahead < l.easy {
		publish(word(l.out, ahead), 0)
		l.cleared = ahead
	}
	return len(p), 0
}

// commit shows the reader the record at the tail, once the header that it will look at next is clear.
func (l *Link) commit(gap, payload uint64) {
	end := l.tail + recordSize(gap+payload)
	if end != l.cleared {
		publish(word(l.out, end), 0)
	}
	word(l.out, l.tail).Store(gap<<gapShift | (gap + payload))
	l.tail = end
	l.wake(wakeForInput)
}

// Gather implements link.Sender.
func (l *Link) Gather(parts [][]byte) (n int, errno unix.Errno) {
	c := cursor{parts: parts}
	l.cleared = 0 // a fault may leave any bytes beyond the tail
	if !mem.Guard(func() { errno = l.gather(&c, &n) }) {
		errno = unix.EFAULT
	}
	offset := (l.tail%ringSize + controlSize) % pageSize
	l.easy = min(l.limit, l.tail+min(pageSize-offset, maxRecord), l.tail+ringSize-l.tail%ringSize)
	if !l.grown && l.tail-l.trimmed > pageSize && l.Grew != nil {
		l.grown = true
		l.Grew()
	}
	if n > 0 && errno != unix.EPROTO {
		return n, 0
	}
	return 0, errno
}

func (l *Link) gather(c *cursor, sent *int) unix.Errno {
	for !c.done() {
		room, ok := l.space()
		switch {
		case !ok:
			return unix.EPROTO
		case room == 0:
			return unix.EAGAIN
		}
		gap := c.gap()
		n := c.read(bytesAt(l.out, l.tail+headerSize, room)[gap:], &l.lines)
		l.commit(gap, uint64(n))
		*sent += n
	}
	return 0
}

// space returns the longest payload that the next record can have, unless the reader's head cannot be right.
func (l *Link) space() (payload uint64, ok bool) {
	if l.limit < l.tail+maxRecord {
		head := l.theirs.head.Load()
		if l.tail-head > ringSize-align || head%align != 0 {
			return 0, false
		}
		l.limit = head + ringSize - align // the next header has its place
	}
	return max(min(l.limit-l.tail, ringSize-l.tail%ringSize, maxRecord), headerSize) - headerSize, true
}

// Room reports whether a send that fell short is worth trying again.
func (l *Link) Room() bool {
	unread := l.tail - l.theirs.head.Load()
	return unread <= ringSize-roomStep || unread > ringSize-align // or the send will say what is wrong
}

// Trim gives the sending ring's pages back to the kernel if it is empty, and nothing has been
// sent since the last call. It reports whether it did, after which Grew may be called again.
func (l *Link) Trim() bool {
	idle := l.tail == l.looked && l.theirs.head.Load() == l.tail
	l.looked = l.tail
	if !idle {
		return false
	}
	start := uint64(mem.RangeOf(bytesAt(l.out, 0, 1)).Addr - mem.RangeOf(l.memory).Addr)
	kept := (start + l.tail%ringSize) &^ (pageSize - 1) // the reader is watching it
	for _, part := range [][2]uint64{{(start + pageSize - 1) &^ (pageSize - 1), kept}, {kept + pageSize, (start + ringSize) &^ (pageSize - 1)}} {
		if part[0] < part[1] {
			_ = unix.Madvise(l.memory[part[0]:part[1]], unix.MADV_REMOVE) // or else they stay
		}
	}
	l.trimmed, l.grown = l.tail, false
	return true
}
