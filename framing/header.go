package framing

import (
	"encoding/binary"
	"slices"
)

const (
	// HeaderSize is the length of the part of a header that every frame has.
	HeaderSize = 16
	// MaxHeaderSize is the length of a header with the longest extension.
	MaxHeaderSize = HeaderSize + 28
	// PieceHeaderSize is the length of a header on a further lane.
	PieceHeaderSize = HeaderSize + 16
	// MaxPayload bounds one frame's payload.
	MaxPayload = 1 << 20
	// MaxMessage bounds a message.
	MaxMessage = 1 << 31
	// MaxDatagram bounds a datagram's payload.
	MaxDatagram = 4096
	// MaxReads bounds the reads and atomics that await their responses.
	MaxReads = 16
	// MaxDeepReads takes its place with FeatureDeepReads.
	MaxDeepReads = 64
)

// MSN is a message sequence number. Each direction of a session counts its
// requests from 0, and wraps.
type MSN uint16

// Before reports whether m is earlier than other. The two must be under 32,768
// messages apart.
func (m MSN) Before(other MSN) bool { return int16(m-other) < 0 }

// Flags modify a frame.
type Flags uint8

const (
	// FlagAckWanted, on a request's last frame, says that its sender waits for
	// the acknowledgement. Other requests are acknowledged at leisure.
	FlagAckWanted Flags = 1 << 0
	// FlagSolicited, on a message's last frame, marks it as solicited.
	FlagSolicited Flags = 1 << 1
	// FlagTakesReceive, on OpWriteFirst, says that an immediate will follow.
	FlagTakesReceive Flags = 1 << 2

	knownFlags = FlagAckWanted | FlagSolicited | FlagTakesReceive
)

// NakCode is the reason for refusing a request. All but NakRNR end the session.
type NakCode uint8

// The reasons.
const (
	NakRNR            NakCode = 0 // no receive is posted; send it again later
	NakInvalidRequest NakCode = 1
	NakAccess         NakCode = 2
	NakOperation      NakCode = 3
	NakSequence       NakCode = 4 // the PSN in OpStart is not the one expected
)

// Header is what precedes a frame's payload. The opcode decides which of the
// fields after Ack are on the wire.
type Header struct {
	Opcode Opcode
	Flags  Flags
	MSN    MSN    // the request that this frame carries, answers or refuses
	Offset uint32 // of the payload in its message
	Length uint32 // of the payload
	Ack    MSN    // every request of the other direction before this is done; a datagram has its traffic class here, and a piece its run

	Addr    uint64
	Key     uint32
	Total   uint32 // the message's length; decoding sets it for OpSendOnly forms too
	Value   uint64
	Compare uint64
	QKey    uint32
	SrcQPN  uint32
	Imm     uint32
	PSN     uint32

	Nak      NakCode
	RNRTimer uint8 // with NakRNR: how long to wait, coded as in min_rnr_timer
	Cause    Cause
}

// Append appends the encoded header to b. Length bytes of payload must follow.
func (h *Header) Append(b []byte) []byte {
	be := binary.BigEndian
	start := len(b)
	b = slices.Grow(b, MaxHeaderSize)[:start+HeaderSize]
	p := (*[HeaderSize]byte)(b[start:])
	p[0], p[1] = byte(h.Opcode), byte(h.Flags)
	be.PutUint16(p[2:], uint16(h.MSN))
	be.PutUint32(p[4:], h.Offset)
	be.PutUint32(p[8:], h.Length)
	be.PutUint16(p[12:], uint16(h.Ack))
	p[14], p[15] = extensionSizes[h.Opcode], 0
	if p[14] == 0 {
		return b
	}
	t := opcodes[h.Opcode].traits
	if t&hasAddr != 0 {
		b = be.AppendUint64(b, h.Addr)
	}
	if t&hasKey != 0 {
		b = be.AppendUint32(b, h.Key)
	}
	if t&hasTotal != 0 {
		b = be.AppendUint32(b, h.Total)
	}
	if t&hasValue != 0 {
		b = be.AppendUint64(b, h.Value)
	}
	if t&hasCompare != 0 {
		b = be.AppendUint64(b, h.Compare)
	}
	if t&hasDatagram != 0 {
		b = be.AppendUint32(be.AppendUint32(b, h.QKey), h.SrcQPN)
	}
	if t&hasImm != 0 {
		b = be.AppendUint32(b, h.Imm)
	}
	if t&hasNak != 0 {
		b = append(b, byte(h.Nak), h.RNRTimer, byte(h.Cause), 0)
	}
	if t&hasPSN != 0 {
		b = be.AppendUint32(b, h.PSN)
	}
	return b
}

