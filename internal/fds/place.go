package fds

import (
	"math"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	selectable = 1024 // FD_SETSIZE
	// The kernel's table is as long as the highest number, and fork copies it.
	usualFloor, highestFloor = 8192, 65536
	// Less room than this is not worth going to.
	leastRoom = 64
)

// Guest lets the engine's descriptors go beyond the soft limit, which is then
// raised for an instant at a time. With a card a connection takes none of the
// program's allowance. Set it before anything else is called.
var Guest bool

// limitMu is held while the soft limit may be raised. It is taken before the gate.
var limitMu sync.Mutex

func readLimit() unix.Rlimit {
	limit := unix.Rlimit{Cur: selectable, Max: selectable}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // if that is forbidden, the guess stands
	return limit
}

// reach is the first number that the engine cannot have. A soft limit of 0 is a
// sandbox's way to forbid new descriptors.
func reach(limit unix.Rlimit) int {
	if Guest && limit.Cur > 0 {
		return int(min(limit.Max, math.MaxInt32))
	}
	return int(min(limit.Cur, math.MaxInt32))
}

// Limit returns how many descriptors the process can have, the engine's included.
func Limit() int {
	limitMu.Lock()
	defer limitMu.Unlock()
	return reach(readLimit())
}

// floor is where the engine's numbers start: at best above all that the program can name.
func floor(limit unix.Rlimit) int {
	end := reach(limit)
	start := min(end/2, usualFloor)
	for _, better := range []uint64{selectable, limit.Cur} {
		if better <= highestFloor && int(better)+leastRoom <= end {
			start = max(start, int(better))
		}
	}
	return start
}

// moveUp returns the number that replaces fd. As the top fills, ours spread downwards.
func moveUp(fd int) int {
	limit, high := readLimit(), -1
	try := func() {
		for start := floor(limit); high < 0 && start > fd; start -= start/8 + 1 {
			if dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, start); err == nil {
				high = dup
			}
		}
	}
	if !beyondLimit(limit, try) {
		try()
	}
	if high < 0 {
		unix.CloseOnExec(fd)
		return fd
	}
	_ = unix.Close(fd) // the copy keeps the file open, so there is nothing to report
	return high
}

// beyondLimit calls f with the soft limit raised, or reports that it cannot be.
func beyondLimit(limit unix.Rlimit, f func()) bool {
	if uint64(reach(limit)) <= limit.Cur {
		return false
	}
	raised := unix.Rlimit{Cur: limit.Max, Max: limit.Max}
	var before, during unix.Rlimit
	if unix.Prlimit(0, unix.RLIMIT_NOFILE, &raised, &before) != nil {
		return false
	}
	f()
	if unix.Prlimit(0, unix.RLIMIT_NOFILE, &before, &during) == nil && during != raised {
		_ = unix.Prlimit(0, unix.RLIMIT_NOFILE, &during, nil) // somebody set it meanwhile
	}
	return true
}
