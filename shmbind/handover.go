package shmbind

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// This file gets the memory from the end that dials to the end that answers. The dialler's
// greeting has a ticket, and whoever shows that at the dialler's Unix socket is given the memory.

var (
	// ErrNotGiven means that the dialler has given up, is short of memory, or is in another network namespace.
	ErrNotGiven = errors.New("the peer gave no memory")

	errOtherUser = errors.New("the peer belongs to another user")
)

type secret = [16]byte

// address is abstract, so it leaves no file, and only its own network namespace can reach it.
func address(name secret) unix.Sockaddr {
	return &unix.SockaddrUnix{Name: "@tcpverbs/link/" + hex.EncodeToString(name[:])}
}

func openSocket(kind int) (int, error) {
	fd, err := fds.Open(func() (int, error) { return unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0) })
	return fd, os.NewSyscallError("socket", err)
}

// checkPeer requires the other end of a socket to be of our user.
func checkPeer(fd int) error {
	if !fds.SameUser(fd) {
		return errOtherUser
	}
	return nil
}

// Desk hands out a device's memory. The zero value is ready, and listens from its first offer on.
type Desk struct {
	mu       sync.Mutex
	name     secret
	listener *fds.Socket
	offers   map[secret]*Offer // by their claims
	closed   bool
}

// Offer is a ticket that has not been used.
type Offer struct {
	Ticket framing.Ticket
	desk   *Desk
	link   *Link // guarded by desk.mu, like err
	err    error
}

// Offer returns a new offer, which the caller ends with Take.
func (d *Desk) Offer() (*Offer, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, os.ErrClosed
	}
	if d.listener == nil {
		if err := d.listen(); err != nil {
			return nil, err
		}
	}
	o := &Offer{desk: d, Ticket: framing.Ticket{Name: d.name}}
	_, _ = rand.Read(o.Ticket.Claim[:]) // never fails
	_, _ = rand.Read(o.Ticket.Proof[:])
	d.offers[o.Ticket.Claim] = o
	return o, nil
}

// Take ends the offer. It returns the link if the peer has been given the memory, and the
// error if it asked in vain.
func (o *Offer) Take() (*Link, error) {
	o.desk.mu.Lock()
	defer o.desk.mu.Unlock()
	delete(o.desk.offers, o.Ticket.Claim)
	return o.link, o.err
}

// Close stops listening.
func (d *Desk) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if d.listener != nil {
		_ = d.listener.Close()
	}
}

func (d *Desk) listen() error {
	_, _ = rand.Read(d.name[:])
	listener, err := fds.ListenUnix(address(d.name))
	if err == nil {
		d.listener, d.offers = listener, map[secret]*Offer{}
		go listener.ServeUnix(d.serve)
	}
	return err
}

// claimTime is how long a caller has to show its ticket.
const claimTime = 10 * time.Second

func (d *Desk) serve(fd int) {
	err := checkPeer(fd)
	s := fds.NewSocket(fd)
	defer s.Close()
	var claim secret
	if err == nil {
		_ = s.SetDeadline(time.Now().Add(claimTime))
		_, err = io.ReadFull(s, claim[:])
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if o := d.offers[claim]; err == nil && o != nil {
		delete(d.offers, claim)
		o.link, o.err = give(s, o.Ticket.Proof)
	}
}

func give(s *fds.Socket, proof secret) (*Link, error) {
	socket, err := s.Detach()
	if err != nil {
		return nil, err
	}
	memory, file, err := newMemory()
	if err != nil {
		_ = fds.Close(socket)
		return nil, err
	}
	defer fds.Close(file)
	l := newLink(memory, 0, 1, socket)
	if err := unix.Sendmsg(socket, proof[:], unix.UnixRights(file), nil, unix.MSG_NOSIGNAL); err != nil {
		l.Abort()
		return nil, os.NewSyscallError("sendmsg", err)
	}
	return l, nil
}

// Claim fetches the memory that a dialler has offered. It waits for that end up to limit.
func Claim(ticket *framing.Ticket, limit time.Duration) (*Link, error) {
	fd, err := openSocket(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	if err = unix.Connect(fd, address(ticket.Name)); errors.Is(err, unix.ECONNREFUSED) {
		err = ErrNotGiven
	} else if err == nil {
		err = checkPeer(fd)
	}
	if err != nil {
		_ = fds.Close(fd)
		return nil, err
	}
	s := fds.NewSocket(fd)
	defer s.Close()
	_ = s.SetDeadline(time.Now().Add(limit))
	var memory []byte
	if _, err = s.Write(ticket.Claim[:]); err == nil {
		err = s.WhenReadable(func(fd int) (err error) {
			memory, err = receiveMemory(fd, ticket.Proof)
			return err
		})
	}
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return nil, ErrNotGiven
	} else if err != nil {
		return nil, fmt.Errorf("fetching shared memory: %w", err)
	}
	if fd, err = s.Detach(); err != nil {
		unmapMemory(memory)
		return nil, err
	}
	return newLink(memory, 1, 0, fd), nil
}

func receiveMemory(socket int, proof secret) ([]byte, error) {
	var shown secret
	file, err := fds.Open(func() (int, error) {
		control := make([]byte, unix.CmsgLen(4)) // the kernel closes descriptors that do not fit
		_, n, _, _, err := unix.Recvmsg(socket, shown[:], control, unix.MSG_CMSG_CLOEXEC)
		if err != nil {
			return -1, err
		}
		if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
			if files, _ := unix.ParseUnixRights(&messages[0]); len(files) == 1 {
				return files[0], nil
			}
		}
		return -1, ErrNotGiven
	})
	if err != nil {
		return nil, err
	}
	defer fds.Close(file)
	if subtle.ConstantTimeCompare(shown[:], proof[:]) == 0 {
		return nil, ErrNotGiven
	}
	return mapMemory(file)
}

// Loop returns a link that receives what it sends.
func Loop() (*Link, error) {
	socket, err := openSocket(unix.SOCK_DGRAM)
	if err != nil {
		return nil, err
	}
	var name secret
	_, _ = rand.Read(name[:])
	var memory []byte
	if err = errors.Join(unix.Bind(socket, address(name)), unix.Connect(socket, address(name))); err == nil {
		var file int
		if memory, file, err = newMemory(); err == nil {
			_ = fds.Close(file)
			return newLink(memory, 0, 0, socket), nil
		}
	}
	_ = fds.Close(socket)
	return nil, err
}
