package qp

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Positions returns where this side stands, for a greeting. They hold from the
// moment that the QP stops receiving from its old connection.
func (q *QP) Positions() (requests, responses framing.Position) {
	requests.MSN = framing.MSN(q.resp.expect)
	if q.resp.message.open {
		requests.Offset = q.resp.sink.done
	}
	return requests, framing.Position{MSN: q.msnAt(q.sq.Head()), Offset: q.req.result.done}
}

// Resume readies the QP for a new connection, given the peer's positions. If
// those cannot be right it changes nothing, and the error wraps framing.ErrMalformed.
func (q *QP) Resume(requests, responses framing.Position) error {
	r, s := &q.req, &q.resp
	if q.config.Type == verbs.UC {
		q.Sent() // or lost, which UC allows
		r.offset, s.message, s.skipping = 0, message{}, true
	} else {
		next, ok := q.findRequest(requests)
		if !ok {
			return violation("it resumes at byte %d of request %d, which is not in flight", requests.Offset, requests.MSN)
		}
		unsent, ok := s.findResponse(responses)
		if !ok {
			return violation("it resumes at byte %d of response %d, which is not in flight", responses.Offset, responses.MSN)
		}
		q.rewind(next, requests.Offset)
		r.started, r.waiting = false, false
		s.unsent, s.offset, s.acked = unsent, responses.Offset, responses.MSN
		s.ackWanted = s.acked != framing.MSN(s.expect)
		s.message.open = s.message.open && s.sink.done > 0
		s.skipping, s.nak, s.starved, s.ready = false, false, false, false
	}
	q.decoder, q.frame, q.midway = framing.Decoder{}, between, false
	q.advance()
	return nil
}

// findRequest returns the place in the send queue of the request that the peer expects.
func (q *QP) findRequest(at framing.Position) (pos uint64, ok bool) {
	for pos = q.sq.Head(); pos != q.req.begun; pos++ {
		if w := q.sq.At(pos); w.Class != local && w.MSN == at.MSN {
			return pos, at.Offset == 0 || w.Class == carrying && uint64(at.Offset) < w.Total
		}
	}
	return pos, at.MSN == q.msnAt(pos) && at.Offset == 0
}

// findResponse returns the first response that the peer lacks.
func (s *responder) findResponse(at framing.Position) (pos uint32, ok bool) {
	behind := uint64(framing.MSN(s.expect) - at.MSN)
	if behind > min(s.expect, MaxWR) {
		return 0, false
	}
	oldest := s.expect - behind
	for pos = s.responses.Head(); pos != s.responses.Tail(); pos++ {
		if r := s.responses.At(pos); r.request >= oldest {
			return pos, at.Offset == 0 || r.request == oldest && at.Offset < r.source[0].Length
		}
	}
	return pos, at.Offset == 0
}

// Restart forgets the session, so that the QP can start one with a peer that
// was reset. No request may be InFlight.
func (q *QP) Restart() {
	if q.resp.refusal != nil && q.Receiving() {
		q.failResponder()
	}
	q.resp = responder{established: q.resp.established, held: q.resp.held, holding: q.resp.holding}
	q.req.nextMSN = 0
	for pos := q.sq.Head(); pos != q.sq.Tail(); pos++ {
		w := q.sq.At(pos)
		if w.MSN = q.req.nextMSN; w.Class != local {
			q.req.nextMSN++
		}
	}
}

// DropSends completes the requests of a UC queue pair that cannot reach its peer.
func (q *QP) DropSends() {
	q.Sent()
	q.req.offset = 0
	var void Output
	for q.sendable() != nil {
		void.Reset(framing.MaxPayload)
		before := q.stats.SentMessages
		q.Fill(&void)
		q.Sent()
		q.stats.Dropped += q.stats.SentMessages - before
	}
}
