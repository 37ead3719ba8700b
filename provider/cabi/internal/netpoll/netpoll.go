// Package netpoll starts the Go runtime's poller on descriptors that launch.c has made.
//
// The runtime would make its own at a moment of its choosing, on the lowest free
// numbers, and end the process if there were none. It remembers only the numbers.
// So it is made to do that on a thread with a descriptor table of its own, in which
// the lowest free numbers are the ones that we want.
//
// This must come before package os, which starts the poller if a standard stream is
// non-blocking. Packages that are ready are initialized in the order of their paths,
// so that holds while this one imports only what os does.
package netpoll

import (
	"runtime"
	"syscall"
	"time"
)

// Set is an epoll set, and Bell an eventfd in it with a higher number.
var Set, Bell = number("TV_POLLER_SET"), number("TV_POLLER_BELL")

func number(name string) (n int) {
	digits, _ := syscall.Getenv(name)
	for _, digit := range digits {
		n = 10*n + int(digit-'0')
	}
	return n
}

func init() {
	found := make(chan []syscall.EpollEvent)
	go func() {
		runtime.LockOSThread()
		alone := leaveTable()
		found <- start(alone)
		if alone {
			select {} // a thread that the runtime ends unblocks SIGRTMIN, and could take the program's
		}
		runtime.UnlockOSThread()
	}()
	for _, event := range <-found {
		_ = syscall.EpollCtl(Set, syscall.EPOLL_CTL_MOD, Bell, &event) // a change allocates nothing, and cannot fail
	}
	ring() // the runtime may have rung the other bell, and would not ring again until it had heard that
}

// start returns the event by which the runtime knows its bell. If the thread is not alone
// in its table, the runtime's descriptors replace ours, and there is nothing to return.
func start(alone bool) []syscall.EpollEvent {
	ours, _ := duplicate(Bell, Bell)
	defer syscall.Close(ours)
	_, _ = syscall.Close(Set), syscall.Close(Bell)
	plugs := plugAllBelow(Bell)
	time.AfterFunc(time.Hour, func() {}).Stop() // the first timer starts the poller
	for _, fd := range plugs {
		_ = syscall.Close(fd)
	}
	if !alone {
		return nil
	}
	ring()
	events := make([]syscall.EpollEvent, 1)
	n, _ := syscall.EpollWait(Set, events, 0)
	_ = syscall.Dup3(ours, Bell, syscall.O_CLOEXEC) // the scheduler may yet ring from this thread
	return events[:max(n, 0)]
}

// leaveTable gives this thread a table that holds only Bell, and reports whether it
// could. Before Linux 5.9 the program's own table is filled for a moment instead.
func leaveTable() bool {
	const sysCloseRange, unshare = 436, 2
	if _, _, errno := syscall.Syscall(sysCloseRange, uintptr(Bell+1), 1<<32-1, unshare); errno != 0 {
		return false
	}
	_, _, _ = syscall.Syscall(sysCloseRange, 0, uintptr(Bell-1), 0)
	return true
}

// plugAllBelow leaves only Set free below end.
func plugAllBelow(end int) (plugs []int) {
	for fd, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC); err == nil; fd, err = duplicate(plugs[0], 0) {
		plugs = append(plugs, fd)
		if fd >= end {
			break
		}
	}
	kept := plugs[:0]
	for _, fd := range plugs {
		if fd == Set || fd >= end {
			_ = syscall.Close(fd)
		} else {
			kept = append(kept, fd)
		}
	}
	return kept
}

func duplicate(fd, least int) (int, error) {
	dup, _, errno := syscall.RawSyscall(syscall.SYS_FCNTL, uintptr(fd), syscall.F_DUPFD_CLOEXEC, uintptr(least))
	if errno != 0 {
		return -1, errno
	}
	return int(dup), nil
}

func ring() {
	_, _ = syscall.Write(Bell, []byte{0: 1, 7: 1}) // not zero in either byte order
}
