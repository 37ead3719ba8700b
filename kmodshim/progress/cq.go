package progress

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// ErrOverrun is the error of a CQ that was full when a completion came, and of its QPs.
var ErrOverrun = fault.New(syscall.EOVERFLOW, "the CQ overran")

// CQ is a completion queue.
type CQ struct {
	member
	Owner   any // named in its events
	engine  *Engine
	channel *Channel // or nil
	waits   pace.Waits
	checked *check.CQ // or nil

	// The group's lock guards the rest.
	queue    *queue.CQ
	polledTo uint64
	closed   bool
	timer    *time.Timer
	spoiled  error // why it has failed, if not by an overrun
	arming   armingCheck
	wake     chan struct{} // closed for the sleepers at the next completion
}

// NewCQ returns a CQ whose events go to channel, if that is not nil.
func (e *Engine) NewCQ(config queue.CQConfig, channel *Channel, owner any) (*CQ, error) {
	c := &CQ{Owner: owner, engine: e, channel: channel}
	var err error
	if c.queue, err = queue.NewCQ(config, (*cqOwner)(c)); err != nil {
		return nil, err
	}
	c.checked = e.config.Checker.NewCQ(c.queue)
	g := newGroup(e, c)
	c.group.Store(g)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.groups[g] = struct{}{}
	if channel != nil {
		channel.setMember(c, true)
	}
	return c, nil
}

// Poll moves completions into dst. If there are none it first serves the sockets.
func (c *CQ) Poll(dst []verbs.WC) int {
	n := c.queue.Poll(dst)
	if n == 0 {
		c.Progress(len(dst))
		n = c.queue.Poll(dst)
	}
	return n
}

// Progress serves the sockets for a poller that has found the CQ empty, and has room for so many completions.
func (c *CQ) Progress(room int) {
	if c.checked != nil {
		c.pollChecked(room)
	} else {
		c.serve()
	}
}

func (c *CQ) serve() {
	// A stale "empty" would let the program see a later event, such as a disconnect, first.
	if idle, at := c.progress(); idle > 0 && offerCore(at, idle) {
		c.progress()
	}
}

func (c *CQ) progress() (idle time.Duration, at pace.Instant) {
	g := c.Lock()
	g.lease.polled(c)
	if g.in.passes%4 == 0 && c.queue.Len() == 0 {
		idle, at = g.lease.Idle(g.now), g.now
	}
	g.Unlock()
	return idle, at
}

// wasPolled reports whether completions have been taken since it was last asked.
func (c *CQ) wasPolled() bool {
	before := c.polledTo
	c.polledTo = c.queue.Shared.Head.Load()
	return c.polledTo != before
}

// Queue returns the queue itself, for a new QP.
func (c *CQ) Queue() *queue.CQ { return c.queue }

// Ring returns what pollers share with the CQ.
func (c *CQ) Ring() *queue.CompletionRing { return c.queue.Shared }

// Wait is Poll that waits for at least one completion.
func (c *CQ) Wait(ctx context.Context, dst []verbs.WC) (int, error) {
	if n := c.Poll(dst); n > 0 || len(dst) == 0 {
		return n, nil
	}
	until := c.waits.Begin(Now())
	defer func() { c.waits.End(Now()) }()
	for {
		if n := c.Poll(dst); n > 0 {
			return n, nil
		}
		if Now() < until {
			continue
		}
		if err := c.sleep(ctx); err != nil {
			return 0, err
		}
	}
}

// sleep leaves the sockets to the worker until c has a completion.
func (c *CQ) sleep(ctx context.Context) error {
	g := c.Lock()
	switch {
	case c.queue.Len() > 0:
		g.Unlock()
		return nil
	case c.closed:
		g.Unlock()
		return fault.ErrClosed
	case c.queue.Overrun():
		g.Unlock()
		return ErrOverrun
	}
	if c.wake == nil {
		c.wake = make(chan struct{})
		c.queue.Watch()
	}
	wake := c.wake
	g.armed++
	g.lease.giveBack()
	g.Unlock()

	var err error
	select {
	case <-wake:
	case <-ctx.Done():
		err = ctx.Err()
	}
	g = c.Lock()
	g.armed--
	g.Unlock()
	return err
}

