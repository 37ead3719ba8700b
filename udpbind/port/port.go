// Package port shares RoCE's UDP port among a user's processes, with no daemon.
//
// The sockets on the port are one SO_REUSEPORT group, and a classic BPF program gives each packet to the
// socket whose index is in the top bits of its destination QP number. A [Seat] is the use of one socket.
//
// An index changes when another socket of the group closes, so none may close while any is in use. They
// are made together, as a pool, and stay in flight on a Unix socket that every holder of a seat keeps and
// hands to newcomers. If no holder answers, or no seat is free, the newcomer adds a pool of its own.
package port

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

const (
	// Number is RoCE v2's UDP port.
	Number = ibpacket.Port
	// QPs is how many QP numbers a seat has.
	QPs = 1 << (24 - indexBits)
	// IDs is how many communication IDs a seat has.
	IDs = 1 << (32 - indexBits)

	indexBits = 9
	// Indexes bounds [Seat.Index]. It leaves out the last, which has the multicast QP number.
	// The first, which has QPs 0 and 1, is never a seat either.
	Indexes = 1<<indexBits - 1
)

// How long holders have to answer. They may all be stopped.
const (
	glance   = 20 * time.Millisecond
	patience = time.Second
)

// Seat is one socket on the port, and the packets that are steered to it.
type Seat struct {
	pool  *pool
	index int
	fd    int
	name  *fds.Socket // claims the index, and hands out the pool
}

// Take returns a free seat. It waits for a second or so if every other holder is stopped.
func Take() (*Seat, error) {
	// Newcomers take turns to make a pool, so that a crowd makes one. A turn that lasts too long is passed over.
	for turn, since := 0, time.Now(); ; {
		if s, err := join(2, glance); s != nil || err != nil {
			return s, err
		}
		lock, err := fds.ListenUnix(&unix.SockaddrUnix{Name: fmt.Sprintf("@tcpverbs/roce/turn/%d", turn)})
		switch {
		case err == nil:
			defer lock.Close()
			return joinOrFound()
		case !errors.Is(err, unix.EADDRINUSE):
			return nil, err
		case time.Since(since) > 3*patience:
			turn, since = turn+1, time.Now()
		}
		time.Sleep(glance)
	}
}

func joinOrFound() (*Seat, error) {
	if s, err := join(Indexes, patience); s != nil || err != nil {
		return s, err
	}
	p, err := found()
	if err != nil {
		return nil, err
	}
	s, err := p.seat()
	if s == nil && err == nil {
		err = errFull
	}
	return s, err
}

// Probe reports what would keep this process from the port.
func Probe() error {
	s, err := Take()
	if err == nil {
		s.Close()
	}
	return err
}

// FD returns the socket, which is non-blocking and bound to the wildcard address. It has UDP_GRO,
// reports each packet's destination, and never fragments. Other options are as its last holder left them.
// It must not be connected.
func (s *Seat) FD() int { return s.fd }

// Family is AF_INET6, which serves IPv4 too, unless the kernel has no IPv6.
func (s *Seat) Family() int {
	family, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_DOMAIN) // it cannot fail on a socket
	return family
}

// Index tells the seat from the host's others.
func (s *Seat) Index() int { return s.index }

// FirstQPN is the first of the [QPs] numbers whose packets come to the seat.
func (s *Seat) FirstQPN() uint32 { return uint32(s.index) * QPs }

// FirstID is the first of the [IDs] communication IDs whose MADs come to the seat.
func (s *Seat) FirstID() uint32 { return uint32(s.index) * IDs }

// Requests returns a descriptor, for fds.Close, of the socket that gets the MADs that name no communication
// ID of this host. All holders share it, so whichever is running reads it. It must be closed before the seat.
func (s *Seat) Requests() (int, error) { return s.pool.socket(0) }

// Steer sends those MADs to this seat's Requests. Each pool has its own, so a reader calls
// Steer now and then, in case the holders of another have stopped or gone.
func (s *Seat) Steer() error { return steer(s.fd, s.pool.indexes[0]) }

// Close frees the seat. The socket outlives it, and so would its place in an epoll set.
func (s *Seat) Close() {
	_ = fds.Close(s.fd) // nothing waits to be sent
	_ = s.name.Close()
	s.pool.close()
}
