package verbs

import "net/netip"

// GRHSize is the length of the header that starts every received datagram. As on
// RoCE v2, it is an IPv6 header, or 20 unused bytes and an IPv4 header.
const GRHSize = 40

// GRH is what that header says.
type GRH struct {
	Source, Destination GID
	TrafficClass        uint8
}

// ParseGRH reads the header at the start of a received datagram's buffer, which
// must have GRHSize bytes.
func ParseGRH(buf []byte) GRH {
	h := [GRHSize]byte(buf)
	if h[0]>>4 == 6 {
		return GRH{Source: GID(h[8:]), Destination: GID(h[24:]), TrafficClass: h[0]<<4 | h[1]>>4}
	}
	return GRH{Source: GIDOf(netip.AddrFrom4([4]byte(h[32:]))), Destination: GIDOf(netip.AddrFrom4([4]byte(h[36:]))), TrafficClass: h[21]}
}
