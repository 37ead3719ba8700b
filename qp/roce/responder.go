package roce

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file checks that the peer's packets come in order, and hands them to the QP's responder.

// responder is what is known of the peer's requests. replies.go has what they are owed.
type responder struct {
	expected seq
	skipping bool    // packets are dropped without a word until that one comes
	received uint32  // bytes of the arriving message
	word     [8]byte // an atomic's result, on its way to memory
	replies
}

var requestOps = [32]verbs.Opcode{
	ibpacket.SendFirst: verbs.OpSend, ibpacket.SendMiddle: verbs.OpSend, ibpacket.SendLast: verbs.OpSend, ibpacket.SendOnly: verbs.OpSend,
	ibpacket.SendLastImm: verbs.OpSend, ibpacket.SendOnlyImm: verbs.OpSend, ibpacket.SendLastInv: verbs.OpSend, ibpacket.SendOnlyInv: verbs.OpSend,
	ibpacket.WriteFirst: verbs.OpWrite, ibpacket.WriteMiddle: verbs.OpWrite, ibpacket.WriteLast: verbs.OpWrite, ibpacket.WriteOnly: verbs.OpWrite,
	ibpacket.WriteLastImm: verbs.OpWriteImm, ibpacket.WriteOnlyImm: verbs.OpWriteImm,
	ibpacket.Read: verbs.OpRead, ibpacket.CompareSwap: verbs.OpCompareSwap, ibpacket.FetchAdd: verbs.OpFetchAdd,
	ibpacket.AtomicWrite: verbs.OpAtomicWrite, ibpacket.Flush: verbs.OpFlush,
}

// carries reports whether a request's packets bring a payload for the responder's Sink.
func carries(op verbs.Opcode) bool {
	return op == verbs.OpSend || op == verbs.OpWrite || op == verbs.OpWriteImm
}

// receiveRequest reports whether an RC packet has been dealt with.
func (c *Connected) receiveRequest(h *ibpacket.Header, payload []byte) bool {
	r, op := &c.q.Responder, requestOps[h.Opcode]
	switch at := locate(h.PSN, c.q.Attr().RQPSN, c.expected); {
	case r.Refusal() != nil:
	case at > c.expected:
		if !c.skipping {
			c.q.Counts[hw.OutOfSequence]++
			c.skipping, c.nak = true, ibpacket.NakSequence
		}
	case at < c.expected && carries(op) && h.Opcode.Known():
		c.q.Counts[hw.Duplicates]++
		c.ackDue = true
	case at < c.expected:
		c.q.Counts[hw.Duplicates]++
		c.repeat(at, op, h)
	case r.Blocked(op, h.Opcode.Begins()):
		return false
	default:
		c.skipping, c.nak, c.starved = false, 0, false
		c.takeExpected(op, h, payload)
	}
	return true
}

func (c *Connected) takeExpected(op verbs.Opcode, h *ibpacket.Header, payload []byte) {
	r := &c.q.Responder
	last := landing{request: r.Count(), packet: c.expected, placed: c.placed}
	verdict := qp.Refused
	switch {
	case !h.Opcode.Known():
		r.Reject(fmt.Errorf("%v is not supported", h.Opcode))
	case h.Opcode.Begins() && h.Opcode.Ends() && len(payload) > 0 && c.placeQuickly(h, payload):
		c.expected++
		c.placed, c.ackDue = c.expected, c.ackDue || h.AckReq
	case carries(op):
		if verdict = c.place(op, h, payload); verdict == qp.Accepted || verdict == qp.Done {
			c.expected++
			c.placed, c.ackDue = c.expected, c.ackDue || h.AckReq
		}
	default:
		verdict = c.serve(op, h, payload)
	}
	if verdict == qp.NotReady {
		c.skipping, c.starved, c.ackDue = true, true, false // an ACK after the NAK would say that there is a receive
		c.nak = ibpacket.RNR | ibpacket.Syndrome(c.q.Attr().MinRNRTimer)
	} else if verdict == qp.Done && r.Count()-uint64(r.Lag()) <= last.request {
		c.oldestLanding() // which forgets those that have landed
		*c.landings.Push() = last
	}
}

