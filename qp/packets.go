package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has what only a protocol of packets needs. A message's first packet does not tell all about it, and such
// a protocol sends requests again by itself.

// Extend says that the arriving send has at least that many bytes. Finish takes the last word as its length.
func (r *Responder) Extend(length uint64) Verdict {
	if length > min(r.held.room, framing.MaxMessage) {
		return r.refuse(framing.NakInvalidRequest, verbs.LocLenErr,
			framing.CauseLength.Errorf("a message does not fit the %d bytes of the receive with wr_id %#x", r.held.room, r.held.id))
	}
	r.sink.total = uint32(length)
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
