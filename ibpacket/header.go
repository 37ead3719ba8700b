// Package ibpacket is the wire format of RoCE v2: the InfiniBand transport's headers, as a UDP datagram carries
// them, and the invariant CRC that ends it. It also has the records in which a protocol and its link pass packets.
//
// It is no promised API, and may change in any release.
package ibpacket

import (
	"encoding/binary"
	"errors"
	"slices"
)

// The sizes of what every packet has.
const (
	BTHSize  = 12
	ICRCSize = 4
	// MaxSize bounds a packet: the longest headers, and the largest path MTU.
	MaxSize = 40 + 4096 + ICRCSize
)

// Port is the UDP port to which all packets go.
const Port = 4791

const (
	low24       = 1<<24 - 1
	defaultPKey = 0xFFFF
)

// PSN is a packet sequence number. Only its low 24 bits count, so compare two with Sub.
type PSN uint32

// Sub returns how far p is ahead of q, which is negative for half of all numbers.
func (p PSN) Sub(q PSN) int32 { return int32(p-q) << 8 >> 8 }

// Syndrome is an AETH's: a kind in its top bits, and a credit count, a timer or a code in the low five.
type Syndrome uint8

// The syndromes.
const (
	Acked          Syndrome = 0x1F // with no count of credits
	RNR            Syndrome = 0x20 // plus min_rnr_timer
	NakSequence    Syndrome = 0x60
	NakInvalid     Syndrome = 0x61
	NakAccess      Syndrome = 0x62
	NakOperational Syndrome = 0x63
)

// IsAck reports whether the syndrome is no kind of NAK.
func (s Syndrome) IsAck() bool { return s&0x60 == 0 }

// Timer returns that of an RNR NAK, and whether s is one.
func (s Syndrome) Timer() (uint8, bool) { return uint8(s & 0x1F), s&0x60 == RNR }

// Header is a packet's headers. The opcode decides which of the fields after PSN are on the wire.
type Header struct {
	Opcode            Opcode
	Solicited, AckReq bool
	DestQPN           uint32
	PSN               PSN

	QKey, SrcQPN   uint32 // DETH
	Flush          uint32 // FETH: the selectivity level times 16, plus the placement types
	Addr           uint64 // RETH and AtomicETH
	Key            uint32 // those, and IETH
	Length         uint32 // RETH
	Value, Compare uint64 // AtomicETH. Value is also AtomicAckETH's.
	Syndrome       Syndrome
	MSN            uint32
	Imm            uint32
}

// Append appends the headers of a packet with n bytes of payload. That must follow, and then End.
func (h *Header) Append(b []byte, n int) []byte {
	be, t, start := binary.BigEndian, traits[h.Opcode], len(b)
	b = slices.Grow(b, h.Opcode.Size(n))[:start+BTHSize]
	first, qp, psn := uint32(h.Opcode)<<24|uint32(-n&3)<<20|defaultPKey, h.DestQPN&low24, uint32(h.PSN)&low24
	if h.Solicited {
		first |= 1 << 23
	}
	if h.Opcode == CNP {
		qp |= 1 << 30 // BECN
	}
	if h.AckReq {
		psn |= 1 << 31
	}
	be.PutUint64(b[start:], uint64(first)<<32|uint64(qp))
	be.PutUint32(b[start+8:], psn)
	if t&(hasPayload-1) == 0 {
		return b
	}
	if t&hasDETH != 0 {
		b = be.AppendUint32(be.AppendUint32(b, h.QKey), h.SrcQPN&low24)
	}
	if t&hasFETH != 0 {
		b = be.AppendUint32(b, h.Flush)
	}
	if t&hasRETH != 0 {
		b = be.AppendUint32(be.AppendUint32(be.AppendUint64(b, h.Addr), h.Key), h.Length)
	}
	if t&hasAtomicETH != 0 {
		b = be.AppendUint64(be.AppendUint64(be.AppendUint32(be.AppendUint64(b, h.Addr), h.Key), h.Value), h.Compare)
	}
	if t&hasAETH != 0 {
		b = be.AppendUint32(b, uint32(h.Syndrome)<<24|h.MSN&low24)
	}
	if t&hasAtomicAckETH != 0 {
		b = be.AppendUint64(b, h.Value)
	}
	if t&hasImm != 0 {
		b = be.AppendUint32(b, h.Imm)
	}
	if t&hasIETH != 0 {
		b = be.AppendUint32(b, h.Key)
	}
	if t&hasReserved != 0 {
		b = append(b, make([]byte, 16)...)
	}
	return b
}

// End appends what follows n bytes of payload: its padding, and room for the ICRC.
func End(b []byte, n int) []byte {
	if n&3 != 0 {
		b = append(b, make([]byte, -n&3)...)
	}
	return append(b, 0, 0, 0, 0)
}

// The errors of Parse.
var (
	ErrLength    = errors.New("a packet's length does not suit its opcode")
	ErrPartition = errors.New("a packet has an unknown header version, or is not of the default partition")
)

// DestQPN returns that of a packet, which has at least a BTH.
func DestQPN(packet []byte) uint32 { return binary.BigEndian.Uint32(packet[4:]) & low24 }

// Parse reads a whole packet, whose ICRC it does not check, and returns its payload. It sets only the fields that
// the opcode has. One that is not Known is no error, since a responder must NAK it.
func (h *Header) Parse(p []byte) (payload []byte, _ error) {
	if len(p) < BTHSize+ICRCSize || len(p)%4 != 0 {
		return nil, ErrLength
	}
	be := binary.BigEndian
	first, psn := be.Uint32(p), be.Uint32(p[8:])
	h.Opcode, h.Solicited, h.DestQPN, h.AckReq, h.PSN = Opcode(p[0]), first&(1<<23) != 0, DestQPN(p), psn>>31 != 0, PSN(psn&low24)
	const version, partition = 0xF << 16, 0x7FFF
	if first&(version|partition) != partition {
		return nil, ErrPartition
	}
	t, start, end := traits[h.Opcode], int(sizes[h.Opcode]), len(p)-ICRCSize-int(first>>20&3)
	if end < start || t != 0 && t&hasPayload == 0 && len(p) != start+ICRCSize {
		return nil, ErrLength
	}
	payload, p = p[start:end], p[BTHSize:]
	if t&(hasPayload-1) == 0 {
		return payload, nil
	}
	if t&hasDETH != 0 {
		h.QKey, h.SrcQPN, p = be.Uint32(p), be.Uint32(p[4:])&low24, p[8:]
	}
	if t&hasFETH != 0 {
		h.Flush, p = be.Uint32(p)&0x3F, p[4:]
	}
	if t&hasRETH != 0 {
		h.Addr, h.Key, h.Length, p = be.Uint64(p), be.Uint32(p[8:]), be.Uint32(p[12:]), p[16:]
	}
	if t&hasAtomicETH != 0 {
		h.Addr, h.Key, h.Value, h.Compare = be.Uint64(p), be.Uint32(p[8:]), be.Uint64(p[12:]), be.Uint64(p[20:])
	}
	if t&hasAETH != 0 {
		h.Syndrome, h.MSN, p = Syndrome(p[0]&0x7F), be.Uint32(p)&low24, p[4:]
	}
	if t&hasAtomicAckETH != 0 {
		h.Value = be.Uint64(p)
	}
	if t&hasImm != 0 {
		h.Imm = be.Uint32(p)
	}
	if t&hasIETH != 0 {
		h.Key = be.Uint32(p)
	}
	return payload, nil
}
