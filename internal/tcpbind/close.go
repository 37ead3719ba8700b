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

// Linger takes over fd and rest, and ends the connection in the background: it
// writes rest, half-closes, and discards input until the peer closes too. Closing
// with input unread would reset the connection and lose the last bytes sent.
//
// The channel closes once the peer's kernel has acknowledged everything, or on
// failure, or at the limit. The socket is closed by the limit.
func Linger(fd int, rest []byte, limit time.Duration) (delivered <-chan struct{}) {
	s := fds.NewSocket(fd)
	deadline := time.Now().Add(limit)
	_ = s.SetDeadline(deadline)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if _, err := s.Write(rest); err == nil {
			_ = s.Control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
			awaitAcknowledged(s, deadline)
		}
	}()
	go func() { // beside the write, since the peer may be lingering too
		_, _ = io.Copy(io.Discard, s)
		<-done
		_ = s.Close()
	}()
	return done
}

// awaitAcknowledged polls, because the kernel has no event for an empty send queue.
func awaitAcknowledged(s *fds.Socket, deadline time.Time) {
	const longestPause = 20 * time.Millisecond
	for pause := 100 * time.Microsecond; time.Now().Before(deadline); pause = min(2*pause, longestPause) {
		if s.Control(sendQueueEmpty) != unix.EAGAIN { //nolint:errorlint // the bare errno
			return
		}
		time.Sleep(pause)
	}
}

// sendQueueEmpty returns EAGAIN while bytes may yet be acknowledged.
func sendQueueEmpty(fd int) error {
	queued, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if err != nil || queued <= 1 { // the FIN counts as a byte, and its acknowledgement is often delayed
		return err
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && info.State == unix.BPF_TCP_CLOSE && len(subflows(fd)) < 2 {
		return unix.ECONNRESET
	}
	return unix.EAGAIN
}