// headerSize returns the length of the header that starts with the HeaderSize
// bytes in p.
func headerSize(p []byte) (int, error) {
	op := Opcode(p[0])
	switch {
	case opcodes[op].name == "":
		return 0, malformed("unknown opcode %#02x", p[0])
	case p[14] != extensionSizes[op]:
		return 0, malformed("%v with an extension of %d bytes", op, p[14])
	case Flags(p[1])&^knownFlags != 0 || p[15] != 0:
		return 0, malformed("%v with reserved bits set", op)
	}
	return HeaderSize + int(p[14]), nil
}

// decode fills h from p, which is a whole header that headerSize has passed.
func (h *Header) decode(p []byte) error {
	be := binary.BigEndian
	base := (*[HeaderSize]byte)(p)
	*h = Header{} // a literal with fields would be built elsewhere and copied
	h.Opcode, h.Flags, h.MSN = Opcode(base[0]), Flags(base[1]), MSN(be.Uint16(base[2:]))
	h.Offset, h.Length, h.Ack = be.Uint32(base[4:]), be.Uint32(base[8:]), MSN(be.Uint16(base[12:]))
	t := opcodes[h.Opcode].traits
	if t&(data|whole|hasTotal) == data|whole {
		h.Total = h.Length
	}
	if p = p[HeaderSize:]; len(p) > 0 {
		h.decodeExtension(t, p)
	}
	return h.check(t)
}

func (h *Header) decodeExtension(t trait, p []byte) {
	be := binary.BigEndian
	if t&hasAddr != 0 {
		h.Addr, p = be.Uint64(p), p[8:]
	}
	if t&hasKey != 0 {
		h.Key, p = be.Uint32(p), p[4:]
	}
	if t&hasTotal != 0 {
		h.Total, p = be.Uint32(p), p[4:]
	}
	if t&hasValue != 0 {
		h.Value, p = be.Uint64(p), p[8:]
	}
	if t&hasCompare != 0 {
		h.Compare, p = be.Uint64(p), p[8:]
	}
	if t&hasDatagram != 0 {
		h.QKey, h.SrcQPN, p = be.Uint32(p), be.Uint32(p[4:]), p[8:]
	}
	if t&hasImm != 0 {
		h.Imm = be.Uint32(p)
	}
	if t&hasNak != 0 {
		h.Nak, h.RNRTimer, h.Cause = NakCode(p[0]), p[1], Cause(p[2])
	}
	if t&hasPSN != 0 {
		h.PSN = be.Uint32(p)
	}
}

// check applies the rules that need no knowledge of earlier frames.
func (h *Header) check(t trait) error {
	switch {
	case h.Length > MaxPayload, t&hasPayload == 0 && h.Length != 0, t&hasDatagram != 0 && h.Length > MaxDatagram:
		return malformed("%v with a payload of %d bytes", h.Opcode, h.Length)
	case h.Length == 0 && t&whole != whole:
		return malformed("%v with no payload", h.Opcode)
	case (t&begins != 0) != (h.Offset == 0), h.Offset > MaxMessage-h.Length:
		return malformed("%v at offset %d", h.Opcode, h.Offset)
	case h.Total > MaxMessage, t&(data|begins) == data|begins && (h.Length > h.Total || (t&ends != 0) != (h.Length == h.Total)):
		return malformed("%v with %d bytes of a message of %d", h.Opcode, h.Length, h.Total)
	case h.SrcQPN > maxQPN, h.PSN >= 1<<24, h.Nak > NakSequence, h.RNRTimer > 31:
		return malformed("%v with a field out of range", h.Opcode)
	}
	return nil
}
