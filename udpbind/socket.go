// Package udpbind is the link of RoCE v2: it carries package ibpacket's records as UDP datagrams, and makes and checks their ICRCs.
//
// One socket receives for all of a device's QPs, whatever their groups. Whoever polls a [Link] reads that socket, keeps
// its own packets, and leaves the rest in their links' inboxes. While nobody spins, a goroutine does so.
//
// It is no promised API, and may change in any release.
package udpbind

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// bufferSize is asked of the kernel for each socket, which grants up to net.core.rmem_max or wmem_max.
const bufferSize = 4 << 20

// Config is what a Socket is made with.
type Config struct {
	FD   int // from a port.Seat, which must outlast the Socket
	Zone int // the interface of link-local addresses
	Owns func(netip.Addr) bool
	Log  *diag.Logger
}

// Socket is a device's end of the port.
type Socket struct {
	config Config
	bad    atomic.Uint64
	queued atomic.Int64  // bytes in the inboxes
	reads  atomic.Uint32 // counts the looks at the socket

	reading sync.Mutex // guards the socket's input, and these
	links   map[uint32]*Link
	reader  reader

	mu       sync.Mutex // is taken after any other
	spinners atomic.Int32
	watch    *fds.Socket // an epoll set, which has the socket while there are no spinners
	watched  chan struct{}
	senders  map[origin]*sender
	warned   map[unix.Errno]bool
}

// Open starts reading a socket.
func Open(c Config) (*Socket, error) {
	s := &Socket{config: c, links: map[uint32]*Link{}, senders: map[origin]*sender{}, warned: map[unix.Errno]bool{}, watched: make(chan struct{})}
	err := errors.Join(unix.SetsockoptInt(c.FD, unix.SOL_SOCKET, unix.SO_RCVBUF, bufferSize), unix.SetsockoptInt(c.FD, unix.SOL_IP, unix.IP_RECVTOS, 1))
	if err != nil {
		return nil, os.NewSyscallError("setsockopt", err)
	}
	_ = unix.SetsockoptInt(c.FD, unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1) // the kernel may have no IPv6
	set, err := fds.Open(func() (int, error) { return unix.EpollCreate1(unix.EPOLL_CLOEXEC) })
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(set, true) // it cannot fail on a descriptor that is open
	s.watch = fds.NewSocket(set)
	if err := s.setWatch(unix.EPOLL_CTL_ADD); err != nil {
		_ = s.watch.Close()
		return nil, err
	}
	s.reader.init()
	go s.serve()
	return s, nil
}

func (s *Socket) setWatch(op int) error {
	return s.watch.Control(func(set int) error {
		return os.NewSyscallError("epoll_ctl", unix.EpollCtl(set, op, s.config.FD, &unix.EpollEvent{Events: unix.EPOLLIN}))
	})
}

// spin counts a link that is polled without pause, or with -1 one that no longer is. The kernel would
// otherwise wake the goroutine for each packet, at the sender's expense.
func (s *Socket) spin(change int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	switch n := s.spinners.Add(change); {
	case n == 0:
		err = s.setWatch(unix.EPOLL_CTL_ADD)
	case n == 1 && change > 0:
		err = s.setWatch(unix.EPOLL_CTL_DEL)
	}
	if err != nil {
		s.config.Log.Errorf("RoCE packets may wait until the program polls: %v", err)
	}
}

// serve reads for the links that nobody spins on.
func (s *Socket) serve() {
	defer close(s.watched)
	for again := true; again; {
		again = nil == s.watch.WhenReadable(func(int) error {
			s.reading.Lock()
			defer s.reading.Unlock()
			if _, found := s.read(nil, nil); !found || s.spinners.Load() > 0 {
				return unix.EAGAIN
			}
			return nil
		})
	}
}

// Bad returns how many packets have been dropped for their size, their ICRC or their address, or for want of such a QP.
func (s *Socket) Bad() uint64 { return s.bad.Load() }

// Close closes a Socket whose links are closed.
func (s *Socket) Close() {
	_ = s.setWatch(unix.EPOLL_CTL_DEL) // a child may have a copy of the set
	_ = s.watch.Close()
	<-s.watched
	for _, from := range s.senders {
		_ = fds.Close(from.fd)
	}
}
