package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
)

// This file applies the rules of package pace: first for callers, then for the worker.

// posted answers q's doorbell. It sends the new requests, unless they may wait for more.
func (g *group) posted(q *QP) {
	n, length := q.machine.Fresh()
	if n == 0 { // another thread's call has taken them
		return
	}
	// A post is timed after it has left, unless that takes a good part of pace.T.
	const long = 64 << 10
	more := g.rules.Post(n, length, q.hushed)
	if more > 0 || length > long {
		g.rules.Posted(g.clock())
	}
	if more > 0 && !g.rules.Overdue(g.now) {
		q.machine.Hush(more)
		q.hushed, g.hushed = true, append(g.hushed, q)
		return
	}
	if l := q.session.link; l != nil && q.watched && len(g.hushed)+len(g.due[qp.Frames].links) == 0 {
		g.rules.Took(q.machine.TakeSends())
		g.sendAlone(l)
	} else {
		q.take(g)
		g.flush(qp.Frames)
	}
	if g.rules.Posted(g.clock()); g.rules.Overdue(g.now) {
		g.drive(nil)
	}
}

// takeHushed starts on the requests that were posted with no doorbell.
func (g *group) takeHushed() {
	for i, q := range g.hushed {
		q.hushed, g.hushed[i] = false, nil
		q.take(g)
	}
	g.hushed = g.hushed[:0]
}

// progress does the I/O that a poll calls for when it finds c empty.
func (g *group) progress(c *CQ) {
	// During a lease, a reading that is a few polls old will do, unless an acknowledgement waits.
	if !g.rules.Leased() || g.passes%4 == 0 || len(g.due[qp.WantedAck].links) > 0 {
		g.clock()
	}
	if len(g.hushed)+len(g.due[qp.Frames].links) > 0 {
		g.takeHushed()
		g.rules.Poll(g.now)
		g.flush(qp.Frames)
		g.rules.Called(g.clock())
	} else {
		g.rules.Poll(g.now)
	}
	if c.queue.Len() == 0 || g.rules.Overdue(g.now) {
		g.drive(c)
	}
}

// drive is a caller's pass over the sockets.
func (g *group) drive(c *CQ) {
	if g.poller == nil {
		return
	}
	overdue := g.rules.Overdue(g.now)
	if !g.dev.exiting.Load() && g.rules.Drive(g.now, g.armed > 0) {
		g.worker.poller.Change(g.poller.FD(), 0)
		if g.wantTick(); c != nil && c.channel != nil {
			c.channel.noteLease(c)
		}
	}
	worked := g.pass(c, overdue)
	if !worked && len(g.due[qp.Frames].links)+len(g.due[qp.WantedAck].links)+len(g.due[qp.LazyAck].links) == 0 {
		return
	}
	if len(g.due[qp.Frames].links) > 0 {
		g.flush(qp.Frames)
	}
	switch lazy, wanted := &g.due[qp.LazyAck], &g.due[qp.WantedAck]; {
	case !g.rules.Leased(), len(lazy.links) > 0 && g.now-lazy.since > pace.LazyAck && g.owes(qp.LazyAck):
		g.flush(qp.LazyAck)
	case len(wanted.links) > 0 && g.owes(qp.WantedAck) && !g.rules.CallerHolds(g.now, wanted.since, c != nil && c.queue.Len() == 0, g.backlog):
		g.flush(qp.WantedAck)
	}
	if worked {
		g.rules.Called(g.roughClock())
		g.rules.Worked(g.now, false)
	}
}

// release sends all that waits, and gives the sockets back to the worker.
func (g *group) release() {
	g.flush(qp.LazyAck)
	if g.rules.Leased() {
		g.endLease()
	}
}

func (g *group) endLease() {
	g.rules.Release()
	g.reviewSolo()
	g.worker.watch(g)
}

// wantTick makes sure that the worker will call tick.
func (g *group) wantTick() {
	if !g.ticking && g.worker != nil {
		g.ticking = true
		g.worker.schedule(g)
	}
}

// serve is the worker's pass. It reports whether there was work, and whether
// spinning for more could be of use.
func (g *group) serve(askPoller bool) (worked, spin bool) {
	if g.rules.Leased() || g.poller == nil {
		return false, false
	}
	armed := g.armed
	g.clock()
	if worked = g.pass(nil, askPoller); worked {
		g.flush(qp.Frames)
	}
	holding := g.owes(qp.WantedAck) && g.rules.ThreadHolds(g.now, g.due[qp.WantedAck].since, g.armed > 0)
	if g.dev.exiting.Load() || g.owes(qp.LazyAck) && g.now-g.due[qp.LazyAck].since > pace.LazyAck {
		g.flush(qp.LazyAck)
	} else if !holding {
		g.flush(qp.WantedAck)
	}
	if holding || g.owes(qp.LazyAck) {
		g.wantTick()
	}
	// In a Go program, a goroutine that is being woken may need this thread's P.
	return worked, !holding && (ForeignCallers || armed == 0)
}

// tick is the worker's look at a group that is leased or has something waiting.
// It clears g.ticking unless it should look again.
func (g *group) tick() {
	if g.rules.Absent(g.clock(), len(g.hushed) > 0 || g.owes(qp.Frames), g.armed > 0) {
		g.endLease()
		g.flush(qp.Frames)
	}
	g.serve(true)
	g.ticking = g.rules.Leased() || g.owes(qp.WantedAck) || g.owes(qp.LazyAck) || len(g.stalled) > 0
}
