// Package gsi carries the connection manager's messages as InfiniBand does: in MADs to QP 1, the
// general services interface, on RoCE v2. docs/rdma-cm.md describes it, and states the limits here.
//
// An exchange is the MADs of one connection, and a channel drives one. A MAD that names a
// communication ID comes straight to the seat that has that ID. A request comes to any process
// that is running, whose dispatcher passes it to the listener's.
package gsi

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

var errClosedPort = fmt.Errorf("%w: UDP port 4791 is closed; if the peer is tcpverbs, both ends need the same wire", cm.ErrNoListener)

type carrier struct {
	*cm.Shared
	*endpoint // nil while there is no listener or channel

	listeners map[*listener]struct{}
	byID      map[uint32]*channel
	byRequest map[requestKey]*channel // the passive ones
}

// requestKey names a request by its sender.
type requestKey struct {
	peer netip.Addr
	id   uint32
}

// endpoint is a carrier's sockets.
type endpoint struct {
	seat       *port.Seat
	in         *fds.Socket
	mailbox    *fds.Socket // for requests that their senders give up
	dispatcher *dispatcher
}

// New returns a carrier for one manager.
func New(s *cm.Shared) cm.Carrier {
	return &carrier{Shared: s, listeners: map[*listener]struct{}{}, byID: map[uint32]*channel{}, byRequest: map[requestKey]*channel{}}
}

func (*carrier) Scope() uint16 { return cm.ScopeRoCE }

func (*carrier) ExpectsPSN() bool { return true }

// patience is how long a peer may be silent. It may be a process that is stopped, for which no kernel
// answers. By default that makes a minute, which is about how long Linux repeats a request.
func (m *carrier) patience() time.Duration { return congestion.Factor * m.Timeout() }

// open readies the endpoint. It holds up the manager only if every process on the port is stopped.
func (m *carrier) open() (err error) {
	if m.endpoint != nil {
		return nil
	}
	e := &endpoint{}
	if e.seat, err = port.Take(); err != nil {
		return err
	}
	fd, err := fds.Duplicate(e.seat.FD())
	if err == nil {
		e.in = inbox(fd)
		e.mailbox, err = m.openMailbox(seatMailbox(e.seat.Index()))
	}
	if err == nil {
		e.dispatcher, err = startDispatcher(e.seat, m.Host, m.refused)
	}
	if err != nil {
		e.close()
		return err
	}
	m.endpoint = e
	running.Store(m, nil)
	go func() {
		for a := range arrivals(e.in, m.Host) {
			m.arrive(a)
		}
	}()
	return nil
}

func (e *endpoint) close() {
	if e.dispatcher != nil {
		e.dispatcher.stop()
	}
	for _, s := range []*fds.Socket{e.mailbox, e.in} {
		if s != nil {
			_ = s.Close() // nothing is written to it
		}
	}
	e.seat.Close()
}

func (m *carrier) closeIfUnused() {
	if m.endpoint != nil && len(m.listeners) == 0 && len(m.byID) == 0 {
		m.close()
		m.endpoint = nil
		running.Delete(m)
	}
}

func (m *carrier) send(r route, msg mad.Message) { m.dispatcher.out.send(r, msg) }

// newID returns a free communication ID, which a stranger must guess to disturb the connection.
func (m *carrier) newID() uint32 {
	for {
		if id := m.seat.FirstID() + rand.Uint32N(port.IDs); m.byID[id] == nil {
			return id
		}
	}
}

func (m *carrier) Connect(c *cm.Conn, request framing.CMMessage) cm.Channel {
	request.Source, request.Destination = plain(request.Source), plain(request.Destination)
	ch := &channel{m: m, conn: c, route: route{request.Via, request.Destination.Addr()}, named: true}
	if !ch.ours.IsValid() || ch.theirs.IsLoopback() && !ch.ours.IsLoopback() { // the program's address is no GID
		ch.ours, ch.named = request.GID, false
		if ch.theirs.IsLoopback() {
			ch.theirs = ch.ours
		}
	}
	var err error
	if ch.named || request.Destination.Addr().IsLoopback() {
		err = m.open()
	} else {
		err = fault.New(syscall.EHOSTUNREACH, "on the wire roce a connection must leave from a GID, and %v is none; use another address, or set TCPVERBS_ADDR",
			request.Source.Addr())
	}
	if err != nil {
		ch.x = &exchange{step: over}
		ch.settled(func() { c.Lose(err) })
		return ch
	}
	ch.x = dial(m.newID(), m.DeviceOf(ch.ours).GUID(), request, ch.ours, ch.theirs, m.patience())
	m.byID[ch.x.local] = ch
	ch.flush()
	return ch
}

func plain(at netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(at.Addr().Unmap().WithZone(""), at.Port())
}

// arrive takes a MAD from the seat or a mailbox. The caller must not hold the lock.
func (m *carrier) arrive(a arrival) {
	m.Lock()
	defer m.Unlock()
	ch := m.byID[a.Remote]
	if a.Remote == 0 {
		ch = m.byRequest[requestKey{a.theirs, a.Local}]
	}
	switch {
	case m.endpoint == nil:
	case a.IsRequest() && (ch == nil || ch.closed && (a.TID != ch.x.request.TID || a.Source != ch.x.request.Source)):
		m.admit(a)
	case ch != nil && ch.theirs == a.theirs:
		ch.x.receive(a.Message)
		ch.flush()
	default:
		if r, ok := stray(a.Message); ok && m.Host.Admit(a.theirs) {
			m.send(a.route, r)
		}
	}
}

// refused takes a MAD of ours that ICMP has returned. The caller must not hold the lock.
func (m *carrier) refused(a arrival) {
	m.Lock()
	defer m.Unlock()
	if ch := m.byID[a.Local]; ch != nil && ch.theirs == a.theirs {
		ch.x.closedPort(errClosedPort)
		if errors.Is(ch.x.lost, errClosedPort) && !ch.closed {
			m.Host.Log.Warnf("rdma_cm: cannot connect to %v: %v", a.theirs, errClosedPort)
		}
		ch.flush()
	}
}
