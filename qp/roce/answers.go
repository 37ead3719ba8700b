package roce

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file acts on the answers to our requests: ACKs, NAKs and responses.

// rnrDoublings keeps an endless wait for a receive to 16 ms a time. A card does not say when it has one.
const rnrDoublings = 4

var nakCodes = map[ibpacket.Syndrome]framing.NakCode{
	ibpacket.NakInvalid: framing.NakInvalidRequest, ibpacket.NakAccess: framing.NakAccess, ibpacket.NakOperational: framing.NakOperation,
}

// receiveResponse reports whether the packet has been dealt with.
func (c *Connected) receiveResponse(h *ibpacket.Header, payload []byte) bool {
	at := locate(h.PSN, c.q.Attr().SQPSN, c.oldest)
	acks := h.Opcode == ibpacket.ResponseMiddle || h.Syndrome.IsAck()
	switch {
	case c.q.Requester.Blocked():
		return false
	case at >= c.unsent, !acks && h.Opcode != ibpacket.Ack:
		c.Stats.BadPackets++
	case at < c.oldest:
		if c.postponed && acks && h.Opcode == ibpacket.Ack { // see Replenished
			c.q.Requester.Forgive()
			c.resume()
		}
	case !acks:
		c.refused(at, h.Syndrome)
	case h.Opcode == ibpacket.Ack:
		if !c.acknowledge(at + 1) {
			c.q.Counts[hw.ImpliedNaks]++
			c.lost()
		}
	case !c.acknowledge(at):
		c.q.Counts[hw.ImpliedNaks]++
		c.lost()
	case c.q.Receiving():
		c.answer(h.Opcode, h.Value, payload)
	}
	return true
}

// acknowledge takes the packets before end as placed. It reports whether it could: it cannot pass a missing response.
func (c *Connected) acknowledge(end seq) bool {
	reached, completed, last := c.oldest, false, framing.MSN(0)
	for reached < end && !c.flights.Front().needsResponse() {
		f := c.flights.Front()
		if reached = min(f.end, end); reached == f.end {
			completed, last = true, c.flights.Pop().w.MSN
		}
	}
	if reached > c.oldest {
		c.advance(reached)
	}
	if completed {
		_ = c.q.Requester.Acknowledge(last + 1) // they have all been sent, and none awaits a response
	}
	return reached == end
}

// advance follows the answer to the packets before end.
func (c *Connected) advance(end seq) {
	c.window.grow(end-c.oldest, c.next-c.oldest)
	c.oldest, c.resending, c.unreadable = end, false, false
	for c.asked.Len() > 0 && *c.asked.Front() <= end {
		c.asked.Pop()
	}
	if c.next < end { // they had arrived after all
		c.next, c.cursor = end, c.flights.Head()
	}
	c.timeAnswered()
	if c.postponed {
		c.resume()
	}
}

// answer takes the response whose PSN is the oldest.
func (c *Connected) answer(op ibpacket.Opcode, value uint64, payload []byte) {
	r, f := &c.q.Requester, *c.flights.Front()
	w, offset := f.w, uint32(c.oldest-f.first)*c.mtu()
	fits := op != ibpacket.AtomicAck && len(payload) == int(min(uint32(w.Total)-offset, c.mtu()))
	if w.Class == qp.Fetching && w.Op != verbs.OpRead {
		fits, payload = op == ibpacket.AtomicAck, binary.NativeEndian.AppendUint64(c.word[:0], value)
	}
	if !fits || !f.needsResponse() {
		r.Fail(verbs.BadRespErr, fmt.Errorf("the peer's %v of %d bytes does not answer it; both sides need the same path_mtu", op, len(payload)))
		return
	}
	if w.Class == qp.Fetching {
		if sink := r.Result(); sink == nil || !sink.Put(payload) {
			return
		}
	}
	if c.oldest+1 < f.end {
		c.advance(c.oldest + 1)
		return
	}
	c.flights.Pop()
	c.advance(f.end)
	if w.Class == qp.Fetching {
		r.Answered()
	} else {
		_ = r.Acknowledge(w.MSN + 1) // it has been sent
	}
}

// refused acts on the NAK of a packet, which acknowledges those before it.
func (c *Connected) refused(at seq, syndrome ibpacket.Syndrome) {
	r := &c.q.Requester
	timer, rnr := syndrome.Timer()
	code, fatal := nakCodes[syndrome]
	if !rnr && !fatal && syndrome != ibpacket.NakSequence {
		c.Stats.BadPackets++
		return
	}
	if syndrome == ibpacket.NakSequence {
		c.q.Counts[hw.SequenceNaks]++
	}
	reached := c.acknowledge(at)
	switch {
	case !c.q.Receiving():
	case fatal && at < c.flights.Front().end:
		r.Refused(code, 0)
	case fatal:
		r.Fail(verbs.RetryExcErr, errors.New("its response was lost, and a later request has ended the peer's QP"))
	case !rnr, !reached:
		c.lost()
	case !c.postponed:
		if wait := r.RNRWait(timer, rnrDoublings); wait > 0 {
			c.goBack()
			c.postpone(wait)
		}
	}
}

// lost follows news that the oldest packet, or its response, has not arrived.
func (c *Connected) lost() {
	if !c.resending {
		c.window.shrink(c.oldest, c.unsent)
		c.goBack()
	}
}

// goBack has everything from the oldest packet on sent again.
func (c *Connected) goBack() {
	c.next, c.cursor, c.resending, c.unreadable = c.oldest, c.flights.Head(), true, false
	for c.asked.Len() > 0 {
		c.asked.Pop()
	}
	c.timer.sampleEnd, c.timer.wantsSample = 0, true
}
