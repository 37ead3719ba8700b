package framing

import "fmt"

// Opcode is the kind of a frame. Those below 0xC0 have RoCE's values.
type Opcode uint8

// The opcodes. A message that fits one frame has an Only form; a longer one is
// a First, any number of Middles and a Last. UC uses the opcodes of RC.
const (
	OpSendFirst     Opcode = 0x00 // Total
	OpSendMiddle    Opcode = 0x01
	OpSendLast      Opcode = 0x02
	OpSendLastImm   Opcode = 0x03 // Imm
	OpSendOnly      Opcode = 0x04
	OpSendOnlyImm   Opcode = 0x05 // Imm
	OpWriteFirst    Opcode = 0x06 // Addr, Key, Total
	OpWriteMiddle   Opcode = 0x07
	OpWriteLast     Opcode = 0x08
	OpWriteLastImm  Opcode = 0x09 // Imm
	OpWriteOnly     Opcode = 0x0A // Addr, Key, Total
	OpWriteOnlyImm  Opcode = 0x0B // Addr, Key, Total, Imm
	OpRead          Opcode = 0x0C // Addr, Key, Total
	OpReadRespFirst Opcode = 0x0D
	OpReadRespMid   Opcode = 0x0E
	OpReadRespLast  Opcode = 0x0F
	OpReadRespOnly  Opcode = 0x10
	OpAck           Opcode = 0x11
	OpAtomicAck     Opcode = 0x12 // Value: what the word held
	OpCompareSwap   Opcode = 0x13 // Addr, Key, Value, Compare
	OpFetchAdd      Opcode = 0x14 // Addr, Key, Value, Compare (unused)
	OpSendLastInv   Opcode = 0x16 // Key: the one to invalidate
	OpSendOnlyInv   Opcode = 0x17 // Key
	OpFlush         Opcode = 0x1C // Addr, Key, Value: placement types, and 256 for the whole region; Compare: the length
	OpAtomicWrite   Opcode = 0x1D // Addr, Key, Value
	OpDatagram      Opcode = 0x64 // QKey, SrcQPN
	OpDatagramImm   Opcode = 0x65 // QKey, SrcQPN, Imm

	OpNak     Opcode = 0xC0 // Nak, RNRTimer: request MSN is refused
	OpReady   Opcode = 0xC1 // a receive now awaits the refused request MSN
	OpStart   Opcode = 0xC2 // PSN: precedes the first request of an RC session
	OpGoodbye Opcode = 0xC3 // the session ends
	OpCM      Opcode = 0xC4 // the payload is a connection manager message
	OpSelect  Opcode = 0xC5 // PSN: the number of the SRQ for the next XRC request
	OpProbe   Opcode = 0xC6 // an OpAck whose sender has waited long for an answer

	OpGap           Opcode = 0xC7 // stands on the first lane for the next piece
	OpPiece         Opcode = 0xC8 // Addr, Key, PSN: its serial. A request's middle frame, on a further lane
	OpReadRespPiece Opcode = 0xC9 // the same, of a response
)

// trait is a set of facts about an opcode: the fields of its extension, in the
// order in which they are encoded, and then its part in a message.
type trait uint16

const (
	hasAddr trait = 1 << iota
	hasKey
	hasTotal
	hasValue
	hasCompare
	hasDatagram
	hasImm
	hasNak
	hasPSN
	hasPayload
	begins
	ends
	request

	hasRange = hasAddr | hasKey | hasTotal
	whole    = begins | ends
	data     = request | hasPayload
)

type opcodeInfo struct {
	name   string
	traits trait
}

