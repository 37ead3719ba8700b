package framing

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// CMType says what a connection manager's message does.
type CMType uint8

// The messages, with the names that InfiniBand gives their counterparts.
const (
	CMRequest    CMType = 1 // REQ: asks for a connection, or for a datagram QP's address
	CMReply      CMType = 2 // REP: accepts a request
	CMReady      CMType = 3 // RTU: the requester's QP can send and receive
	CMReject     CMType = 4 // REJ: refuses a request or a reply
	CMDisconnect CMType = 5 // DREQ and DREP: ends a connection, or agrees to
)

// CMSpace is a port space of the connection manager.
type CMSpace uint8

// The port spaces. Both travel over TCP; the names are rdma_cm's.
const (
	CMSpaceTCP CMSpace = 6  // connects two RC queue pairs
	CMSpaceUDP CMSpace = 17 // looks up a UD queue pair
)

const (
	cmFlagSRQ         = 1 << 0
	cmFlagFlowControl = 1 << 1
	cmFlagRouted      = 1 << 2
)

// cmFixed is the layout of a message before its private data, in network byte order.
type cmFixed struct {
	Type                               CMType
	Space                              CMSpace
	Reason                             uint16
	QPN, PSN, QKey                     uint32
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
	TrafficClass, Flags                uint8
	PrivateDataLen, PathMTU            uint8
	GID, Source, Destination           [16]byte
	SourcePort, DestinationPort        uint16
}

// cmRoute is the layout of what follows the private data, in a routed message.
type cmRoute struct {
	Via   [16]byte
	Token Token
}

// CMMessage is the payload of one frame of opcode [OpCM]. Fields that a
// message's type has no use for are zero. docs/rdma-cm.md gives the exchange.
type CMMessage struct {
	Type  CMType
	Space CMSpace
	// Reason is why a CMReject refuses, by InfiniBand's numbers: 28 is the
	// program's own choice.
	Reason uint16

	// GID, QPN, PSN and QKey describe the sender's queue pair. PSN is that of
	// its first request.
	GID            netip.Addr
	QPN, PSN, QKey uint32

	// ResponderResources and InitiatorDepth are the READs and atomics that the
	// sender will serve and issue at once.
	ResponderResources, InitiatorDepth uint8
	// RetryCount and RNRRetryCount are for the receiver's queue pair.
	RetryCount, RNRRetryCount uint8
	TrafficClass              uint8
	SRQ, FlowControl          bool
	// PathMTU, if not zero, is the largest that the sender's port takes, as an ibv_mtu.
	PathMTU uint8

	// Source and Destination are a CMRequest's addresses in its port space.
	Source, Destination netip.AddrPort

	// Routed says that the sender knows the next two fields, which follow the private data.
	Routed bool
	// Via, if valid, is the sender's address in the port space, which its QP can use in place of GID.
	// In a CMReply it says that both QPs will.
	Via netip.Addr
	// Token, if not zero in a CMReply, says that an address is translated on the way.
	Token Token

	PrivateData []byte
}

// MaxPrivateData is the most private data that a message of m's type and port
// space can carry. The figures are those of rdma_cm on InfiniBand.
func (m *CMMessage) MaxPrivateData() int {
	udp := m.Space == CMSpaceUDP
	switch {
	case m.Type == CMRequest && udp:
		return 180
	case m.Type == CMRequest:
		return 56
	case udp && (m.Type == CMReply || m.Type == CMReject):
		return 136
	case m.Type == CMReply:
		return 196
	case m.Type == CMReject:
		return 148
	}
	return 0
}

