package kmodshim

import (
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// QPs is what the connection manager may do to the process's queue pairs. It names each by its
// device's first address and its number.
type QPs struct{}

func findQP(device netip.Addr, qpn uint32) *QP {
	for _, d := range opened.list() {
		if q := d.find(qpn); q != nil && d.GID == verbs.GIDOf(device) {
			return q
		}
	}
	return nil
}

// Settle sends the acknowledgements that a QP holds, and reads those that have come for it. If the
// peer is leaving it waits, for up to leaveTime, for those still on their way: its goodbye is behind the last.
func (QPs) Settle(device netip.Addr, qpn uint32, peerLeaves bool) {
	if q := findQP(device, qpn); q != nil {
		q.dev.await(func() bool {
			g := q.Lock()
			defer g.Unlock()
			g.Sync()
			return !peerLeaves || q.Conn == nil || !q.Machine.Requester.InFlight()
		})
	}
}

// SetToken has a QP know its peer by a token, and says which of the two dials. It reports whether there is such a QP.
func (QPs) SetToken(device netip.Addr, qpn, peer uint32, token framing.Token, dials bool) bool {
	q := findQP(device, qpn)
	if q == nil || q.kind != reliable {
		return false
	}
	defer q.Lock().Unlock()
	if !q.Closed {
		q.transport.(*connected).session.SetNAT(session.NAT{QPN: peer, Token: token, Dials: dials})
	}
	return true
}
