package qp

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Probes are the aids to testing. A QP with none pays nothing for them on the predicted paths.
type Probes struct {
	Strict    bool
	ActiveMTU func() verbs.MTU
	Trace     *trace.Writer // or nil
	Faults    *inject.Set   // or nil
	Ordinal   uint32        // of the QP among its device's, from 1
	// Strike does, a moment later, the harm that reaches beyond the QP's queues.
	Strike func(*inject.Active)
}

// probe is their state, which lasts until RESET.
type probe struct {
	Probes
	strictState
	traceState

	judged  uint64 // the first request that no rule has seen
	delayed uint64 // the first that was posted after the last delay began
	verdict *inject.Active
}

// ErrInjected is the cause of what a rule has done.
var ErrInjected = errors.New("the fault was injected")

// Probe gives the QP its probes, or tells it that Faults has become armed.
func (q *QP) Probe(p Probes) {
	if q.probe == nil {
		q.probe = &probe{Probes: p, judged: q.req.begun, traceState: traceState{posted: q.sq.Posted(), sent: q.sq.Posted()}}
		q.probe.summed = q.sq.Posted()
	}
	q.general = q.general || p.Strict || p.Faults.Armed()
}

// Subject describes the QP to the rules.
func (q *QP) Subject(op verbs.Opcode) inject.Subject {
	own := q.config.XRCD == nil
	s := inject.Subject{QPN: q.config.Num, Ordinal: q.probe.Ordinal, Transport: inject.Unreliable, SRQ: q.rq.shared && own, NoCQ: !own, Op: op}
	if q.config.Type == verbs.RC {
		s.Transport = inject.Reliable
	}
	return s
}

// judge puts the request at pos, which is about to start, to the rules once. It returns the one
// that fails or drops it, if any. After a delay the requester is waiting.
func (q *QP) judge(pos uint64, w *queue.SendWQE) *inject.Active {
	p := q.probe
	if p == nil || !p.Faults.Armed() || pos+1 < p.judged {
		return nil
	}
	if pos+1 == p.judged {
		return p.verdict
	}
	subject := q.Subject(w.Op)
	p.judged, p.verdict, subject.Delayed = pos+1, nil, pos < p.delayed
	for _, rule := range p.Faults.Strikes(inject.Request, subject) {
		switch rule.Effect {
		case inject.Delay:
			q.req.waiting, p.delayed = true, q.sq.Tail()
			q.owner.StartTimer(rule.Delay)
		case inject.Complete, inject.Drop:
			p.verdict = cmp.Or(p.verdict, rule)
		default:
			p.Strike(rule)
		}
	}
	return p.verdict
}

// injectIntoRequest reports whether a rule keeps a connected QP's next request from starting.
func (q *QP) injectIntoRequest(w *queue.SendWQE) bool {
	r := &q.req
	switch rule := q.judge(r.next, w); {
	case r.waiting:
	case rule == nil, rule.Effect == inject.Drop && w.Class == local:
		return false
	case rule.Effect == inject.Complete:
		r.status, r.why = rule.Status, ErrInjected
	default:
		q.stats.Dropped++
		r.next, r.begun = r.next+1, r.next+1
		if q.sq.Head()+1 == r.next { // or else it completes with those before it
			q.finishSend(verbs.Success)
		}
	}
	return true
}

// judgeArrival returns the rule that strikes a message which takes a receive, if any.
func (q *QP) judgeArrival(op verbs.Opcode) (verdict *inject.Active) {
	if p := q.probe; p != nil && p.Faults.Armed() {
		for _, rule := range p.Faults.Strikes(inject.Arrival, q.Subject(op)) {
			if rule.Timed() {
				p.Strike(rule)
			} else {
				verdict = cmp.Or(verdict, rule)
			}
		}
	}
	return verdict
}

// injectIntoArrival reports whether a rule has turned a connected QP's message away.
func (q *QP) injectIntoArrival() bool {
	s, op := &q.resp, verbs.OpSend
	if s.message.write {
		op = verbs.OpWriteImm
	}
	switch rule := q.judgeArrival(op); {
	case rule == nil:
		return false
	case rule.Effect == inject.NotReady:
		q.stats.RNRRefusals++
		s.skipping, s.nak, s.nakCode = true, true, framing.NakRNR
	default:
		code := map[verbs.Status]framing.NakCode{
			verbs.LocLenErr: framing.NakInvalidRequest, verbs.LocProtErr: framing.NakOperation, verbs.LocAccessErr: framing.NakAccess,
		}[rule.Status]
		q.refuse(code, rule.Status, fmt.Errorf("the receive with wr_id %#x: %w", s.held.id, ErrInjected))
	}
	return true
}
