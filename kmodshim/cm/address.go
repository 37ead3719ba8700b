package cm

import (
	"crypto/rand"
	"fmt"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/host"
)

// This file decides which device serves a connection, and between which GIDs its QPs talk.

// deviceOf returns the device that has an address of this host, or else the first.
func (m *Manager) deviceOf(addr netip.Addr) *host.Host {
	for _, h := range m.devices {
		if h.Owns(plain(addr)) {
			return h
		}
	}
	return m.host
}

// ends is the GIDs of a connection's QPs.
type ends struct {
	ours, theirs netip.Addr
	// named says that they are the addresses that the programs know. Otherwise each is its device's first.
	named bool
	token framing.Token // where an address is translated, this stands for the dialler
}

// locate settles a request that has come on a stream from peer to local. It leaves the addresses
// in it as this host sees them, since programs decide by them whom to let in.
func (m *Manager) locate(request *framing.CMMessage, peer, local netip.Addr) (ends, error) {
	from, to := request.Source.Addr(), request.Destination.Addr()
	nearby := m.host.IsLocal(peer)
	translated := from != peer && (!nearby || !m.host.IsLocal(from)) || !m.host.IsLocal(to) || to.IsLoopback() && !nearby
	switch {
	case request.Type != framing.CMRequest:
		return ends{}, fmt.Errorf("%w: the first CM message is of type %d", framing.ErrMalformed, request.Type)
	case translated && !request.Routed:
		return ends{}, fmt.Errorf("%w: its request is from %v to %v, and its release cannot pass address translation", framing.ErrMalformed, from, to)
	case translated:
		request.Source, request.Destination = netip.AddrPortFrom(peer, request.Source.Port()), netip.AddrPortFrom(local, request.Destination.Port())
		e := ends{ours: local, theirs: peer, named: true}
		_, _ = rand.Read(e.token[:]) // never fails
		return e, nil
	}
	h := m.deviceOf(to)
	if request.Via == from {
		if _, ok := h.GIDIndex(to); ok {
			return ends{ours: to, theirs: from, named: true}, nil
		}
	}
	return ends{ours: h.Addr, theirs: request.GID}, nil
}

// sign adds to a Request or a Reply what the peer needs for its ends.
func (id *ID) sign(msg *framing.CMMessage) {
	msg.GID, msg.Routed = id.dev.Addr, true
	if msg.Type == framing.CMRequest {
		if _, ok := id.dev.GIDIndex(plain(id.local.Addr())); ok {
			msg.Via = plain(id.local.Addr())
		}
	} else if e := id.session.ends; e.named {
		msg.Via, msg.Token = e.ours, e.token
	}
}

// ends returns the connection's, or until the peer has been heard from a good guess.
func (id *ID) ends() ends {
	s, local, remote := id.session, plain(id.local.Addr()), plain(id.remote.Addr())
	switch {
	case s != nil && !s.dialled():
		return s.ends
	case s != nil && s.theirs.Type != 0 && !s.theirs.Via.IsValid():
		return ends{ours: id.dev.Addr, theirs: s.theirs.GID}
	case s != nil && s.theirs.Type != 0:
		return ends{ours: local, theirs: remote, named: true, token: s.theirs.Token}
	case remote.IsLoopback() && (!remote.Is4() || !id.dev.Addr.IsLoopback() || !id.dev.Addr.Is4()):
		remote = id.dev.Addr
	}
	return ends{ours: local, theirs: remote}
}

// passToken tells the ID's QP, once both are known, that an address on the way to its peer is translated.
func (id *ID) passToken(ours, theirs uint32) {
	if e := id.ends(); e.token != (framing.Token{}) && id.space == framing.CMSpaceTCP {
		gid, dials, remote := id.dev.Addr, id.session.dialled(), id.remote
		id.m.afterUnlock(func() {
			if !id.m.qps.SetToken(gid, ours, theirs, e.token, dials) {
				id.m.host.Log.Warnf("rdma_cm: an address on the way to %v is translated, which only the RC queue pair named in the "+
					"connection can pass; this program names none, so use host networking", remote)
			}
		})
	}
}

// AddressesChanged raises AddrChange for each ID whose address the host has lost.
func (m *Manager) AddressesChanged() {
	m.mu.Lock()
	defer m.unlock()
	for id := range m.placed {
		if !id.dev.IsLocal(id.local.Addr()) {
			delete(m.placed, id)
			id.raise(Event{Type: AddrChange})
		}
	}
}

// place gives the ID its local address, and the device of that.
func (id *ID) place(local netip.AddrPort) {
	if id.local, id.dev = local, id.m.deviceOf(local.Addr()); !isWildcard(local.Addr()) {
		id.m.placed[id] = struct{}{}
	}
}
