package kmodshim

import (
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// redialAfter is how long a connection may be silent before a new one is
	// tried. TCP's own waits double, and would outlast a partition that has healed.
	redialAfter = 2 * time.Second
	// unreliablePatience is how long a UC or UD message waits for a QP that is not ready.
	unreliablePatience = 500 * time.Millisecond
)

var errSilent = errors.New("it fell silent")

// retryWindow returns how long a NIC would retry, or 0 for ever.
func retryWindow(a *verbs.QPAttr) time.Duration {
	if a.Timeout == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << a.Timeout * time.Duration(a.RetryCount+1)
}

// watch has the watchdog look at q until it has no work outstanding.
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

func (g *group) schedulePatrol() {
	wait := min(max(g.dev.host.Settings.Timeout/8, 5*time.Millisecond), 250*time.Millisecond)
	g.patrolDue = now() + wait
	restart(&g.watchdog, wait, g.patrol)
}

func (g *group) patrol() {
	g.lock()
	defer g.unlock()
	// Time for which this process was itself stopped is not held against a peer.
	late := max(0, g.clock()-g.patrolDue)
	for q := range g.watched {
		q.session.lastHeard = min(q.session.lastHeard+late, g.now)
		if q.kind == datagram {
			q.watched = q.paths.check(q, g)
		} else {
			q.watched = q.check(g)
		}
		if !q.watched {
			delete(g.watched, q)
		}
	}
	if len(g.watched) > 0 {
		g.schedulePatrol()
	}
}

// check judges whether the peer of a connected QP is alive, and reports whether to go on watching.
func (q *QP) check(g *group) bool {
	s := &q.session
	if !q.machine.Outstanding() {
		if s.keepalive && s.link != nil {
			s.keepalive = tcpbind.SetKeepalive(s.link.fd, 0) != nil
		}
		return false
	}
	if l := s.link; l != nil && !l.heard {
		s.probe()
	}
	s.lastHeard = max(s.lastHeard, g.lastHeard(s.link, s.dial))
	silence, attr := g.now-s.lastHeard, q.machine.Query()
	limit := max(retryWindow(&attr), q.dev.host.Settings.Timeout)
	if q.kind == unreliable && errors.Is(s.trouble, errNotYet) {
		limit = min(limit, unreliablePatience)
	}
	if silence > limit && (attr.Timeout != 0 || q.kind == unreliable) {
		why := s.trouble
		if why == nil {
			why = errSilent
		}
		if s.link != nil {
			g.breakLink(s.link, errSilent)
		}
		s.lastHeard = g.now
		q.giveUp(fmt.Errorf("no answer for %v: %w", silence.Round(time.Millisecond), why))
	} else {
		g.redialIfSilent(s.link, s.dial)
	}
	return true
}

// lastHeard returns when the peer was last known to be alive, by its link or a
// connection that is still greeting. A stopped peer whose kernel answers is alive.
func (g *group) lastHeard(l *link, d *dial) pace.Instant {
	if l != nil && l.heard {
		l.heard = false
		return g.now
	}
	if d != nil && d.queued.Load() {
		return g.now
	}
	silence := time.Duration(-1)
	if l != nil {
		silence = silenceOf(l.fd)
	} else if conn := d.connection(); conn != nil && d.overdue(g.now) {
		_ = conn.Control(func(fd int) {
			_ = tcpbind.SetKeepalive(fd, time.Second)
			silence = silenceOf(fd)
		})
	}
	if silence < 0 {
		return 0
	}
	return g.now - silence
}

// silenceOf returns how long the peer's kernel has left something unanswered.
func silenceOf(fd int) time.Duration {
	info, err := tcpbind.ReadInfo(fd)
	switch {
	case err != nil:
		return -1
	case info.Unacked == 0 && info.Probes == 0:
		return 0
	}
	return info.SinceHeard
}

// redialIfSilent drops a connection on which TCP has retried in vain for a while.
func (g *group) redialIfSilent(l *link, d *dial) {
	stuck := func(fd int) bool {
		info, err := tcpbind.ReadInfo(fd)
		return err == nil && info.SinceHeard > redialAfter && (info.Unacked > 0 && info.Backoff > 1 || info.Probes > 1)
	}
	if l != nil && stuck(l.fd) {
		g.breakLink(l, errSilent)
	} else if conn := d.connection(); conn != nil {
		abort := false
		if _ = conn.Control(func(fd int) { abort = stuck(fd) }); abort {
			conn.Abort()
		}
	}
}
