package progress

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/qp"
)

// QP is a queue pair, as its group drives it.
type QP struct {
	member
	Machine *qp.QP
	Conn    *Conn // while all its requests go by one link, and Posted need not hear of each
	Closed  bool  // it takes no more posts

	ZeroCopySends uint64

	owner          Owner
	sendCQ, recvCQ *CQ
	deferred       bool // it is in sender.deferred
	watched        bool // it is in watchdog.watched
}

// Owner finds a QP its connections, and judges its peers. It is called under the group's lock.
type Owner interface {
	fmt.Stringer
	// Posted says that the QP has new requests, which may need a connection.
	Posted(g *Group)
	// Ended says that the QP is in ERR. Its connections must end.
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
		if g.poller, err = sockio.NewPoller(); err != nil {
			return err
		}
		if g.lease.worker, err = assignWorker(g); err != nil {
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
	delete(g.watchdog.watched, q)
	delete(g.qps, q)
	if len(g.qps) == 0 {
		g.retire()
	}
}

// retire gives up the poller and the worker.
func (g *Group) retire() {
	g.spin.stop()
	if g.poller != nil {
		g.lease.worker.drop(g)
		g.poller.Close()
	}
	g.poller, g.out.due = nil, [len(g.out.due)]duties{}
	g.lease.Rules, g.lease.worker, g.lease.ticking = pace.Rules{}, nil, false // the worker reads lease.g with no lock
}

// merge makes one group of two CQs' groups, and returns it locked. The caller
// holds Engine.mu.
func merge(a, b *CQ) *Group {
	g := a.Lock()
	other := b.group.Load()
	if other == g {
		return g
	}
	other.Lock()
	if len(other.qps) > len(g.qps) {
		g, other = other, g
	}
	defer other.Unlock()
	for _, each := range []*Group{g, other} {
		each.lease.giveBack()
		each.spin.stop()
		each.Finish()
	}
	g.adoptMembers(other)
	g.adoptLinks(other)
	other.retire()
	other.cqs, other.qps, other.conns, other.withheld, other.watchdog.watched = nil, nil, nil, nil, nil
	other.in.stalled, other.spin, other.memory.closing = nil, spinner{g: other}, nil
	other.end()
	return g
}

func (g *Group) adoptMembers(other *Group) {
	for c := range other.cqs {
		c.group.Store(g)
		g.cqs[c] = struct{}{}
	}
	for q := range other.qps {
		q.group.Store(g)
		g.qps[q] = struct{}{}
	}
	for _, c := range other.memory.closing {
		c.group.Store(g)
		g.memory.closing = append(g.memory.closing, c)
	}
	for q := range other.watchdog.watched {
		g.watchdog.add(q)
	}
	for len(other.timers.heap) > 0 {
		t := other.timers.heap[0]
		other.StopTimer(t)
		g.SetTimer(t, t.at)
	}
	g.armed, g.withheld = g.armed+other.armed, append(g.withheld, other.withheld...)
}

func (g *Group) adoptLinks(other *Group) {
	for l := range other.memory.holders {
		g.memory.hold(l)
	}
	failed := map[*Conn]error{}
	for _, l := range other.conns {
		other.poller.Remove(l.fd)
		if l.watchingRoom && l.peeker == nil {
			g.out.blocked++
		}
		g.conns[l.fd], l.listed, l.recent = l, [len(l.listed)]bool{}, false
		failed[l] = g.poller.Add(l.fd, l.interest())
	}
	for l, err := range failed { // only now, since either may reach a link that is tied to l
		if err != nil {
			g.Break(l, err)
		}
		g.Note(l)
	}
	g.in.stalled = append(g.in.stalled, other.in.stalled...)
	g.Flush(link.LazyAck)
	if len(g.in.stalled) > 0 {
		g.lease.wantTick()
	}
}

// end forgets a group that has no CQ left. The caller holds Engine.mu.
func (g *Group) end() {
	g.memory.holders = nil
	delete(g.engine.groups, g)
	g.engine.inUse.set(g, false)
}
