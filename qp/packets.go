package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has what only a protocol of packets needs. A message's first packet does not tell all about it, and such
// a protocol sends requests again by itself.

// Take is Next for a request that the protocol then has whole, until it completes. It returns its place, for Payload.
func (r *Requester) Take() (w *queue.SendWQE, place uint64) {
	for w = r.sendable(); w != nil && !r.mayStart(w); w = r.sendable() {
		r.settle()
	}
	place = r.next
	if w != nil {
		r.pass(w)
	}
	return w, place
}

// Payload is Source for such a request, from any offset. If that is not ready yet, the link will be driven again.
// Otherwise it has a packet's worth, as long as offsets are whole packets.
func (r *Requester) Payload(place uint64, offset uint32) (_ Source, ready bool) {
	w := r.sq.At(place)
	r.staged = r.offloads(w)
	if r.staged && r.readAhead(position{place, offset}) == 0 {
		return Source{}, false
	}
	return r.Source(w), true
}

// Extend says that the arriving send has at least that many bytes, or with last just so many.
func (r *Responder) Extend(length uint64, last bool) Verdict {
	s, room := &r.sink, min(r.held.room, framing.MaxMessage)
	if length > room {
		return r.refuse(framing.NakInvalidRequest, verbs.LocLenErr,
			framing.CauseLength.Errorf("a message does not fit the %d bytes of the receive with wr_id %#x", r.held.room, r.held.id))
	}
	s.total = uint32(length)
	if s.done == 0 && !s.stepwise {
		s.stepwise = offloaded(s.user, s.list, uint32(room), s.want)
	}
	if s.stepwise && !last { // so that its buffers are large
		s.total = uint32(room)
	} else if b := s.buffer; b != nil {
		b.Bytes = b.Bytes[:min(len(b.Bytes), s.filled+int(s.total-s.done))]
	}
	return Accepted
}

// NeedReceive says that the arriving write ends with immediate data. After NotReady it may be called again.
func (r *Responder) NeedReceive() Verdict {
	if r.takesReceive {
		return Accepted
	}
	r.op = verbs.OpWriteImm
	verdict := r.needReceive()
	r.takesReceive = r.takesReceive && verdict != NotReady
	return verdict
}

// Reject refuses a request whose packets break the protocol's rules.
func (r *Responder) Reject(why error) Verdict {
	r.takesReceive = r.takesReceive && r.sink.open
	return r.refuse(framing.NakInvalidRequest, verbs.RemInvReqErr, fmt.Errorf("refused the peer's request: %w", why))
}

// Forgive takes back the last refusal that RNRWait counted, since the peer has told of a receive.
func (r *Requester) Forgive() { r.refusals = max(r.refusals-1, 0) }

// FlushScope returns the placement types of a FLUSH, and whether it is of the whole region, from its Value.
func FlushScope(value uint64) (placements uint32, wholeRegion bool) {
	return uint32(value & flushPlacements), value&flushWholeRegion != 0
}

// FlushValue undoes FlushScope.
func FlushValue(placements uint32, wholeRegion bool) uint64 {
	if wholeRegion {
		return uint64(placements) | flushWholeRegion
	}
	return uint64(placements)
}
