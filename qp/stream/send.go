package stream

import (
	"errors"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file turns our requests into frames.

// forms are the opcodes of a message's frames. One that is never cut has only the first.
type forms struct{ only, first, middle, last framing.Opcode }

var requestForms = [16]forms{
	verbs.OpWrite:       {framing.OpWriteOnly, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLast},
	verbs.OpWriteImm:    {framing.OpWriteOnlyImm, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLastImm},
	verbs.OpSend:        {framing.OpSendOnly, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLast},
	verbs.OpSendImm:     {framing.OpSendOnlyImm, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastImm},
	verbs.OpSendInv:     {framing.OpSendOnlyInv, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastInv},
	verbs.OpRead:        {only: framing.OpRead},
	verbs.OpCompareSwap: {only: framing.OpCompareSwap},
	verbs.OpFetchAdd:    {only: framing.OpFetchAdd},
	verbs.OpAtomicWrite: {only: framing.OpAtomicWrite},
	verbs.OpFlush:       {only: framing.OpFlush},
}

// pick returns the form for n bytes at offset in a message of total.
func (f *forms) pick(offset, n, total uint32) framing.Opcode {
	switch {
	case n == total:
		return f.only
	case offset == 0:
		return f.first
	case offset+n == total:
		return f.last
	}
	return f.middle
}

// fit returns how much of what is left of a message goes in the next frame.
func (c *Connected) fit(out *link.Output, offset, left, total uint32) uint32 {
	if c.lanes != nil {
		left = min(left, c.lanes.longest(offset, total))
	}
	return min(left, uint32(out.Limit()), framing.MaxPayload)
}

// sendRequest adds the next frame of a request, and reports whether there was one.
func (c *Connected) sendRequest(out *link.Output) bool {
	r := &c.q.Requester
	w, offset, left := r.Next()
	if w == nil {
		return false
	}
	if w.Op == verbs.OpFlush && !c.agreed(framing.FeatureFlush) {
		r.Fault(verbs.RemInvReqErr, errors.New("the peer's release has no FLUSH"))
		return true
	}
	if c.reliable && !c.sentStart {
		c.sentStart = true
		c.control(out, &framing.Header{Opcode: framing.OpStart, PSN: c.q.Attr().SQPSN})
	}
	if c.q.SendsXRC() && offset == 0 {
		const numberMask = 1<<24 - 1
		c.control(out, &framing.Header{Opcode: framing.OpSelect, PSN: *w.SRQN() & numberMask})
	}
	var h framing.Header // a literal would be built elsewhere and copied
	source := r.Source(w)
	c.describe(&h, w, offset, c.fit(out, offset, left, uint32(w.Total)))
	if !c.reliable && h.Length >= DirectFrom && slow(distance(out, &h, &source)) {
		c.describe(&h, w, offset, copyWidth)
	}
	if err := c.frame(out, &h, &source); err != nil {
		r.Fault(verbs.LocProtErr, err)
		return true
	}
	if c.lanes != nil {
		c.lanes.noteRequest(w, offset)
	}
	c.told(h.Ack)
	r.Advance(w, h.Length)
	return true
}

// describe makes the header for n bytes of a request, from an offset on.
func (c *Connected) describe(h *framing.Header, w *queue.SendWQE, offset, n uint32) {
	f := &requestForms[w.Op]
	h.Opcode, h.Flags, h.MSN, h.Offset, h.Length, h.Ack = f.only, 0, w.MSN, offset, n, c.ack()
	h.Addr, h.Key, h.Total, h.Value, h.Compare, h.Imm = w.Addr, w.Key, uint32(w.Total), w.Value, w.Compare, w.Imm
	if w.Class == qp.Carrying {
		h.Opcode = f.pick(offset, n, h.Total)
	}
	ends := h.Opcode.Ends()
	if ends && w.Has(verbs.SendSignaled) && c.reliable {
		h.Flags |= framing.FlagAckWanted
	}
	if ends && w.Has(verbs.SendSolicited) {
		h.Flags |= framing.FlagSolicited
	}
	if h.Opcode == framing.OpWriteFirst && w.Op == verbs.OpWriteImm {
		h.Flags |= framing.FlagTakesReceive
	}
}

// frame adds a header and its part of a payload. If a key fails it adds nothing, and says why.
func (c *Connected) frame(out *link.Output, h *framing.Header, source *qp.Source) error {
	if c.lanes != nil && c.lanes.filling != nil {
		return c.lanes.divert(h, source)
	}
	start := out.Mark()
	if c.reliable && h.Length >= DirectFrom {
		pad(out, h, source)
	}
	out.Buf = h.Append(out.Buf)
	err := source.AddTo(out, h.Offset, h.Length)
	if err != nil {
		out.Truncate(start)
	}
	return err
}

// control adds a frame that is all header.
func (c *Connected) control(out *link.Output, h *framing.Header) {
	h.Ack = c.ack()
	out.Buf = h.Append(out.Buf)
	c.told(h.Ack)
}
