package tcpbind

import (
	"time"

	"golang.org/x/sys/unix"
)

// Link carries a byte stream each way between two QPs. None of its methods blocks.
type Link interface {
	// FD returns a descriptor that polls as readable when Receive has something to say, and as writable when Send has room.
	FD() int
	// Send takes the start of p, which is not empty. With no room it fails with EAGAIN.
	Send(p []byte) (int, unix.Errno)
	// Receive fills the start of p, which is not empty. It returns 0 at the end of the stream, and EAGAIN for nothing yet.
	Receive(p []byte) (int, unix.Errno)
	// Abort closes the link, and drops whatever is unsent.
	Abort()
	// Close sends rest and closes the link, in the background. The channel closes on delivery, on failure or at the limit.
	Close(rest []byte, limit time.Duration) <-chan struct{}
}

// Socket is a connected TCP socket, as a Link. A Batch drives these through io_uring.
type Socket int

// FD returns the socket's descriptor.
func (s Socket) FD() int { return int(s) }

// Send is one plain send.
func (s Socket) Send(p []byte) (int, unix.Errno) {
	return plainCall(unix.SYS_SENDTO, int(s), p, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// Receive is one plain receive.
func (s Socket) Receive(p []byte) (int, unix.Errno) {
	return plainCall(unix.SYS_RECVFROM, int(s), p, unix.MSG_DONTWAIT)
}

// Abort closes the socket with a reset.
func (s Socket) Abort() { Abort(int(s)) }

// Close is Linger.
func (s Socket) Close(rest []byte, limit time.Duration) <-chan struct{} {
	return Linger(int(s), rest, limit)
}

// inTurn moves one part after another until one falls short. It returns a count, or an errno negated.
func inTurn(move func([]byte) (int, unix.Errno), parts [][]byte) (total int32) {
	for _, p := range parts {
		n, errno := move(p)
		if total += int32(n); total == 0 {
			return -int32(errno)
		} else if n < len(p) {
			break
		}
	}
	return total
}
