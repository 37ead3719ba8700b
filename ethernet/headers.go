// Package ethernet knows what is in a frame: its headers, the flow rules that match it, its hash
// and its offloads. It has no sockets.
//
// It is no promised API, and may change in any release.
package ethernet

import "encoding/binary"

var be = binary.BigEndian

// The sizes of a frame, which has no check sequence here.
const (
	HeaderSize = 14
	TagSize    = 4
	MinFrame   = 60
)

const (
	typeIPv4, typeIPv6, typeVLAN, typeQinQ = 0x0800, 0x86DD, 0x8100, 0x88A8
	protoTCP, protoUDP                     = 6, 17
	ipv4Size, ipv6Size, tcpSize, udpSize   = 20, 40, 20, 8
	fragmentOffset, moreFragments          = 0x1FFF, 0x2000
)

// A Key is all that a rule can see of a frame. It is as long as a socket filter's scratch memory,
// in which Filter builds the same words.
type Key [16]uint32

// The words of a Key. The first three are the addresses.
const (
	wordType   = 3
	wordLayers = 4 // with the VLAN tag in its upper half
	wordIP     = 5 // the fixed header, of five or ten words
	wordPorts  = 15
)

// The bits of wordLayers.
const (
	tagged = 1 << iota
	isIPv4
	isIPv6
	isTCP
	isUDP
)

// Headers is a frame's Key, and where its layers start.
type Headers struct {
	Key
	network, transport int
}

// Parse reads a frame of at least HeaderSize bytes. It follows one VLAN tag, and no IPv6 extension header.
func (h *Headers) Parse(frame []byte) {
	k := &h.Key
	*k = Key{be.Uint32(frame), be.Uint32(frame[4:]), be.Uint32(frame[8:]), uint32(be.Uint16(frame[12:]))}
	h.network = HeaderSize
	if (k[wordType] == typeVLAN || k[wordType] == typeQinQ) && len(frame) >= HeaderSize+TagSize {
		k[wordType], k[wordLayers] = uint32(be.Uint16(frame[16:])), uint32(be.Uint16(frame[14:]))<<16|tagged
		h.network += TagSize
	}
	var size int
	var protocol byte
	switch ip := frame[h.network:]; {
	case k[wordType] == typeIPv4 && len(ip) >= ipv4Size && ip[0] >= 0x45 && ip[0] <= 0x4F:
		k[wordLayers] |= isIPv4
		size, h.transport = ipv4Size, h.network+4*int(ip[0]&0xF)
		if be.Uint16(ip[6:])&fragmentOffset == 0 {
			protocol = ip[9]
		}
	case k[wordType] == typeIPv6 && len(ip) >= ipv6Size && ip[0]>>4 == 6:
		k[wordLayers] |= isIPv6
		size, h.transport, protocol = ipv6Size, h.network+ipv6Size, ip[6]
	}
	for i := range size / 4 {
		k[wordIP+i] = be.Uint32(frame[h.network+4*i:])
	}
	if layer := transportLayer(protocol); layer != 0 && len(frame) >= h.transport+4 {
		k[wordLayers] |= layer
		k[wordPorts] = be.Uint32(frame[h.transport:])
	}
}

func transportLayer(protocol byte) uint32 {
	switch protocol {
	case protoTCP:
		return isTCP
	case protoUDP:
		return isUDP
	}
	return 0
}

func (k *Key) has(layers uint32) bool { return k[wordLayers]&layers != 0 }

// Tag returns the frame's VLAN tag, if it has one.
func (k *Key) Tag() (tag uint16, ok bool) { return uint16(k[wordLayers] >> 16), k.has(tagged) }

// HasCustomerTag reports whether a frame's first tag is of 802.1Q. Linux lets no other kind pass the MTU.
func HasCustomerTag(frame []byte) bool { return be.Uint16(frame[12:]) == typeVLAN }

// InsertTag appends TagSize bytes to b, and makes them a tag of the frame at b[start:]. A protocol of 0 means 802.1Q.
func InsertTag(b []byte, start int, protocol, tag uint16) []byte {
	if protocol == 0 {
		protocol = typeVLAN
	}
	b = append(b, 0, 0, 0, 0)
	at := b[start+12:]
	copy(at[TagSize:], at)
	be.PutUint32(at, uint32(protocol)<<16|uint32(tag))
	return b
}
