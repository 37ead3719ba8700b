package roce

import (
	"encoding/binary"
	"math"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file turns our requests into packets. answers.go has what comes back.

// readPart is the most packets that one read request asks for, so that the window governs a long read too. Parts
// start at fixed places, since a responder repeats only what lies within one request.
const readPart = 32

// requester has the requests that the QP has handed over, until they complete. Its places keep the order
// oldest <= next <= unsent.
type requester struct {
	flights fifo.Queue[flight]
	cursor  uint32 // the flight that next is in, or the tail

	oldest seq // the first packet that has had no answer
	next   seq // the one to send now
	unsent seq // the first that has never gone
	end    seq // the first that no flight has

	asked      fifo.Queue[seq] // the end of each request, between oldest and next, that takes one of the responder's resources
	unasked    seq             // packets since the last that asked for an ACK
	resending  bool            // it has gone back to oldest, and more news of that loss is stale
	postponed  bool            // it waits out an RNR NAK
	unreadable bool            // the request at cursor will fail once it is the oldest

	window window
	timer  timer
}

// flight is a request, and its packets. Those of a read are its responses.
type flight struct {
	w          *queue.SendWQE
	place      uint64
	first, end seq
}

// needsResponse reports whether no ACK can complete the request.
func (f *flight) needsResponse() bool { return f.w.Class != qp.Carrying }

// partEnd returns the end of the part that has a packet.
func (f *flight) partEnd(at seq) seq { return min(f.end, at-(at-f.first)%readPart+readPart) }

var requestForms = [16]forms{
	verbs.OpWrite:    {ibpacket.WriteOnly, ibpacket.WriteFirst, ibpacket.WriteMiddle, ibpacket.WriteLast},
	verbs.OpWriteImm: {ibpacket.WriteOnlyImm, ibpacket.WriteFirst, ibpacket.WriteMiddle, ibpacket.WriteLastImm},
	verbs.OpSend:     {ibpacket.SendOnly, ibpacket.SendFirst, ibpacket.SendMiddle, ibpacket.SendLast},
	verbs.OpSendImm:  {ibpacket.SendOnlyImm, ibpacket.SendFirst, ibpacket.SendMiddle, ibpacket.SendLastImm},
	verbs.OpSendInv:  {ibpacket.SendOnlyInv, ibpacket.SendFirst, ibpacket.SendMiddle, ibpacket.SendLastInv},
}

// mayRequest reports whether sendRequest is worth calling.
func (c *Connected) mayRequest() bool {
	inFlight := c.next - c.oldest
	switch {
	case !c.reliable:
		return c.q.Requester.Pending()
	case c.postponed, c.unreadable, inFlight >= c.window.size:
		return false
	case c.cursor == c.flights.Tail():
		return c.q.Requester.Pending()
	}
	f := c.flights.At(c.cursor)
	return !f.needsResponse() || inFlight == 0 ||
		c.asked.Len() < max(1, int(c.q.Attr().MaxRdAtomic)) && f.partEnd(c.next)-c.oldest <= c.window.size
}

// sendRequest adds the next packet of a request, and reports whether there was one.
func (c *Connected) sendRequest() bool {
	if !c.reliable {
		return c.sendUnreliable()
	}
	if !c.mayRequest() || c.cursor == c.flights.Tail() && !c.admit() {
		return false
	}
	f, at := c.flights.At(c.cursor), c.next
	var h ibpacket.Header
	h.PSN = at.psn(c.q.Attr().SQPSN)
	if f.needsResponse() {
		c.ask(f, &h)
	} else if !c.carry(f, &h) {
		return false
	}
	if at < c.unsent {
		c.Stats.Resent++
	}
	if c.next == f.end {
		c.cursor++
	}
	if c.timer.at == 0 || c.timer.wantsSample {
		c.timeSent(at, h.AckReq)
	}
	c.unsent = max(c.unsent, c.next)
	return true
}

// admit takes the QP's next request, and reports whether its first packet may go.
func (c *Connected) admit() bool {
	w, place := c.q.Requester.Take()
	if w == nil {
		return false
	}
	f := flight{w, place, c.end, c.end + c.packets(uint32(w.Total))}
	*c.flights.Push(), c.end = f, f.end
	return c.q.Receiving() && (!f.needsResponse() || c.mayRequest())
}

// describe makes the header of the packet of a send or a write that starts at an offset, and returns its payload's length.
func (c *Connected) describe(h *ibpacket.Header, w *queue.SendWQE, offset uint32) uint32 {
	total := uint32(w.Total)
	n := min(total-offset, c.mtu())
	ends := offset+n == total
	h.Opcode, h.Addr, h.Key, h.Length, h.Imm = requestForms[w.Op].pick(offset == 0, ends), w.Addr, w.Key, total, w.Imm
	h.Solicited = ends && w.Op != verbs.OpWrite && w.Has(verbs.SendSolicited)
	return n
}

// carry adds the next packet of a send or a write, and reports whether it could.
func (c *Connected) carry(f *flight, h *ibpacket.Header) bool {
	r, offset := &c.q.Requester, uint32(c.next-f.first)*c.mtu()
	source, ready := r.Payload(f.place, offset)
	if !ready {
		return false
	}
	n := c.describe(h, f.w, offset)
	h.AckReq = c.next+1 == f.end || c.next+1-c.oldest >= c.window.size || 4*c.unasked >= c.window.size || c.pacer.rate != 0
	if err := c.batch.addFrom(h, &source, offset, n); err != nil {
		if c.unreadable = c.cursor != c.flights.Head(); !c.unreadable && !r.Blocked() {
			r.Fail(verbs.LocProtErr, err)
		}
		return false
	}
	c.next, c.unasked = c.next+1, c.unasked+1
	if h.AckReq {
		c.unasked = 0
	}
	return true
}

// ask adds a request that has a response: an atomic, a flush, or the rest of a part of a read.
func (c *Connected) ask(f *flight, h *ibpacket.Header) {
	w, end := f.w, f.partEnd(c.next)
	h.AckReq, h.Addr, h.Key, h.Value = true, w.Addr, w.Key, w.Value
	var word [8]byte
	var payload []byte
	switch w.Op {
	case verbs.OpRead:
		offset := uint32(c.next-f.first) * c.mtu()
		h.Opcode, h.Addr, h.Length = ibpacket.Read, w.Addr+uint64(offset), min(uint32(w.Total)-offset, uint32(end-c.next)*c.mtu())
	case verbs.OpCompareSwap:
		h.Opcode, h.Compare = ibpacket.CompareSwap, w.Compare
	case verbs.OpFetchAdd:
		h.Opcode = ibpacket.FetchAdd
	case verbs.OpAtomicWrite:
		h.Opcode, h.Length, payload = ibpacket.AtomicWrite, uint32(len(word)), binary.NativeEndian.AppendUint64(word[:0], w.Value)
	default:
		placements, whole := qp.FlushScope(w.Value)
		h.Opcode, h.Flush, h.Length = ibpacket.Flush, placements, uint32(w.Compare)
		if whole || w.Compare > math.MaxUint32 { // which no packet can name
			h.Flush |= flushWholeRegion
		}
	}
	c.batch.add(h, payload...)
	*c.asked.Push(), c.next = end, end
}

// The fields of a FETH.
const flushPlacements, flushWholeRegion = 0xF, 1 << 4
