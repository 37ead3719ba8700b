package fds

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// tableSize is the kernel's default for fs.nr_open. Higher descriptors work but
// are not recorded.
const tableSize = 1 << 20

// An entry is 0 for a number that is not ours.
const (
	hidden      = 1     // the program does not know of it
	lent        = 2     // a Loan
	frontBits   = 4 | 8 // the C front's own notes
	serialShift = 4     // the rest tells a Loan from an earlier one of the same number
)

// The gate keeps the program from closing a number between our using it and our
// looking at, or changing, its entry. Any number of goroutines may be inside, or
// one of the program's threads.
const (
	frontInside = 1 << 31 // the bits below count goroutines
	oneVisit    = 1 << 32 // the bits from here count those that have left
)

// table is struct tv_table of provider/cabi/front/descriptors.h. Pages that are
// not touched take no memory.
var table struct {
	gate    atomic.Uint64
	end     atomic.Uint32 // no entry from here on has been used
	entries [tableSize]atomic.Uint32
}

// Table returns the address of the table, which never changes, and the number of its entries.
func Table() (address unsafe.Pointer, n int) { return unsafe.Pointer(&table), tableSize }

// enter may be nested.
func enter() {
	for {
		if gate := table.gate.Load(); gate&frontInside != 0 {
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil) // waking early is harmless
		} else if table.gate.CompareAndSwap(gate, gate+1) {
			return
		}
	}
}

func leave() { table.gate.Add(oneVisit - 1) }

// mark sets an entry, from inside the gate.
func mark(fd int, entry uint32) {
	if fd < 0 || fd >= tableSize {
		return
	}
	for end := table.end.Load(); int(end) <= fd; end = table.end.Load() {
		table.end.CompareAndSwap(end, uint32(fd)+1)
	}
	table.entries[fd].Store(entry)
}
