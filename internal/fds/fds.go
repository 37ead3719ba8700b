// Package fds keeps track of the descriptors that the engine owns.
//
// The engine lives in other people's processes. Its descriptors stay above the
// range that select can watch, and are listed in a table so that the child of a
// fork can close them without running any Go.
package fds

import (
	"os"

	"golang.org/x/sys/unix"
)

// floor is FD_SETSIZE: numbers below it are left to the program.
const floor = 1024

// Adopt takes ownership of fd and returns the number to use from now on. The
// descriptor is close-on-exec, recorded, and moved to 1024 or above where the
// descriptor limit allows.
func Adopt(fd int) int {
	if fd < floor {
		if high, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, floor); err == nil {
			Record(high)
			_ = unix.Close(fd) // the copy keeps the file open, so there is nothing to report
			return high
		}
	}
	unix.CloseOnExec(fd)
	Record(fd)
	return fd
}

// Record lists fd in the table and leaves its number alone. It is for
// descriptors that the program is given and may pass to select.
func Record(fd int) {
	if word, bit := locate(fd); word != nil {
		word.Or(bit)
	}
}

// Close closes a descriptor from Adopt or Record.
func Close(fd int) error {
	forget(fd)
	return os.NewSyscallError("close", unix.Close(fd))
}

// forget must come before the close: afterwards the number may be the program's.
func forget(fd int) {
	if word, bit := locate(fd); word != nil {
		word.And(^bit)
	}
}

// duplicate returns an adopted copy of fd.
func duplicate(fd int) (int, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, floor)
	if err != nil {
		dup, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return -1, os.NewSyscallError("dup", err)
	}
	Record(dup)
	return dup, nil
}
