package cm

import (
	"fmt"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/ports"
)

// This file decides which device serves an ID, and between which GIDs a connection's QPs talk.

// Ends is the GIDs of a connection's QPs.
type Ends struct {
	Ours, Theirs netip.Addr
	// Named says that they are the addresses that the programs know. Otherwise each is its device's first.
	Named bool
	Token framing.Token // where an address is translated, this stands for the dialler
}

// checkReach refuses a connection whose QPs could never exchange a byte.
func (m *Manager) checkReach(e Ends, peer netip.Addr) error {
	gid, device := e.Theirs, e.Ours
	if _, ok := m.DeviceOf(device).GIDIndex(device); !ok && e.Named {
		return fmt.Errorf("its address is translated, and it arrives at %v, which is not the device's; set TCPVERBS_ADDR", device)
	}
	if gid.Is4() != device.Is4() || (gid.IsLoopback() || device.IsLoopback()) && !m.Host.IsLocal(peer) {
		return fmt.Errorf("its device is at %v and ours at %v, which cannot reach each other; set TCPVERBS_ADDR", gid, device)
	}
	return nil
}

// suggestOtherWire explains a closed port of this host that is open on the other wire.
func (id *ID) suggestOtherWire() {
	h, to := id.m.Host, netip.AddrPortFrom(plain(id.remote.Addr()), id.remote.Port())
	other := uint16(ScopeRoCE)
	if id.m.carrier.Scope() == ScopeRoCE {
		other = h.CMPorts().First
	}
	if h.IsLocal(to.Addr()) && ports.InUse(other, id.space, to) {
		h.Log.Warnf("rdma_cm: the program at %v is on another wire; give both ends the same TCPVERBS_WIRE", to)
	}
}

// sign adds to a Request or a Reply what the peer needs for its ends.
func (id *ID) sign(msg *framing.CMMessage) {
	msg.GID, msg.Routed = id.dev.Addr, true
	if msg.Type == framing.CMRequest {
		if _, ok := id.dev.GIDIndex(plain(id.local.Addr())); ok {
			msg.Via = plain(id.local.Addr())
		}
	} else if e := id.conn.ends; e.Named {
		msg.Via, msg.Token = e.Ours, e.Token
	}
}

// ends returns the connection's, or until the peer has been heard from a good guess.
func (id *ID) ends() Ends {
	c, local, remote := id.conn, plain(id.local.Addr()), plain(id.remote.Addr())
	switch {
	case c != nil && !c.dialled():
		return c.ends
	case c != nil && c.theirs.Type != 0 && !c.theirs.Via.IsValid():
		return Ends{Ours: id.dev.Addr, Theirs: c.theirs.GID}
	case c != nil && c.theirs.Type != 0:
		return Ends{Ours: local, Theirs: remote, Named: true, Token: c.theirs.Token}
	case remote.IsLoopback() && (!remote.Is4() || !id.dev.Addr.IsLoopback() || !id.dev.Addr.Is4()):
		remote = id.dev.Addr
	}
	return Ends{Ours: local, Theirs: remote}
}

// passToken tells the ID's QP, once both are known, that an address on the way to its peer is translated.
func (id *ID) passToken(ours, theirs uint32) {
	if e := id.ends(); e.Token != (framing.Token{}) && id.space == framing.CMSpaceTCP {
		gid, dials, remote := id.dev.Addr, id.conn.dialled(), id.remote
		id.m.AfterUnlock(func() {
			if !id.m.qps.SetToken(gid, ours, theirs, e.Token, dials) {
				id.m.Host.Log.Warnf("rdma_cm: an address on the way to %v is translated, which only the RC queue pair named in the "+
					"connection can pass; this program names none, so use host networking", remote)
			}
		})
	}
}

// AddressesChanged raises AddrChange for each ID whose address the host has lost.
func (m *Manager) AddressesChanged() {
	m.Lock()
	defer m.Unlock()
	for id := range m.placed {
		if !id.dev.IsLocal(id.local.Addr()) {
			delete(m.placed, id)
			id.raise(Event{Type: AddrChange})
		}
	}
}

// place gives the ID its local address, and the device of that.
func (id *ID) place(local netip.AddrPort) {
	id.local, id.dev = local, id.m.DeviceOf(local.Addr())
	if !isWildcard(local.Addr()) {
		id.m.placed[id] = struct{}{}
	}
}
