package perf

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// requestSize is what the baseline sends to ask for a read or an atomic.
const requestSize = 16

// bareEnd is a runner on the control connection itself: one system call for each
// message, on one connection whatever the number of QPs.
type bareEnd struct {
	spec    *Spec
	control control
	client  bool
	buf     []byte
}

func (*bareEnd) place() *place        { return new(place) }
func (*bareEnd) connect(*place) error { return nil }
func (*bareEnd) close()               {}

func (b *bareEnd) run(ctx context.Context, n int, sample func(time.Duration)) error {
	size := b.spec.Size
	return b.control.raw(func(fd int) error {
		// turn moves ask bytes from the client, and then reply bytes back.
		turn := func(ask, reply int) error {
			if b.client {
				return errors.Join(b.move(ctx, fd, ask, 0), b.move(ctx, fd, 0, reply))
			}
			return errors.Join(b.move(ctx, fd, 0, ask), b.move(ctx, fd, reply, 0))
		}
		total := n * b.spec.QPs * size
		switch {
		case b.spec.pingPong():
			return timed(n, 2, sample, func() error { return turn(size, size) })
		case !b.spec.Streams():
			return timed(n, 1, sample, func() error { return turn(requestSize, size) })
		case b.spec.Both:
			return errors.Join(b.move(ctx, fd, total, total), turn(0, 1))
		}
		return turn(total, 1) // the clock stops when all has arrived, as it does for RC
	})
}

// move sends and receives that many bytes at once, a message at a time.
func (b *bareEnd) move(ctx context.Context, fd, send, receive int) error {
	half := len(b.buf) / 2
	for send > 0 || receive > 0 {
		var waitFor int16
		moved := 0
		if send > 0 {
			n, err := unix.Write(fd, b.buf[:min(send, half)])
			if err != nil && !errors.Is(err, unix.EAGAIN) {
				return os.NewSyscallError("write", err)
			}
			send, moved, waitFor = send-max(n, 0), max(n, 0), unix.POLLOUT
		}
		if receive > 0 {
			n, err := unix.Read(fd, b.buf[half:][:min(receive, half)])
			if n == 0 || err != nil && !errors.Is(err, unix.EAGAIN) {
				return errPeerGone
			}
			receive, moved, waitFor = receive-max(n, 0), moved+max(n, 0), waitFor|unix.POLLIN
		}
		switch {
		case moved > 0:
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case b.spec.Events:
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: waitFor}}, 100)
		}
	}
	return nil
}

func (*bareEnd) link() verbs.Link { return verbs.LinkTCP }
