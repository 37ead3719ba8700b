package sockio

import (
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Interest is a set of the conditions that a Poller watches for or reports.
type Interest uint32

// The conditions. Trouble is reported whether or not it is asked for.
const (
	Readable Interest = unix.EPOLLIN
	Writable Interest = unix.EPOLLOUT
	Trouble  Interest = unix.EPOLLERR | unix.EPOLLHUP
)

// Event is a descriptor that is ready.
type Event unix.EpollEvent

// FD returns the descriptor.
func (e *Event) FD() int { return int(e.Fd) }

// Has reports whether any of the conditions holds.
func (e *Event) Has(i Interest) bool { return Interest(e.Events)&i != 0 }

// Poller is a level-triggered epoll set. It is itself readable while any of its
// descriptors is ready.
type Poller struct {
	fd int

	// These are for Wait, which has one caller.
	coarse  bool // the kernel has no epoll_pwait2
	timeout unix.Timespec
}

// NewPoller returns an empty set.
func NewPoller() (*Poller, error) {
	fd, err := fds.Open(func() (int, error) { return unix.EpollCreate1(unix.EPOLL_CLOEXEC) })
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	return &Poller{fd: fd}, nil
}

// FD returns the set's own descriptor.
func (p *Poller) FD() int { return p.fd }

// Add starts watching fd.
func (p *Poller) Add(fd int, i Interest) error {
	return os.NewSyscallError("epoll_ctl", p.control(unix.EPOLL_CTL_ADD, fd, i))
}

// Change replaces what fd is watched for.
func (p *Poller) Change(fd int, i Interest) { _ = p.control(unix.EPOLL_CTL_MOD, fd, i) }

// Remove stops watching fd. Closing it would not, while a child has a copy.
func (p *Poller) Remove(fd int) { _ = p.control(unix.EPOLL_CTL_DEL, fd, 0) }

func (p *Poller) control(op, fd int, i Interest) error {
	return unix.EpollCtl(p.fd, op, fd, &unix.EpollEvent{Events: uint32(i), Fd: int32(fd)})
}

// Ready returns the part of events that it could fill without waiting.
func (p *Poller) Ready(events []Event) []Event {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.fd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return events[:n]
}

// Wait is Ready that waits for up to d, or for ever if that is negative. It may
// return early with nothing.
func (p *Poller) Wait(events []Event, d time.Duration) []Event {
	var timeout *unix.Timespec
	if d >= 0 {
		p.timeout = unix.NsecToTimespec(int64(d))
		timeout = &p.timeout
	}
	if !p.coarse {
		n, errno := sleepingCall(unix.SYS_EPOLL_PWAIT2, uintptr(p.fd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)),
			uintptr(unsafe.Pointer(timeout)))
		switch errno {
		case 0:
			return events[:n]
		case unix.ENOSYS, unix.EPERM:
			p.coarse = true
		default:
			if errno != unix.EINTR { // the program has closed our descriptors
				time.Sleep(time.Second)
			}
			return nil
		}
	}
	_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}, timeout, nil)
	return p.Ready(events)
}

// sleepingCall is a system call that gives up its P at once. An ordinary one keeps
// it until the runtime's monitor notices, and goroutines that are ready wait
// meanwhile. The runtime keeps these two names for such use (go.dev/issue/67401).
//
//go:uintptrescapes
//go:nosplit
//go:norace
func sleepingCall(trap, a1, a2, a3, a4 uintptr) (uintptr, syscall.Errno) {
	entersyscallblock()
	n, _, errno := syscall.RawSyscall6(trap, a1, a2, a3, a4, 0, 0)
	exitsyscall()
	return n, errno
}

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// Close closes the set.
func (p *Poller) Close() { _ = fds.Close(p.fd) }
