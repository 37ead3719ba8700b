package qp

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the ways in which requests end: acknowledged, answered, refused or failed.

// Oldest returns the MSN of the oldest unfinished request, or of the next to be posted.
func (r *Requester) Oldest() framing.MSN { return r.msnAt(r.sq.Head()) }

// Acknowledge completes the requests before ack. An error says why the peer cannot be right.
func (r *Requester) Acknowledge(ack framing.MSN) error {
	oldest := r.Oldest()
	if !oldest.Before(ack) {
		return nil
	}
	if r.msnAt(r.next)-oldest < ack-oldest {
		return fmt.Errorf("it acknowledges request %d, which has not been sent", ack-1)
	}
	for r.sq.Head() != r.next {
		if w := r.sq.Front(); w.MSN == ack {
			break
		} else if w.Class == Fetching {
			return fmt.Errorf("it acknowledges request %d without answering it", w.MSN)
		}
		r.finish(verbs.Success)
	}
	r.refusals = 0
	if r.hold == trying {
		r.hold = free
	}
	if r.sq.Len() > 0 || r.q.attr.NotifySQDrained {
		r.settle()
	}
	return nil
}

// CompleteSent completes the requests that have wholly gone, for a transport with no acknowledgements.
func (r *Requester) CompleteSent() {
	for r.sq.Head() != r.next {
		r.finish(verbs.Success)
	}
	r.settle()
}

// Awaiting returns the oldest request if it is a read or an atomic that has been sent, and how much of its result has come.
func (r *Requester) Awaiting() (w *queue.SendWQE, done uint32) {
	if r.fetches == 0 || r.sq.Front().Class != Fetching {
		return nil, 0
	}
	return r.sq.Front(), r.result.done
}

// Result returns where the rest of that result goes, or nil if the request has failed.
func (r *Requester) Result() *Sink {
	if r.result.done > 0 {
		return &r.result
	} else if w := r.sq.Front(); !r.result.begin(&r.q.user, w.List(), uint32(w.Total), verbs.AccessLocalWrite) {
		return nil
	} else if c := r.q.check; c != nil {
		r.result.claimFor(c.Fetching(), r.q.config.SendCQ)
	}
	return &r.result
}

// Answered completes the request whose result is whole, once that is in memory.
func (r *Requester) Answered() {
	if s := &r.result.steps; s.idle() {
		r.landed(nil)
	} else {
		r.landing = true
		s.add(&step{then: r.landed})
	}
}

// Received returns the oldest request that still needs something of the peer, and how much of its result has come.
func (r *Requester) Received() (msn framing.MSN, offset uint32) {
	if r.landing {
		return r.Oldest() + 1, 0
	}
	_, offset = r.Awaiting()
	return r.Oldest(), offset
}

func (r *Requester) landed(error) {
	r.count(r.sq.Front(), -1)
	r.refusals, r.result.done, r.result.open, r.landing = 0, 0, false, false
	r.finish(verbs.Success)
	r.settle()
}

var naks = map[framing.NakCode]struct {
	status verbs.Status
	why    string
}{
	framing.NakInvalidRequest: {verbs.RemInvReqErr, "the peer found it too long for its receive, misaligned, or not allowed by its qp_access_flags"},
	framing.NakAccess:         {verbs.RemAccessErr, "the peer's key does not allow it"},
	framing.NakOperation:      {verbs.RemOpErr, "the peer's receive has a bad key"},
	framing.NakSequence:       {verbs.RetryExcErr, "the peer's rq_psn is not this QP's sq_psn"},
}

var causes = map[framing.Cause]string{
	framing.CauseKey:       "the peer has no such key",
	framing.CauseDomain:    "the key is not of the protection domain of the peer's QP",
	framing.CauseRight:     "the peer's key lacks that right",
	framing.CauseRange:     "the key is good, and the range is outside its region",
	framing.CauseUnmapped:  "the peer has unmapped or protected that memory",
	framing.CauseQPAccess:  "the peer's qp_access_flags lack that right",
	framing.CauseLength:    "it is too long for the peer's receive",
	framing.CauseAlignment: "its address is not aligned to 8 bytes",
	framing.CauseDepth:     "more reads and atomics are in flight than the peer's max_dest_rd_atomic",
	framing.CauseMTU:       "the peer is in strict mode, and has another path_mtu",
}

// Refused fails the oldest request, which is in flight, for a NAK other than RNR.
func (r *Requester) Refused(code framing.NakCode, cause framing.Cause) {
	nak, w := naks[code], r.sq.Front()
	why := errors.New(cmp.Or(causes[cause], nak.why))
	if code == framing.NakOperation { // the cause is in the receive, and not in the request
		why = errors.New(nak.why)
	}
	if code == framing.NakAccess && operationOf(w).completion != verbs.WCSend {
		why = fmt.Errorf("%w: %d bytes at %#x, rkey %#x", why, w.Total, w.Addr, w.Key)
	}
	r.Fail(nak.status, why)
}

// Fail completes the oldest request, if any, with a status. That ends an RC or raw packet queue
// pair, and the send queue of any other.
func (r *Requester) Fail(status verbs.Status, why error) {
	if r.sq.Len() == 0 {
		return
	}
	q, w := r.q, r.sq.Front()
	q.cause = q.report(status, fmt.Errorf("%v with wr_id %#x: %w", w.Op, w.ID, why), true)
	if status == verbs.RemInvReqErr {
		r.invalid = framing.CauseOf(why)
	}
	r.finish(status)
	if q.config.Type == verbs.RC || q.typ == verbs.RawPacket {
		q.enterError()
		return
	}
	q.probe.traceState(verbs.StateSQE)
	q.attr.State = verbs.StateSQE
	r.flush()
}

// Invalid returns the cause, if the QP has ended for a request that it did not send, since a card at
// the peer would have found it invalid. The peer should hear, and end as that card would.
func (r *Requester) Invalid() framing.Cause { return r.invalid }
