// Package frames builds Ethernet frames for tests, with a library that shares no code with ours.
package frames

import (
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// Frame describes a TCP or UDP packet.
type Frame struct {
	DstMAC, SrcMAC [6]byte
	VLAN           uint16 // 0 for no tag
	Src, Dst       netip.AddrPort
	TCP            bool
	Seq            uint32
	Payload        []byte
}

// Bytes returns the frame, padded to 60 bytes, with its checksums right.
func (f Frame) Bytes() []byte {
	protocol, kind := layers.IPProtocolUDP, layers.EthernetTypeIPv4
	var transport interface {
		gopacket.SerializableLayer
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	} = &layers.UDP{SrcPort: layers.UDPPort(f.Src.Port()), DstPort: layers.UDPPort(f.Dst.Port())}
	if f.TCP {
		protocol = layers.IPProtocolTCP
		transport = &layers.TCP{SrcPort: layers.TCPPort(f.Src.Port()), DstPort: layers.TCPPort(f.Dst.Port()), Seq: f.Seq, ACK: true, Window: 1000}
	}
	src, dst := f.Src.Addr().AsSlice(), f.Dst.Addr().AsSlice()
	var network interface {
		gopacket.SerializableLayer
		gopacket.NetworkLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: src, DstIP: dst}
	if f.Src.Addr().Is6() {
		kind, network = layers.EthernetTypeIPv6, &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: src, DstIP: dst}
	}
	eth := &layers.Ethernet{DstMAC: f.DstMAC[:], SrcMAC: f.SrcMAC[:], EthernetType: kind}
	all := []gopacket.SerializableLayer{eth}
	if f.VLAN != 0 {
		eth.EthernetType, all = layers.EthernetTypeDot1Q, append(all, &layers.Dot1Q{Priority: uint8(f.VLAN >> 13), VLANIdentifier: f.VLAN & 0xFFF, Type: kind})
	}
	buffer := gopacket.NewSerializeBuffer()
	_ = transport.SetNetworkLayerForChecksum(network) // it is of a kind that has a pseudo-header
	all = append(all, network, transport, gopacket.Payload(f.Payload))
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, all...); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}

// Decode takes a frame apart.
func Decode(frame []byte) gopacket.Packet {
	return gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
}
