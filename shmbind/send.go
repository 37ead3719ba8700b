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

	trimmed, looked uint64 // the tail when Trim last gave memory back, and when it last looked
	grown           bool

	lender
}

// Send implements link.Sender.
func (l *Link) Send(p []byte) (int, unix.Errno) {
	if l.tail+recordSize(uint64(len(p))) >= l.easy {
		return l.Gather([][]byte{p}, false)
	}
	copy(bytesAt(l.out, l.tail+headerSize, uint64(len(p))), p)
	l.commit(uint64(len(p)), 0)
	return len(p), 0
}

// commit shows the reader the record at the tail, after clearing the header that it will look at next.
func (l *Link) commit(payload, kind uint64) {
	end := l.tail + recordSize(payload)
	publish(word(l.out, end), 0)
	word(l.out, l.tail).Store(kind | payload)
	l.tail = end
	l.wake(wakeForInput)
}

// Gather implements link.Sender. With lend, the other end may read long parts where they lie.
// Those count as sent once it has, and until then or Recall, each call must offer the same parts.
func (l *Link) Gather(parts [][]byte, lend bool) (n int, errno unix.Errno) {
	c := cursor{parts: parts}
	if !mem.Guard(func() { errno = l.gather(&c, lend, &n) }) {
		errno = unix.EFAULT
	}
	if l.easy = 0; l.loan == nil {
		offset := (l.tail%ringSize + controlSize) % pageSize
		l.easy = min(l.limit, l.tail+min(pageSize-offset, maxRecord), l.tail+ringSize-l.tail%ringSize)
	}
	if !l.grown && l.tail-l.trimmed > pageSize && l.Grew != nil {
		l.grown = true
		l.Grew()
	}
	if n > 0 && errno != unix.EPROTO {
		return n, 0
	}
	return 0, errno
}

func (l *Link) gather(c *cursor, lend bool, sent *int) unix.Errno {
	if l.loan != nil {
		if !l.repaid() {
			return unix.EAGAIN
		}
		if *sent = l.Recall(); *sent < 0 {
			return unix.EPROTO
		}
		c.skip(*sent)
	}
	for !c.done() {
		room, ok := l.space()
		switch lending := lend && !l.refused; {
		case !ok:
			return unix.EPROTO
		case room == 0, lending && len(c.front()) >= LendFrom && l.lend(c, room):
			return unix.EAGAIN
		default:
			n := c.read(bytesAt(l.out, l.tail+headerSize, room), lending)
			l.commit(uint64(n), 0)
			*sent += n
		}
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
	if l.loan != nil {
		return l.repaid()
	}
	unread := l.tail - l.theirs.head.Load()
	return unread <= ringSize-roomStep || unread > ringSize-align // or the send will say what is wrong
}

// Trim gives the sending ring's pages back to the kernel if it is empty, and nothing has been
// sent since the last call. It reports whether it did, after which Grew may be called again.
func (l *Link) Trim() bool {
	idle := l.tail == l.looked && l.loan == nil && l.theirs.head.Load() == l.tail
	if l.looked = l.tail; !idle {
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
