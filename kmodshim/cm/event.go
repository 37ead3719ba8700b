package cm

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// EventType has the values of enum rdma_cm_event_type.
type EventType uint32

// The events that the manager raises.
const (
	AddrResolved    EventType = 0
	AddrError       EventType = 1
	RouteResolved   EventType = 2
	RouteError      EventType = 3
	ConnectRequest  EventType = 4
	ConnectResponse EventType = 5
	ConnectError    EventType = 6
	Unreachable     EventType = 7
	Rejected        EventType = 8
	Established     EventType = 9
	Disconnected    EventType = 10
	DeviceRemoval   EventType = 11
	MulticastJoin   EventType = 12
	MulticastError  EventType = 13
	AddrChange      EventType = 14
	TimewaitExit    EventType = 15
)

func (t EventType) String() string {
	return [...]string{
		"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST", "CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE",
		"REJECTED", "ESTABLISHED", "DISCONNECTED", "DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT",
	}[t]
}

// The status of a Rejected event, by InfiniBand's numbers.
const (
	ReasonTimeout     = 4  // the requester gave up
	ReasonNoListener  = 8  // nobody listens on the port
	ReasonInvalidGID  = 12 // the two devices cannot reach each other
	ReasonConsumer    = 28 // the program's own choice, or its end
	ReasonUnsupported = 35 // the program refused a vendor's option
)

// The status of an Unreachable event that answers a datagram lookup.
const (
	lookupNoListener = 1
	lookupRejected   = 2
)

// Event is something that happened to an ID.
type Event struct {
	Type EventType
	// Status is zero, a reason from above, or a negated errno.
	Status int32
	// ID is the subject. For ConnectRequest it is new, and Listener is set.
	ID, Listener *ID
	// Peer is the message that caused the event, if one did.
	Peer framing.CMMessage
	// Path leads to the peer, in the Established event of a datagram lookup.
	Path verbs.AHAttr
	// Cause explains a failure that no message of the peer's explains.
	Cause error
}

// Handler receives the events of an ID, and of those that it spawns by
// listening. It runs under the manager's lock, so it must neither block nor
// call the manager.
type Handler func(Event)

func errnoStatus(errno syscall.Errno) int32 { return -int32(errno) }
