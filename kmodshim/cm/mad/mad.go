// Package mad is the wire format of InfiniBand's connection manager (volume 1, chapter 12), with
// the IP addressing that rdma_cm adds to it (annex A11). Alternate paths are left out.
package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

const (
	// Size is that of every MAD.
	Size = 256
	// QPN and QKey are those of the general services interface, which MADs go to and come from.
	QPN  = 1
	QKey = 0x80010000

	headerSize   = 24
	ipHeaderSize = 36
)

// class starts every CM MAD: the base version, the management class and its version, and the method Send.
var class = [4]byte{1, 7, 2, 3}

// Kind is a MAD's attribute ID.
type Kind uint16

// The messages, by the specification's names.
const (
	REQ Kind = 0x10 + iota
	MRA
	REJ
	REP
	RTU
	DREQ
	DREP
	SIDRREQ
	SIDRREP
)

// Subject says which message an MRA or a REJ answers.
type Subject uint8

// The subjects.
const (
	AboutREQ Subject = iota
	AboutREP
	AboutOther
)

// Reasons of a REJ, and statuses of a SIDRREP.
const (
	ReasonTimeout   = 4
	ReasonNoService = 8
	ReasonTransport = 9
	ReasonStale     = 10
	ReasonGID       = 12
	ReasonMTU       = 26

	StatusValid     = 0
	StatusNoService = 1
	StatusRejected  = 2
)

// Message is one MAD. Fields that its kind lacks are zero.
type Message struct {
	Kind Kind
	TID  uint64
	// Local and Remote are the sender's and the receiver's communication IDs. A lookup has only the requester's.
	Local, Remote uint32

	Service uint64
	GUID    uint64 // of the sender's device. A REJ has it with ReasonTimeout.
	// QPN is the sender's, but in a DREQ the receiver's. PSN is the first that the sender expects.
	QPN, PSN, QKey                     uint32
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
	SRQ, FlowControl                   bool

	// The rest of a REQ.
	Transport                uint8 // 0 is RC
	MTU                      uint8 // an ibv_mtu. A REJ with ReasonMTU has one that would do.
	TrafficClass, AckTimeout uint8
	LocalGID, RemoteGID      netip.Addr

	// Source and Destination are the IP addresses of a request. They are invalid if it has none.
	Source      netip.AddrPort
	Destination netip.Addr

	About   Subject
	Reason  uint16 // or a SIDRREP's status
	Timeout uint8  // how long an MRA asks its receiver to wait: 4.096 µs times 2 to this power

	Private []byte // Parse gives the whole field, since no length is sent
}

// ServiceOf returns the service ID of a port of rdma_cm, whose spaces are named by IP protocol numbers.
func ServiceOf(protocol uint8, port uint16) uint64 {
	return 1<<24 | uint64(protocol)<<16 | uint64(port)
}

// IsRequest reports whether m is meant for a listener.
func (m *Message) IsRequest() bool { return m.Kind == REQ || m.Kind == SIDRREQ }

// Append appends m's Size bytes to b. Private data that does not fit is cut.
func (m Message) Append(b []byte) []byte {
	var p [Size]byte
	copy(p[:], class[:])
	binary.BigEndian.PutUint64(p[8:], m.TID)
	binary.BigEndian.PutUint16(p[16:], uint16(m.Kind))
	copy(m.walk(codec{p: p[headerSize:], writing: true}), m.Private)
	return append(b, p[:]...)
}

// Parse decodes a MAD. It does not keep p.
func Parse(p []byte) (Message, error) {
	if len(p) != Size || [4]byte(p) != class {
		return Message{}, errors.New("it is no MAD of the connection manager")
	}
	m := Message{Kind: Kind(binary.BigEndian.Uint16(p[16:])), TID: binary.BigEndian.Uint64(p[8:])}
	if m.Kind < REQ || m.Kind > SIDRREP {
		return Message{}, fmt.Errorf("the connection manager has no use for attribute %#x", uint16(m.Kind))
	}
	m.Private = append([]byte(nil), m.walk(codec{p: p[headerSize:]})...)
	return m, nil
}
