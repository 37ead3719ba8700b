package progress

import (
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
)

// This file applies the rules of package pace: first for callers, then for the worker.

// posted answers q's doorbell. It sends the new requests, unless they may wait for more.
func (g *Group) posted(q *QP) {
	n, length := q.Machine.Fresh()
	if n == 0 { // another thread's call has taken them
		return
	}
	// A post is timed after it has left, unless that takes a good part of pace.T.
	const long = 64 << 10
	more := g.rules.Post(n, length, q.deferred)
	if more > 0 || length > long {
		g.rules.Posted(g.Clock())
	}
	if more > 0 && !g.rules.Overdue(g.now) {
		q.Machine.Defer(more)
		q.deferred, g.deferred = true, append(g.deferred, q)
		return
	}
	if l := q.Conn; l != nil && q.watched && len(g.deferred) == 0 && g.due[qp.Frames].top == nil {
		g.rules.Took(q.Machine.TakeSends())
		g.sendAlone(l)
	} else {
		q.take(g)
		g.Flush(qp.Frames)
	}
	if length <= long && g.rules.Replied() {
		return
	}
	// UC and UD sends complete at once, so a program that streams them never finds its CQ empty.
	if g.rules.Posted(g.Clock()); g.rules.Streaming() && q.sendCQ.wasPolled() {
		g.rules.Poll(g.now)
		g.drive(nil)
	} else if g.rules.Overdue(g.now) {
		g.drive(nil)
	}
}

// takeDeferred starts on the requests that were posted with no doorbell.
func (g *Group) takeDeferred() {
	for i, q := range g.deferred {
		q.deferred, g.deferred[i] = false, nil
		q.take(g)
	}
	g.deferred = g.deferred[:0]
}

// progress does the I/O that a poll calls for when it finds c empty.
func (g *Group) progress(c *CQ) {
	// During a lease, a reading that is a few polls old will do, unless an acknowledgement waits.
	if !g.rules.Leased() || g.passes%4 == 0 || g.due[qp.WantedAck].top != nil {
		g.Clock()
	}
	if len(g.deferred) > 0 || g.due[qp.Frames].top != nil {
		g.takeDeferred()
		g.rules.Poll(g.now)
		g.Flush(qp.Frames)
		g.rules.Called(g.Clock())
	} else {
		g.rules.Poll(g.now)
	}
	if c.queue.Len() == 0 || g.rules.Overdue(g.now) {
		g.drive(c)
	}
}

// drive is a caller's pass over the sockets.
func (g *Group) drive(c *CQ) {
	if g.poller == nil {
		return
	}
	overdue := g.rules.Overdue(g.now)
	if !g.engine.exiting.Load() && g.rules.Drive(g.now, g.armed > 0) {
		g.worker.poller.Change(g.poller.FD(), 0)
		g.startSpinning()
		if g.wantTick(); c != nil && c.channel != nil {
			c.channel.noteLease(c)
		}
	}
	worked := g.pass(c, overdue)
	if !worked && g.due[qp.Frames].top == nil && g.due[qp.WantedAck].top == nil && g.due[qp.LazyAck].top == nil {
		return
	}
	if g.due[qp.Frames].top != nil {
		g.Flush(qp.Frames)
	}
	switch lazy, wanted := &g.due[qp.LazyAck], &g.due[qp.WantedAck]; {
	case !g.rules.Leased(), lazy.top != nil && g.now-lazy.since > pace.LazyAck && g.owes(qp.LazyAck):
		g.Flush(qp.LazyAck)
	case wanted.top == nil, g.rules.InGrace(g.now, wanted.since):
	case g.owes(qp.WantedAck) && !g.rules.CallerHolds(g.now, wanted.since, c != nil && c.queue.Len() == 0, g.backlog):
		g.Flush(qp.WantedAck)
	}
	if worked {
		g.rules.Called(g.roughClock())
		g.rules.Worked(g.now, false)
	}
}

// Sync reads what has arrived, and sends all that waits.
func (g *Group) Sync() {
	if g.Clock(); g.poller != nil {
		g.pass(nil, true)
	}
	g.Flush(qp.LazyAck)
}

// release sends all that waits, and gives the sockets back to the worker.
func (g *Group) release() {
	g.Flush(qp.LazyAck)
	if g.rules.Leased() {
		g.endLease()
	}
}

func (g *Group) endLease() {
	g.rules.Release()
	g.stopSpinning()
	g.worker.watch(g)
}

// wantTick makes sure that the worker will call tick.
func (g *Group) wantTick() {
	if !g.ticking && g.worker != nil {
		g.ticking = true
		g.worker.schedule(g)
	}
}

// serve is the worker's pass. It reports whether there was work, and whether
// spinning for more could be of use.
func (g *Group) serve(askPoller bool) (worked, spin bool) {
	if g.rules.Leased() || g.poller == nil {
		return false, false
	}
	if !askPoller && !g.spinning {
		g.startSpinning()
	}
	armed := g.armed
	g.Clock()
	if worked = g.pass(nil, askPoller); worked {
		g.Flush(qp.Frames)
	}
	holding := g.owes(qp.WantedAck) && g.rules.ThreadHolds(g.now, g.due[qp.WantedAck].since, g.armed > 0)
	if g.engine.exiting.Load() || g.owes(qp.LazyAck) && g.now-g.due[qp.LazyAck].since > pace.LazyAck {
		g.Flush(qp.LazyAck)
	} else if !holding {
		g.Flush(qp.WantedAck)
	}
	if holding || g.owes(qp.LazyAck) {
		g.wantTick()
	}
	// In a Go program, a goroutine that is being woken may need this thread's P.
	return worked, !holding && (ForeignCallers || armed == 0)
}

// rest says that the worker has stopped spinning on g.
func (g *Group) rest() {
	if g.Lock(); !g.rules.Leased() {
		g.stopSpinning()
	}
	g.Unlock()
}

// tick is the worker's look at a group that is leased or has something waiting.
// It clears g.ticking unless it should look again.
func (g *Group) tick() {
	if g.rules.Absent(g.Clock(), len(g.deferred) > 0 || g.owes(qp.Frames), g.armed > 0) {
		g.endLease()
		g.Flush(qp.Frames)
	}
	// Callers that poll only memory do not hear of a peer's death.
	if g.rules.Leased() && len(g.recent) > 0 && len(g.poller.Ready(g.work().events[:1])) > 0 {
		g.crowded++
	}
	g.serve(true)
	g.ticking = g.rules.Leased() || g.owes(qp.WantedAck) || g.owes(qp.LazyAck) || len(g.stalled) > 0
}
