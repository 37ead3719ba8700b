// Package stream carries the connection manager's messages on TCP, one stream to a connection.
// docs/rdma-cm.md describes it, and states the limits here.
//
// An acceptor is a TCP listener, and a dialler finds one. A session is a connection's
// messages, which go over whichever socket it has at the time.
package stream

import (
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

const (
	// maxPayload bounds a frame, with room for messages to grow.
	maxPayload = 1024
	// listenGrace is how long a closed port is tried again: qperf announces its
	// port before it listens.
	listenGrace = 200 * time.Millisecond
	// headStart is how long a process has to answer before the dialler looks at
	// other ports too, so that a stopped one hides nobody.
	headStart = time.Second
	// crowdedFactor multiplies the timeout while a backlog may be full, or this
	// host is short of something. By default that makes a minute, which is about
	// how long Linux repeats a request.
	crowdedFactor = 6
	// eagerProbes is the pace of keepalives while an answer is awaited: the
	// kernel's quickest. Single bytes go before them, at pauses that double.
	eagerProbes         = time.Second
	firstByte, lastByte = 100 * time.Millisecond, 400 * time.Millisecond
	// writeLimit is how long a socket may lack room before it is replaced.
	writeLimit = time.Second
	// hangUpGrace is how long the passive end waits for a new stream after the
	// old one was closed, not reset. That nearly always means that the peer's
	// process has ended, but a relay may do it too.
	hangUpGrace = 250 * time.Millisecond
)

type carrier struct {
	*cm.Shared
	acceptors map[netip.AddrPort]*acceptor
}

// New returns a carrier for one manager.
func New(s *cm.Shared) cm.Carrier { return &carrier{s, map[netip.AddrPort]*acceptor{}} }

// Scope gives each range of TCP ports its own rdma_cm ports.
func (m *carrier) Scope() uint16 { return m.Host.CMPorts().First }

func (*carrier) ExpectsPSN() bool { return false }

// idleProbes is the pace of keepalives on a stream where nothing is awaited.
func (m *carrier) idleProbes() time.Duration { return max(m.Timeout()/3, eagerProbes) }

// maxCandidates is how many TCP ports a CM port may be found at.
const maxCandidates = 16

// candidates returns the TCP ports of a CM port, in the order in which both a
// listener and a dialler try them. They are spread over the range, so that
// neighbouring CM ports do not crowd each other out.
func candidates(r settings.PortRange, space framing.CMSpace, port uint16) []uint16 {
	size := r.Len()
	step := max(1, (size-1)/maxCandidates)
	ports := make([]uint16, min(size, maxCandidates))
	for i := range ports {
		ports[i] = r.First + uint16((int(port)+int(space)+i*step)%size)
	}
	return ports
}

func (m *carrier) Listen(l *cm.Listener) (stop func(), err error) {
	addr := l.Addr.Addr().Unmap()
	wildcard := addr.WithZone("").IsUnspecified()
	switch {
	case !wildcard:
	case m.LoopbackOnly():
		addr = m.Host.Addr // no other host could reach our QPs, so none is let in
	case !l.AFOnly:
		addr = netip.IPv6Unspecified()
	}
	ports := candidates(m.Host.CMPorts(), l.Space, l.Addr.Port())
	for _, port := range ports {
		d, err := m.openAcceptor(netip.AddrPortFrom(addr, port))
		if errors.Is(err, syscall.EAFNOSUPPORT) && wildcard {
			d, err = m.openAcceptor(netip.AddrPortFrom(netip.IPv4Unspecified(), port)) // the kernel has no IPv6
		}
		if err == nil {
			m.Host.Log.Infof("rdma_cm: listening on %v, at TCP port %d", l.Addr, port)
			return d.add(l), nil
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			return nil, err
		}
	}
	return nil, fault.New(syscall.EADDRINUSE, "rdma_cm port %d needs one of the TCP ports %v, and all are in use; widen TCPVERBS_PORTS", l.Addr.Port(), ports)
}
