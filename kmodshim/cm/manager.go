// Package cm is the connection manager: it gives queue pairs addresses and
// ports to meet at, as Linux's rdma_cm does.
//
// It never touches a QP. It raises events and says which attributes a QP should
// have; librdmacm, or package provider, does the rest. Nor does it send a packet:
// a [Carrier] takes its messages to the peer.
//
// An [ID] is the program's handle. A [Conn] drives the machine of one connection,
// and may outlive its ID to say goodbye.
package cm

import (
	"math/rand/v2"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/ports"
)

// QPs is the process's queue pairs, each named by its device's first address and its number.
type QPs interface {
	// Settle comes before a connection's end is announced, to the peer or to the program. It should send the
	// QP's held acknowledgements and take in those that have come or, if the peer is leaving, are on their way.
	Settle(device netip.Addr, qpn uint32, peerLeaves bool)
	// SetToken has the QP know its peer by a token, and reports whether there is such a QP.
	SetToken(device netip.Addr, qpn, peer uint32, token framing.Token, dials bool) bool
}

// Manager serves some devices. It holds nothing open on its own account: sockets
// and goroutines end with the IDs that need them.
type Manager struct {
	*Shared
	carrier Carrier
	qps     QPs
	ports   *ports.Book
	placed  map[*ID]struct{} // those at one address, while the host has it
}

// New returns a manager, whose carrier has the same Shared.
func New(s *Shared, carrier Carrier, qps QPs) *Manager {
	return &Manager{Shared: s, carrier: carrier, qps: qps, ports: ports.NewBook(carrier.Scope()), placed: map[*ID]struct{}{}}
}

// NewID returns an unbound ID in a port space.
func (m *Manager) NewID(space framing.CMSpace, handle Handler) *ID {
	return &ID{m: m, dev: m.Host, space: space, handle: handle, psn: rand.Uint32N(1 << 24), ackTimeout: defaultAckTimeout}
}
