package netif

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Devices resolves a value of TCPVERBS_ADDR: nothing, "all", or names for Select with commas between.
func (t *Table) Devices(list string) ([]Interface, error) {
	names := strings.Split(list, ",")
	if list == "all" {
		names = t.configured()
	}
	var devices []Interface
	for i, name := range names {
		iface, err := t.Select(name)
		if err != nil {
			return nil, err
		}
		if j := slices.IndexFunc(devices, func(d Interface) bool {
			return d.Index == iface.Index && (d.Addr == iface.Addr || d.Whole || iface.Whole)
		}); j >= 0 {
			return nil, fmt.Errorf("%s repeats %s: an address can belong to only one device", names[i], names[j])
		}
		devices = append(devices, iface)
	}
	return devices, nil
}

// configured names the interfaces that have an address beyond their link, or else loopback.
func (t *Table) configured() (names []string) {
	for _, link := range t.links {
		if link.Flags&net.FlagLoopback == 0 && slices.ContainsFunc(t.AddrsOf(link.Index), netip.Addr.IsGlobalUnicast) {
			names = append(names, link.Name)
		}
	}
	if names == nil {
		return []string{"127.0.0.1"}
	}
	return names
}

// AddrsOf returns the addresses of an interface, best first.
func (t *Table) AddrsOf(index int) (addrs []netip.Addr) {
	for _, a := range t.addrs {
		if a.link == index {
			addrs = append(addrs, a.prefix.Addr())
		}
	}
	return addrs
}

// Addrs returns the addresses of all interfaces.
func (t *Table) Addrs() (addrs []netip.Addr) {
	for _, a := range t.addrs {
		addrs = append(addrs, a.prefix.Addr())
	}
	return addrs
}

// IndexOf returns the interface that has an address, or 0.
func (t *Table) IndexOf(addr netip.Addr) int {
	a, _ := t.byAddr(addr)
	return a.link
}

// Describe returns an interface as it is now, with no address. One that has gone is down.
func (t *Table) Describe(index int) Interface {
	const working = net.FlagUp | net.FlagRunning
	link := t.link(index)
	iface := Interface{Name: link.Name, Index: index, MTU: link.MTU, SpeedMbps: speed(link.Name), Up: link.Flags&working == working}
	copy(iface.MAC[:], link.HardwareAddr)
	return iface
}

// linkLocal returns the address that RoCE makes of a MAC, for an interface that has none.
func linkLocal(mac net.HardwareAddr) netip.Addr {
	var m [6]byte
	copy(m[:], mac)
	return netip.AddrFrom16([16]byte{0xFE, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xFF, 0xFE, m[3], m[4], m[5]})
}