// Arm asks for one event on the CQ's channel.
func (c *CQ) Arm(solicitedOnly bool) error {
	if c.checked != nil && c.channel != nil {
		c.dawdle()
	}
	g := c.Lock()
	defer g.Unlock()
	switch {
	case c.closed:
		return fault.ErrClosed
	case c.channel == nil: // hardware lets this pass, and the event goes nowhere
		return nil
	case !c.queue.Armed():
		g.armed++
	}
	c.queue.Arm(solicitedOnly)
	if c.checked != nil && !solicitedOnly {
		c.armedLate()
	}
	if g.lease.Arm() {
		g.lease.giveBack()
	}
	return nil
}

// With calls f with the queue, for what needs no I/O.
func (c *CQ) With(f func(*queue.CQ) error) error {
	defer c.Lock().Unlock()
	if c.closed {
		return fault.ErrClosed
	}
	return f(c.queue)
}

// Close closes a CQ that no QP uses, and withdraws its events from its channel.
func (c *CQ) Close() {
	c.engine.mu.Lock()
	g := c.Lock()
	if c.queue.Armed() {
		g.armed--
	}
	c.closed = true
	(*cqOwner)(c).Arrived()
	delete(g.cqs, c)
	if len(g.cqs) == 0 {
		g.end()
	}
	g.Unlock()
	c.engine.mu.Unlock()
	if c.channel != nil {
		c.channel.setMember(c, false)
		c.channel.events.Remove(func(other *CQ) bool { return other == c })
	}
}

// SpoilSendCQ fails the QP's send CQ as an overrun would. The caller holds the lock.
func (q *QP) SpoilSendCQ(why error) {
	q.sendCQ.spoiled = why
	q.sendCQ.queue.Spoil()
}

// failQPs ends the QPs of a CQ that has overrun.
func (c *CQ) failQPs(g *Group) {
	why := c.spoiled
	if why == nil {
		why = fmt.Errorf("%w at %d entries", ErrOverrun, c.queue.Size())
		c.engine.log.Errorf("a CQ of %d entries overran, so its QPs enter ERR; poll it sooner or make it larger", c.queue.Size())
		c.checked.Overran(why)
	}
	c.engine.config.Overran(c.Owner)
	(*cqOwner)(c).Arrived()
	for q := range g.qps {
		if q.sendCQ == c || q.Machine.RecvCQ() == c.queue {
			q.Machine.Abort(why)
		}
	}
}

// cqOwner has the methods that the queue calls, under the group's lock.
type cqOwner CQ

func (c *cqOwner) Notify() {
	g := c.group.Load()
	g.armed--
	c.channel.events.Add((*CQ)(c))
	c.arming.announced = c.queue.Polled() + uint64(c.queue.Len())
	(*CQ)(c).watchArming()
	g.signals, g.unfinished = append(g.signals, c.channel), true
}

func (c *cqOwner) Arrived() {
	if c.wake != nil {
		close(c.wake)
		c.wake = nil
	}
}

func (c *cqOwner) Overrun() {
	g := c.group.Load()
	g.overrun, g.unfinished = append(g.overrun, (*CQ)(c)), true
}

func (c *cqOwner) Withheld() {
	g := c.group.Load()
	g.withheld, g.unfinished = append(g.withheld, (*CQ)(c)), true
}

func (c *cqOwner) StartTimer(d time.Duration) {
	Restart(&c.timer, d, func() {
		_ = (*CQ)(c).With(func(q *queue.CQ) error {
			q.Timer()
			return nil
		})
	})
}
