package progress

import (
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
)

// watchdog has the owners of a group's QPs check on their peers.
type watchdog struct {
	g       *Group
	watched map[*QP]struct{} // those that may have work outstanding
	timer   *time.Timer
	due     pace.Instant
}

// Watch has q's owner check on its peers from time to time, and reports whether that starts now.
func (g *Group) Watch(q *QP) (starts bool) {
	starts = !q.watched
	if starts {
		q.watched = true
		g.watchdog.add(q)
	}
	return starts
}

func (w *watchdog) add(q *QP) {
	if w.watched == nil {
		w.watched = map[*QP]struct{}{}
	}
	w.watched[q] = struct{}{}
	if len(w.watched) == 1 {
		w.schedule()
	}
}

func (w *watchdog) schedule() {
	wait := w.g.engine.config.CheckEvery
	w.due = Now() + wait
	Restart(&w.timer, wait, w.check)
}

func (w *watchdog) check() {
	g := w.g
	g.LockAsleep()
	defer g.Unlock()
	late := max(0, g.Clock()-w.due)
	for q := range w.watched {
		q.watched = q.owner.Check(g, g.now, late)
		if !q.watched {
			delete(w.watched, q)
		}
	}
	g.Flush(link.WantedAck) // the probes
	if len(w.watched) > 0 {
		w.schedule()
	}
}
