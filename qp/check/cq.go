package check

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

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
	armer    int  // the thread that has armed it,
	shared   bool // and whether another polls it

	passed, stuckAt uint64 // completions that have been shown, and that had come when it was roused
	stuck           string // why that was
}

// NewCQ puts an empty queue under check. It returns nil unless c is Full.
func (c *Checker) NewCQ(q *queue.CQ) *CQ {
	if !c.Checks() {
		return nil
	}
	all.Lock()
	defer all.Unlock()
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
	c.expected++
	if c.expected > c.queue.Size() {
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
	all.Lock()
	all.polls++
	noticeHits()
	waiting := all.waiting
	all.waiting = nil
	for _, q := range waiting {
		q.waiting = false
	}
	all.Unlock()
	for _, q := range slices.Backward(waiting) { // so that the later overtake the earlier
		q.Wake()
	}
}

// Poll shows a poller that has so much room some of the completions.
func (c *CQ) Poll(room int) {
	n := min(room, c.queue.Hidden())
	if n == 0 {
		return
	}
	all.Lock()
	c.shared = c.shared || c.arms > 0 && c.armer != unix.Gettid()
	all.Unlock()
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
	all.Lock()
	defer all.Unlock()
	c.passed++
	claim, _ := tag.(*Claim)
	if claim == nil { // its bytes have come by steps
		garble(e, true)
		return
	}
	q := claim.qp
	if claim.receives != nil {
		q.shown++
	}
	c.forget(claim)
	if claim.role == source && claim.status == verbs.Success {
		claim.judgeUnpolled(report.SendBuffer, place{}, "the buffer of %v has changed", claim.changed)
		q.loop.count(claim)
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
	all.Lock()
	defer all.Unlock()
	c.arms, c.armedAt, c.armer = c.arms+1, stack, unix.Gettid()
	if c.checker.dice(arming, c.ordinal, c.arms).sampled(rarer * (c.arms - 1)) {
		return 2 * time.Millisecond
	}
	return 0
}

// Overran hears that it has.
func (c *CQ) Overran(why error) {
	if c != nil {
		all.Lock()
		defer all.Unlock()
		c.checker.errorf(report.CQOverrun, place{}, place{}, "%v", why)
	}
}

// Rousing comes before a program that waits is given an event for completions which none was due for. It may have been
// waiting for a later one. If it goes on without that, it would have hung.
func (c *CQ) Rousing(why string) {
	all.Lock()
	defer all.Unlock()
	if !c.shared && !slices.Contains(all.roused, c) {
		c.stuckAt, c.stuck, all.roused = c.passed+uint64(c.queue.Hidden()), why, append(all.roused, c)
	}
}

// judgeRoused follows a sign that this thread has gone on, or with ending the whole program.
func judgeRoused(ending bool) {
	all.roused = slices.DeleteFunc(all.roused, func(c *CQ) bool {
		if !ending && c.armer != unix.Gettid() {
			return false
		}
		if c.passed == c.stuckAt {
			c.checker.errorf(report.MissedEvent, place{"last armed", c.armedAt}, place{}, "%s", c.stuck)
		}
		return c.passed >= c.stuckAt
	})
}
