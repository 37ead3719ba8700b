package ibpacket

import "fmt"

// Opcode is a BTH's: a service in its top three bits, and an operation in the rest.
type Opcode uint8

// The services. An opcode is one of these plus an operation.
const (
	RC Opcode = 0x00
	UC Opcode = 0x20
	UD Opcode = 0x60
)

// The operations, which are also RC's opcodes.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	Read
	ResponseFirst
	ResponseMiddle
	ResponseLast
	ResponseOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	_
	SendLastInv
	SendOnlyInv
	Flush       Opcode = 0x1C
	AtomicWrite Opcode = 0x1D
)

// CNP is the opcode of a congestion notification (annex A17.9.3).
const CNP Opcode = 0x81

type trait uint16

// The first few are extension headers, in their order on the wire.
const (
	hasDETH trait = 1 << iota
	hasFETH
	hasRETH
	hasAtomicETH
	hasAETH
	hasAtomicAckETH
	hasImm
	hasIETH
	hasReserved // a CNP's 16 bytes
	hasPayload
	begins
	ends
	response

	whole = begins | ends
)

var traits, sizes = describe()

func describe() (t [256]trait, size [256]uint8) {
	t = [256]trait{
		SendFirst: hasPayload | begins, SendMiddle: hasPayload, SendLast: hasPayload | ends, SendOnly: hasPayload | whole,
		SendLastImm: hasImm | hasPayload | ends, SendOnlyImm: hasImm | hasPayload | whole,
		SendLastInv: hasIETH | hasPayload | ends, SendOnlyInv: hasIETH | hasPayload | whole,
		WriteFirst: hasRETH | hasPayload | begins, WriteMiddle: hasPayload, WriteLast: hasPayload | ends, WriteOnly: hasRETH | hasPayload | whole,
		WriteLastImm: hasImm | hasPayload | ends, WriteOnlyImm: hasRETH | hasImm | hasPayload | whole,
		Read: hasRETH | whole, CompareSwap: hasAtomicETH | whole, FetchAdd: hasAtomicETH | whole,
		Flush: hasFETH | hasRETH | whole, AtomicWrite: hasRETH | hasPayload | whole,
		ResponseFirst: response | hasAETH | hasPayload | begins, ResponseMiddle: response | hasPayload,
		ResponseLast: response | hasAETH | hasPayload | ends, ResponseOnly: response | hasAETH | hasPayload | whole,
		Ack: response | hasAETH | whole, AtomicAck: response | hasAETH | hasAtomicAckETH | whole,
		UD | SendOnly: hasDETH | hasPayload | whole, UD | SendOnlyImm: hasDETH | hasImm | hasPayload | whole,
		CNP: hasReserved,
	}
	copy(t[UC:], t[:Read])
	for op := range t {
		size[op] = BTHSize
		for bit, n := range []uint8{8, 4, 16, 28, 4, 8, 4, 4, 16} {
			size[op] += n * uint8(t[op]>>bit&1)
		}
	}
	return t, size
}

// Service returns RC, UC, UD or another.
func (o Opcode) Service() Opcode { return o & 0xE0 }

// Operation returns the opcode without its service.
func (o Opcode) Operation() Opcode { return o & 0x1F }

// Known reports whether this package can tell such a packet's headers from its payload.
func (o Opcode) Known() bool { return traits[o] != 0 }

// Begins reports whether the packet is the first of its message.
func (o Opcode) Begins() bool { return traits[o]&begins != 0 }

// Ends reports whether it is the last.
func (o Opcode) Ends() bool { return traits[o]&ends != 0 }

// IsResponse reports whether it goes from a responder to a requester.
func (o Opcode) IsResponse() bool { return traits[o]&response != 0 }

// HasImm reports whether it has immediate data.
func (o Opcode) HasImm() bool { return traits[o]&hasImm != 0 }

// Invalidates reports whether it names a key to invalidate.
func (o Opcode) Invalidates() bool { return traits[o]&hasIETH != 0 }

// Size returns that of a whole packet with n bytes of payload, from its BTH to its ICRC.
func (o Opcode) Size(n int) int { return int(sizes[o]) + (n+3)&^3 + ICRCSize }

func (o Opcode) String() string { return fmt.Sprintf("opcode %#02x", uint8(o)) }
