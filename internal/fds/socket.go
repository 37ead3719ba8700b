package fds

import (
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Socket is an adopted socket that goroutines wait on through the Go poller.
// Package net cannot serve here: it picks its own descriptor numbers.
//
// Its methods may be called concurrently. They return [net.ErrClosed] after
// Close and [os.ErrDeadlineExceeded] after a deadline.
type Socket struct {
	fd     int
	file   *os.File
	raw    syscall.RawConn
	closed atomic.Bool
}

// NewSocket takes ownership of a non-blocking socket from Adopt.
func NewSocket(fd int) *Socket {
	file := os.NewFile(uintptr(fd), "socket")
	raw, _ := file.SyscallConn() // fails only for a nil file
	return &Socket{fd: fd, file: file, raw: raw}
}

// Control calls f with the descriptor, which stays open meanwhile.
func (s *Socket) Control(f func(fd int) error) error {
	var result error
	if err := s.raw.Control(func(fd uintptr) { result = f(int(fd)) }); err != nil {
		return s.explain(err)
	}
	return result
}

// WhenReadable calls f until it returns something other than EAGAIN, waiting
// for input between calls.
func (s *Socket) WhenReadable(f func(fd int) error) error { return s.retry(s.raw.Read, f) }

// WhenWritable is like WhenReadable, but waits for room to send.
func (s *Socket) WhenWritable(f func(fd int) error) error { return s.retry(s.raw.Write, f) }

func (s *Socket) retry(wait func(func(uintptr) bool) error, f func(fd int) error) error {
	var result error
	err := wait(func(fd uintptr) bool {
		result = f(int(fd))
		return result != unix.EAGAIN //nolint:errorlint // f returns the bare errno
	})
	if err != nil {
		return s.explain(err)
	}
	return result
}

func (s *Socket) explain(err error) error {
	if s.closed.Load() {
		return net.ErrClosed
	}
	return err
}

// Read implements [io.Reader] for a stream socket.
func (s *Socket) Read(p []byte) (n int, err error) {
	if len(p) == 0 {
		return 0, nil
	}
	err = s.WhenReadable(func(fd int) (err error) {
		n, err = unix.Read(fd, p)
		return err
	})
	switch {
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// Write implements [io.Writer] for a stream socket. It never raises SIGPIPE,
// whose handler belongs to the program.
func (s *Socket) Write(p []byte) (n int, err error) {
	err = s.WhenWritable(func(fd int) error {
		for n < len(p) {
			sent, err := unix.SendmsgN(fd, p[n:], nil, nil, unix.MSG_NOSIGNAL)
			if err != nil {
				return err
			}
			n += sent
		}
		return nil
	})
	return n, err
}

// SetDeadline is as for [net.Conn].
func (s *Socket) SetDeadline(t time.Time) error { return s.file.SetDeadline(t) }

// SetReadDeadline is as for [net.Conn].
func (s *Socket) SetReadDeadline(t time.Time) error { return s.file.SetReadDeadline(t) }

// SetWriteDeadline is as for [net.Conn].
func (s *Socket) SetWriteDeadline(t time.Time) error { return s.file.SetWriteDeadline(t) }

// Close closes the socket and wakes its waiters.
func (s *Socket) Close() error {
	if s.closed.Swap(true) {
		return net.ErrClosed
	}
	enter()
	defer leave()
	mark(s.fd, 0)
	return s.file.Close()
}

// Detach takes the socket off the Go poller and returns an adopted descriptor
// for it. The poller forgets only what it closes, so this needs one free
// descriptor. Whether or not it succeeds, s is closed.
func (s *Socket) Detach() (int, error) {
	dup := -1
	err := s.Control(func(fd int) (err error) {
		dup, err = Duplicate(fd)
		return err
	})
	_ = s.Close()
	return dup, err
}

// AddrPort gives an address in the form that GIDs are compared in: unmapped, with no zone.
func AddrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
