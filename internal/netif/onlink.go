package netif

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// OnLink returns the networks that this machine reaches through no router.
func OnLink() ([]netip.Prefix, error) {
	var networks []netip.Prefix
	add := func(addr netip.Addr, bits byte) {
		// A tunnel or a modem claims the whole internet as its link, in one route or a
		// few. Those are wider than any block that a registry gives to one holder.
		if addr.Is4() && bits >= 8 || addr.Is6() && bits >= 16 {
			networks = append(networks, netip.PrefixFrom(addr, int(bits)).Masked())
		}
	}
	err := dump(unix.RTM_GETROUTE, unix.RTM_NEWROUTE, func(header []byte, attrs attributes) {
		dstBits, kind := header[1], header[7] // of a struct rtmsg
		direct := attrs[unix.RTA_OIF] != nil && attrs[unix.RTA_GATEWAY] == nil && attrs[unix.RTA_VIA] == nil && attrs[unix.RTA_ENCAP] == nil
		if kind == unix.RTN_UNICAST && direct {
			add(attrs.addr(unix.RTA_DST), dstBits)
		}
	})
	if forbidden(err) { // the networks of its own addresses are most of them
		var t *Table
		if t, err = readWithoutNetlink(); err == nil {
			for _, a := range t.addrs {
				add(a.prefix.Addr(), byte(a.prefix.Bits()))
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("list the routes: %w", err)
	}
	return networks, nil
}
