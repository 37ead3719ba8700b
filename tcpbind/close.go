package tcpbind

import (
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Abort closes a socket with a reset, dropping whatever is unsent.
func Abort(fd int) {
	ResetOnClose(fd)
	_ = fds.Close(fd)
}

// ResetOnClose makes a later close act as Abort does.
func ResetOnClose(fd int) {
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}

// closeGrace is how long the end that dialled leaves it to the other to close first.
const closeGrace = 100 * time.Millisecond

// Linger takes over fd and rest, and ends the connection in the background: it
// writes rest, half-closes, and discards input until the peer closes too. Closing
// with input unread would reset the connection and lose the last bytes sent.
//
// Whoever closes first keeps its port for a minute, in TIME_WAIT. That costs a
// listener nothing, but a dialler would run out of ports. So a dialler waits.
//
// The channel closes once the peer's kernel has acknowledged everything, or on
// failure, or at the limit. The socket is closed by the limit.
func Linger(fd int, rest []byte, limit time.Duration) (delivered <-chan struct{}) {
	first := wasAccepted(fd)
	s := fds.NewSocket(fd)
	deadline := time.Now().Add(limit)
	_ = s.SetDeadline(deadline)
	done, peerClosed := make(chan struct{}), make(chan struct{})
	go func() { // beside the write, since the peer may be lingering too
		_, _ = io.Copy(io.Discard, s)
		close(peerClosed)
	}()
	go func() {
		halfClose := func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }
		if _, err := s.Write(rest); err == nil {
			fin := uint32(0)
			if first && s.Control(halfClose) == nil {
				fin = 1
			}
			awaitAcknowledged(s, fin, deadline)
		}
		close(done)
		select {
		case <-peerClosed:
		case <-time.After(closeGrace):
			_ = s.Control(halfClose)
			<-peerClosed
		}
		_ = s.Close()
	}()
	return done
}

// wasAccepted tells by an option that only Listen sets, and that its connections inherit.
func wasAccepted(fd int) bool {
	reuse, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR)
	return reuse != 0
}

// awaitAcknowledged polls, because the kernel has no event for an empty send queue.
func awaitAcknowledged(s *fds.Socket, fin uint32, deadline time.Time) {
	const longestPause = 20 * time.Millisecond
	for pause := 100 * time.Microsecond; time.Now().Before(deadline); pause = min(2*pause, longestPause) {
		if s.Control(func(fd int) error { return sendQueueEmpty(fd, fin) }) != unix.EAGAIN { //nolint:errorlint // the bare errno
			return
		}
		time.Sleep(pause)
	}
}

// sendQueueEmpty returns EAGAIN while bytes may yet be acknowledged. A FIN counts as
// a byte, and is not waited for, since its acknowledgement is often delayed.
func sendQueueEmpty(fd int, fin uint32) error {
	queued, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if err != nil || queued <= fin {
		return err
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && info.State == unix.BPF_TCP_CLOSE && len(subflows(fd)) < 2 {
		return unix.ECONNRESET
	}
	return unix.EAGAIN
}
