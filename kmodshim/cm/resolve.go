package cm

import (
	"cmp"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// hopLimit goes in paths and address vectors. It is never the TTL, but programs
// take anything above 1 to mean that a path needs a GRH.
const hopLimit = 64

// Route is what the manager knows of the way between an ID and its peer.
type Route struct {
	Local, Remote netip.AddrPort // each is invalid until known
	Attached      bool           // the ID belongs to a device,
	Device        int            // which is this one of the manager's,
	GID           verbs.GID      // and uses this GID of it
	Resolved      bool           // the route is resolved
	Path          verbs.AHAttr   // zero until there is a remote address
	MTU           verbs.MTU      // of the device's port
}

// Route returns the ID's addresses and path.
func (id *ID) Route() Route {
	id.m.Lock()
	defer id.m.Unlock()
	r := Route{Local: id.local, Remote: id.remote, Attached: id.attached, Device: slices.Index(id.m.Devices, id.dev), MTU: id.dev.ActiveMTU()}
	r.GID = verbs.GIDOf(id.dev.Addr)
	if id.remote.IsValid() {
		r.Resolved, r.Path = id.stage != addrResolved, id.path()
		r.GID = id.dev.GID(int(r.Path.SGIDIndex)).GID()
	}
	return r
}

func (id *ID) path() verbs.AHAttr {
	e := id.ends()
	path := id.pathTo(e.Theirs)
	if index, ok := id.dev.GIDIndex(e.Ours); ok {
		path.SGIDIndex = uint8(index)
	}
	return path
}

func (id *ID) pathTo(addr netip.Addr) verbs.AHAttr {
	return verbs.AHAttr{Global: true, GID: verbs.GIDOf(addr), SGIDIndex: id.dev.FirstIndex(), TrafficClass: id.tos, Port: 1, HopLimit: hopLimit}
}

// ResolveAddr aims the ID at dst, and binds it first if need be: to src, or if
// that is invalid to an address that reaches dst. It raises AddrResolved, or AddrError if there is
// no route, or the first hop does not answer within limit.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, limit time.Duration) error {
	id.m.Lock()
	defer id.m.Unlock()
	switch {
	case id.stage == bound:
		src = id.local
	case id.stage != unbound:
		return fault.Invalid("cannot resolve an address: the id has one, or is listening")
	}
	if src.IsValid() && src.Addr().Is4() != dst.Addr().Is4() {
		return fault.Invalid("source %v and destination %v are of different families", src.Addr(), dst.Addr())
	}
	if isWildcard(dst.Addr()) {
		dst = netip.AddrPortFrom(inFormOf(dst.Addr(), loopback(dst.Addr())), dst.Port())
	}
	from := src.Addr()
	if from.IsValid() && !isWildcard(from) && id.stage == unbound {
		if err := id.bind(src); err != nil {
			return err
		}
	}
	hop, err := id.m.route(from, dst.Addr())
	if err == nil && id.m.fails("cm_addr_error", hop.Source, dst.Addr()) {
		err = errInjected
	}
	if err != nil {
		id.failResolving(err)
		return nil
	}
	from = inFormOf(dst.Addr(), hop.Source)
	if id.stage == unbound {
		if err := id.bind(netip.AddrPortFrom(from, src.Port())); err != nil {
			return err
		}
	}
	resolved := func() {
		id.stage, id.attached, id.remote = addrResolved, true, dst
		id.place(netip.AddrPortFrom(from, id.local.Port()))
		id.m.Host.Invite(dst.Addr())
		id.raise(Event{Type: AddrResolved})
	}
	if hop.Neighbour() == netif.Present {
		resolved()
		return nil
	}
	id.stage = resolving
	go func() {
		err := awaitNeighbour(hop, limit)
		id.m.Lock()
		defer id.m.Unlock()
		switch {
		case id.stage != resolving:
		case err != nil:
			id.stage = bound
			id.failResolving(err)
		default:
			resolved()
		}
	}()
	return nil
}

func (id *ID) failResolving(why error) {
	id.raise(Event{Type: AddrError, Status: errnoStatus(fault.Errno(why)), Cause: why})
}

