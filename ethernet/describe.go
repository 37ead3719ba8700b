package ethernet

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// describe writes a flow for people.
func describe(f *verbs.Flow) string {
	words := []string{strings.ToLower(f.Type.String())}
	if f.Type == verbs.FlowNormal {
		words[0] = fmt.Sprint("priority=", f.Priority)
	}
	field := func(name string, value, mask []byte, format func([]byte) string) {
		if slices.Min(mask) == 0xFF {
			words = append(words, name+"="+format(value))
		} else if slices.Max(mask) != 0 {
			words = append(words, name+"="+format(value)+"/"+format(mask))
		}
	}
	mac := func(p []byte) string { return net.HardwareAddr(p).String() }
	ip := func(p []byte) string {
		addr, _ := netip.AddrFromSlice(p)
		return addr.String()
	}
	number := func(name, format string, value, mask, full uint32) {
		if mask &= full; mask == full {
			words = append(words, fmt.Sprintf("%s="+format, name, value))
		} else if mask != 0 {
			words = append(words, fmt.Sprintf("%s=%#x/%#x", name, value, mask))
		}
	}
	octet := func(name string, value, mask uint8) { number(name, "%d", uint32(value), uint32(mask), 0xFF) }
	if s := f.Eth; s != nil {
		field("dst_mac", s.Value.Dst[:], s.Mask.Dst[:], mac)
		field("src_mac", s.Value.Src[:], s.Mask.Src[:], mac)
		number("ether_type", "%#04x", uint32(s.Value.EtherType), uint32(s.Mask.EtherType), 0xFFFF)
		number("vlan", "%d", uint32(s.Value.VLAN), uint32(s.Mask.VLAN), 0xFFFF)
	}
	if s := f.IPv4; s != nil {
		words = append(words, "ipv4")
		field("src", s.Value.Src[:], s.Mask.Src[:], ip)
		field("dst", s.Value.Dst[:], s.Mask.Dst[:], ip)
		octet("proto", s.Value.Protocol, s.Mask.Protocol)
		octet("tos", s.Value.TOS, s.Mask.TOS)
		octet("ttl", s.Value.TTL, s.Mask.TTL)
		octet("flags", s.Value.Flags, s.Mask.Flags)
	}
	if s := f.IPv6; s != nil {
		words = append(words, "ipv6")
		field("src", s.Value.Src[:], s.Mask.Src[:], ip)
		field("dst", s.Value.Dst[:], s.Mask.Dst[:], ip)
		number("flow_label", "%#x", s.Value.FlowLabel, s.Mask.FlowLabel, 1<<20-1)
		octet("next_hdr", s.Value.NextHeader, s.Mask.NextHeader)
		octet("traffic_class", s.Value.TrafficClass, s.Mask.TrafficClass)
		octet("hop_limit", s.Value.HopLimit, s.Mask.HopLimit)
	}
	for name, s := range map[string]*verbs.Masked[verbs.Ports]{"tcp": f.TCP, "udp": f.UDP} {
		if s != nil {
			words = append(words, name)
			number("src_port", "%d", uint32(s.Value.Src), uint32(s.Mask.Src), 0xFFFF)
			number("dst_port", "%d", uint32(s.Value.Dst), uint32(s.Mask.Dst), 0xFFFF)
		}
	}
	if f.Tag != 0 {
		words = append(words, fmt.Sprint("tag=", f.Tag))
	}
	if f.DontTrap {
		words = append(words, "dont_trap")
	} else if f.Drop {
		words = append(words, "drop")
	}
	return strings.Join(words, " ")
}
