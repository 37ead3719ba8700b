package qp

import (
	"encoding/binary"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// routeHeader returns the IP header that RoCE v2 would have put on a datagram. That of
// IPv4 takes the last 20 bytes (annex A17.4.5.2).
func (d *Datagram) routeHeader() (grh [verbs.GRHSize]byte) {
	const (
		udp, hopLimit = 17, 64
		overhead      = 32 // UDP's header, the BTH, the DETH and the CRC
		ipv4Size      = 20
		dontFragment  = 0x4000
	)
	be, from, to, class := binary.BigEndian, &d.From, &d.To, d.TrafficClass
	length := uint16(len(d.Payload)+3)&^3 + overhead
	if d.HasImm {
		length += 4
	}
	if !from.Addr().Is4() || !to.Addr().Is4() {
		be.PutUint32(grh[:], 6<<28|uint32(class)<<20)
		be.PutUint16(grh[4:], length)
		grh[6], grh[7] = udp, hopLimit
		copy(grh[8:], from[:])
		copy(grh[24:], to[:])
		return grh
	}
	ip := grh[verbs.GRHSize-ipv4Size:]
	ip[0], ip[1], ip[8], ip[9] = 4<<4|ipv4Size/4, class, hopLimit, udp
	be.PutUint16(ip[2:], ipv4Size+length)
	be.PutUint16(ip[6:], dontFragment)
	copy(ip[12:], from[12:])
	copy(ip[16:], to[12:])
	var sum uint32
	for i := 0; i < ipv4Size; i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum>>16 + sum&0xFFFF
	be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return grh
}

// packetType returns what a ConnectX card reports of a RoCE v2 datagram in place of its service
// level. UCX finds the destination by it, and drops a datagram if it is wrong.
func packetType(grh *[verbs.GRHSize]byte) uint8 {
	const ipv6, ipv4 = 1, 2
	if grh[0]>>4 == 6 {
		return ipv6
	}
	return ipv4
}
