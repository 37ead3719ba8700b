package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file checks that the peer's requests come in order, and hands them to the QP's responder.

// requests is what is known of the peer's.
type requests struct {
	heardStart bool   // its OpStart has shown the right PSN
	srqn       uint32 // the SRQ that its last OpSelect named
	skipping   bool   // frames are discarded until the refused request starts again
}

// requestOps has the operation that each frame of a request is part of, as far as its opcode tells.
var requestOps = [256]verbs.Opcode{
	framing.OpSendFirst: verbs.OpSend, framing.OpSendMiddle: verbs.OpSend, framing.OpSendLast: verbs.OpSend, framing.OpSendOnly: verbs.OpSend,
	framing.OpSendLastImm: verbs.OpSend, framing.OpSendOnlyImm: verbs.OpSend, framing.OpSendLastInv: verbs.OpSend, framing.OpSendOnlyInv: verbs.OpSend,
	framing.OpWriteFirst: verbs.OpWrite, framing.OpWriteMiddle: verbs.OpWrite, framing.OpWriteLast: verbs.OpWrite, framing.OpWriteOnly: verbs.OpWrite,
	framing.OpWriteLastImm: verbs.OpWriteImm, framing.OpWriteOnlyImm: verbs.OpWriteImm,
	framing.OpRead: verbs.OpRead, framing.OpCompareSwap: verbs.OpCompareSwap, framing.OpFetchAdd: verbs.OpFetchAdd,
	framing.OpAtomicWrite: verbs.OpAtomicWrite, framing.OpFlush: verbs.OpFlush,
}

// expected returns the MSN of the peer's next request.
func (c *Connected) expected() framing.MSN { return framing.MSN(c.q.Responder.Count()) }

// start checks the PSN that precedes a link's first request.
func (c *Connected) start(psn uint32) {
	c.heardStart = psn == c.q.Attr().RQPSN
	if !c.heardStart {
		c.q.Counts[hw.OutOfSequence]++
		c.skipping, c.nak, c.nakCode = true, true, framing.NakSequence
	}
}

func (c *Connected) selectSRQ(number uint32) error {
	if _, _, _, arriving := c.q.Responder.Arriving(); arriving || !c.q.ReceivesXRC() {
		return violation("its %v is out of place", framing.OpSelect)
	}
	c.srqn = number
	return nil
}

// mustWait reports whether the QP cannot take the next frame yet.
func (c *Connected) mustWait(next framing.Opcode) bool {
	r, op := &c.q.Responder, requestOps[next]
	switch {
	case c.q.Requester.Blocked():
		return true
	case !next.IsRequest():
		return false
	case r.Blocked(op, next.Begins()):
		return true
	}
	return !c.reliable && next.Begins() && (op != verbs.OpWrite || next == framing.OpWriteFirst) && r.MustWait()
}

// beginRequest checks the header of a request's frame, and decides where its payload goes.
func (c *Connected) beginRequest(h *framing.Header) error {
	r, begins := &c.q.Responder, h.Opcode.Begins()
	_, _, _, arriving := r.Arriving()
	inTurn := h.MSN == c.expected()
	if !c.reliable { // which may lose any part of a message
		inTurn, c.heardStart, arriving = true, true, arriving && !begins
	}
	startsAgain := begins && inTurn && c.heardStart
	switch op := requestOps[h.Opcode]; {
	case r.Refusal() != nil, c.skipping && !startsAgain:
		return nil
	case !c.heardStart:
		return violation("its first request has no START before it")
	case !inTurn:
		return violation("it sent request %d in place of %d", h.MSN, c.expected())
	case begins == arriving:
		return violation("its %v is out of order", h.Opcode)
	case !begins:
		return c.continueRequest(h)
	case c.q.SendsXRC():
		return violation("%v is not for an %v QP", h.Opcode, verbs.XRCSend)
	case !c.reliable && op != verbs.OpSend && op != verbs.OpWrite && op != verbs.OpWriteImm:
		return violation("%v is not for a UC QP", h.Opcode)
	}
	req := qp.Request{Op: requestOps[h.Opcode], Addr: h.Addr, Key: h.Key, Length: h.Total, Value: h.Value, Compare: h.Compare, SRQN: c.srqn}
	if h.Opcode == framing.OpWriteFirst && h.Flags&framing.FlagTakesReceive != 0 {
		req.Op = verbs.OpWriteImm
	}
	c.skipping, c.unready, c.ready = false, c.unready || c.ready, false
	c.act(r.Begin(&req, &c.spare), req.Op, h.Flags)
	return nil
}

// act follows the responder's verdict on a request.
func (c *Connected) act(verdict qp.Verdict, op verbs.Opcode, flags framing.Flags) {
	switch verdict {
	case qp.Accepted:
		// A requester that tries again unbidden sends only the start, and waits to hear.
		c.sink, c.ready, c.unready = c.q.Responder.Sink(), c.unready, false
	case qp.Done:
		if op == verbs.OpRead || op == verbs.OpFetchAdd || op == verbs.OpCompareSwap {
			c.queueReply()
		}
		c.carriedOut(flags)
	case qp.NotReady:
		c.skipping, c.unready, c.nak, c.nakCode = true, true, true, framing.NakRNR
	default:
		c.discard()
	}
}

// discard passes over the rest of a message that has been refused.
func (c *Connected) discard() { c.sink, c.skipping = nil, true }

func (c *Connected) continueRequest(h *framing.Header) error {
	op, done, total, _ := c.q.Responder.Arriving()
	part, end, ends := requestOps[h.Opcode], h.Offset+h.Length, h.Opcode.Ends()
	if (part == verbs.OpSend) != (op == verbs.OpSend) || h.Offset != done || end > total || ends != (end == total) || ends && part != op {
		return violation("its %v of %d bytes at %d does not continue the message", h.Opcode, h.Length, h.Offset)
	}
	c.sink = c.q.Responder.Sink()
	return nil
}

// finishRequest delivers a send or write whose last frame, h, has been placed.
func (c *Connected) finishRequest(h *framing.Header) {
	end := ending(h)
	c.act(c.q.Responder.Finish(&end), verbs.OpSend, h.Flags)
}

func ending(h *framing.Header) qp.Ending {
	return qp.Ending{
		Imm: h.Imm, HasImm: h.Opcode.HasImm(), Solicited: h.Flags&framing.FlagSolicited != 0, MSN: h.MSN,
		Key: h.Key, Invalidates: h.Opcode == framing.OpSendLastInv || h.Opcode == framing.OpSendOnlyInv,
	}
}

func (c *Connected) carriedOut(flags framing.Flags) {
	c.ackWanted = c.ackWanted || flags&framing.FlagAckWanted != 0
}
