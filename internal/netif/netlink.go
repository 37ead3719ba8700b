package netif

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Read takes a snapshot of the calling thread's network namespace.
func Read() (*Table, error) {
	t, err := readNetlink()
	if forbidden(err) {
		t, err = readWithoutNetlink()
	}
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(t.addrs, func(a, b address) int {
		return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(a.link, b.link))
	})
	slices.SortStableFunc(t.routes, func(a, b route) int {
		return cmp.Or(cmp.Compare(count(a.ipv6), count(b.ipv6)), cmp.Compare(a.metric, b.metric))
	})
	return t, nil
}

func readNetlink() (*Table, error) {
	var links []net.Interface
	var err error
	fds.Briefly(func() { links, err = net.Interfaces() })
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	t := &Table{links: links}
	if err := dump(unix.RTM_GETADDR, unix.RTM_NEWADDR, t.addAddress); err != nil {
		return nil, fmt.Errorf("list the IP addresses: %w", err)
	}
	if err := dump(unix.RTM_GETROUTE, unix.RTM_NEWROUTE, t.addRoute); err != nil {
		return nil, fmt.Errorf("list the routes: %w", err)
	}
	return t, nil
}

// rank orders addresses. IPv4 leads, because stock programs that exchange only
// LIDs need it.
func (a address) rank() int {
	ip := a.prefix.Addr()
	return 4*count(ip.IsLinkLocalUnicast()) + 2*count(ip.Is6()) + count(a.transient)
}

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

// attributes holds a netlink message's attributes by type.
type attributes map[uint16][]byte

func (a attributes) addr(kind uint16) netip.Addr {
	addr, _ := netip.AddrFromSlice(a[kind])
	return addr
}

// number returns the 32 bits at offset in an attribute, or 0.
func (a attributes) number(kind uint16, offset int) uint32 {
	if len(a[kind]) < offset+4 {
		return 0
	}
	return binary.NativeEndian.Uint32(a[kind][offset:])
}

// dump calls add with the fixed header and the attributes of each entry of a table.
func dump(request int, reply uint16, add func(header []byte, attrs attributes)) error {
	var (
		raw []byte
		err error
	)
	fds.Briefly(func() { raw, err = syscall.NetlinkRIB(request, unix.AF_UNSPEC) })
	if err != nil {
		return err
	}
	messages, err := syscall.ParseNetlinkMessage(raw)
	if err != nil {
		return err
	}
	attrs := attributes{}
	for _, m := range messages {
		if m.Header.Type != reply || m.Data[0] != unix.AF_INET && m.Data[0] != unix.AF_INET6 {
			continue
		}
		list, err := syscall.ParseNetlinkRouteAttr(&m)
		if err != nil {
			return err
		}
		clear(attrs)
		for _, a := range list {
			attrs[a.Attr.Type] = a.Value
		}
		add(m.Data, attrs)
	}
	return nil
}

// addAddress takes a struct ifaddrmsg.
func (t *Table) addAddress(header []byte, attrs attributes) {
	// On a point-to-point link IFA_ADDRESS is the other end.
	ip := cmp.Or(attrs.addr(unix.IFA_LOCAL), attrs.addr(unix.IFA_ADDRESS))
	t.keep(netip.PrefixFrom(ip, int(header[1])), int(binary.NativeEndian.Uint32(header[4:])), header[2])
}

// keep adds an address, unless its IFA_F_ flags say that it cannot be used.
func (t *Table) keep(prefix netip.Prefix, link int, flags byte) {
	if prefix.Addr().IsValid() && flags&unix.IFA_F_DADFAILED == 0 {
		transient := flags&(unix.IFA_F_TEMPORARY|unix.IFA_F_DEPRECATED|unix.IFA_F_TENTATIVE) != 0
		t.addrs = append(t.addrs, address{prefix: prefix, link: link, transient: transient})
	}
}

// addRoute takes a struct rtmsg, and keeps it if it is a default route.
func (t *Table) addRoute(header []byte, attrs attributes) {
	family, dstBits, table, kind := header[0], header[1], header[4], header[7]
	if dstBits != 0 || table != unix.RT_TABLE_MAIN || kind != unix.RTN_UNICAST {
		return
	}
	const firstHopLink = 4 // the offset of rtnh_ifindex
	t.routes = append(t.routes, route{
		ipv6:    family == unix.AF_INET6,
		link:    int(cmp.Or(attrs.number(unix.RTA_OIF, 0), attrs.number(unix.RTA_MULTIPATH, firstHopLink))),
		metric:  attrs.number(unix.RTA_PRIORITY, 0),
		source:  attrs.addr(unix.RTA_PREFSRC),
		gateway: attrs.addr(unix.RTA_GATEWAY),
	})
}
