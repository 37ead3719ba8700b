package roce

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// replies is what the peer is owed. No ACK or NAK passes a response that has not been sent.
type replies struct {
	// kept has as many as may be in flight, sent or not: any may be lost, and an atomic cannot be done again.
	kept  fifo.Queue[reply]
	due   int         // those with packets to send
	fresh int         // those that have never wholly gone
	spare qp.Response // where the next is made

	// placed follows the last packet of a send or a write, which is what an ACK names. Linux's rxe would take the
	// ACK of a read's PSN for its response.
	placed  seq
	acked   seq // what the last has said
	ackDue  bool
	nak     ibpacket.Syndrome // one that is due and does not end the QP, or 0
	starved bool              // the expected packet has been refused for want of a receive

	landings fifo.Queue[landing]
}

// A landing is a request in the responder's Lag: its last packet, and what placed was before that.
type landing struct {
	request        uint64
	packet, placed seq
}

// oldestLanding returns the first request that is not in memory yet, or never will be, or nil.
func (c *Connected) oldestLanding() *landing {
	for r := &c.q.Responder; c.landings.Len() > 0; c.landings.Pop() {
		if l := c.landings.Front(); l.request >= r.Count()-uint64(r.Lag()) {
			return l
		}
	}
	return nil
}

type reply struct {
	qp.Response
	op         verbs.Opcode
	addr       uint64
	key        uint32
	request    uint64 // how many had been carried out before it
	first, end seq
	fresh      bool

	from, next, to seq // the packets that were last asked for, and how far those have gone
}

var responseForms = forms{ibpacket.ResponseOnly, ibpacket.ResponseFirst, ibpacket.ResponseMiddle, ibpacket.ResponseLast}

var nakSyndromes = map[framing.NakCode]ibpacket.Syndrome{
	framing.NakInvalidRequest: ibpacket.NakInvalid, framing.NakAccess: ibpacket.NakAccess, framing.NakOperation: ibpacket.NakOperational,
}

func (c *Connected) replying() bool { return c.due > 0 }

// Answering implements qp.Protocol.
func (c *Connected) Answering() int { return c.fresh }

// Replenished implements qp.Protocol. It repeats the last ACK, which any requester may be sent, and which ends the wait of ours.
func (c *Connected) Replenished() {
	c.ackDue = c.ackDue || c.starved
}

// queueReply queues spare, which answers the expected packet.
func (c *Connected) queueReply(req *qp.Request, request uint64) {
	if c.kept.Len() >= framing.MaxReads {
		c.finishReply(c.kept.Pop())
	}
	p, first := c.kept.Push(), c.expected
	c.expected += c.packets(req.Length)
	*p, c.spare = reply{
		Response: c.spare, op: req.Op, addr: req.Addr, key: req.Key, request: request, fresh: true,
		first: first, end: c.expected, from: first, next: first, to: c.expected,
	}, qp.Response{Copied: p.Copied[:0]}
	c.due, c.fresh = c.due+1, c.fresh+1
}

func (c *Connected) finishReply(p *reply) {
	if p.next < p.to {
		c.due--
	}
	if p.fresh {
		c.fresh--
	}
	p.next, p.fresh = p.to, false
}

// repeat answers a request again, or the part of a read that it asks for.
func (c *Connected) repeat(at seq, op verbs.Opcode, h *ibpacket.Header) {
	for pos := c.kept.Head(); pos != c.kept.Tail(); pos++ {
		p, to := c.kept.At(pos), at+1
		if op == verbs.OpRead {
			to = at + c.packets(h.Length)
		}
		if at < p.first || to > p.end || op != p.op || h.Key != p.key || h.Addr != p.addr+uint64(at-p.first)*uint64(c.mtu()) {
			continue
		}
		if p.next == p.to {
			c.due++
		}
		p.from, p.next, p.to = at, at, to
		c.Stats.Resent += uint64(to - at)
		return
	}
	c.Stats.BadPackets++
}

