package shmbind

import (
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// This file has the one copy of large messages. The sender lends its memory by naming it in a
// record, and the receiver reads it with process_vm_readv.

// LendFrom is the length from which a part is worth a system call.
const LendFrom = 64 << 10

// loan is the start of such a record's payload. The extents follow it.
type loan struct {
	// state is how many bytes have been read, with the bits below. Bytes count only once the receiver
	// has added them by compare-and-swap, so the sender can end the loan at any time and know what was read.
	state atomic.Uint64
	// The sender's memory has the value mark at markAt. A read that does not find it there has
	// reached another program, which has taken the process over or its number.
	markAt, mark uint64
}

type extent struct{ addr, length uint64 }

const (
	loanEnded   = 1 << 62
	loanRefused = 1 << 63 // the receiver cannot read the sender's memory

	maxLoan    = 1 << 30
	loanSize   = uint64(unsafe.Sizeof(loan{}))
	extentSize = uint64(unsafe.Sizeof(extent{}))
	maxVectors = 1024 // IOV_MAX
)

func loanAt(ring unsafe.Pointer, record, extents uint64) (*loan, []extent) {
	start := unsafe.Add(ring, record%ringSize+headerSize)
	return (*loan)(start), unsafe.Slice((*extent)(unsafe.Add(start, loanSize)), extents)
}

// lender is a writer's side of a loan. It has one at a time, and sends nothing meanwhile.
type lender struct {
	loan    *loan
	lent    uint64
	mark    uint64
	refused bool

	// Loans, if set, counts those that the other end has read to their end.
	Loans *uint64
}

// lend names the parts from c's on, up to the last long one, if a record with that much room can.
func (l *Link) lend(c *cursor, room uint64) bool {
	if room < loanSize+extentSize {
		return false
	}
	if l.mark == 0 {
		l.mark = rand.Uint64() | 1
	}
	record, extents := loanAt(l.out, l.tail, min((room-loanSize)/extentSize, uint64(len(c.parts))))
	var count, total uint64
	for i := range extents {
		p := c.parts[i]
		if i == 0 {
			p = c.front()
		}
		if total += uint64(len(p)); total > maxLoan {
			break
		}
		if extents[i] = (extent{uint64(mem.RangeOf(p).Addr), uint64(len(p))}); len(p) >= LendFrom {
			count, l.lent = uint64(i+1), total
		}
	}
	if count == 0 {
		return false
	}
	publish(&record.state, 0)
	record.markAt, record.mark = uint64(uintptr(unsafe.Pointer(&l.mark))), l.mark
	l.commit(loanSize+count*extentSize, isLoan)
	l.loan = record
	return true
}

func (l *Link) repaid() bool { return l.loan.state.Load() >= l.lent }

// Recall ends any loan without waiting, and returns how many of its bytes were sent, or -1 if the
// other end's count cannot be right. No other byte of it will be delivered.
func (l *Link) Recall() int {
	if l.loan == nil {
		return 0
	}
	state := l.loan.state.Or(loanEnded)
	read := state &^ (loanEnded | loanRefused)
	l.loan, l.refused = nil, state&loanRefused != 0
	if read > l.lent {
		return -1
	}
	if read == l.lent && l.Loans != nil {
		*l.Loans++
	}
	return int(read)
}

// borrower is a reader's side of a loan.
type borrower struct {
	borrowed *loan
	// extents has the mark's, and then what is still to be read.
	extents, storage []extent
	read, total      uint64
	wanted, found    uint64 // the mark
	into             []unix.Iovec
}

// beginLoan copies the record at the head, and reports whether it makes sense.
func (l *Link) beginLoan(length uint64) bool {
	if length <= loanSize || (length-loanSize)%extentSize != 0 {
		return false
	}
	record, extents := loanAt(l.in, l.head, (length-loanSize)/extentSize)
	l.extents = append(append(l.storage[:0], extent{}), extents...)
	l.storage = l.extents
	l.extents[0], l.wanted, l.read, l.total = extent{record.markAt, 8}, record.mark, 0, 0
	for _, e := range l.extents[1:] {
		if l.total += e.length; e.length-1 >= maxLoan || l.total > maxLoan {
			return false
		}
	}
	l.borrowed = record
	return true
}

// borrow reads the loan into c's parts. It reports whether the loan is over.
func (l *Link) borrow(c *cursor) (n int, over bool) {
	state := &l.borrowed.state
	if state.Load() == l.read {
		n = l.readPeer(c)
	}
	read, next := l.read+uint64(n), l.read+uint64(n)
	if n == 0 || l.found != l.wanted {
		next = l.read | loanRefused
	}
	counted := state.CompareAndSwap(l.read, next) && next == read
	if counted && read < l.total {
		l.read = read
		l.advance(uint64(n))
		return n, false
	}
	l.borrowed, l.extents = nil, nil
	l.wake(wakeForRoom)
	if counted {
		return n, true
	}
	// The program may have had its memory back before these bytes were read.
	_ = mem.Guard(func() {
		for rest := *c; n > 0; {
			p := rest.front()[:min(n, len(rest.front()))]
			clear(p)
			rest.skip(len(p))
			n -= len(p)
		}
	})
	return 0, true
}

// readPeer returns how many bytes it has read, besides the mark.
func (l *Link) readPeer(c *cursor) int {
	if l.peer == 0 {
		return 0
	}
	l.found = ^l.wanted
	l.into = append(l.into[:0], unix.Iovec{Base: (*byte)(unsafe.Pointer(&l.found)), Len: 8})
	room := uint64(8)
	for i, p := range c.parts[:min(len(c.parts), maxVectors-1)] {
		if i == 0 {
			p = c.front()
		}
		l.into = append(l.into, unix.Iovec{Base: &p[0], Len: uint64(len(p))})
		room += uint64(len(p))
	}
	// The kernel pins all of an extent, however little of it there is room for.
	last := 0
	for ; last < len(l.extents)-1 && room > l.extents[last].length; last++ {
		room -= l.extents[last].length
	}
	whole := l.extents[last].length
	l.extents[last].length = min(whole, room)
	n, _, errno := syscall.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(l.peer),
		uintptr(unsafe.Pointer(&l.into[0])), uintptr(len(l.into)), uintptr(unsafe.Pointer(&l.extents[0])), uintptr(last+1), 0)
	l.extents[last].length = whole
	if clear(l.into); errno != 0 {
		return 0
	}
	return max(int(n)-8, 0)
}

// advance drops n bytes, which are not all, from the extents after the mark's.
func (b *borrower) advance(n uint64) {
	for n >= b.extents[1].length {
		n -= b.extents[1].length
		b.extents[1] = b.extents[0]
		b.extents = b.extents[1:]
	}
	b.extents[1].addr += n
	b.extents[1].length -= n
}
