package kmodshim

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

// watch has the watchdog check on q until nothing of its waits on a peer.
func (g *group) watch(q *QP) {
	if !q.watched {
		q.watched = true
		q.session.Watch(now())
		g.enrol(q)
	}
}

func (g *group) enrol(q *QP) {
	if g.watched == nil {
		g.watched = map[*QP]struct{}{}
	}
	if g.watched[q] = struct{}{}; len(g.watched) == 1 {
		g.scheduleCheck()
	}
}

func (g *group) scheduleCheck() {
	wait := session.CheckInterval(g.dev.host.Settings.Timeout)
	g.checkDue = now() + wait
	restart(&g.watchdog, wait, g.checkPeers)
}

func (g *group) checkPeers() {
	g.lockAsleep()
	defer g.unlock()
	late := max(0, g.clock()-g.checkDue)
	for q := range g.watched {
		if q.kind == datagram {
			q.watched = q.paths.check(q, g, late)
		} else {
			q.watched = q.session.Check(g.now, late)
			g.note(q.session.link)
		}
		if !q.watched {
			delete(g.watched, q)
		}
	}
	if g.flush(qp.WantedAck); len(g.watched) > 0 { // the probes
		g.scheduleCheck()
	}
}

// watch checks on a connection that awaits its answer, and aborts it if the dial says so.
// Stop reports whether that was because the kernel would not probe it.
func (d *dial) watch(conn *greet.Conn) (stop func() (blind bool)) {
	stopped, outcome := make(chan struct{}), make(chan bool)
	began, every := now(), session.CheckInterval(d.dev.host.Settings.Timeout)
	timer := time.AfterFunc(every, func() {
		var probes keepalive
		var abort, blind bool
		check := func(fd int) { abort, blind = d.Awaiting(began, now(), readHealth(fd), probes.set(fd, true)) }
		for waiting := true; waiting; {
			if _ = conn.Control(check); abort {
				conn.Abort()
			}
			select {
			case <-time.After(every):
			case <-stopped:
				waiting = false
			}
		}
		_ = conn.Control(func(fd int) { probes.set(fd, false) })
		outcome <- blind
	})
	return func() bool {
		if timer.Stop() {
			return false
		}
		close(stopped)
		return <-outcome
	}
}

func readHealth(fd int) session.Health {
	i, err := tcpbind.ReadInfo(fd)
	return session.Health{Known: err == nil, SinceHeard: i.SinceHeard, Unacked: i.Unacked, Unsent: i.Unsent, Probes: i.Probes, Backoff: i.Backoff}
}

// keepalive is the kernel's testing of a quiet connection. Before Linux 6.10 it will not test an MPTCP one.
type keepalive struct{ asked, running bool }

// set reports whether the kernel is testing.
func (k *keepalive) set(fd int, on bool) bool {
	switch {
	case on == k.asked:
	case on:
		k.asked, k.running = true, tcpbind.SetKeepalive(fd, session.ProbeEvery) == nil
	default:
		*k = keepalive{}
		_ = tcpbind.SetKeepalive(fd, 0)
	}
	return k.running
}
