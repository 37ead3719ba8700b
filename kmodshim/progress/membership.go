package progress

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// QP is a queue pair, as its group drives it.
type QP struct {
	member
	Machine *qp.QP
	Conn    *Conn // of an RC or UC queue pair, while it has one
	Closed  bool  // it takes no more posts

	ZeroCopySends uint64

	owner          Owner
	sendCQ, recvCQ *CQ
	deferred       bool // it is in Group.deferred
	watched        bool // it is in Group.watched
}

// Owner finds a QP its connections, and judges its peers. It is called under the group's lock.
type Owner interface {
	fmt.Stringer
	// Posted says that the QP has new requests, which may need a connection.
	Posted(g *Group)
	// Ended says that the QP is in ERR. Its connections must let go of its memory.
	Ended(g *Group)
	// Check follows Group.Watch, until it returns false. Late is how long this process was itself held up.
	Check(g *Group, now pace.Instant, late time.Duration) bool
}

// Add makes one group of q and its CQs.
func (e *Engine) Add(q *QP, owner Owner, sendCQ, recvCQ *CQ) error {
	q.owner, q.sendCQ, q.recvCQ = owner, sendCQ, recvCQ
	e.mu.Lock()
	defer e.mu.Unlock()
	g := merge(sendCQ, recvCQ)
	defer g.Unlock()
	if sendCQ.queue.Overrun() || recvCQ.queue.Overrun() {
		return fault.Invalid("the CQ has overrun, and takes no new QP")
	}
	return g.join(q)
}

// Join makes one group of two CQs.
func (e *Engine) Join(a, b *CQ) {
	e.mu.Lock()
	defer e.mu.Unlock()
	merge(a, b).Unlock()
}

// End has Owner.Ended called before the group is unlocked. It is for qp.Owner.Ended.
func (q *QP) End() {
	g := q.Group()
	g.ended, g.unfinished = append(g.ended, q), true
}

// join adds a QP, and gives the group a poller and a worker if it has none.
func (g *Group) join(q *QP) (err error) {
	if g.poller == nil {
		if g.poller, err = tcpbind.NewPoller(); err != nil {
			return err
		}
		if g.worker, err = assignWorker(g); err != nil {
			g.poller.Close()
			g.poller = nil
			return err
		}
	}
	q.group.Store(g)
	g.qps[q] = struct{}{}
	return nil
}

// Leave removes a QP that has no connections left.
func (g *Group) Leave(q *QP) {
	delete(g.watched, q)
	if delete(g.qps, q); len(g.qps) == 0 {
		g.retire()
	}
}

// retire gives up the poller and the worker.
func (g *Group) retire() {
	g.stopSpinning()
	if g.poller != nil {
		g.worker.drop(g)
		g.poller.Close()
	}
	g.poller, g.worker, g.ticking, g.rules, g.due = nil, nil, false, pace.Rules{}, [len(g.due)]duties{}
}

// merge makes one group of two CQs' groups, and returns it locked. The caller
// holds Engine.mu.
func merge(a, b *CQ) *Group {
	g := a.Lock()
	other := b.group.Load()
	if other == g {
		return g
	}
	if other.Lock(); len(other.qps) > len(g.qps) {
		g, other = other, g
	}
	defer other.Unlock()
	for _, each := range []*Group{g, other} {
		each.release()
		each.stopSpinning()
		each.Finish()
	}
	for c := range other.cqs {
		c.group.Store(g)
		g.cqs[c] = struct{}{}
	}
	for q := range other.qps {
		q.group.Store(g)
		g.qps[q] = struct{}{}
	}
	for q := range other.watched {
		g.enrol(q)
	}
	for _, l := range other.conns {
		other.poller.Remove(l.fd)
		if l.watchingRoom && l.Local == nil {
			g.blocked++
		}
		g.conns[l.fd], l.listed, l.recent = l, [len(l.listed)]bool{}, false
		if err := g.poller.Add(l.fd, l.interest()); err != nil {
			g.Break(l, err)
		}
		g.Note(l)
	}
	for l := range other.holders {
		g.hold(l)
	}
	for l := range other.grown {
		if !l.closed {
			g.grew(l)
		}
	}
	g.armed += other.armed
	g.stalled = append(g.stalled, other.stalled...)
	if g.Flush(qp.LazyAck); len(g.stalled) > 0 {
		g.wantTick()
	}
	other.retire()
	other.cqs, other.qps, other.conns, other.watched, other.stalled, other.hot = nil, nil, nil, nil, nil, nil
	other.recent, other.grown = nil, nil
	other.end()
	return g
}

// end forgets a group that has no CQ left. The caller holds Engine.mu.
func (g *Group) end() {
	g.holders = nil
	delete(g.engine.groups, g)
	g.engine.inUse.set(g, false)
}
