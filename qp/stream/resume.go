package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp"
)

// This file moves a QP from one link to the next.

// Positions returns where this side stands, for a greeting. They hold from the
// moment that the QP stops using its old link.
func (c *Connected) Positions() (requests, responses framing.Position) {
	requests.MSN = c.expected()
	_, requests.Offset, _, _ = c.q.Responder.Arriving()
	responses.MSN, responses.Offset = c.q.Requester.Received()
	return requests, responses
}

// Resume readies the QP for a new link, given the peer's positions. If
// those cannot be right it changes nothing, and the error wraps framing.ErrMalformed.
func (c *Connected) Resume(requests, responses framing.Position) error {
	r := &c.q.Responder
	if !c.reliable {
		c.q.Requester.Lost()
		r.Abandon()
		c.input, c.skipping = input{}, true
		return nil
	}
	unsent, ok := c.findResponse(responses)
	if !ok {
		return violation("it resumes at byte %d of response %d, which is not in flight", responses.Offset, responses.MSN)
	}
	if !c.q.Requester.Rewind(requests.MSN, requests.Offset) {
		return violation("it resumes at byte %d of request %d, which is not in flight", requests.Offset, requests.MSN)
	}
	if _, done, _, _ := r.Arriving(); done == 0 && r.Refusal() == nil {
		r.Abandon()
	}
	c.input, c.sentStart, c.lanes = input{bulk: c.bulk}, false, nil
	c.unsent, c.offset, c.acked, c.ackWanted = unsent, responses.Offset, responses.MSN, responses.MSN != c.expected()
	c.skipping, c.nak, c.unready, c.ready = false, false, false, false
	return nil
}

// findResponse returns the first response that the peer lacks.
func (c *Connected) findResponse(at framing.Position) (pos uint32, ok bool) {
	count, behind := c.q.Responder.Count(), uint64(c.expected()-at.MSN)
	if behind > min(count, qp.MaxInFlight) {
		return 0, false
	}
	oldest := count - behind
	for pos = c.responses.Head(); pos != c.responses.Tail(); pos++ {
		if r := c.responses.At(pos); r.request >= oldest {
			return pos, at.Offset == 0 || r.request == oldest && at.Offset < r.Length()
		}
	}
	return pos, at.Offset == 0
}

// Restart forgets the session, so that the QP can start one with a peer that
// was reset. No request may be in flight.
func (c *Connected) Restart() {
	c.requests, c.replies = requests{}, replies{}
	c.q.Responder.Enforce()
	c.q.Responder.Seek(0)
	c.q.Requester.Renumber(0)
}

// DropSends completes the requests of a UC queue pair that cannot reach its peer.
func (c *Connected) DropSends() {
	r := &c.q.Requester
	r.Lost()
	for w, _, _ := r.Next(); w != nil; w, _, _ = r.Next() {
		r.Discard(w)
	}
	r.CompleteSent()
}
