package tcpbind

import (
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// SelfConnect returns a socket on a local address that is connected to itself, by
// TCP's simultaneous open: it reads what it writes. Nothing listens, so nobody
// else can reach it.
func SelfConnect(addr netip.Addr, o Options) (fd int, err error) {
	o.Multipath = false
	if fd, err = openStream(addr, o); err != nil {
		return -1, err
	}
	if err = connectToSelf(fd, addr); err != nil {
		_ = fds.Close(fd)
		return -1, err
	}
	return fd, nil
}

func connectToSelf(fd int, addr netip.Addr) error {
	if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(addr, 0))); err != nil {
		return os.NewSyscallError("bind", err)
	}
	self, err := unix.Getsockname(fd)
	if err != nil {
		return os.NewSyscallError("getsockname", err)
	}
	// Both packets are as a rule handled inside the first call.
	const limit = 2 * time.Second
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		err := unix.Connect(fd, self)
		if !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY) {
			return os.NewSyscallError("connect", err)
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 100) // the next connect tells
	}
	return os.NewSyscallError("connect", unix.ETIMEDOUT)
}
