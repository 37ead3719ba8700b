package progress

import "github.com/tcpverbs/tcpverbs/qp"

// Watch has q's owner check on its peers from time to time, and reports whether that starts now.
func (g *Group) Watch(q *QP) (starts bool) {
	starts = !q.watched
	if starts {
		q.watched = true
		g.enrol(q)
	}
	return starts
}

func (g *Group) enrol(q *QP) {
	if g.watched == nil {
		g.watched = map[*QP]struct{}{}
	}
	g.watched[q] = struct{}{}
	if len(g.watched) == 1 {
		g.scheduleCheck()
	}
}

func (g *Group) scheduleCheck() {
	wait := g.engine.config.CheckEvery
	g.checkDue = Now() + wait
	Restart(&g.watchdog, wait, g.checkPeers)
}

func (g *Group) checkPeers() {
	g.LockAsleep()
	defer g.Unlock()
	late := max(0, g.Clock()-g.checkDue)
	for q := range g.watched {
		q.watched = q.owner.Check(g, g.now, late)
		if !q.watched {
			delete(g.watched, q)
		}
	}
	g.Flush(qp.WantedAck)
	if len(g.watched) > 0 { // the probes
		g.scheduleCheck()
	}
}
