// Package fds keeps track of the descriptors that the engine owns.
//
// The engine lives in other people's processes, which believe that every number
// is theirs to close. So its descriptors stay out of their way, and are listed in
// a table from which the C front defends them without running any Go.
package fds

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Open calls create, which must not block, and adopts the descriptor that it
// returns. Unlike with Adopt, the program cannot take the number in between.
// Errors are create's own.
func Open(create func() (int, error)) (int, error) {
	limitMu.Lock()
	defer limitMu.Unlock()
	enter()
	defer leave()
	fd, err := create()
	if errors.Is(err, unix.EMFILE) {
		beyondLimit(readLimit(), func() { fd, err = create() })
	}
	if err != nil {
		return -1, err
	}
	fd = moveUp(fd)
	mark(fd, hidden)
	return fd, nil
}

// Adopt takes ownership of fd and returns the number to use from now on. The
// descriptor is close-on-exec, recorded, and as far from the program's numbers
// as the descriptor limit allows.
func Adopt(fd int) int {
	fd, _ = Open(func() (int, error) { return fd, nil })
	return fd
}

// Hide records a descriptor that is already out of the program's way.
func Hide(fd int) {
	enter()
	defer leave()
	mark(fd, hidden)
}

// Close closes a descriptor from Open or Adopt.
func Close(fd int) error {
	enter()
	defer leave()
	mark(fd, 0)
	return os.NewSyscallError("close", unix.Close(fd))
}

// Briefly calls f, which opens descriptors and closes them again without blocking.
// The program cannot close or replace them meanwhile.
func Briefly(f func()) {
	enter()
	defer leave()
	f()
}

// ReadFile is [os.ReadFile] inside Briefly, for the small files of /proc.
func ReadFile(path string) (text []byte, err error) {
	Briefly(func() { text, err = os.ReadFile(path) })
	return text, err
}

// Duplicate returns a copy of fd, as from Open.
func Duplicate(fd int) (int, error) {
	dup, err := Open(func() (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
	return dup, os.NewSyscallError("dup", err)
}
