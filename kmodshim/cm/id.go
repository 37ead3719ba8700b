package cm

import (
	"net/netip"
	"strings"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/ports"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// stage is how far an ID has come. A connection's own progress is its phase.
type stage uint8

const (
	unbound stage = iota
	bound
	resolving
	addrResolved
	routeResolved
	listening
	connecting
	destroyed
)

var stageNames = [...]string{
	unbound: "is not bound", bound: "has no resolved address", resolving: "is resolving an address", addrResolved: "has an address but no route",
	routeResolved: "has a route already", listening: "is listening", connecting: "has a connection", destroyed: "is destroyed",
}

// ID is a struct rdma_cm_id: a listener, or one end of a connection. It is
// safe for concurrent use.
type ID struct {
	m      *Manager
	space  framing.CMSpace
	handle Handler
	psn    uint32 // where its QP starts to send or, on some carriers, to receive

	stage         stage
	local, remote netip.AddrPort // as the program gave them, so perhaps IPv4-mapped
	dev           *host.Host
	attached      bool // it belongs to the device, so it may have a QP
	claim         *ports.Claim

	reuseAddr         bool
	afOnly, afOnlySet bool
	tos               uint8
	tosSet            bool
	ackTimeout        uint8

	stopListening func()

	conn   *Conn
	origin *Listener // whose quota this request counts against
}

// Space returns the ID's port space.
func (id *ID) Space() framing.CMSpace { return id.space }

func (id *ID) wrongStage(verb string) error {
	return fault.Invalid("cannot %s: the id %s", verb, stageNames[id.stage])
}

// SetTOS sets the IP traffic class of the connection, at both ends.
func (id *ID) SetTOS(tos uint8) {
	id.m.Lock()
	defer id.m.Unlock()
	id.tos, id.tosSet = tos, true
}

// SetAckTimeout sets the timeout attribute of the connection's QP.
func (id *ID) SetAckTimeout(timeout uint8) error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.space != framing.CMSpaceTCP || timeout > 31 {
		return fault.Invalid("ACK timeout %d: it is for connected QPs, and at most 31", timeout)
	}
	id.ackTimeout = timeout
	return nil
}

// SetReuseAddr lets the ID share its address and port with others that allow
// it, until one of them listens.
func (id *ID) SetReuseAddr(on bool) error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage != unbound && (!on || id.stage == listening) {
		return fault.Invalid("REUSEADDR must be set before the id is bound")
	}
	id.reuseAddr = on
	return nil
}

// SetAFOnly says whether a wildcard address stands for its own family alone.
func (id *ID) SetAFOnly(on bool) error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage > bound {
		return fault.Invalid("AFONLY must be set before the id listens or resolves an address")
	}
	was, wasSet := id.afOnly, id.afOnlySet
	id.afOnly, id.afOnlySet = on, true
	if id.stage == bound && on != was && isWildcard(id.local.Addr()) {
		if err := id.claim.Change(id.wanted(id.local.Addr()), id.claim.Shared); err != nil {
			id.afOnly, id.afOnlySet = was, wasSet
			return err
		}
	}
	return nil
}

// Bind gives the ID a local address, which may be a wildcard, and a port. Port 0
// takes a free one.
func (id *ID) Bind(addr netip.AddrPort) error {
	id.m.Lock()
	defer id.m.Unlock()
	return id.bind(addr)
}

func (id *ID) bind(at netip.AddrPort) error {
	h, addr := id.m.Host, plain(at.Addr())
	if !isWildcard(addr) && !h.IsLocal(addr) {
		h.Refresh() // it may be new
	}
	switch {
	case id.stage != unbound:
		return fault.Invalid("cannot bind: the id is bound already")
	case !isWildcard(addr) && !h.IsLocal(addr):
		// Stacks find their interfaces by binding to every address that they see.
		return fault.Limit(syscall.EADDRNOTAVAIL, "cannot bind to %v: it is no address of this host", addr)
	}
	if !id.afOnlySet {
		id.afOnly = addr.Is4() || isWildcard(addr) && bindV6Only()
	}
	c, err := id.m.ports.Claim(id.space, id.wanted(addr), at.Port(), id.reuseAddr)
	if err != nil {
		return err
	}
	id.stage, id.claim = bound, c
	id.place(netip.AddrPortFrom(at.Addr(), c.Port))
	// libfabric would offer its peers a loopback address that had a device.
	id.attached = !isWildcard(addr) && (!addr.IsLoopback() || id.dev.Addr.IsLoopback())
	return nil
}

// wanted returns the addresses, wildcards among them, that binding to addr takes.
func (id *ID) wanted(addr netip.Addr) []netip.Addr {
	if isWildcard(addr) && !id.afOnly {
		return []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	}
	return []netip.Addr{plain(addr)}
}

func bindV6Only() bool {
	text, _ := fds.ReadFile("/proc/sys/net/ipv6/bindv6only")
	return strings.TrimSpace(string(text)) == "1"
}

// plain gives an address the form in which addresses are compared.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

func isWildcard(addr netip.Addr) bool { return plain(addr).IsUnspecified() }

// Seen records that the program has been handed this ID's ConnectRequest, which
// makes room for another.
func (id *ID) Seen() {
	id.m.Lock()
	defer id.m.Unlock()
	id.seen()
}

func (id *ID) seen() {
	if id.origin != nil {
		id.origin.waiting.Give(id.conn.peer)
		id.origin = nil
	}
}

// Close destroys the ID. Its peer is rejected or disconnected, whichever fits.
// Once Close returns, the ID has no more events. Closing a listener leaves the
// IDs that it spawned alone.
func (id *ID) Close() {
	id.settle(false)
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage == destroyed {
		return
	}
	id.stage = destroyed
	delete(id.m.placed, id)
	id.seen()
	if id.claim != nil {
		id.claim.Release()
	}
	if id.stopListening != nil {
		id.stopListening()
	}
	if id.conn != nil {
		id.conn.leave()
	}
}

func (id *ID) raise(e Event) {
	if id.stage != destroyed {
		e.ID = id
		if id.m.Host.Trace != nil {
			id.m.Host.Trace.Notef("rdma_cm event %v status=%d local=%v remote=%v", e.Type, e.Status, id.local, id.remote)
		}
		id.handle(e)
	}
}
