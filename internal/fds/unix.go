package fds

import (
	"errors"
	"math"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// ListenUnix opens a listening Unix socket.
func ListenUnix(at unix.Sockaddr) (*Socket, error) {
	fd, err := Open(func() (int, error) {
		return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	})
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err = unix.Bind(fd, at); err == nil {
		err = unix.Listen(fd, math.MaxInt32) // cut to net.core.somaxconn
	}
	if err != nil {
		_ = Close(fd)
		return nil, os.NewSyscallError("listen", err)
	}
	return NewSocket(fd), nil
}

// ServeUnix gives each connection to handle, on a goroutine of its own, until s is closed.
func (s *Socket) ServeUnix(handle func(fd int)) {
	const pause = 100 * time.Millisecond // while descriptors or memory are short
	for {
		var fd int
		err := s.WhenReadable(func(listener int) (err error) {
			fd, err = Open(func() (int, error) {
				fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
				return fd, err
			})
			return err
		})
		switch {
		case errors.Is(err, net.ErrClosed), errors.Is(err, unix.EBADF), errors.Is(err, unix.ENOTSOCK):
			return // by us, or by a program that closes descriptors behind libc's back
		case err != nil:
			time.Sleep(pause)
		default:
			go handle(fd)
		}
	}
}