// AppendBinary appends m's encoding to b. It refuses a message that
// [CMMessage.UnmarshalBinary] would refuse.
func (m *CMMessage) AppendBinary(b []byte) ([]byte, error) {
	if err := m.check(); err != nil {
		return b, err
	}
	f := cmFixed{
		Type: m.Type, Space: m.Space, Reason: m.Reason, QPN: m.QPN, PSN: m.PSN, QKey: m.QKey,
		ResponderResources: m.ResponderResources, InitiatorDepth: m.InitiatorDepth, RetryCount: m.RetryCount, RNRRetryCount: m.RNRRetryCount,
		TrafficClass: m.TrafficClass, PrivateDataLen: uint8(len(m.PrivateData)), PathMTU: m.PathMTU, GID: m.GID.As16(),
		Source: m.Source.Addr().As16(), SourcePort: m.Source.Port(), Destination: m.Destination.Addr().As16(), DestinationPort: m.Destination.Port(),
	}
	if m.SRQ {
		f.Flags |= cmFlagSRQ
	}
	if m.FlowControl {
		f.Flags |= cmFlagFlowControl
	}
	if m.Routed {
		f.Flags |= cmFlagRouted
	}
	b, err := binary.Append(b, binary.BigEndian, &f)
	b = append(b, m.PrivateData...)
	if err != nil || !m.Routed {
		return b, err
	}
	return binary.Append(b, binary.BigEndian, &cmRoute{m.Via.As16(), m.Token})
}

// UnmarshalBinary decodes a frame's payload into m. It does not keep p, and
// ignores bytes at its end, which later versions may use. An error
// wraps [ErrMalformed].
func (m *CMMessage) UnmarshalBinary(p []byte) error {
	var f cmFixed
	var route cmRoute
	start, err := binary.Decode(p, binary.BigEndian, &f)
	end, routed := start+int(f.PrivateDataLen), f.Flags&cmFlagRouted != 0
	if routed && end <= len(p) {
		_, err = binary.Decode(p[end:], binary.BigEndian, &route)
	}
	if err != nil || end > len(p) {
		return malformed("a CM message cut short at %d bytes", len(p))
	}
	*m = CMMessage{
		Type: f.Type, Space: f.Space, Reason: f.Reason, QPN: f.QPN, PSN: f.PSN, QKey: f.QKey,
		ResponderResources: f.ResponderResources, InitiatorDepth: f.InitiatorDepth, RetryCount: f.RetryCount, RNRRetryCount: f.RNRRetryCount,
		TrafficClass: f.TrafficClass, SRQ: f.Flags&cmFlagSRQ != 0, FlowControl: f.Flags&cmFlagFlowControl != 0, PathMTU: f.PathMTU, GID: cmAddr(f.GID),
		Source: netip.AddrPortFrom(cmAddr(f.Source), f.SourcePort), Destination: netip.AddrPortFrom(cmAddr(f.Destination), f.DestinationPort),
		Routed: routed, Via: cmAddr(route.Via), Token: route.Token, PrivateData: append([]byte(nil), p[start:end]...),
	}
	if err := m.check(); err != nil {
		return malformed("%v", err)
	}
	return nil
}

// cmAddr reads a 16-byte address. All zeros means none.
func cmAddr(p [16]byte) netip.Addr {
	addr := netip.AddrFrom16(p).Unmap()
	if addr.IsUnspecified() {
		return netip.Addr{}
	}
	return addr
}

func (m *CMMessage) check() error {
	switch {
	case m.Type < CMRequest || m.Type > CMDisconnect:
		return fmt.Errorf("CM message has unknown type %d", m.Type)
	case m.Space != CMSpaceTCP && m.Space != CMSpaceUDP:
		return fmt.Errorf("CM message has unknown port space %d", m.Space)
	case len(m.PrivateData) > m.MaxPrivateData():
		return fmt.Errorf("%d bytes of private data are more than the %d that fit", len(m.PrivateData), m.MaxPrivateData())
	case m.QPN > maxQPN || m.PSN >= 1<<24:
		return fmt.Errorf("QP number %#x or PSN %#x is wider than 24 bits", m.QPN, m.PSN)
	case m.RetryCount > 7 || m.RNRRetryCount > 7:
		return fmt.Errorf("retry count %d or RNR retry count %d is above 7", m.RetryCount, m.RNRRetryCount)
	case (m.Type == CMRequest || m.Type == CMReply) && !cmSpecified(m.GID):
		return errors.New("CM message has no GID")
	case m.Type == CMRequest && (!cmSpecified(m.Source.Addr()) || !cmSpecified(m.Destination.Addr())):
		return errors.New("CM request lacks its source or destination address")
	}
	return nil
}

func cmSpecified(addr netip.Addr) bool {
	return addr.IsValid() && !addr.Unmap().IsUnspecified()
}
