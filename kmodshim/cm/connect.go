package cm

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// UDQKey is the Q_Key of the UDP port space: RDMA_UDP_QKEY.
	UDQKey = 0x01234567
	// defaultAckTimeout gives a silent peer half a second in all, so that the
	// device's own time limit decides.
	defaultAckTimeout = 14
)

// Params is a struct rdma_conn_param: what one end tells the other.
type Params struct {
	QPN                                uint32
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
	SRQ, FlowControl                   bool
	PrivateData                        []byte
}

// message makes a Request or a Reply, and checks that it can be sent.
func (id *ID) message(kind framing.CMType, p Params) (framing.CMMessage, error) {
	msg := framing.CMMessage{
		Type: kind, Space: id.space, QPN: p.QPN & (1<<24 - 1), TrafficClass: id.tos,
		PrivateData: append([]byte(nil), p.PrivateData...),
	}
	id.sign(&msg)
	if kind == framing.CMRequest {
		msg.Source, msg.Destination = id.local, id.remote
	}
	if id.space == framing.CMSpaceUDP {
		msg.QKey = UDQKey
		return msg, sendable(msg)
	}
	if mtu := id.dev.ActiveMTU(); mtu < verbs.MTU4096 {
		msg.PathMTU = uint8(mtu)
	}
	msg.PSN = id.psn
	msg.ResponderResources, msg.InitiatorDepth = p.ResponderResources, p.InitiatorDepth
	msg.RetryCount, msg.RNRRetryCount = min(p.RetryCount, 7), min(p.RNRRetryCount, 7)
	msg.SRQ, msg.FlowControl = p.SRQ, p.FlowControl
	return msg, sendable(msg)
}

func sendable(msg framing.CMMessage) error {
	if _, err := msg.AppendBinary(nil); err != nil {
		return fault.Invalid("%v", err)
	}
	return nil
}

// Connect sends a request along the resolved route. The answer is an event:
// ConnectResponse, or Established in the UDP port space; Rejected; Unreachable.
func (id *ID) Connect(p Params) error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage != routeResolved {
		return id.wrongStage("connect")
	}
	request, err := id.message(framing.CMRequest, p)
	if err != nil {
		return err
	}
	id.stage = connecting
	id.claim.Compact()
	c := &Conn{machine: newActive(request), id: id, peer: plain(id.remote.Addr()), timed: closed}
	id.conn = c
	c.injectIntoRequest()
	if c.open() {
		c.channel = id.m.carrier.Connect(c, request)
	}
	c.sync()
	return nil
}

// drive applies one of the program's calls to the ID's machine.
func (id *ID) drive(verb string, call func(*Conn) error) error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage != connecting {
		// Programs disconnect whatever they have when they clean up.
		return fault.Limit(syscall.EINVAL, "cannot %s: the id has no connection", verb)
	}
	defer id.conn.sync()
	return call(id.conn)
}

// Accept answers a ConnectRequest. The QP should be in RTS. Established follows,
// but not in the UDP port space.
func (id *ID) Accept(p Params) error {
	return id.drive("accept", func(c *Conn) error {
		if c.dialled() {
			return c.wrongPhase("accept")
		}
		reply, err := id.message(framing.CMReply, p)
		if err != nil {
			return err
		}
		if c.phase == asked {
			id.passToken(reply.QPN, c.theirs.QPN) // before the reply leaves, which is also after the lock
		}
		return c.accept(reply)
	})
}

// Establish answers a ConnectResponse, once the QP is in RTS.
func (id *ID) Establish() error { return id.drive("establish", (*Conn).establish) }

// Notify raises Established on an accepted ID whose QP has had data.
func (id *ID) Notify() error { return id.drive("establish", (*Conn).notify) }

// Reject refuses a ConnectRequest or a ConnectResponse.
func (id *ID) Reject(reason uint16, privateData []byte) error {
	return id.drive("reject", func(c *Conn) error {
		if err := sendable(framing.CMMessage{Type: framing.CMReject, Space: id.space, PrivateData: privateData}); err != nil {
			return err
		}
		return c.reject(reason, append([]byte(nil), privateData...))
	})
}

