package progress

import (
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
)

// peekerBurst bounds the posts that wait to leave together on a link.Peeker. Sending them takes no
// system call, and the other end can work on them while more are posted.
const peekerBurst = 24

// lease says who does a group's I/O. It applies the rules of package pace: first for callers, then for the worker.
type lease struct {
	g *Group
	pace.Rules
	worker  *worker // while the group has a QP
	ticking bool    // the worker has the group on its list
}

// posted answers q's doorbell. It sends the new requests, unless they may wait for more.
func (s *lease) posted(q *QP) {
	g := s.g
	n, length := q.Machine.Fresh()
	if n == 0 { // another thread's call has taken them
		return
	}
	// A post is timed after it has left, unless that takes a good part of pace.T.
	const long = 64 << 10
	more := s.Post(n, length, q.deferred)
	if more > 0 || length > long {
		s.Posted(g.Clock())
	}
	if more > 0 && !s.Overdue(g.now) {
		if q.Conn != nil && q.Conn.peeker != nil {
			more = min(more, peekerBurst)
		}
		q.Machine.Defer(more)
		q.deferred, g.out.deferred = true, append(g.out.deferred, q)
		return
	}
	if l := q.Conn; l != nil && l.tied == nil && q.watched && !g.checked && len(g.out.deferred) == 0 && !g.out.has(link.Frames) {
		s.Took(q.Machine.TakeSends())
		g.out.sendAlone(l)
	} else {
		q.take(g)
		g.Flush(link.Frames)
	}
	if length <= long && s.Replied() {
		return
	}
	s.Posted(g.Clock())
	// UC and UD sends complete at once, so a program that streams them never finds its CQ empty.
	if s.Streaming() && q.sendCQ.wasPolled() {
		s.Poll(g.now)
		s.drive(nil)
	} else if s.Overdue(g.now) {
		s.drive(nil)
	}
}

// polled does the I/O that a poll calls for when it finds c empty.
func (s *lease) polled(c *CQ) {
	g := s.g
	// During a lease, a reading that is a few polls old will do, unless an acknowledgement waits.
	if !s.Leased() || g.in.passes%4 == 0 || g.out.has(link.WantedAck) {
		g.Clock()
	}
	if len(g.out.deferred) > 0 || g.out.has(link.Frames) {
		g.out.takeDeferred()
		s.Poll(g.now)
		g.Flush(link.Frames)
		s.Called(g.Clock())
	} else {
		s.Poll(g.now)
	}
	if c.queue.Len() == 0 || s.Overdue(g.now) {
		s.drive(c)
	}
}

// drive is a caller's pass over the links.
func (s *lease) drive(c *CQ) {
	g, out := s.g, &s.g.out
	if g.poller == nil {
		return
	}
	overdue := s.Overdue(g.now)
	if !g.engine.exiting.Load() && s.Drive(g.now, g.armed > 0) {
		s.begin(c)
	}
	worked := g.in.pass(c, overdue)
	if !worked && !out.has(link.Frames) && !out.has(link.WantedAck) && !out.has(link.LazyAck) {
		return
	}
	if out.has(link.Frames) {
		g.Flush(link.Frames)
	}
	switch lazy, wanted := &out.due[link.LazyAck], &out.due[link.WantedAck]; {
	case !s.Leased(), lazy.top != nil && g.now-lazy.since > pace.LazyAck && out.owes(link.LazyAck):
		g.Flush(link.LazyAck)
	case wanted.top == nil, s.InGrace(g.now, wanted.since):
	case out.owes(link.WantedAck) && !s.CallerHolds(g.now, wanted.since, c != nil && c.queue.Len() == 0, g.in.backlog):
		g.Flush(link.WantedAck)
	}
	if worked {
		s.Called(g.roughClock())
		s.Worked(g.now, false)
	}
}

// begin takes the links from the worker, for a caller that polls c, if that is not nil.
func (s *lease) begin(c *CQ) {
	s.worker.poller.Change(s.g.poller.FD(), 0)
	s.g.spin.start()
	s.wantTick()
	if c != nil && c.channel != nil {
		c.channel.noteLease(c)
	}
}

// giveBack sends all that waits, and leaves the links to the worker.
func (s *lease) giveBack() {
	s.g.Flush(link.LazyAck)
	if s.Leased() {
		s.end()
	}
}

func (s *lease) end() {
	s.Release()
	s.g.spin.stop()
	s.worker.watch(s.g)
}

// wantTick makes sure that the worker will call tick.
func (s *lease) wantTick() {
	if !s.ticking && s.worker != nil {
		s.ticking = true
		s.worker.schedule(s.g)
	}
}

// serve is the worker's pass. It reports whether there was work, and whether
// spinning for more could be of use.
func (s *lease) serve(askPoller bool) (worked, spin bool) {
	g, out := s.g, &s.g.out
	if s.Leased() || g.poller == nil {
		return false, false
	}
	if !askPoller && !g.spin.on {
		g.spin.start()
	}
	armed := g.armed
	g.Clock()
	if worked = g.in.pass(nil, askPoller); worked {
		g.Flush(link.Frames)
	}
	holding := out.owes(link.WantedAck) && s.ThreadHolds(g.now, out.due[link.WantedAck].since, g.armed > 0)
	if g.engine.exiting.Load() || out.owes(link.LazyAck) && g.now-out.due[link.LazyAck].since > pace.LazyAck {
		g.Flush(link.LazyAck)
	} else if !holding {
		g.Flush(link.WantedAck)
	}
	if holding || out.owes(link.LazyAck) {
		s.wantTick()
	}
	// In a Go program, a goroutine that is being woken may need this thread's P.
	return worked, !holding && (ForeignCallers || armed == 0)
}

// rest takes the lock, and says that the worker has stopped spinning on the group.
func (s *lease) rest() {
	s.g.Lock()
	defer s.g.Unlock()
	if !s.Leased() {
		s.g.spin.stop()
	}
}

// tick is the worker's look at a group that is leased or has something waiting.
// It clears ticking unless it should look again.
func (s *lease) tick() {
	g, out := s.g, &s.g.out
	if s.Absent(g.Clock(), len(out.deferred) > 0 || out.owes(link.Frames), g.armed > 0) {
		s.end()
		g.Flush(link.Frames)
	}
	// Callers that only peek do not hear of a peer's death.
	if s.Leased() && len(g.spin.recent) > 0 && len(g.poller.Ready(g.work().events[:1])) > 0 {
		g.in.crowded++
	}
	s.serve(true)
	s.ticking = s.Leased() || out.owes(link.WantedAck) || out.owes(link.LazyAck) || len(g.in.stalled) > 0
}
