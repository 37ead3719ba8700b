package kmodshim

import (
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// qpOwner has the methods that the state machine calls, under the group's lock.
type qpOwner QP

func (q *qpOwner) Raise(t verbs.EventType) {
	if q.kind == unconnected && q.raw == nil { // a work queue has just one event
		t = verbs.EventWQFatal
	}
	q.dev.Raise(Event{t, q.owners[0]})
}

func (q *qpOwner) Failed(err error) { q.dev.log.Errorf("%v: %v", (*QP)(q), err) }

func (q *qpOwner) Warn(what error) { q.dev.log.Warnf("%v: %v", (*QP)(q), what) }

func (q *qpOwner) Now() time.Duration { return progress.Now() }

func (q *qpOwner) Ended() { q.End() }

func (q *qpOwner) StartTimer(d time.Duration) {
	progress.Restart(&q.timer, d, func() {
		g := q.LockAsleep()
		defer g.Unlock()
		if q.Machine.Timer(); !q.Closed {
			(*QP)(q).kick(g)
		}
		g.Flush(qp.Frames)
	})
}

func (q *qpOwner) Route(dest *verbs.Dest) *qp.Path { return q.paths.route((*QP)(q), dest) }

// progressOwner has the methods that the group calls, under its lock.
type progressOwner QP

func (q *progressOwner) String() string { return (*QP)(q).String() }

func (q *progressOwner) Posted(g *progress.Group) {
	q.Machine.TracePosts()
	(*QP)(q).kick(g)
}

func (q *progressOwner) Ended(g *progress.Group) { (*QP)(q).endSession(g) }

func (q *progressOwner) Check(g *progress.Group, now pace.Instant, late time.Duration) bool {
	if q.kind == datagram {
		return q.paths.check((*QP)(q), g, now, late)
	}
	waits := q.session.Check(now, late)
	g.Note(q.Conn)
	return waits
}

// kick lists the QP's output, or dials for it.
func (q *QP) kick(g *progress.Group) {
	if q.kind == datagram {
		q.paths.kick(q, g)
		return
	} else if q.raw != nil {
		g.Note(&q.raw.Conn)
		g.Favour(&q.raw.Conn)
		return
	}
	if g.Note(q.Conn); q.Machine.Outstanding() {
		if g.Watch(&q.QP) {
			q.session.Watch(progress.Now())
		}
		if q.Conn == nil {
			q.session.Connect()
		}
	}
}
