package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the responder's ways of refusing a request for good.

// A Refusal ends the QP, once the responses before it have gone. The peer is then due its NAK.
type Refusal struct {
	Code   framing.NakCode
	Why    error
	status verbs.Status // of the receive, if the request took one
	late   bool         // it did, and that is among the landings
}

// Refusal returns the responder's, or nil. No request may Begin after one.
func (r *Responder) Refusal() *Refusal { return r.refusal }

// refuse turns the arriving request away.
func (r *Responder) refuse(code framing.NakCode, status verbs.Status, why error) Verdict {
	r.sink.close()
	if code == framing.NakAccess {
		r.q.Counts[hw.RespAccess]++
	} else if status == verbs.LocLenErr {
		r.q.Counts[hw.RespLength]++
	}
	if r.q.config.Type != verbs.RC && code != framing.NakOperation {
		r.turnAway(status, why, r.takesReceive)
		return Refused
	}
	r.refusal = &Refusal{Code: code, Why: why, status: status}
	r.Enforce()
	return Refused
}

// Enforce ends the QP if it has a Refusal, with no Lag, and its protocol is no longer Answering.
func (r *Responder) Enforce() {
	q, f := r.q, r.refusal
	if f == nil || r.lag > 0 || q.protocol.Answering() > 0 || !q.Receiving() {
		return
	}
	event := verbs.EventQPReqErr
	if f.Code == framing.NakAccess {
		event = verbs.EventQPAccessErr
	}
	if r.takesReceive {
		q.cause = q.report(f.status, f.Why, false)
		r.failReceive(f.status)
	} else if f.late {
		q.cause = q.report(f.status, f.Why, false)
	} else {
		q.cause = q.report(naks[f.Code].status, f.Why, false)
	}
	if !r.takesReceive && !f.late || r.op != verbs.OpSend {
		q.owner.Raise(event)
	}
	q.enterError()
}

// Invalid refuses the next request, which the peer has kept back: see Requester.Invalid.
func (r *Responder) Invalid(cause framing.Cause) {
	if r.refusal == nil {
		r.Abandon()
		r.refuse(framing.NakInvalidRequest, 0, cause.Errorf("the peer is in strict mode, and has made a request that a card here would find invalid; its log says why"))
	}
}

// Unreadable refuses a read or an atomic after all, since its Source has failed. It had been request number count, and
// whatever came after it is never acknowledged.
func (r *Responder) Unreadable(count uint64, why error) {
	r.Seek(count)
	r.sink.steps.cancel()
	r.deny("read or atomic", why)
}

func (r *Responder) deny(what string, why error) Verdict {
	return r.refuse(framing.NakAccess, 0, fmt.Errorf("refused the peer's %s: %w", what, why))
}

func (r *Responder) forbid(right verbs.Access) Verdict {
	return r.refuse(framing.NakInvalidRequest, verbs.LocAccessErr,
		framing.CauseQPAccess.Errorf("refused the peer's request: qp_access_flags lacks %s", mem.RightName(right)))
}

// misplaced refuses the message whose memory could not be written.
func (r *Responder) misplaced(err error) {
	if r.op == verbs.OpSend {
		r.refuse(framing.NakOperation, verbs.LocProtErr, fmt.Errorf("the receive with wr_id %#x: %w", r.held.id, err))
	} else {
		r.refuse(framing.NakAccess, verbs.LocAccessErr, fmt.Errorf("refused the peer's write: %w", err))
	}
}
