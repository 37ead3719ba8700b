package port

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

var errNoAnswer = errors.New("the holder of RoCE's sockets did not hand them over")

func seatName(index int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@tcpverbs/roce/seat/%d", index)}
}

// handOver gives the pool to a newcomer of our own user.
func (p *pool) handOver(conn int) {
	defer fds.Close(conn)
	if fds.SameUser(conn) {
		_ = p.queue.Control(func(queue int) error { // if it fails, the newcomer asks another
			return unix.Sendmsg(conn, []byte{0}, unix.UnixRights(queue), nil, unix.MSG_NOSIGNAL)
		})
	}
}

// holders yields a connection to each holder of a seat, in random order. The kernel makes it even if the holder is stopped.
func holders(yield func(conn int) bool) {
	for _, index := range rand.Perm(Indexes) {
		if conn, err := fds.DialUnix(seatName(index)); err == nil && !yield(conn) {
			return
		}
	}
}

// join asks up to so many holders for their pools, and returns a seat if one that answers in time has any.
func join(most int, limit time.Duration) (*Seat, error) {
	var asked []unix.PollFd
	defer func() {
		for _, w := range asked {
			_ = fds.Close(int(w.Fd))
		}
	}()
	for conn := range holders {
		if !fds.SameUser(conn) {
			_ = fds.Close(conn)
			continue
		}
		asked = append(asked, unix.PollFd{Fd: int32(conn), Events: unix.POLLIN})
		if len(asked) == most {
			break
		}
	}
	for end := deadline(limit); len(asked) > 0 && end.await(asked); {
		i := slices.IndexFunc(asked, func(w unix.PollFd) bool { return w.Revents != 0 })
		conn := int(asked[i].Fd)
		asked = slices.Delete(asked, i, i+1)
		s, err := seatFrom(conn)
		_ = fds.Close(conn)
		if s != nil || err != nil && !errors.Is(err, errNoAnswer) {
			return s, err
		}
	}
	return nil, nil
}

func seatFrom(conn int) (*Seat, error) {
	queue, err := receiveRight(conn, 0, 0)
	if err != nil {
		return nil, err
	}
	p, err := openPool(queue)
	if err != nil {
		return nil, err
	}
	return p.seat()
}

// rival says who has the port, as far as can be seen.
func rival() string {
	for conn := range holders {
		peer, err := unix.GetsockoptUcred(conn, unix.SOL_SOCKET, unix.SO_PEERCRED)
		ours := fds.SameUser(conn)
		_ = fds.Close(conn)
		if err == nil && !ours {
			return fmt.Sprintf("another user (uid %d, process %d)", peer.Uid, peer.Pid)
		}
	}
	var rxe error
	fds.Briefly(func() { _, rxe = os.Stat("/sys/module/rdma_rxe") })
	if rxe == nil {
		return "the kernel's Soft-RoCE (the module rdma_rxe)"
	}
	return "another program or a kernel device"
}

type timeLimit struct{ end time.Time }

func deadline(after time.Duration) timeLimit { return timeLimit{time.Now().Add(after)} }

// await reports whether a descriptor became ready in time.
func (l timeLimit) await(waits []unix.PollFd) bool {
	for {
		left := time.Until(l.end)
		if left <= 0 {
			return false
		}
		if n, err := unix.Poll(waits, int(left.Milliseconds())+1); !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}
