package fds

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A Loan is a descriptor that the program is given. Its number stays low, for
// select. The program may close or replace it, and then it is ours no longer.
type Loan struct {
	fd    int
	entry uint32
}

var loans atomic.Uint32

// Lend calls create, which must not block, for a descriptor to give to the program.
func Lend(create func() (int, error)) (Loan, error) {
	limitMu.Lock() // the number must be one that the program's limit allows
	defer limitMu.Unlock()
	enter()
	defer leave()
	fd, err := create()
	if err != nil {
		return Loan{}, err
	}
	l := Loan{fd, loans.Add(1)<<serialShift | lent}
	mark(fd, l.entry)
	return l, nil
}

// FD returns the number to tell the program.
func (l Loan) FD() int { return l.fd }

// Use calls f, which must not block, unless the descriptor is ours no longer.
func (l Loan) Use(f func(fd int)) {
	enter()
	defer leave()
	if l.fd >= tableSize || table.entries[l.fd].Load()&^frontBits == l.entry {
		f(l.fd)
	}
}

// Close closes the descriptor, unless the program has.
func (l Loan) Close() {
	l.Use(func(fd int) {
		mark(fd, 0)
		_ = unix.Close(fd) // nothing that we lend has data to lose
	})
}
