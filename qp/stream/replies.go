package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
)

// replies is what the peer is owed. No acknowledgement or NAK passes a response that has not been sent.
type replies struct {
	// responses keeps as many as may be in flight, sent or not: after a broken
	// connection the peer may lack any of them, and an atomic cannot be repeated.
	responses fifo.Queue[reply]
	unsent    uint32      // the first of them that is not all sent,
	offset    uint32      // and how much of it is
	spare     qp.Response // where the next is made

	acked     framing.MSN // the last acknowledgement sent
	ackWanted bool

	nak     bool // a NAK is due that does not end the QP
	nakCode framing.NakCode
	unready bool // the peer has been refused for want of a receive, and has heard nothing since
	ready   bool // an OpReady is due
}

type reply struct {
	request uint64
	qp.Response
}

var responseForms = forms{framing.OpReadRespOnly, framing.OpReadRespFirst, framing.OpReadRespMid, framing.OpReadRespLast}

func (c *Connected) replying() bool { return c.unsent != c.responses.Tail() }

// Answering implements qp.Protocol.
func (c *Connected) Answering() int { return int(c.responses.Tail() - c.unsent) }

// Replenished implements qp.Protocol.
func (c *Connected) Replenished() { c.ready, c.unready = c.ready || c.unready, false }

// RepeatAck makes an RC queue pair acknowledge again what it has already. The peer
// ignores that, so it serves to test a connection.
func (c *Connected) RepeatAck() { c.ackWanted = true }

// owes reports whether more than an acknowledgement is due.
func (c *Connected) owes() bool {
	return c.nak || c.ready || c.replying() || c.q.Responder.Refusal() != nil
}

// ack returns what a frame may acknowledge now.
func (c *Connected) ack() framing.MSN {
	if c.replying() {
		return framing.MSN(c.responses.At(c.unsent).request)
	}
	return c.expected() - framing.MSN(c.q.Responder.Lag())
}

// caughtUp reports whether a frame may acknowledge every request that has come.
func (c *Connected) caughtUp() bool { return !c.replying() && c.q.Responder.Lag() == 0 }

// told notes that a frame has carried ack.
func (c *Connected) told(ack framing.MSN) {
	c.acked = ack
	c.ackWanted = c.ackWanted && ack != c.expected()
}

// queueReply queues spare, which answers the request that was last carried out.
func (c *Connected) queueReply() {
	if c.responses.Len() >= c.q.ReadDepth() {
		c.responses.Pop()
	}
	r := c.responses.Push()
	r.request, r.Response, c.spare.Copied = c.q.Responder.Count()-1, c.spare, r.Copied
}

// sendResponse adds the next frame of the oldest unsent response, and reports whether it could.
func (c *Connected) sendResponse(out *link.Output) bool {
	r := c.responses.At(c.unsent)
	left, ready := c.q.Responder.Prepare(&r.Response, c.offset)
	if !ready {
		return false
	}
	source, total := c.q.Responder.Source(&r.Response), r.Length()
	h := framing.Header{Opcode: framing.OpAtomicAck, MSN: c.ack(), Ack: c.ack(), Offset: c.offset, Length: c.fit(out, c.offset, left, total), Value: r.Value}
	if !r.Atomic {
		h.Opcode = responseForms.pick(c.offset, h.Length, total)
	}
	if err := c.frame(out, &h, &source); err != nil {
		c.unsent = c.responses.Tail()
		c.q.Responder.Unreadable(r.request, err)
		return false
	}
	c.offset += h.Length
	if c.offset == total {
		c.replied(r)
	}
	return true
}

// replied moves on from a response, which acknowledges its own request.
func (c *Connected) replied(r *reply) {
	c.unsent, c.offset = c.unsent+1, 0
	c.told(framing.MSN(r.request + 1))
	c.q.Responder.Responded(&r.Response)
}

// sendVerdicts adds what follows the last response: a NAK, and its withdrawal.
func (c *Connected) sendVerdicts(out *link.Output) {
	nak := framing.Header{Opcode: framing.OpNak, MSN: c.expected(), Nak: c.nakCode, RNRTimer: c.q.Attr().MinRNRTimer}
	if refusal := c.q.Responder.Refusal(); refusal != nil {
		c.nak, c.ready, nak.Nak = true, false, refusal.Code
		if c.agreed(framing.FeatureDetail) {
			nak.Cause = framing.CauseOf(refusal.Why)
		}
	}
	if c.nak {
		c.control(out, &nak)
	}
	if c.ready {
		c.control(out, &framing.Header{Opcode: framing.OpReady, MSN: c.expected()})
	}
	c.nak, c.ready = false, false
}