var opcodes = [256]opcodeInfo{
	OpSendFirst:     {"SEND_FIRST", data | begins | hasTotal},
	OpSendMiddle:    {"SEND_MIDDLE", data},
	OpSendLast:      {"SEND_LAST", data | ends},
	OpSendLastImm:   {"SEND_LAST_IMM", data | ends | hasImm},
	OpSendOnly:      {"SEND_ONLY", data | whole},
	OpSendOnlyImm:   {"SEND_ONLY_IMM", data | whole | hasImm},
	OpWriteFirst:    {"WRITE_FIRST", data | begins | hasRange},
	OpWriteMiddle:   {"WRITE_MIDDLE", data},
	OpWriteLast:     {"WRITE_LAST", data | ends},
	OpWriteLastImm:  {"WRITE_LAST_IMM", data | ends | hasImm},
	OpWriteOnly:     {"WRITE_ONLY", data | whole | hasRange},
	OpWriteOnlyImm:  {"WRITE_ONLY_IMM", data | whole | hasRange | hasImm},
	OpRead:          {"READ", request | whole | hasRange},
	OpReadRespFirst: {"READ_RESP_FIRST", hasPayload | begins},
	OpReadRespMid:   {"READ_RESP_MIDDLE", hasPayload},
	OpReadRespLast:  {"READ_RESP_LAST", hasPayload | ends},
	OpReadRespOnly:  {"READ_RESP_ONLY", hasPayload | whole},
	OpAck:           {"ACK", whole},
	OpAtomicAck:     {"ATOMIC_ACK", whole | hasValue},
	OpCompareSwap:   {"COMPARE_SWAP", request | whole | hasAddr | hasKey | hasValue | hasCompare},
	OpFetchAdd:      {"FETCH_ADD", request | whole | hasAddr | hasKey | hasValue | hasCompare},
	OpSendLastInv:   {"SEND_LAST_INV", data | ends | hasKey},
	OpSendOnlyInv:   {"SEND_ONLY_INV", data | whole | hasKey},
	OpAtomicWrite:   {"ATOMIC_WRITE", request | whole | hasAddr | hasKey | hasValue},
	OpFlush:         {"FLUSH", request | whole | hasAddr | hasKey | hasValue | hasCompare},
	OpSelect:        {"SELECT", whole | hasPSN},
	OpDatagram:      {"DATAGRAM", hasPayload | whole | hasDatagram},
	OpDatagramImm:   {"DATAGRAM_IMM", hasPayload | whole | hasDatagram | hasImm},
	OpNak:           {"NAK", whole | hasNak},
	OpReady:         {"READY", whole},
	OpStart:         {"START", whole | hasPSN},
	OpGoodbye:       {"GOODBYE", whole},
	OpProbe:         {"PROBE", whole},
	OpGap:           {"GAP", whole},
	OpPiece:         {"PIECE", hasPayload | hasAddr | hasKey | hasPSN},
	OpReadRespPiece: {"READ_RESP_PIECE", hasPayload | hasAddr | hasKey | hasPSN},
	OpCM:            {"CM", hasPayload | whole},
}

// extensionSizes holds the length of each opcode's extension.
var extensionSizes = func() (sizes [256]uint8) {
	for op, info := range opcodes {
		for bit, size := range []uint8{8, 4, 4, 8, 8, 8, 4, 4, 4} {
			if info.traits&(1<<bit) != 0 {
				sizes[op] += size
			}
		}
	}
	return sizes
}()

// Begins reports whether such a frame is the first of its message.
func (o Opcode) Begins() bool { return opcodes[o].traits&begins != 0 }

// Ends reports whether such a frame is the last of its message.
func (o Opcode) Ends() bool { return opcodes[o].traits&ends != 0 }

// IsRequest reports whether such a frame is part of an RC or UC request.
func (o Opcode) IsRequest() bool { return opcodes[o].traits&request != 0 }

// HasImm reports whether such a frame carries an immediate.
func (o Opcode) HasImm() bool { return opcodes[o].traits&hasImm != 0 }

func (o Opcode) String() string {
	if name := opcodes[o].name; name != "" {
		return name
	}
	return fmt.Sprintf("Opcode(%#02x)", uint8(o))
}
