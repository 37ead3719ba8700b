package udpbind

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/link"
)

// Packets are dropped beyond these many bytes in one inbox, or in all.
const maxInbox, maxQueued = 4 << 20, 64 << 20

// Link is one QP's link.Peeker, link.Sender and link.Receiver. Its descriptor is an eventfd.
type Link struct {
	socket *Socket
	qpn    uint32
	bell   int
	lost   atomic.Uint64

	// These are its caller's.
	spinning bool
	reads    uint32 // the socket's, at the last look
	offers   int    // calls of Pending since the last Receive
	sender   *sender
	flow     ibpacket.Flow

	mu        sync.Mutex
	inbox     inbox
	listening bool
	filled    atomic.Bool
}

var _ interface {
	link.Link
	link.Peeker
	link.Sender
	link.Receiver
} = (*Link)(nil)

// NewLink returns the link of a QP number that has none.
func (s *Socket) NewLink(qpn uint32) (*Link, error) {
	bell, err := fds.Open(func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK) })
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	l := &Link{socket: s, qpn: qpn, bell: bell}
	s.reading.Lock()
	defer s.reading.Unlock()
	s.links[qpn] = l
	return l, nil
}

// FD implements link.Link.
func (l *Link) FD() int { return l.bell }

// Lost returns how many packets have found its inbox full, or could not be sent.
func (l *Link) Lost() uint64 { return l.lost.Load() }

// Abort implements link.Link.
func (l *Link) Abort() {
	s := l.socket
	s.reading.Lock()
	delete(s.links, l.qpn)
	s.reading.Unlock()
	l.setSpinning(false)
	s.queued.Add(int64(-l.inbox.bytes))
	l.inbox = inbox{}
	_ = fds.Close(l.bell)
}

// Close implements link.Link.
func (l *Link) Close(rest []byte, _ time.Duration) <-chan struct{} {
	l.Send(rest)
	l.Abort()
	done := make(chan struct{})
	close(done)
	return done
}

// Pending implements link.Peeker. Only a system call can tell, and that is best made straight into the caller's buffer. So
// it says yes unless another link has just looked, and a pass over many links makes one call.
func (l *Link) Pending() bool {
	const unheeded = 8
	l.offers++
	if l.offers%unheeded == 0 { // its QP takes nothing for now, and others count on it
		l.Unread()
	}
	before := l.reads
	l.reads = l.socket.reads.Load()
	return l.reads == before || l.filled.Load()
}

// Unread looks at the socket, and reports whether the link has input.
func (l *Link) Unread() bool {
	if s := l.socket; s.reading.TryLock() {
		s.read(nil, nil)
		s.reading.Unlock()
	}
	return l.filled.Load()
}

// Discard drops the link's input, with what waits in the socket, unless that is being flooded.
func (l *Link) Discard() {
	const mostReads = 256
	s := l.socket
	s.reading.Lock()
	for range mostReads {
		if _, found := s.read(nil, nil); !found {
			break
		}
	}
	s.reading.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	s.queued.Add(int64(-l.inbox.bytes))
	l.inbox = inbox{}
	l.filled.Store(false)
}

// Room implements link.Peeker.
func (l *Link) Room() bool { return true }

// Listen implements link.Peeker.
func (l *Link) Listen(input, room bool) bool {
	l.setSpinning(false)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listening = input && !l.filled.Load()
	return room || input && !l.listening
}

// Ignore implements link.Peeker.
func (l *Link) Ignore() {
	if !l.spinning {
		l.Listen(false, false)
		l.setSpinning(true)
	}
}

func (l *Link) setSpinning(on bool) {
	switch was := l.spinning; {
	case on && !was:
		l.socket.spin(1)
	case was && !on:
		l.socket.spin(-1)
	}
	l.spinning = on
}

// Answer implements link.Peeker.
func (l *Link) Answer() {
	var count [8]byte
	_, _ = unix.Read(l.bell, count[:])
}

// Receive implements link.Receiver. It needs room for ibpacket.MaxRecord, and gives whole records.
func (l *Link) Receive(p []byte) (n int, _ unix.Errno) {
	s := l.socket
	l.offers = 0
	if !l.filled.Load() && s.reading.TryLock() {
		if !l.filled.Load() { // or else it would overtake
			n, _ = s.read(l, p)
			l.reads = s.reads.Load()
		}
		s.reading.Unlock()
	}
	if l.filled.Load() {
		n += l.take(p[n:])
	}
	if n == 0 {
		return 0, unix.EAGAIN
	}
	return n, 0
}

// Scatter implements link.Receiver.
func (l *Link) Scatter(parts [][]byte) (int, unix.Errno) { return l.Receive(parts[0]) }

// put adds a record to the inbox.
func (l *Link) put(head *ibpacket.Head, segment int, packets []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	size, left := ibpacket.HeadSize+len(packets), l.inbox.bytes
	if left+size > maxInbox || l.socket.queued.Load() > maxQueued && left > 0 {
		l.lost.Add(uint64((len(packets) + segment - 1) / segment))
		return
	}
	l.inbox.put(head, segment, packets)
	l.socket.queued.Add(int64(size))
	l.filled.Store(true)
	if l.listening {
		l.listening = false
		one := [8]byte{0: 1, 7: 1} // not zero in either byte order
		_, _ = unix.Write(l.bell, one[:])
	}
}

// take moves the records that fit to p.
func (l *Link) take(p []byte) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.inbox.take(p)
	l.socket.queued.Add(int64(-n))
	l.filled.Store(l.inbox.bytes > 0)
	return n
}
