// Package tcpbind is the engine's use of TCP sockets: opening and tuning them, asking
// the kernel about them, and closing them. It knows nothing of verbs.
//
// Every socket is non-blocking and adopted by package fds. TCP sockets have
// TCP_NODELAY set.
//
// It is no promised API, and may change in any release.
package tcpbind

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Dial connects to an address. If from is valid it is the source address.
// A link-local address carries its interface's index as its zone.
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort, o Options) (*fds.Socket, error) {
	fd, err := openStream(to.Addr(), o)
	if err != nil {
		return nil, err
	}
	if err := startConnect(fd, from, to); err != nil {
		_ = fds.Close(fd)
		return nil, err
	}
	s := fds.NewSocket(fd)
	stop := context.AfterFunc(ctx, func() { _ = s.Close() })
	err = s.WhenWritable(connected)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func startConnect(fd int, from netip.Addr, to netip.AddrPort) error {
	if from.IsValid() {
		// Leave the port to connect. Bind would search for one that no socket
		// uses at all, which is quadratic and runs out sooner. The first kernels
		// with MPTCP lack the option, and are merely slower.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
		if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(from, 0))); err != nil {
			return os.NewSyscallError("bind", err)
		}
	}
	if err := unix.Connect(fd, sockaddr(to)); !errors.Is(err, unix.EINPROGRESS) {
		return os.NewSyscallError("connect", err)
	}
	return nil
}

// Shortage reports whether err is this host's lack of something that a new
// connection needs, and what to do about it.
func Shortage(err error) (cure string, ok bool) {
	call, ok := errors.AsType[*os.SyscallError](err)
	switch {
	case !ok:
	case errors.Is(err, unix.EMFILE):
		return "each takes a descriptor, so raise ulimit -n", true
	case errors.Is(err, unix.ENFILE):
		return "raise fs.file-max", true
	case errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.ENOMEM):
		return "the kernel is short of memory", true
	case errors.Is(err, unix.EADDRNOTAVAIL) && call.Syscall == "connect", errors.Is(err, unix.EADDRINUSE): // from bind, the first means that the address has gone
		return "each takes a local port, so widen net.ipv4.ip_local_port_range", true
	}
	return "", false
}

// connected returns the outcome of a connect, or EAGAIN while there is none.
func connected(fd int) error {
	errno, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		return err
	}
	if errno != 0 {
		return unix.Errno(errno)
	}
	peer, err := unix.Getpeername(fd)
	if err != nil {
		return unix.EAGAIN
	}
	// Dialling a closed local port in the ephemeral range can pick that very port.
	if fds.AddrPort(peer) == LocalAddr(fd) {
		return unix.ECONNREFUSED
	}
	return nil
}

// Listen opens a listening socket, which no other live socket shares and which
// the connections of an earlier process do not block. Accepted sockets inherit
// o. The address :: takes IPv4 connections too.
func Listen(at netip.AddrPort, o Options) (*fds.Socket, error) {
	// Under SO_REUSEADDR two sockets can both bind. The kernel then lets at most
	// one of them listen, and if their calls overlap it refuses both.
	const attempts = 4
	for attempt := 1; ; attempt++ {
		fd, err := openBound(at, o)
		if err != nil {
			return nil, err
		}
		if err = unix.Listen(fd, math.MaxInt32); err == nil { // cut to net.core.somaxconn
			return fds.NewSocket(fd), nil
		}
		_ = fds.Close(fd)
		if !errors.Is(err, unix.EADDRINUSE) || attempt == attempts {
			return nil, os.NewSyscallError("listen", err)
		}
		time.Sleep(rand.N(time.Millisecond))
	}
}

func openBound(at netip.AddrPort, o Options) (int, error) {
	fd, err := openStream(at.Addr(), o)
	if err != nil {
		return -1, err
	}
	_ = setInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1) // the address of a link that is down may come back
	err = setInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err == nil && at.Addr() == netip.IPv6Unspecified() {
		err = setInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	}
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, sockaddr(at)))
	}
	if err != nil {
		_ = fds.Close(fd)
		return -1, err
	}
	return fd, nil
}

// Accept waits for a connection to a socket from Listen.
func Accept(listener *fds.Socket) (*fds.Socket, netip.AddrPort, error) {
	var (
		fd   int
		peer unix.Sockaddr
	)
	err := listener.WhenReadable(func(l int) (err error) {
		for {
			fd, err = fds.Open(func() (fd int, err error) {
				fd, peer, err = unix.Accept4(l, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
				return fd, err
			})
			if !errors.Is(err, unix.ECONNABORTED) {
				return err
			}
		}
	})
	if err != nil {
		return nil, netip.AddrPort{}, err
	}
	noDelay(fd)
	return fds.NewSocket(fd), fds.AddrPort(peer), nil
}

// LocalAddr returns the address that fd is bound to, or the zero value.
func LocalAddr(fd int) netip.AddrPort {
	sa, _ := unix.Getsockname(fd)
	return fds.AddrPort(sa)
}

// openStream returns a tuned socket. It is a plain TCP one where MPTCP is not to be had.
func openStream(addr netip.Addr, o Options) (fd int, err error) {
	// The kernel cannot pace an MPTCP socket, and a limit matters more.
	multipath := o.Multipath && o.Rate == 0
	if multipath {
		fd, err = open(addr, unix.SOCK_STREAM, unix.IPPROTO_MPTCP)
	}
	if !multipath || err != nil {
		fd, err = open(addr, unix.SOCK_STREAM, unix.IPPROTO_TCP)
	}
	if err != nil {
		return -1, err
	}
	noDelay(fd)
	if err = Tune(fd, o); err == nil && o.Marker != nil {
		err = o.Marker.Mark(fd)
	}
	if err != nil {
		_ = fds.Close(fd)
		return -1, err
	}
	return fd, nil
}

// noDelay fails only on MPTCP before Linux 5.17, where the socket still works.
func noDelay(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) }

func open(addr netip.Addr, kind, protocol int) (int, error) {
	family := unix.AF_INET6
	if addr.Unmap().Is4() {
		family = unix.AF_INET
	}
	fd, err := fds.Open(func() (int, error) { return unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol) })
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	return fd, nil
}

func setInt(fd, level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
}

func sockaddr(ap netip.AddrPort) unix.Sockaddr {
	addr := ap.Addr().Unmap()
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: int(ap.Port())}
	}
	zone, _ := strconv.ParseUint(addr.Zone(), 10, 32)
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(ap.Port()), ZoneId: uint32(zone)}
}

// PeerAddr returns the address that a socket is connected to, or the zero value.
func PeerAddr(fd int) netip.AddrPort {
	sa, _ := unix.Getpeername(fd)
	return fds.AddrPort(sa)
}