// sendResponse adds the next packet of the oldest response that is due, and reports whether there was one.
func (c *Connected) sendResponse() bool {
	if !c.replying() {
		return false
	}
	r, pos := &c.q.Responder, c.kept.Tail()-1
	for left := c.due; ; pos-- {
		if p := c.kept.At(pos); p.next < p.to {
			if left--; left == 0 {
				break
			}
		}
	}
	p := c.kept.At(pos)
	if p.request >= r.Count() { // it has failed, in the Lag
		c.finishReply(p)
		return true
	}
	offset := uint32(p.next-p.first) * c.mtu()
	if _, ready := r.Prepare(&p.Response, offset); !ready || p.request >= r.Count()-uint64(r.Lag()) {
		return false
	}
	h := ibpacket.Header{
		Opcode: responseForms.pick(p.next == p.from, p.next+1 == p.to), PSN: p.next.psn(c.q.Attr().RQPSN),
		Syndrome: ibpacket.Acked, MSN: uint32(p.request + 1), Value: p.Value,
	}
	if p.op == verbs.OpCompareSwap || p.op == verbs.OpFetchAdd {
		h.Opcode = ibpacket.AtomicAck
	}
	source := r.Source(&p.Response)
	if err := c.batch.addFrom(&h, &source, offset, min(p.Length()-offset, c.mtu())); err != nil {
		c.withdraw(pos, err)
		return true
	}
	if p.next+1 < p.to {
		p.next++
		return true
	}
	if p.fresh && p.op != verbs.OpFlush && p.op != verbs.OpAtomicWrite {
		r.Responded(&p.Response)
	}
	c.finishReply(p)
	return true
}

// withdraw follows a read whose memory has gone. The first time, that refuses it and whatever came after. Later the
// request may be a stale copy, and the program within its rights, so it only goes unanswered.
func (c *Connected) withdraw(pos uint32, why error) {
	p := c.kept.At(pos)
	if !p.fresh {
		c.finishReply(p)
		return
	}
	c.expected, c.landings = p.next, fifo.Queue[landing]{}
	for ; pos != c.kept.Tail(); pos++ {
		c.finishReply(c.kept.At(pos))
	}
	c.q.Responder.Unreadable(p.request, why)
}

// caughtUp reports whether every request that has come may be acknowledged.
func (c *Connected) caughtUp() bool { return !c.replying() && c.q.Responder.Lag() == 0 }

// owesVerdict reports whether a NAK can go now.
func (c *Connected) owesVerdict() bool {
	return (c.nak != 0 || c.q.Responder.Refusal() != nil) && c.caughtUp()
}

// mayAck reports whether an ACK could say all that is wanted, or at least something new.
func (c *Connected) mayAck() bool {
	l := c.oldestLanding()
	return !c.replying() && (l == nil || l.placed > c.acked)
}

// sendVerdict adds what follows the last response: a NAK that is due, and an ACK.
func (c *Connected) sendVerdict() {
	if c.nak != 0 && c.caughtUp() {
		c.acknowledgeWith(c.nak, c.expected)
		c.nak = 0
	}
	switch l := c.oldestLanding(); {
	case !c.ackDue || !c.mayAck():
	case l != nil:
		c.acked = l.placed
		c.acknowledgeWith(ibpacket.Acked, c.acked-1)
	default:
		c.acked, c.ackDue = c.placed, false
		c.acknowledgeWith(ibpacket.Acked, c.acked-1)
	}
}

// sendLastVerdict is sendVerdict for a QP that is ending.
func (c *Connected) sendLastVerdict() {
	if refusal := c.q.Responder.Refusal(); refusal == nil || !c.caughtUp() {
		c.nak = 0
		c.sendVerdict()
	} else if l := c.oldestLanding(); l != nil {
		c.acknowledgeWith(nakSyndromes[refusal.Code], l.packet)
	} else {
		c.acknowledgeWith(nakSyndromes[refusal.Code], c.expected)
	}
}

func (c *Connected) acknowledgeWith(syndrome ibpacket.Syndrome, packet seq) {
	c.batch.add(&ibpacket.Header{Opcode: ibpacket.Ack, PSN: packet.psn(c.q.Attr().RQPSN), Syndrome: syndrome, MSN: uint32(c.q.Responder.Count())})
}
