package gsi

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

// steerEvery bounds how long requests go to sockets that only stopped processes hold.
const steerEvery = time.Second

// A mailbox is an abstract Unix socket. Each connection to it brings one MAD, after its route. The
// kernel queues those while the process is stopped, and frees the name when it ends.

// The states of a listener, in the order in which its mailboxes are tried.
const (
	listening = "listening"
	finishing = "finishing"
)

func serviceMailbox(service uint64, addr netip.Addr, state string) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@tcpverbs/roce/%s/%x/%v", state, service, addr)}
}

func seatMailbox(index int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@tcpverbs/roce/manager/%d", index)}
}

// post reports whether a process of our user has the mailbox, even if that is full.
func post(to *unix.SockaddrUnix, a arrival) bool {
	conn, err := fds.DialUnix(to)
	if err != nil {
		return !errors.Is(err, unix.ECONNREFUSED)
	}
	defer fds.Close(conn)
	if !fds.SameUser(conn) {
		return false
	}
	ours, theirs := a.ours.As16(), a.theirs.As16()
	_ = unix.Sendto(conn, a.Append(append(ours[:], theirs[:]...)), unix.MSG_NOSIGNAL, nil) // if it is lost, it comes again
	return true
}

func (m *carrier) openMailbox(name *unix.SockaddrUnix) (*fds.Socket, error) {
	box, err := fds.ListenUnix(name)
	if err != nil {
		return nil, err
	}
	go box.ServeUnix(func(fd int) {
		conn := fds.NewSocket(fd)
		defer conn.Close()
		if !fds.SameUser(fd) {
			return
		}
		var p [32 + mad.Size]byte
		if _, err := io.ReadFull(conn, p[:]); err != nil {
			return
		}
		if msg, err := mad.Parse(p[32:]); err == nil {
			m.arrive(arrival{route{netip.AddrFrom16([16]byte(p[:])).Unmap(), netip.AddrFrom16([16]byte(p[16:])).Unmap()}, msg})
		}
	})
	return box, nil
}

// dispatcher is one of the readers of the host's requests.
type dispatcher struct {
	host *host.Host
	in   *fds.Socket
	out  *sender
	stop func() // after which the seat may close
}

// Answer has a process with a seat take its share of the host's requests until stop, which must come before
// the seat's Close. So a request for a port with no listener is rejected even where nothing uses rdma_cm.
func Answer(seat *port.Seat, h *host.Host) (stop func(), err error) {
	d, err := startDispatcher(seat, h, func(arrival) {})
	if err != nil {
		return nil, err
	}
	return d.stop, nil
}

func startDispatcher(seat *port.Seat, h *host.Host, refused func(arrival)) (*dispatcher, error) {
	fd, err := seat.Requests()
	if err != nil {
		return nil, err
	}
	d := &dispatcher{host: h, in: inbox(fd)}
	if d.out, err = newSender(h); err != nil {
		_ = d.in.Close()
		return nil, err
	}
	ticker, stopped := time.NewTicker(steerEvery), make(chan struct{})
	d.stop = func() {
		stopped <- struct{}{}
		ticker.Stop()
		_, _ = d.in.Close(), d.out.Close() // what was sent has left
	}
	_ = seat.Steer() // it is tried again
	go func() {
		for {
			select {
			case <-ticker.C:
				_ = seat.Steer()
			case <-stopped:
				return
			}
		}
	}()
	go func() {
		for a := range arrivals(d.in, h) {
			d.dispatch(a)
		}
	}()
	go func() {
		for a := range d.out.refusals {
			refused(a)
		}
	}()
	return d, nil
}

// dispatch leaves it to a listener to say whom it lets in.
func (d *dispatcher) dispatch(a arrival) {
	if a.IsRequest() && a.Source.IsValid() {
		wildcard := netip.IPv6Unspecified()
		if a.Destination.Is4() {
			wildcard = netip.IPv4Unspecified()
		}
		for _, state := range []string{listening, finishing} {
			if post(serviceMailbox(a.Service, a.Destination, state), a) || post(serviceMailbox(a.Service, wildcard, state), a) {
				return
			}
		}
	}
	switch {
	case !d.host.Admit(a.theirs):
		dropped.Add(1)
	case a.IsRequest():
		d.out.send(a.route, refusal(a.Message, mad.ReasonNoService))
	case a.Kind == mad.REJ && a.Reason == mad.ReasonTimeout: // it does not say which listener had the request
		for index := range port.Indexes {
			post(seatMailbox(index), a)
		}
	}
}
