package shmbind

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Abort implements link.Link. The other end can still read what is in the ring.
func (l *Link) Abort() {
	_ = unix.Shutdown(l.socket, unix.SHUT_RDWR) // a child may have a copy
	_ = fds.Close(l.socket)
	unmapMemory(l.memory)
}

// Close implements link.Link. Bytes are delivered once they are in the ring.
func (l *Link) Close(rest []byte, limit time.Duration) <-chan struct{} {
	done := make(chan struct{})
	l.Grew = nil
	if l.flush(&rest) == nil {
		l.Abort()
		close(done)
		return done
	}
	go func() {
		s := fds.NewSocket(l.socket)
		_ = s.SetDeadline(time.Now().Add(limit))
		discard := make([]byte, maxRecord)
		_ = s.WhenReadable(func(int) error {
			for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
				l.Answer()
				// The other end may be closing too, and waiting for room.
				if n, errno := l.Receive(discard); n == 0 && errno != unix.EAGAIN || l.flush(&rest) == nil {
					break
				}
				if !l.Listen(true, true) {
					return unix.EAGAIN
				}
			}
			return nil
		})
		_ = s.Close()
		unmapMemory(l.memory)
		close(done)
	}()
	return done
}

// flush sends the start of *rest, and returns EAGAIN if more of it can still be sent.
func (l *Link) flush(rest *[]byte) error {
	if len(*rest) == 0 {
		return nil
	}
	n, errno := l.Gather([][]byte{*rest})
	if *rest = (*rest)[n:]; len(*rest) == 0 || errno != 0 && errno != unix.EAGAIN {
		return nil
	}
	return unix.EAGAIN
}
