package ibpacket

import "encoding/binary"

// A Record is how a protocol and its link pass packets: a head, and then packets for one QP, back to back. All have
// one size, but that the last may be shorter. That is the form of UDP's segmentation and receive offloads.
type Record []byte

// The limits of a record.
const (
	HeadSize = 40
	// MaxSegments is the most packets that older kernels take in one send.
	MaxSegments = 64
	// MaxRecord lets a record fit one datagram, and a buffer of 64 KiB.
	MaxRecord = 1<<16 - 16
)

// The values of a traffic class's ECN field.
const (
	ECNMask = 3
	ECT     = 2 // the sender heeds congestion marks
	CE      = 3 // a router has made one
)

// Head is the start of a record. Addresses on IPv4 are in their mapped form.
type Head struct {
	From, To     [16]byte
	TrafficClass uint8
}

// Append appends the head of a record whose packets have that size. SetLength must follow them.
func (h *Head) Append(b []byte, segment int) []byte {
	b = binary.NativeEndian.AppendUint16(append(b, 0, 0), uint16(segment))
	return append(append(append(b, h.TrafficClass, 0, 0, 0), h.From[:]...), h.To[:]...)
}

// SetLength says that the record is all of r.
func (r Record) SetLength() { binary.NativeEndian.PutUint16(r, uint16(len(r))) }

// First returns the record with which p starts.
func First(p []byte) Record { return p[:binary.NativeEndian.Uint16(p)] }

// Segment returns the size of the packets.
func (r Record) Segment() int { return int(binary.NativeEndian.Uint16(r[2:])) }

// TrafficClass returns that of their IP headers.
func (r Record) TrafficClass() uint8 { return r[4] }

// From returns their source address.
func (r Record) From() *[16]byte { return (*[16]byte)(r[8:]) }

// To returns their destination address.
func (r Record) To() *[16]byte { return (*[16]byte)(r[24:]) }

// Packets returns them all.
func (r Record) Packets() []byte { return r[HeadSize:] }

// Cut returns the first of some packets, and the rest.
func Cut(packets []byte, segment int) (first, rest []byte) {
	n := min(segment, len(packets))
	return packets[:n], packets[n:]
}
