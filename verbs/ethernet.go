package verbs

// This file has the types of raw packet queue pairs.

// TSO asks that a payload leave as TCP segments of MSS bytes, each behind a copy of Header. The
// device fills in their lengths, sequence numbers and checksums.
type TSO struct {
	Header []byte // Ethernet, IP and TCP; copied during the post
	MSS    uint16
}

// FlowType says which frames a flow rule is for.
type FlowType uint8

// The types. Only FlowNormal takes specifications.
const (
	FlowNormal     FlowType = 0
	FlowAllDefault FlowType = 1 // those that no normal rule has taken
	FlowMcDefault  FlowType = 2 // the multicast ones among those
	FlowSniffer    FlowType = 3 // a copy of every frame that the port receives or sends
)

var flowTypeNames = map[FlowType]string{FlowNormal: "NORMAL", FlowAllDefault: "ALL_DEFAULT", FlowMcDefault: "MC_DEFAULT", FlowSniffer: "SNIFFER"}

func (t FlowType) String() string { return name(flowTypeNames, "FlowType", t) }

// Flow is a rule that steers frames to a raw packet QP.
type Flow struct {
	Type     FlowType
	Priority uint16 // of the rules that match a frame, those with the lowest number take it
	DontTrap bool   // take a copy, and leave the frame to later rules too

	// A frame must match each of these that is not nil.
	Eth      *Masked[EthFields]
	IPv4     *Masked[IPv4Fields]
	IPv6     *Masked[IPv6Fields]
	TCP, UDP *Masked[Ports]

	Tag  uint32 // for WC.FlowTag
	Drop bool   // take the frame, and deliver it nowhere
}

// Masked matches a header whose bits under Mask are those of Value.
type Masked[T any] struct{ Value, Mask T }

// EthFields are those of an Ethernet header. A rule that masks any of VLAN matches only tagged frames.
type EthFields struct {
	Dst, Src  [6]byte
	EtherType uint16 // after any tag
	VLAN      uint16 // the tag's priority, drop bit and id
}

// IPv4Fields are those of an IPv4 header.
type IPv4Fields struct {
	Src, Dst                  [4]byte
	Protocol, TOS, TTL, Flags uint8
}

// IPv6Fields are those of an IPv6 header.
type IPv6Fields struct {
	Src, Dst                           [16]byte
	FlowLabel                          uint32
	NextHeader, TrafficClass, HopLimit uint8
}

// Ports are those of a TCP or UDP header.
type Ports struct{ Src, Dst uint16 }

// RxHash is the Toeplitz hash by which a hash QP spreads frames over work queues.
type RxHash struct {
	Key    [40]byte
	Fields HashFields // those that a frame lacks are left out
}

// HashFields is a set of header fields.
type HashFields uint64

// The fields.
const (
	HashSrcIPv4 HashFields = 1 << iota
	HashDstIPv4
	HashSrcIPv6
	HashDstIPv6
	HashSrcPortTCP
	HashDstPortTCP
	HashSrcPortUDP
	HashDstPortUDP

	HashAll = HashDstPortUDP<<1 - 1
)

// WQState is the state of a work queue.
type WQState uint8

// The states.
const (
	WQReset WQState = iota
	WQReady
	WQErr
)
