package check

import (
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// CQ checks a completion queue, as its queue.Gate. Completions stay hidden until a poll asks for them.
type CQ struct {
	checker  *Checker
	queue    *queue.CQ
	ordinal  uint64
	expected int // signalled requests whose completions have not been polled
	arms     uint64
	armedAt  *Stack
}

// NewCQ puts an empty queue under check. It returns nil unless c is Full.
func (c *Checker) NewCQ(q *queue.CQ) *CQ {
	if !c.Checks() {
		return nil
	}
	process.Lock()
	defer process.Unlock()
	c.cqs++
	checked := &CQ{checker: c, queue: q, ordinal: c.cqs}
	q.SetGate(checked)
	return checked
}

// Of returns the check of a queue, or nil.
func Of(q *queue.CQ) *CQ {
	c, _ := q.Gate().(*CQ)
	return c
}

func (c *CQ) expect(claim *Claim) {
	if c == nil || !claim.signaled {
		return
	}
	if c.expected++; c.expected > c.queue.Size() {
		c.checker.errorf(report.CQOverrun, claim.posted(), place{}, "with %v, more signalled requests are unpolled than the %d entries of their CQ", claim, c.queue.Size())
	}
}

func (c *CQ) forget(claim *Claim) {
	if c != nil && claim.signaled {
		c.expected--
	}
}

// Idle says that the program has found a CQ empty, or is about to wait. The caller holds no lock.
func Idle() {
	process.Lock()
	process.polls++
	noticeHits()
	waiting := process.waiting
	process.waiting = nil
	for _, q := range waiting {
		q.waiting = false
	}
	process.Unlock()
	for _, q := range slices.Backward(waiting) { // so that the later overtake the earlier
		q.Wake()
	}
}

// Poll shows a poller that has so much room some of the completions.
func (c *CQ) Poll(room int) {
	n := min(room, c.queue.Hidden())
	d := c.checker.dice(polling, c.ordinal, c.queue.Polled())
	if n < 2 || d.below(2) == 0 {
		c.queue.Show(n)
		return
	}
	c.queue.Show(1 + int(d.below(uint64(n-1))))
	c.queue.Remind() // the rest are as if they came later
}

// Pass implements queue.Gate.
func (c *CQ) Pass(e *queue.CQE, tag any) {
	claim, _ := tag.(*Claim)
	if claim == nil { // its bytes have come by steps
		garble(e, true)
		return
	}
	process.Lock()
	defer process.Unlock()
	q := claim.qp
	if claim.receives != nil {
		q.shown++
	} else if c.forget(claim); claim.role == source && claim.status == verbs.Success {
		claim.judgeReuse()
		claim.release()
	}
	if q.failure == claim {
		q.failure = nil
	}
	claim.land()
	claim.judgeAfterLanding()
	e.Status = uint32(claim.status)
	garble(e, !q.connected())
}

// Arming comes before each request for an event. It returns for how long that should wait for a completion to slip in first.
func (c *CQ) Arming() time.Duration {
	const rarer = 4
	stack := Here()
	process.Lock()
	defer process.Unlock()
	c.arms, c.armedAt = c.arms+1, stack
	if c.checker.dice(arming, c.ordinal, c.arms).sampled(rarer * (c.arms - 1)) {
		return 2 * time.Millisecond
	}
	return 0
}

// Misused reports a rule that the queue's owner has found broken.
func (c *CQ) Misused(rule report.Rule, what error) {
	if c == nil {
		return
	}
	process.Lock()
	defer process.Unlock()
	var armed place
	if rule == report.MissedEvent {
		armed = place{"last armed", c.armedAt}
	}
	c.checker.errorf(rule, armed, place{}, "%v", what)
}