// awaitNeighbour fails if the kernel looks for a neighbour in vain. It gives one that is slow a moment beyond a short limit.
func awaitNeighbour(hop netif.Hop, limit time.Duration) error {
	const least, longestPause = 200 * time.Millisecond, 20 * time.Millisecond
	hop.Solicit()
	for start, pause := time.Now(), 50*time.Microsecond; ; pause = min(2*pause, longestPause) {
		late := time.Since(start) > max(limit, least)
		switch state := hop.Neighbour(); {
		case state == netif.Present, state == netif.Unasked: // the link needs none, or a firewall kept our packet in
			return nil
		case state == netif.Absent && time.Since(start) > least:
			return fault.New(syscall.EHOSTUNREACH, "the neighbour %v does not answer", hop.Next)
		case late:
			return fault.New(syscall.ETIMEDOUT, "the neighbour %v did not answer within %v", hop.Next, limit)
		}
		time.Sleep(pause)
	}
}

// route finds the way to an address. Unless from names a source, that is the kernel's choice if a
// device has it, and otherwise the first device's address.
func (m *Manager) route(from, to netip.Addr) (netif.Hop, error) {
	device, dst := m.Host.Addr, to.Unmap()
	if m.LoopbackOnly() && !dst.IsMulticast() && !m.Host.IsLocal(plain(dst)) {
		return netif.Hop{}, fault.New(syscall.EHOSTUNREACH, "the device's address is %v, which cannot reach %v; set TCPVERBS_ADDR", device, dst)
	}
	from = plain(from)
	if isWildcard(from) {
		from = netip.Addr{}
	}
	if dst.IsMulticast() && (from.IsValid() || device.Is4() == dst.Is4()) { // a group needs no route
		return netif.Hop{Source: cmp.Or(from, device)}, nil
	}
	hop, err := netif.RouteTo(from, dst)
	if !from.IsValid() && (err != nil || !m.DeviceOf(hop.Source).Owns(hop.Source)) &&
		device.Is4() == dst.Is4() && device.IsLoopback() == dst.IsLoopback() && !dst.IsLinkLocalUnicast() {
		hop, err = netif.RouteTo(device, dst)
	}
	hop.Source = hop.Source.WithZone(dst.Zone())
	return hop, err
}

func loopback(family netip.Addr) netip.Addr {
	if family.Unmap().Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// inFormOf returns addr IPv4-mapped if model is.
func inFormOf(model, addr netip.Addr) netip.Addr {
	if model.Is4In6() {
		return netip.AddrFrom16(addr.As16())
	}
	return addr
}

// ResolveRoute raises RouteResolved: the routing is the kernel's.
func (id *ID) ResolveRoute() error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage != addrResolved {
		return id.wrongStage("resolve a route")
	}
	if id.fails("cm_route_error") {
		id.raise(injected(RouteError))
		return nil
	}
	id.stage = routeResolved
	id.raise(Event{Type: RouteResolved})
	return nil
}

// Group returns the path to a multicast group. There is nobody to tell: the
// host joins the IP group when a QP attaches to the path's GID.
func (id *ID) Group(group netip.Addr) (verbs.AHAttr, error) {
	id.m.Lock()
	defer id.m.Unlock()
	switch {
	case !id.attached || id.stage != bound && id.stage != addrResolved:
		return verbs.AHAttr{}, fault.Invalid("to join a group, an id must be bound to the device's address or have resolved one, and no more")
	case id.space != framing.CMSpaceUDP:
		return verbs.AHAttr{}, fault.Invalid("only an id of the UDP port space can join a group")
	case !plain(group).IsMulticast():
		return verbs.AHAttr{}, fault.Invalid("%v is not a multicast address", group)
	case id.m.carrier.Scope() == ScopeRoCE:
		return verbs.AHAttr{}, fault.New(syscall.EOPNOTSUPP, "the wire roce has no multicast")
	case id.m.Host.Key != nil:
		return verbs.AHAttr{}, fault.New(syscall.EOPNOTSUPP, "multicast cannot be encrypted, so it is refused when TCPVERBS_KEY_FILE is set")
	}
	return id.pathTo(plain(group)), nil
}
