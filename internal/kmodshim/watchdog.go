package kmodshim

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// unreliablePatience is how long a UC message waits for a QP that is not ready.
const unreliablePatience = 500 * time.Millisecond

var errSilent = errors.New("it fell silent")

// retryWindow returns how long a NIC would retry, or 0 for ever.
func retryWindow(a *verbs.QPAttr) time.Duration {
	if a.Timeout == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << a.Timeout * time.Duration(a.RetryCount+1)
}

// watch has the watchdog look at q until nothing of its waits on a peer.
func (g *group) watch(q *QP) {
	if q.watched {
		return
	}
	q.watched, q.session.lastHeard = true, now()
	g.enrol(q)
}

func (g *group) enrol(q *QP) {
	if g.watched == nil {
		g.watched = map[*QP]struct{}{}
	}
	if g.watched[q] = struct{}{}; len(g.watched) == 1 {
		g.schedulePatrol()
	}
}

func (d *Device) patrolInterval() time.Duration {
	return min(max(d.host.Settings.Timeout/8, 5*time.Millisecond), 250*time.Millisecond)
}

func (g *group) schedulePatrol() {
	wait := g.dev.patrolInterval()
	g.patrolDue = now() + wait
	restart(&g.watchdog, wait, g.patrol)
}

func (g *group) patrol() {
	g.lockAsleep()
	defer g.unlock()
	// Time for which this process was itself stopped is not held against a peer.
	late := max(0, g.clock()-g.patrolDue)
	for q := range g.watched {
		q.session.lastHeard = min(q.session.lastHeard+late, g.now)
		if q.kind == datagram {
			q.watched = q.paths.check(q, g, late)
		} else {
			q.watched = q.check(g)
		}
		if !q.watched {
			delete(g.watched, q)
		}
	}
	if g.flush(qp.WantedAck); len(g.watched) > 0 { // the probes
		g.schedulePatrol()
	}
}

// limit returns how long the peer of a connected QP may keep it waiting, or 0 for ever.
func (q *QP) limit() time.Duration {
	window := retryWindow(new(q.machine.Query()))
	if window == 0 && q.kind == reliable {
		return 0
	}
	return max(window, q.dev.host.Settings.Timeout)
}

// rebuffed gives up on a peer that has been turning connections away for too long.
func (q *QP) rebuffed(span time.Duration) {
	s, limit := &q.session, q.limit()
	if q.kind == unreliable && errors.Is(s.trouble, errNotYet) {
		limit = min(limit, unreliablePatience)
	}
	if limit != 0 && span > limit && q.machine.Outstanding() {
		q.giveUp(fmt.Errorf("no answer for %v: %w", span.Round(time.Millisecond), s.trouble))
	}
}

// check judges whether the peer of a connected QP is alive, and reports whether to go on watching.
func (q *QP) check(g *group) bool {
	s := &q.session
	l, waiting := s.link, q.machine.Outstanding()
	var v vitals
	if l != nil && (waiting || q.kind == unreliable) {
		v = g.examine(l, &s.lastHeard)
	}
	// A UC request completes as it is written, and only TCP knows whether it arrived.
	if !waiting && (q.kind == reliable || v.settled()) {
		if l != nil {
			l.prober.stop(l.fd)
		}
		return false
	}
	if s.dial != nil {
		s.lastHeard = max(s.lastHeard, s.dial.gate.lastExcused())
	}
	silence, limit := g.now-s.lastHeard, q.limit()
	overdue := limit != 0 && silence > limit
	if q.kind == unreliable { // its messages are better lost than late
		overdue = overdue || v.stuck() || s.dial != nil && s.dial.gate.missedSince(s.lastHeard)
	}
	switch {
	case overdue:
		why := cmp.Or(s.trouble, errSilent)
		if l != nil {
			g.breakLink(l, errSilent)
		}
		s.lastHeard = g.now
		q.giveUp(fmt.Errorf("no answer for %v: %w", silence.Round(time.Millisecond), why))
	case v.stuck():
		g.breakLink(l, errSilent)
	case v.known && !v.settled():
		l.prober.start(l.fd) // which also keeps window probes frequent
	case v.known:
		q.probe(g)
	}
	return true
}

// examine moves lastHeard up to when l's peer was last known to be alive. A stopped
// peer whose kernel answers is alive.
func (g *group) examine(l *link, lastHeard *pace.Instant) vitals {
	if l.qp.kind == reliable && l.heard > g.now-g.dev.patrolInterval() { // no need to ask the kernel
		*lastHeard = max(*lastHeard, l.heard)
		return vitals{}
	}
	v := readVitals(l.fd)
	*lastHeard = max(*lastHeard, l.heard, v.aliveAt(g.now))
	return v
}

// probe tests the session's quiet connection. The kernel takes a second over that,
// if it can do it at all. So RC also repeats its last acknowledgement, which draws a
// reset from a peer that has lost the connection.
func (q *QP) probe(g *group) {
	l := q.session.link
	probing := l.prober.start(l.fd)
	if q.kind == reliable && (l.probed <= l.heard || !probing && g.now-l.probed >= probeEvery) {
		l.probed = g.now
		q.machine.RepeatAck()
		g.note(l)
	}
}
