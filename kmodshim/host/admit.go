package host

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/netif"
)

const (
	maxInvited  = 1 << 16
	maxReported = 1 << 10
	// linksLast is how long the on-link networks are trusted. Links come and go,
	// and a flood of strangers must not have the routes read for each.
	linksLast = time.Second
)

// sharedSpace is RFC 6598's, which clouds and overlay networks use as private.
var sharedSpace = netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, 0, 0}), 10)

// invited holds the peers that the program has named, and that would otherwise
// be refused. It is the process's, since rdma_cm has a device of its own.
var invited recent

// gate is what a Host and its copies remember about strangers.
type gate struct {
	reported recent

	mu     sync.Mutex
	links  []netip.Prefix
	readAt time.Time
}

// Invite lets in a peer that the program itself has named.
func (h *Host) Invite(peer netip.Addr) {
	if peer = peer.Unmap().WithZone(""); !peer.IsMulticast() && !h.allows(peer) {
		invited.add(peer, maxInvited)
	}
}

// Admit reports whether a peer may reach a listener or a UD queue pair. A card's
// would be on a private fabric, so with no key to tell friends by, the internet
// is kept out. The first refusal of each address is logged.
func (h *Host) Admit(peer netip.Addr) bool {
	peer = peer.Unmap().WithZone("")
	if h.allows(peer) || invited.has(peer) || h.Settings.Allow == nil && h.gate.onLink(peer) {
		return true
	}
	switch {
	case !h.gate.reported.add(peer, maxReported):
	case h.Settings.Allow != nil:
		h.Log.Warnf("refused %v, which is not in TCPVERBS_ALLOW; to let it in, add it there", peer)
	default:
		h.Log.Warnf("refused %v, which is neither on-link nor private; to let it in, give every host a key (tcpverbs keygen), "+
			"or list the networks of all your peers in TCPVERBS_ALLOW", peer)
	}
	return false
}

// allows is the part of the policy that never changes.
func (h *Host) allows(peer netip.Addr) bool {
	switch {
	case h.IsLocal(peer):
		return true
	case h.Settings.Allow != nil:
		return contains(h.Settings.Allow, peer)
	}
	return h.Key != nil || peer.IsPrivate() || peer.IsLinkLocalUnicast() || sharedSpace.Contains(peer)
}

func (g *gate) onLink(peer netip.Addr) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Since(g.readAt) > linksLast {
		if links, err := netif.OnLink(); err == nil { // otherwise the last reading stands
			g.links, g.readAt = links, time.Now()
		}
	}
	return contains(g.links, peer)
}

func contains(networks []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(addr) })
}

// recent is a set of addresses that forgets the oldest.
type recent struct {
	mu           sync.Mutex
	newer, older map[netip.Addr]bool
}

// add reports whether addr is new. The set keeps at least the last keep, and at
// most twice that.
func (r *recent) add(addr netip.Addr, keep int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer[addr] {
		return false
	}
	isNew := !r.older[addr]
	if r.newer == nil || len(r.newer) >= keep {
		r.newer, r.older = map[netip.Addr]bool{}, r.newer
	}
	r.newer[addr] = true
	return isNew
}

func (r *recent) has(addr netip.Addr) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.newer[addr] || r.older[addr]
}
