// Package stream is the protocol of docs/wire.md: it carries a QP's messages as frames in a reliable
// byte stream. [Connected] is for RC, UC and XRC, and [Datagrams] is for UD.
//
// It puts requests in order, acknowledges them and resumes after a broken connection. What a request
// does is for package qp to say. Like that, it has no sockets, goroutines or clock.
//
// It is no promised API, and may change in any release.
package stream

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// ErrGoodbye is how Receive says that the peer has ended the session. Its other errors wrap framing.ErrMalformed.
var ErrGoodbye = errors.New("the peer's QP was destroyed, reset or moved to ERR")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", framing.ErrMalformed, fmt.Sprintf(format, args...))
}

// Connected is the protocol of an RC, UC or XRC queue pair, over one link at a time. It is a link.Protocol and a link.Placer.
type Connected struct {
	qp.Passive
	q        *qp.QP
	reliable bool
	features uint32 // see Agree
	onProbe  func() // or nil

	sentStart bool   // this link has carried our OpStart
	lanes     *Lanes // of this link, or nil
	input
	requests
	replies
}

// NewConnected gives a new QP this protocol.
func NewConnected(q *qp.QP) *Connected {
	c := &Connected{q: q, reliable: q.Type() == verbs.RC}
	q.SetProtocol(c)
	return c
}

// Reset implements qp.Protocol.
func (c *Connected) Reset() { *c = Connected{q: c.q, reliable: c.reliable} }

// Agree tells of the peer's greeting, which has only features that both have or that it offers.
func (c *Connected) Agree(theirs *framing.Greeting) {
	c.features = theirs.Features
	remote := qp.Remote{MaxDestRdAtomic: theirs.Serves, DeepReads: c.agreed(framing.FeatureDeepReads)}
	if theirs.PathMTU <= uint8(verbs.MTU4096) {
		remote.PathMTU = verbs.MTU(theirs.PathMTU)
	}
	c.q.SetRemote(remote)
}

func (c *Connected) agreed(feature uint32) bool { return c.features&feature != 0 }

// Urgency implements link.Protocol.
func (c *Connected) Urgency() link.Urgency {
	switch {
	case !c.q.Receiving():
	case c.owes(), c.q.Requester.Pending():
		return link.Frames
	case !c.reliable:
	case c.ackWanted:
		return link.WantedAck
	case c.acked != c.expected():
		return link.LazyAck
	}
	return link.Nothing
}

// Fill implements link.Protocol. Responses and requests take turns, a frame each.
func (c *Connected) Fill(out *link.Output) {
	q := c.q
	if c.replying() && q.Receiving() {
		c.replyPredicted(out)
	}
	c.sendPredicted(out)
	if !q.Requester.Pending() && c.acked == c.expected() && !c.ackWanted && !c.owes() {
		return
	}
	for more := true; more && !out.Full() && q.Receiving(); {
		more = c.replying() && c.sendResponse(out)
		if c.sendRequest(out) {
			more = true
			c.sendPredicted(out)
		}
	}
	q.Responder.Enforce()
	if !c.reliable || !q.Receiving() {
		return
	}
	if c.caughtUp() {
		c.sendVerdicts(out)
	}
	if c.ackWanted && c.caughtUp() || !c.replying() && c.acked != c.ack() {
		c.control(out, &framing.Header{Opcode: framing.OpAck})
	}
}

// Sent implements link.Protocol. It completes the requests of a UC queue pair.
func (c *Connected) Sent() {
	if !c.reliable {
		c.q.Requester.CompleteSent()
	}
}

// Farewell adds the session's last frames: a NAK if one is due, and the goodbye.
func (c *Connected) Farewell(out *link.Output) {
	goodbye := framing.Header{Opcode: framing.OpGoodbye}
	if c.reliable && c.caughtUp() {
		c.sendVerdicts(out)
		goodbye.MSN = framing.MSN(c.q.Requester.Invalid())
	}
	c.control(out, &goodbye)
}
