package stream

import (
	"encoding/binary"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file reads frames, and acts on those that answer our requests. requests.go has the peer's.

// DirectFrom is the payload size from which reading straight into a region beats copying.
const DirectFrom = 32 << 10

// input is where a link's bytes have got to.
type input struct {
	decoder framing.Decoder
	midway  bool     // the decoder is inside a frame
	gap     bool     // or else it has read a GAP, and waits for that piece
	sink    *qp.Sink // of that frame's payload, unless it is discarded
	bulk    bool     // the last payload was worth placing directly
	word    [8]byte  // an atomic's result, on its way to memory
}

// Receive implements link.Protocol.
func (c *Connected) Receive(p []byte) (done int, _ error) {
	if c.predictable() {
		if done = c.receivePredicted(p); done == len(p) {
			return done, nil
		}
	}
	return c.receive(p, done)
}

func (c *Connected) receive(p []byte, done int) (int, error) {
	h := c.decoder.Header()
	for done < len(p) && c.q.Receiving() {
		if c.gap || !c.midway && c.mustWait(framing.Opcode(p[done])) {
			return done, nil
		}
		piece, n, err := c.decoder.Next(p[done:])
		done, c.midway = done+n, !piece.End
		if piece.Start {
			err = c.beginFrame(h)
		}
		if err != nil {
			return done, err
		}
		if c.sink != nil && !c.sink.Put(piece.Payload) {
			c.discard()
		}
		if piece.End {
			c.endFrame(h)
		}
		if done < len(p) && predicted[p[done]] && c.predictable() {
			done += c.receivePredicted(p[done:])
		}
	}
	return len(p), nil
}

func (c *Connected) beginFrame(h *framing.Header) error {
	r := &c.q.Requester
	if h.Length > 0 {
		c.bulk = h.Length >= DirectFrom || c.lanes != nil && (!h.Opcode.Begins() || !h.Opcode.Ends())
	}
	if c.reliable {
		if err := r.Acknowledge(h.Ack); err != nil {
			return violation("%v", err)
		}
	}
	switch op := h.Opcode; {
	case !c.q.Receiving():
	case op.IsRequest():
		return c.beginRequest(h)
	case op == framing.OpGoodbye:
		if c.reliable && h.MSN != 0 {
			c.q.Responder.Invalid(framing.Cause(h.MSN))
		}
		return ErrGoodbye
	case !c.reliable, op == framing.OpDatagram, op == framing.OpDatagramImm, op == framing.OpCM:
		return violation("%v is not for an %v QP", op, c.q.Type())
	case op == framing.OpPiece, op == framing.OpReadRespPiece, op == framing.OpGap && c.lanes == nil:
		return violation("%v is not for this connection", op)
	case op == framing.OpGap:
		c.gap, c.midway = true, true
		return c.lanes.adopt()
	case op == framing.OpAck:
	case op == framing.OpProbe:
		c.probed()
	case op == framing.OpNak:
		return c.refused(h)
	case op == framing.OpReady:
		if h.MSN == r.Oldest() {
			r.Ready()
		}
	case op == framing.OpSelect:
		return c.selectSRQ(h.PSN)
	case op == framing.OpStart:
		c.start(h.PSN)
	default:
		return c.beginResponse(h)
	}
	return nil
}

func (c *Connected) endFrame(h *framing.Header) {
	switch {
	case c.sink == nil, !h.Opcode.Ends():
	case h.Opcode.IsRequest():
		c.finishRequest(h)
	default:
		c.q.Requester.Answered()
	}
	c.sink = nil
}

// refused handles a NAK, which the peer sends only of the oldest request.
func (c *Connected) refused(h *framing.Header) error {
	switch r := &c.q.Requester; {
	case !r.InFlight() || r.Oldest() != h.MSN:
		return violation("it refuses request %d, which is not the oldest in flight", h.MSN)
	case h.Nak == framing.NakRNR:
		r.NotReady(h.RNRTimer)
	default:
		if h.Nak == framing.NakSequence {
			c.q.Counts[hw.SequenceNaks]++
		}
		r.Refused(h.Nak, h.Cause)
	}
	return nil
}

// beginResponse checks the header of a frame that answers a read or an atomic.
func (c *Connected) beginResponse(h *framing.Header) error {
	w, done := c.q.Requester.Awaiting()
	atomic := h.Opcode == framing.OpAtomicAck
	if w == nil || w.MSN != h.MSN || (w.Op == verbs.OpRead) == atomic {
		return violation("nothing awaits its %v for request %d", h.Opcode, h.MSN)
	}
	end := uint64(h.Offset) + uint64(h.Length)
	if atomic {
		binary.NativeEndian.PutUint64(c.word[:], h.Value)
		end = uint64(len(c.word))
	}
	if h.Offset != done || end > w.Total || h.Opcode.Ends() != (end == w.Total) {
		return violation("its %v of %d bytes at %d does not fit a read of %d", h.Opcode, h.Length, h.Offset, w.Total)
	}
	c.sink = c.q.Requester.Result()
	if atomic && c.sink != nil {
		c.sink.Put(c.word[:]) // the next Put tells of a failure
	}
	return nil
}

// Bulk implements link.Placer.
func (c *Connected) Bulk() bool { return c.bulk }

// Target implements link.Placer.
func (c *Connected) Target(parts [][]byte) ([][]byte, bool) {
	if c.sink == nil || !c.bulk {
		return parts, c.bulk && (!c.midway || c.gap)
	}
	more := c.sink.Target(parts, uint32(c.decoder.Remaining()))
	return more, len(more) > len(parts) || c.decoder.Remaining() <= qp.MaxHeld
}

// Placed implements link.Placer.
func (c *Connected) Placed(n int) {
	if c.sink != nil && !c.sink.Placed(n) {
		c.discard()
	}
	c.decoder.Skip(n)
	if c.decoder.Remaining() == 0 { // a Target never holds a message's end, so no message ends here
		c.sink, c.midway = nil, false
	}
}
