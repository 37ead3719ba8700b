// Package netif chooses the device's IP address and describes its interface.
// It reads the kernel's tables, and sends no packet but in Hop.Solicit.
package netif

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Interface is a network interface and the one address of it that a device uses.
type Interface struct {
	Name      string
	Index     int
	MTU       int
	SpeedMbps int        // 0 where the driver does not say
	Addr      netip.Addr // never IPv4-mapped, never with a zone
	MAC       [6]byte
	Up        bool // and it has a carrier
	Whole     bool // it was chosen by name, so all of its addresses count
}

// Table is a snapshot of the interfaces, addresses and default routes.
type Table struct {
	links  []net.Interface
	addrs  []address // best first
	routes []route   // best first
}

// address is an address assigned to an interface.
type address struct {
	prefix    netip.Prefix
	link      int
	transient bool // secondary, temporary, deprecated or not yet confirmed
}

// route is a default route.
type route struct {
	ipv6    bool
	link    int
	metric  uint32
	source  netip.Addr
	gateway netip.Addr
}

// Contains reports whether addr is one of this machine's own.
func (t *Table) Contains(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	return addr.IsLoopback() || slices.ContainsFunc(t.addrs, func(a address) bool { return a.prefix.Addr() == addr })
}

// Select resolves an IP address or an interface name. With an empty name it takes
// the source address of the default route, else the address of the first
// interface that is up, else loopback.
func (t *Table) Select(name string) (Interface, error) {
	a, err := t.resolve(name)
	if err != nil {
		return Interface{}, err
	}
	iface := t.Describe(a.link)
	_, notAddr := netip.ParseAddr(strings.Trim(name, "[]"))
	iface.Addr, iface.Whole = a.prefix.Addr(), name != "" && notAddr != nil
	return iface, nil
}

func (t *Table) resolve(name string) (address, error) {
	if name == "" {
		return t.byDefault()
	}
	if addr, err := netip.ParseAddr(strings.Trim(name, "[]")); err == nil {
		return t.byAddr(addr)
	}
	return t.byName(name)
}

func (t *Table) byDefault() (address, error) {
	for _, r := range t.routes {
		if a, ok := t.sourceOf(r); ok {
			return a, nil
		}
	}
	up := func(a address) bool { return t.link(a.link).Flags&net.FlagUp != 0 }
	routable := func(a address) bool { return a.prefix.Addr().IsGlobalUnicast() && up(a) }
	a, ok := t.first(
		func(a address) bool { return routable(a) && t.link(a.link).Flags&net.FlagRunning != 0 },
		routable,
		func(a address) bool { return a.prefix.Addr().IsLoopback() && up(a) },
		func(a address) bool { return a.prefix.Addr().IsGlobalUnicast() },
	)
	if !ok {
		return a, errors.New("no network interface is up with an address; `ip link set lo up` is enough for one machine")
	}
	return a, nil
}

func (t *Table) sourceOf(r route) (address, bool) {
	onLink := func(a address) bool {
		ip := a.prefix.Addr()
		return a.link == r.link && ip.Is6() == r.ipv6 && !ip.IsLoopback() && (ip.Is4() || !ip.IsLinkLocalUnicast())
	}
	return t.first(
		func(a address) bool { return a.prefix.Addr() == r.source },
		func(a address) bool { return onLink(a) && a.prefix.Contains(r.gateway) },
		onLink,
	)
}

func (t *Table) byAddr(addr netip.Addr) (address, error) {
	zone := addr.Zone()
	addr = addr.Unmap().WithZone("")
	a, ok := t.first(
		func(a address) bool { return a.prefix.Addr() == addr && (zone == "" || zone == t.link(a.link).Name) },
		func(a address) bool { return addr.IsLoopback() && a.prefix.Contains(addr) }, // all of 127/8 is local
	)
	if !ok {
		return a, fmt.Errorf("no interface has the address %s; this machine has %s", addr, t.choices())
	}
	a.prefix = netip.PrefixFrom(addr, a.prefix.Bits())
	return a, nil
}

func (t *Table) byName(name string) (address, error) {
	i := slices.IndexFunc(t.links, func(l net.Interface) bool { return l.Name == name })
	if i < 0 {
		i = slices.IndexFunc(t.links, func(l net.Interface) bool { return strings.EqualFold(l.Name, name) })
	}
	if i < 0 {
		return address{}, fmt.Errorf("%q is neither an IP address nor an interface; this machine has %s", name, t.choices())
	}
	link := t.links[i]
	a, ok := t.first(func(a address) bool { return a.link == link.Index })
	if !ok {
		a = address{prefix: netip.PrefixFrom(linkLocal(link.HardwareAddr), 64), link: link.Index}
	}
	return a, nil
}

// first returns the best address that passes the earliest test that any passes.
func (t *Table) first(tests ...func(address) bool) (address, bool) {
	for _, test := range tests {
		if i := slices.IndexFunc(t.addrs, test); i >= 0 {
			return t.addrs[i], true
		}
	}
	return address{}, false
}

func (t *Table) link(index int) net.Interface {
	if i := slices.IndexFunc(t.links, func(l net.Interface) bool { return l.Index == index }); i >= 0 {
		return t.links[i]
	}
	return net.Interface{}
}

// choices lists addresses for an error message.
func (t *Table) choices() string {
	const most = 8
	var list []string
	for _, a := range t.addrs[:min(len(t.addrs), most)] {
		list = append(list, fmt.Sprintf("%s (%s)", a.prefix.Addr(), t.link(a.link).Name))
	}
	switch {
	case len(list) == 0:
		return "none"
	case len(t.addrs) > most:
		list = append(list, "and more")
	}
	return strings.Join(list, ", ")
}
