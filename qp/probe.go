package qp

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Probes are the aids to testing. A QP with none pays nothing for them on the shortcuts.
type Probes struct {
	Strict    bool
	Checker   *check.Checker // or nil
	Wake      func()         // calls QP.Wake as one of its callers, and drives its links
	ActiveMTU func() verbs.MTU
	Trace     *trace.Writer // or nil
	Faults    *inject.Set   // or nil
	Device    string
	Ordinal   uint32 // of the QP among its device's, from 1
	// Strike does, a moment later, the harm that reaches beyond the QP's queues.
	Strike func(*inject.Active)
}

// probe is their state, which lasts until RESET.
type probe struct {
	Probes
	q *QP
	checkState
	traceCursor

	judged  uint64 // the first request that no rule has seen
	delayed uint64 // the first that was posted after the last delay began
	verdict *inject.Active
}

// ErrInjected is the cause of what a rule has done.
var ErrInjected = errors.New("the fault was injected")

// Probe gives the QP its probes, or tells it that Faults has become armed.
func (q *QP) Probe(p Probes) {
	if q.probe == nil {
		posted := q.Requester.sq.Posted()
		q.probe = &probe{Probes: p, q: q, judged: q.Requester.begun, checkState: checkState{noted: posted}, traceCursor: traceCursor{posted: posted, sent: posted}}
		if p.Checker != nil {
			q.beginCheck(&p)
		}
	}
	q.plain = q.plain && !p.Strict && !p.Faults.Armed()
}

// Subject describes the QP to the rules.
func (q *QP) Subject(op verbs.Opcode) inject.Subject {
	own := q.config.XRCD == nil
	s := inject.Subject{QPN: q.config.Num, Ordinal: q.probe.Ordinal, Transport: inject.Unreliable, SRQ: q.Responder.rq.shared && own, NoCQ: !own, Op: op}
	s.Device, s.Peer = q.probe.Device, q.attr.AH.GID.Addr()
	if q.config.Type == verbs.RC {
		s.Transport = inject.Reliable
	}
	return s
}

// judge puts the next request, which is about to start, to the rules once. It returns the one
// that fails or drops it, if any. After a delay the requester is held.
func (p *probe) judge(w *queue.SendWQE) *inject.Active {
	r := &p.q.Requester
	if !p.Faults.Armed() || r.next+1 < p.judged {
		return nil
	}
	if r.next+1 == p.judged {
		return p.verdict
	}
	subject := p.q.Subject(w.Op)
	if p.q.config.Type == verbs.UD {
		subject.Peer = w.Dest().GID.Addr()
	}
	p.judged, p.verdict, subject.Delayed = r.next+1, nil, r.next < p.delayed
	for _, rule := range p.Faults.Strikes(inject.Request, subject) {
		switch rule.Effect {
		case inject.Delay:
			p.delayed = r.sq.Tail()
			r.pause(delayed, rule.Delay)
		case inject.Complete, inject.Drop:
			p.verdict = cmp.Or(p.verdict, rule)
		default:
			p.Strike(rule)
		}
	}
	return p.verdict
}

// strikesRequest reports whether a rule keeps the next request from starting.
func (p *probe) strikesRequest(w *queue.SendWQE) bool {
	r := &p.q.Requester
	switch rule := p.judge(w); {
	case r.hold == delayed:
	case rule == nil, rule.Effect == inject.Drop && w.Class == local:
		return false
	case rule.Effect == inject.Complete:
		r.status, r.why = rule.Status, ErrInjected
	default:
		p.q.stats.Dropped++
		r.next, r.begun = r.next+1, r.next+1
		if r.sq.Head()+1 == r.next { // or else it completes with those before it
			r.finish(verbs.Success)
		}
	}
	return true
}

// judgeArrival returns the rule that strikes a message which takes a receive, if any.
func (p *probe) judgeArrival(op verbs.Opcode) (verdict *inject.Active) {
	if !p.Faults.Armed() {
		return nil
	}
	for _, rule := range p.Faults.Strikes(inject.Arrival, p.q.Subject(op)) {
		if rule.Timed() {
			p.Strike(rule)
		} else {
			verdict = cmp.Or(verdict, rule)
		}
	}
	return verdict
}

// strikesArrival returns what the rules make of a connected QP's message, which has found a receive.
func (p *probe) strikesArrival(op verbs.Opcode) Verdict {
	r, rule := &p.q.Responder, p.judgeArrival(op)
	switch {
	case rule == nil:
		return Accepted
	case rule.Effect == inject.NotReady:
		p.q.stats.RNRRefusals++
		return NotReady
	}
	code := map[verbs.Status]framing.NakCode{
		verbs.LocLenErr: framing.NakInvalidRequest, verbs.LocProtErr: framing.NakOperation, verbs.LocAccessErr: framing.NakAccess,
	}[rule.Status]
	return r.refuse(code, rule.Status, fmt.Errorf("the receive with wr_id %#x: %w", r.held.id, ErrInjected))
}
