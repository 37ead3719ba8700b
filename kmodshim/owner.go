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
	if q.transport == (idle{}) { // a work queue has just one event
		t = verbs.EventWQFatal
	}
	q.dev.Raise(Event{t, q.owners[0]})
}

func (q *qpOwner) Failed(err error) { q.dev.log.Errorf("%v: %v", (*QP)(q), err) }

func (q *qpOwner) Warn(what error) { q.dev.log.Warnf("%v: %v", (*QP)(q), what) }

func (q *qpOwner) Now() time.Duration { return progress.Now() }

func (q *qpOwner) Ended() { q.End() }

func (q *qpOwner) SetTimer(at time.Duration) { q.Group().SetTimer(&q.timer, at) }

func (q *qpOwner) expire(g *progress.Group) {
	q.Machine.Timer()
	q.transport.kick(g)
}

func (q *qpOwner) Background(work, done func()) {
	go func() {
		work()
		g := q.Lock()
		defer g.Unlock()
		done()
		if !q.Closed {
			q.transport.kick(g)
			g.Sync()
		}
	}()
}

// progressOwner has the methods that the group calls, under its lock.
type progressOwner QP

func (q *progressOwner) String() string { return (*QP)(q).String() }

func (q *progressOwner) Posted(g *progress.Group) {
	q.Machine.TracePosts()
	q.transport.kick(g)
}

func (q *progressOwner) Ended(g *progress.Group) { (*QP)(q).end(g) }

func (q *progressOwner) Check(g *progress.Group, now pace.Instant, late time.Duration) bool {
	return q.transport.check(g, now, late)
}

// end ends the QP's links. Its failed completions wait for its copies.
func (q *QP) end(g *progress.Group) {
	q.transport.end(g)
	if wait := q.Machine.Copying(); wait != nil {
		g.Await(wait)
	}
}

// finishCopies lets the QP acknowledge what its program may already have seen arrive.
func (q *QP) finishCopies() {
	var wait func()
	q.With(func(m *qp.QP) { wait = m.Copying() })
	if wait != nil {
		wait()
		q.With((*qp.QP).Copied)
	}
}
