package stream

import (
	"encoding/binary"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file and predictreceive.go have RC's common case in a straight line, after TCP's header prediction: a
// request of one frame, in turn, that can take one of the QP's shortcuts. Whatever is unusual is left to the general path.
//
// They spell out headers that package framing defines. TestPredictionChangesNothing holds the two equal.

// The extensions of the headers that have one here.
const immSize, rangeSize, atomicSize, wordSize = 4, 16, 28, 8

// sendPredicted adds the requests at the front of what is unsent, while they are of that kind.
func (c *Connected) sendPredicted(out *link.Output) {
	if !c.q.Requester.Plain() || !c.sentStart || c.replying() {
		return
	}
	before := len(out.Buf)
	c.framePredicted(out)
	if len(out.Buf) != before {
		c.acked, c.ackWanted = c.expected(), false
	}
}

func (c *Connected) framePredicted(out *link.Output) (ok bool) {
	defer mem.EndGuard(mem.BeginGuard(), &ok)
	be, r, ack := binary.BigEndian, &c.q.Requester, uint64(c.expected())
	for room, longest := out.CopyLimit(), uint64(min(out.Limit(), qp.CopyLimit)); len(out.Buf) < room; {
		w := r.Peek(longest)
		if w == nil {
			return true
		}
		start, n := len(out.Buf), int(w.Total)
		if cap(out.Buf)-start < framing.MaxHeaderSize+n {
			out.Buf = slices.Grow(out.Buf, framing.MaxHeaderSize+n)
		}
		h := (*[framing.MaxHeaderSize]byte)(out.Buf[start : start+framing.MaxHeaderSize])
		var opcode framing.Opcode
		var extension int
		switch w.Op {
		case verbs.OpSend:
			opcode = framing.OpSendOnly
		case verbs.OpSendImm:
			opcode, extension = framing.OpSendOnlyImm, immSize
			be.PutUint32(h[16:], w.Imm)
		case verbs.OpWrite:
			opcode, extension = framing.OpWriteOnly, rangeSize
			be.PutUint64(h[16:], w.Addr)
			be.PutUint64(h[24:], uint64(w.Key)<<32|w.Total)
		case verbs.OpRead:
			opcode, extension, n = framing.OpRead, rangeSize, 0
			be.PutUint64(h[16:], w.Addr)
			be.PutUint64(h[24:], uint64(w.Key)<<32|w.Total)
		case verbs.OpFetchAdd, verbs.OpCompareSwap:
			opcode, extension, n = requestForms[w.Op].only, atomicSize, 0
			be.PutUint64(h[16:], w.Addr)
			be.PutUint32(h[24:], w.Key)
			be.PutUint64(h[28:], w.Value)
			be.PutUint64(h[36:], w.Compare)
		default:
			return true
		}
		// Signalled and solicited are the next bits up from the frame's flags for them.
		flags := w.Flags & uint8(verbs.SendSignaled|verbs.SendSolicited) >> 1
		be.PutUint64(h[:], uint64(opcode)<<56|uint64(flags)<<48|uint64(w.MSN)<<32)
		be.PutUint64(h[8:], uint64(n)<<32|ack<<16|uint64(extension)<<8)
		start += framing.HeaderSize + extension
		frames := out.Buf[:start+n]
		if w.Class == qp.Fetching && !r.TakeFetch(w) || w.Class != qp.Fetching && !r.TakePayload(w, frames[start:]) {
			return true
		}
		out.Buf = frames
	}
	return true
}

// replyPredicted adds the responses at the front of what is unsent, while they are of atomics or short reads.
func (c *Connected) replyPredicted(out *link.Output) {
	be := binary.BigEndian
	for room := out.CopyLimit(); c.replying() && c.offset == 0 && len(out.Buf) < room && c.q.Responder.Plain(); {
		r := c.responses.At(c.unsent)
		msn, n := uint64(framing.MSN(r.request)), uint64(len(r.Copied))
		switch {
		case r.Atomic:
			out.Buf = be.AppendUint64(out.Buf, uint64(framing.OpAtomicAck)<<56|msn<<32)
			out.Buf = be.AppendUint64(be.AppendUint64(out.Buf, msn<<16|wordSize<<8), r.Value)
		case n == 0 || n > uint64(out.Limit()):
			return
		default:
			out.Buf = be.AppendUint64(out.Buf, uint64(framing.OpReadRespOnly)<<56|msn<<32)
			out.Buf = append(be.AppendUint64(out.Buf, n<<32|msn<<16), r.Copied...)
		}
		c.replied(r)
	}
}