// Disconnect ends the connection. Each end gets one Disconnected, however many
// calls there are, and then TimewaitExit.
func (id *ID) Disconnect() error {
	id.settle(false)
	return id.drive("disconnect", func(c *Conn) error {
		c.disconnect()
		return nil
	})
}

// settle brings the acknowledgements of the ID's QP up to date. They travel apart
// from the messages here, and a disconnect that overtook one would fail a request that
// has succeeded. The caller must not hold the manager's lock.
func (id *ID) settle(peerLeaves bool) {
	id.m.Lock()
	c := id.conn
	live := c != nil && (c.phase == accepted || c.phase == established || c.phase == disconnecting)
	var qpn uint32
	if live {
		qpn = c.ours.QPN
	}
	id.m.Unlock()
	if live {
		id.m.qps.Settle(id.dev.Addr, qpn, peerLeaves)
	}
}

// QPAttr returns the attributes that take the ID's QP to a state.
func (id *ID) QPAttr(state verbs.QPState) (verbs.QPAttr, verbs.QPAttrMask, error) {
	id.m.Lock()
	defer id.m.Unlock()
	const initial = verbs.AttrState | verbs.AttrPKeyIndex | verbs.AttrPort
	attr, c := verbs.QPAttr{State: state, Port: 1}, id.conn
	switch {
	case !id.attached:
		return attr, 0, fault.Invalid("the id has no device: bind it to the device's address, or resolve one")
	case id.space == framing.CMSpaceUDP:
		attr.QKey = UDQKey
		return attr, initial | verbs.AttrQKey, nil
	case state == verbs.StateInit && (c == nil || c.theirs.Type == 0):
		return attr, initial | verbs.AttrAccess, nil
	case c == nil || c.theirs.Type == 0:
		return attr, 0, fault.Invalid("no attributes for %v: the peer has not been heard from", state)
	}

	// The Reply has the last word on depths. Until there is one, the Request's stand.
	serve, issue := c.theirs.InitiatorDepth, c.theirs.ResponderResources
	request := c.theirs
	switch c.ours.Type {
	case framing.CMReply:
		serve, issue = c.ours.ResponderResources, c.ours.InitiatorDepth
	case framing.CMRequest:
		request = c.ours
	}
	sends, expects := id.psn, c.theirs.PSN
	if id.m.carrier.ExpectsPSN() {
		sends, expects = expects, sends
	}
	switch state {
	case verbs.StateInit:
		attr.Access = verbs.AccessRemoteWrite
		if serve > 0 {
			attr.Access |= verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
		}
		return attr, initial | verbs.AttrAccess, nil
	case verbs.StateRTR:
		attr.AH, attr.PathMTU, attr.DestQPN, attr.RQPSN = id.path(), id.dev.ActiveMTU(), c.theirs.QPN, expects
		attr.MaxDestRdAtomic = min(serve, uint8(id.dev.Limit(like.MaxServed)))
		if c.theirs.PathMTU != 0 {
			attr.PathMTU = min(attr.PathMTU, verbs.MTU(c.theirs.PathMTU))
		}
		return attr, verbs.AttrState | verbs.AttrAH | verbs.AttrPathMTU | verbs.AttrDestQPN | verbs.AttrRQPSN |
			verbs.AttrMaxDestRdAtomic | verbs.AttrMinRNRTimer, nil
	case verbs.StateRTS:
		attr.SQPSN, attr.Timeout, attr.MaxRdAtomic = sends, id.ackTimeout, min(issue, uint8(id.dev.Limit(like.MaxIssued)))
		attr.RetryCount, attr.RNRRetry = request.RetryCount, c.theirs.RNRRetryCount
		return attr, verbs.AttrState | verbs.AttrSQPSN | verbs.AttrTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetry |
			verbs.AttrMaxRdAtomic, nil
	}
	return attr, 0, fault.Invalid("the connection manager has no attributes for %v", state)
}
