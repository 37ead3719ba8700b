package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
)

// This file applies the rules of package pace: first for callers, then for the worker.

// posted sends a caller's new requests, unless they may wait for more.
func (g *group) posted(bytes uint64, signalled bool) {
	// A post is timed after it has left, unless that takes a good part of pace.T.
	const long = 64 << 10
	wait := g.rules.Post(bytes, signalled)
	if bytes > long || wait && !g.rules.Hurried() {
		g.rules.Posted(g.clock())
	}
	if wait && !g.rules.Overdue(g.now) {
		return
	}
	g.flush(qp.Frames)
	if g.rules.Posted(g.clock()); g.rules.Overdue(g.now) {
		g.drive(nil)
	}
}

// polled does the I/O that a poll of c calls for, given room for n completions.
func (g *group) polled(c *CQ, n int) {
	have := c.queue.Len()
	if have <= n || !g.rules.Hurried() {
		g.clock()
	}
	g.rules.Poll(g.now, have <= n)
	if have <= n && len(g.due[qp.Frames].links) > 0 {
		g.flush(qp.Frames)
		g.rules.Called(g.clock())
		have = c.queue.Len()
	}
	if have == 0 || g.rules.Overdue(g.now) {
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
	switch {
	case !g.rules.Leased(), g.owes(qp.LazyAck) && g.now-g.due[qp.LazyAck].since > pace.LazyAck:
		g.flush(qp.LazyAck)
	case g.owes(qp.WantedAck) && !g.rules.CallerHolds(g.now, g.due[qp.WantedAck].since, c != nil && c.queue.Len() == 0, g.backlog):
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
	if g.rules.Leased() {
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
	if g.rules.Absent(g.clock(), g.owes(qp.Frames), g.armed > 0) {
		g.endLease()
		g.flush(qp.Frames)
	}
	g.serve(true)
	g.ticking = g.rules.Leased() || g.owes(qp.WantedAck) || g.owes(qp.LazyAck) || len(g.stalled) > 0
}
