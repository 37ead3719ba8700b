package tcpbind

import (
	"time"

	"golang.org/x/sys/unix"
)

// Link carries a byte stream each way between two QPs. None of its methods blocks.
type Link interface {
	// FD returns the descriptor to wait on.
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

// Gatherer is a Link that is no Socket, and so sends many parts itself. None of them is empty.
type Gatherer interface {
	Gather(parts [][]byte, lend bool) (int, unix.Errno)
}

// Scatterer is the same for receiving. A Link that embeds a Socket need not be one.
type Scatterer interface {
	Scatter(parts [][]byte) (int, unix.Errno)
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
