// Package kmodshim does the part of a kernel module: it binds queue pairs to
// sockets, drives their progress, manages their connections and raises events.
//
// Completion queues that share a QP form a group, with those QPs and their
// sockets. A group has one lock, and groups share none on the data path.
//
// The lock order is Device.mu, then one group (two only while they merge), then
// an SRQ, a key table, a worker, the remote ports or an event queue.
package kmodshim

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

type group struct {
	dev *Device
	mu  sync.Mutex

	cqs   map[*CQ]struct{}
	qps   map[*QP]struct{}
	links map[int]*link // by descriptor
	armed int           // CQs, and goroutines asleep in CQ.Wait

	// These exist while there is a QP.
	poller *tcpbind.Poller
	worker *worker

	rules   pace.Rules
	now     pace.Instant // as of the latest reading under the lock
	untimed int          // the I/O since then: its bytes, and callCost for each call
	ticking bool         // the worker has this group on its list
	kit     *kit         // borrowed until unlock
	lastKit int

	hot     *link // the last to bring input
	streak  int   // its reads in a row
	solo    *link // the link that is not in the poller
	crowded int   // passes left in which to ask the poller each time
	passes  uint
	backlog bool                  // the last pass left input unread
	blocked int                   // links that wait for room
	due     [qp.Frames + 1]duties // links with output, by urgency
	stalled []*link
	hushed  []*QP // their posts ring no doorbell, and wait for the next flush

	inUse   bool               // it is in Device.inUse, or has ended
	holders map[*link]struct{} // links that may wait for room, or have a zero-copy send out

	watched  map[*QP]struct{} // those that may have work outstanding
	watchdog *time.Timer
	checkDue pace.Instant

	// What unlock has still to do.
	unsettled bool
	ended     []*QP
	overrun   []*CQ
	withheld  []*CQ
	signals   []*Channel
}

type duties struct {
	links []*link
	since pace.Instant
}

// member is a CQ or a QP: its group changes when groups merge.
type member struct{ group atomic.Pointer[group] }

func (m *member) lock() *group {
	if g := m.group.Load(); g.mu.TryLock() {
		if g.inUse && m.group.Load() == g {
			return g
		}
		g.mu.Unlock()
	}
	return m.lockSlowly()
}

func (m *member) lockSlowly() *group {
	for {
		g := m.group.Load()
		if g.lock(); m.group.Load() == g {
			return g
		}
		g.unlock()
	}
}

// lockAsleep is lock for goroutines and timers. There may be thousands, and if
// they spun they would keep the holder from its core.
func (m *member) lockAsleep() *group {
	for {
		g := m.group.Load()
		if g.lockAsleep(); m.group.Load() == g {
			return g
		}
		g.unlock()
	}
}

// lock tries for a while before it sleeps. The lock is held for microseconds,
// and waking a thread takes longer.
func (g *group) lock() {
	if g.tryLock() {
		return
	}
	for until := now() + 2*pace.T; now() < until; { // on a busy machine, one yield can outlast that
		if yield(); g.tryLock() {
			return
		}
	}
	g.lockAsleep()
}

func (g *group) tryLock() bool {
	got := g.mu.TryLock()
	if got {
		g.locked()
	}
	return got
}

func (g *group) lockAsleep() {
	g.mu.Lock()
	g.locked()
}

// unlock finishes what callbacks have left, and signals events once the woken
// thread will not find the lock taken.
func (g *group) unlock() {
	if g.unsettled || g.kit != nil && !g.keepsKit() {
		g.unlockSlowly()
	} else {
		g.mu.Unlock()
	}
}

func (g *group) unlockSlowly() {
	var few [4]*Channel
	signals := few[:0]
	if g.unsettled {
		g.settle()
		signals = append(signals, g.signals...)
		clear(g.signals)
		g.signals, g.unsettled = g.signals[:0], false
	}
	if g.kit != nil && !g.keepsKit() {
		g.returnKit()
	}
	g.mu.Unlock()
	for _, c := range signals {
		c.events.Signal()
	}
}

// settle deals with the CQs that have overrun and the QPs that have ended.
func (g *group) settle() {
	for len(g.overrun)+len(g.ended) > 0 {
		overrun, ended := g.overrun, g.ended
		g.overrun, g.ended = nil, nil
		for _, c := range overrun {
			c.failQPs(g)
		}
		for _, q := range ended {
			q.endSession(g)
		}
	}
	for _, c := range g.withheld {
		c.queue.Release()
	}
	g.withheld = nil
}

func (g *group) clock() pace.Instant {
	g.now, g.untimed = now(), 0
	return g.now
}

// A send or receive takes about as long as copying callCost bytes.
const callCost = 8 << 10

// roughClock is clock, except that the last reading will do after one small send
// or receive. A reading would add most of a hundredth to a message's latency.
func (g *group) roughClock() pace.Instant {
	if g.untimed >= 2*callCost {
		g.clock()
	}
	return g.now
}

// join adds a QP, and gives the group a poller and a worker if it has none.
func (g *group) join(q *QP) (err error) {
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

// leave removes a QP that has no links left.
func (g *group) leave(q *QP) {
	delete(g.watched, q)
	if delete(g.qps, q); len(g.qps) == 0 {
		g.retire()
	}
}

// retire gives up the poller and the worker.
func (g *group) retire() {
	if g.poller != nil {
		g.worker.drop(g)
		g.poller.Close()
	}
	g.poller, g.worker, g.ticking, g.rules, g.due = nil, nil, false, pace.Rules{}, [len(g.due)]duties{}
}

// merge makes one group of two CQs' groups, and returns it locked. The caller
// holds Device.mu.
func merge(a, b *CQ) *group {
	g := a.lock()
	other := b.group.Load()
	if other == g {
		return g
	}
	if other.lock(); len(other.qps) > len(g.qps) {
		g, other = other, g
	}
	defer other.unlock()
	for _, each := range []*group{g, other} {
		each.release()
		each.settle()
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
	for _, l := range other.links {
		other.poller.Remove(l.fd)
		if l.watchingRoom {
			g.blocked++
		}
		g.links[l.fd], l.listed = l, [len(l.listed)]bool{}
		if err := g.poller.Add(l.fd, l.interest()); err != nil {
			g.breakLink(l, err)
		}
		g.note(l)
	}
	for l := range other.holders {
		g.hold(l)
	}
	g.armed += other.armed
	g.stalled = append(g.stalled, other.stalled...)
	if g.flush(qp.LazyAck); len(g.stalled) > 0 {
		g.wantTick()
	}
	other.retire()
	other.cqs, other.qps, other.links, other.watched, other.stalled, other.hot = nil, nil, nil, nil, nil, nil
	other.end()
	return g
}

// end forgets a group that has no CQ left. The caller holds Device.mu.
func (g *group) end() {
	g.holders = nil
	delete(g.dev.groups, g)
	g.dev.inUse.set(g, false)
}