// placeQuickly tries the responder's shortcuts on a message of one packet.
func (c *Connected) placeQuickly(h *ibpacket.Header, payload []byte) (placed bool) {
	r, sound := &c.q.Responder, false
	if !r.Plain() || !r.Established() || len(payload) > int(c.mtu()) {
		return false
	}
	defer mem.EndGuard(mem.BeginGuard(), &sound)
	switch h.Opcode {
	case ibpacket.SendOnly, ibpacket.SendOnlyImm:
		placed = r.PutSend(payload, h.Imm, h.Opcode.HasImm(), h.Solicited)
	case ibpacket.WriteOnly:
		placed = int(h.Length) == len(payload) && r.PutWrite(h.Addr, h.Key, payload)
	}
	sound = true
	return placed
}

var errSequence = errors.New("its packets are not a first, middles and a last")

// place sees to the next packet of a send or a write. It is Accepted unless it ends its message.
func (c *Connected) place(op verbs.Opcode, h *ibpacket.Header, payload []byte) qp.Verdict {
	r, n := &c.q.Responder, uint32(len(payload))
	begins, ends := h.Opcode.Begins(), h.Opcode.Ends()
	arrivingOp, _, length, arriving := r.Arriving()
	if begins {
		c.received, length = 0, h.Length
	}
	// Until its last packet, a send is known to have at least one byte more.
	least := uint64(c.received) + uint64(n)
	if !ends {
		least++
	}
	verdict := qp.Accepted
	switch {
	case begins == arriving, arriving && (op == verbs.OpSend) != (arrivingOp == verbs.OpSend):
		return r.Reject(errSequence)
	case n > c.mtu(), !ends && n != c.mtu(), !begins && n == 0:
		return r.Reject(fmt.Errorf("a packet has %d bytes, and path_mtu here is %d", n, c.mtu()))
	case op != verbs.OpSend && (least > uint64(length) || ends && least != uint64(length) || length > framing.MaxMessage):
		return r.Reject(fmt.Errorf("the packets of a write do not have its %d bytes", length))
	case begins && op == verbs.OpSend:
		if verdict = r.Begin(&qp.Request{Op: op, Length: uint32(least)}, nil); verdict == qp.Accepted && !ends {
			verdict = r.Extend(least, false)
		}
	case begins:
		verdict = r.Begin(&qp.Request{Op: op, Addr: h.Addr, Key: h.Key, Length: length}, nil)
	case op == verbs.OpSend:
		verdict = r.Extend(least, ends)
	case op == verbs.OpWriteImm:
		verdict = r.NeedReceive()
	}
	if verdict != qp.Accepted {
		return verdict
	} else if !r.Sink().Put(payload) {
		return qp.Refused
	}
	c.received += n
	if !ends {
		return qp.Accepted
	}
	return r.Finish(&qp.Ending{
		Imm: h.Imm, HasImm: h.Opcode.HasImm(), Key: h.Key, Invalidates: h.Opcode.Invalidates(), Solicited: h.Solicited, MSN: framing.MSN(r.Count()),
	})
}

// serve carries out a request that has a response.
func (c *Connected) serve(op verbs.Opcode, h *ibpacket.Header, payload []byte) qp.Verdict {
	r := &c.q.Responder
	req := qp.Request{Op: op, Addr: h.Addr, Key: h.Key, Value: h.Value, Compare: h.Compare}
	switch _, _, _, arriving := r.Arriving(); {
	case arriving:
		return r.Reject(errSequence)
	case op == verbs.OpRead && h.Length > framing.MaxMessage, op == verbs.OpAtomicWrite && (h.Length != 8 || len(payload) != 8):
		return r.Reject(fmt.Errorf("%v cannot have %d bytes", op, h.Length))
	case op == verbs.OpRead:
		req.Length = h.Length
	case op == verbs.OpAtomicWrite:
		req.Value = binary.NativeEndian.Uint64(payload)
	case op == verbs.OpFlush && h.Flush > flushPlacements|flushWholeRegion:
		return r.Reject(fmt.Errorf("its flush has type and level %#x", h.Flush))
	case op == verbs.OpFlush:
		req.Value, req.Compare = qp.FlushValue(h.Flush&flushPlacements, h.Flush&flushWholeRegion != 0), uint64(h.Length)
	}
	if c.fresh >= framing.MaxReads {
		return r.Reject(fmt.Errorf("more than %d requests await their responses", framing.MaxReads))
	}
	request := r.Count()
	verdict := r.Begin(&req, &c.spare)
	if verdict == qp.Done {
		c.queueReply(&req, request)
	}
	return verdict
}
