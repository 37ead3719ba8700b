// Package cm is the connection manager: it gives queue pairs addresses and
// ports to meet at, as Linux's rdma_cm does, over TCP streams of its own.
//
// It never touches a QP. It raises events and says which attributes a QP should
// have; librdmacm, or package provider, does the rest. docs/rdma-cm.md describes
// the messages and how a port is found.
//
// An [ID] is the program's handle. A session drives the machine of one
// connection over whichever stream it has at the time, and may outlive its ID
// to say goodbye. An acceptor is a TCP listener, and a claim is the ownership of a
// port among the processes of a host.
package cm

import (
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/host"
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
	devices []*host.Host
	host    *host.Host // the first, for what they have in common
	qps     QPs

	mu        sync.Mutex // guards every ID, session and acceptor; dropped by unlock
	acceptors map[netip.AddrPort]*acceptor
	ports     *portBook
	placed    map[*ID]struct{} // those at one address, while the host has it
	io        []func()         // for whoever holds mu to run once it has let go
}

// New returns a manager for one device or more.
func New(devices []*host.Host, qps QPs) *Manager {
	return &Manager{
		devices: devices, host: devices[0], qps: qps,
		acceptors: map[netip.AddrPort]*acceptor{}, ports: newPortBook(devices[0]), placed: map[*ID]struct{}{},
	}
}

// afterUnlock puts off f, which may block, until the caller drops the lock.
func (m *Manager) afterUnlock(f func()) { m.io = append(m.io, f) }

func (m *Manager) unlock() {
	io := m.io
	m.io = nil
	m.mu.Unlock()
	for _, f := range io {
		f()
	}
}

// NewID returns an unbound ID in a port space.
func (m *Manager) NewID(space framing.CMSpace, handle Handler) *ID {
	return &ID{m: m, dev: m.host, space: space, handle: handle, psn: rand.Uint32N(1 << 24), ackTimeout: defaultAckTimeout}
}

// patience is how long a peer's library, as against its program, may take.
func (m *Manager) patience() time.Duration { return max(m.host.Settings.Timeout, time.Second) }

// idleProbes is the pace of keepalives on a stream where nothing is awaited.
func (m *Manager) idleProbes() time.Duration { return max(m.patience()/3, eagerProbes) }
