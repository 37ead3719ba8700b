package cm

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// hopLimit goes in paths and address vectors. It is never the TTL, but programs
// take anything above 1 to mean that a path needs a GRH.
const hopLimit = 64

// Route is what the manager knows of the way between an ID and its peer.
type Route struct {
	Local, Remote netip.AddrPort // each is invalid until known
	Attached      bool           // the ID belongs to the device
	Resolved      bool           // the route is resolved
	Path          verbs.AHAttr   // zero until there is a remote address
}

// Route returns the ID's addresses and path.
func (id *ID) Route() Route {
	id.m.mu.Lock()
	defer id.m.unlock()
	r := Route{Local: id.local, Remote: id.remote, Attached: id.attached}
	if id.remote.IsValid() {
		r.Resolved, r.Path = id.stage != addrResolved, id.path()
	}
	return r
}

// path leads to the GID that the peer named. Until it has, the best guess is the
// remote address itself, or our own GID if that address is on this host.
func (id *ID) path() verbs.AHAttr {
	to := plain(id.remote.Addr())
	switch {
	case id.session != nil && id.session.theirs.GID.IsValid():
		to = id.session.theirs.GID
	case to.IsLoopback() && (!to.Is4() || !id.m.host.Addr.IsLoopback() || !id.m.host.Addr.Is4()):
		to = id.m.host.Addr
	}
	return id.pathTo(to)
}

func (id *ID) pathTo(addr netip.Addr) verbs.AHAttr {
	return verbs.AHAttr{Global: true, GID: verbs.GIDOf(addr), TrafficClass: id.tos, Port: 1, HopLimit: hopLimit}
}

// ResolveAddr aims the ID at dst, and binds it first if need be: to src, or if
// that is invalid to an address that reaches dst. It raises AddrResolved or
// AddrError. No packet is sent.
func (id *ID) ResolveAddr(src, dst netip.AddrPort) error {
	id.m.mu.Lock()
	defer id.m.unlock()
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
	from, err := id.m.source(from, dst.Addr())
	if err != nil {
		id.raise(Event{Type: AddrError, Status: errnoStatus(fault.Errno(err)), Cause: err})
		return nil
	}
	if id.stage == unbound {
		if err := id.bind(netip.AddrPortFrom(from, src.Port())); err != nil {
			return err
		}
	}
	id.stage, id.attached = addrResolved, true
	id.local, id.remote = netip.AddrPortFrom(from, id.local.Port()), dst
	id.m.host.Invite(dst.Addr())
	id.raise(Event{Type: AddrResolved})
	return nil
}

// source picks the local address for reaching to, unless from names one, and
// checks that the kernel has a route between them.
func (m *Manager) source(from, to netip.Addr) (netip.Addr, error) {
	device, dst := m.host.Addr, to.Unmap()
	if device.IsLoopback() && !dst.IsMulticast() && !m.host.IsLocal(plain(dst)) {
		return from, fault.New(syscall.EHOSTUNREACH, "the device's address is %v, which cannot reach %v; set TCPVERBS_ADDR", device, dst)
	}
	if !from.IsValid() || isWildcard(from) {
		from = netip.Addr{}
		if device.Is4() == dst.Is4() && device.IsLoopback() == dst.IsLoopback() && !dst.IsLinkLocalUnicast() ||
			device.Is4() == dst.Is4() && dst.IsMulticast() {
			from = device
		}
	}
	if dst.IsMulticast() && from.IsValid() {
		return inFormOf(to, from), nil // a group is reached through the device's interface, route or no route
	}
	var local *net.UDPAddr
	if from.IsValid() {
		local = net.UDPAddrFromAddrPort(netip.AddrPortFrom(from.Unmap(), 0))
	}
	var (
		chosen net.Addr
		err    error
	)
	fds.Briefly(func() {
		var probe *net.UDPConn
		if probe, err = net.DialUDP("udp", local, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, m.host.CMPorts().First))); err == nil {
			chosen = probe.LocalAddr()
			_ = probe.Close() // nothing was sent
		}
	})
	if err != nil {
		return from, fmt.Errorf("no route to %v: %w", dst, fault.Errno(err))
	}
	if !from.IsValid() {
		from = plain(chosen.(*net.UDPAddr).AddrPort().Addr()).WithZone(dst.Zone())
	}
	return inFormOf(to, from), nil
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
	id.m.mu.Lock()
	defer id.m.unlock()
	if id.stage != addrResolved {
		return id.wrongStage("resolve a route")
	}
	id.stage = routeResolved
	id.raise(Event{Type: RouteResolved})
	return nil
}

// Group returns the path to a multicast group. There is nobody to tell: the
// host joins the IP group when a QP attaches to the path's GID.
func (id *ID) Group(group netip.Addr) (verbs.AHAttr, error) {
	id.m.mu.Lock()
	defer id.m.unlock()
	switch {
	case !id.attached || id.stage != bound && id.stage != addrResolved:
		return verbs.AHAttr{}, fault.Invalid("to join a group, an id must be bound to the device's address or have resolved one, and no more")
	case id.space != framing.CMSpaceUDP:
		return verbs.AHAttr{}, fault.Invalid("only an id of the UDP port space can join a group")
	case !plain(group).IsMulticast():
		return verbs.AHAttr{}, fault.Invalid("%v is not a multicast address", group)
	case id.m.host.Key != nil:
		return verbs.AHAttr{}, fault.New(syscall.EOPNOTSUPP, "multicast cannot be encrypted, so it is refused when TCPVERBS_KEY_FILE is set")
	}
	return id.pathTo(plain(group)), nil
}
