package progress

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// Group is the CQs that share QPs, with those QPs and their connections. It has one lock, which
// its methods need unless they take it.
type Group struct {
	engine *Engine
	mu     sync.Mutex

	cqs   map[*CQ]struct{}
	qps   map[*QP]struct{}
	conns map[int]*Conn // by descriptor
	armed int           // CQs, and goroutines asleep in CQ.Wait

	// These exist while there is a QP.
	poller *tcpbind.Poller
	worker *worker

	rules         pace.Rules
	now           pace.Instant // as of the latest reading under the lock
	untimed       int          // the I/O since then: its bytes, and callCost for each call
	ticking       bool         // the worker has this group on its list
	workspace     *workspace   // borrowed until unlock
	lastWorkspace int

	spinning bool    // a caller or the worker is; see busypoll.go
	hot      *Conn   // the last socket to bring input
	streak   int     // its reads in a row
	polled   *Conn   // the socket that is not in the poller
	recent   []*Conn // links in shared memory that have brought input
	hand     int     // the last of them that was offered to another
	crowded  int     // passes left in which to ask the poller each time
	passes   uint
	backlog  bool                  // the last pass left input unread
	blocked  int                   // sockets that wait for room
	due      [qp.Frames + 1]duties // links with output, by urgency
	stalled  []*Conn
	deferred []*QP // their posts ring no doorbell, and wait for the next flush

	inUse   bool               // it is in Engine.inUse, or has ended
	holders map[*Conn]struct{} // links that may wait for room, or have a zero-copy send out

	watched  map[*QP]struct{} // those that may have work outstanding
	watchdog *time.Timer
	checkDue pace.Instant

	grown   map[*Conn]struct{} // links in shared memory with pages to give back
	trimmer *time.Timer

	// What Unlock has still to do, besides seeing whether the workspace must go back.
	unfinished bool
	ended      []*QP
	overrun    []*CQ
	withheld   []*CQ
	signals    []*Channel
}

// duties is a stack of links, through their Conn.below.
type duties struct {
	top   *Conn
	since pace.Instant
}

// member is a CQ or a QP: its group changes when groups merge.
type member struct{ group atomic.Pointer[Group] }

// Lock locks the member's group, and returns it.
func (m *member) Lock() *Group {
	if g := m.group.Load(); g.mu.TryLock() {
		if g.inUse && m.group.Load() == g {
			return g
		}
		g.mu.Unlock()
	}
	return m.lockSlowly()
}

// Group returns the member's group, whose lock the caller holds.
func (m *member) Group() *Group { return m.group.Load() }

func (m *member) lockSlowly() *Group {
	for {
		g := m.group.Load()
		if g.Lock(); m.group.Load() == g {
			return g
		}
		g.Unlock()
	}
}

// LockAsleep is lock for goroutines and timers. There may be thousands, and if
// they spun they would keep the holder from its core.
func (m *member) LockAsleep() *Group {
	for {
		g := m.group.Load()
		if g.LockAsleep(); m.group.Load() == g {
			return g
		}
		g.Unlock()
	}
}

// Lock tries for a while before it sleeps. The lock is held for microseconds,
// and waking a thread takes longer.
func (g *Group) Lock() {
	if g.tryLock() {
		return
	}
	for until := Now() + 2*pace.T; Now() < until; { // on a busy machine, one yield can outlast that
		if yield(); g.tryLock() {
			return
		}
	}
	g.LockAsleep()
}

func (g *Group) tryLock() bool {
	got := g.mu.TryLock()
	if got {
		g.locked()
	}
	return got
}

// LockAsleep is Lock with no spinning.
func (g *Group) LockAsleep() {
	g.mu.Lock()
	g.locked()
}

// Unlock finishes what callbacks have left, and signals events once the woken
// thread will not find the lock taken.
func (g *Group) Unlock() {
	if g.unfinished {
		g.unlockSlowly()
	} else {
		g.mu.Unlock()
	}
}

func (g *Group) unlockSlowly() {
	var few [4]*Channel
	g.Finish()
	signals := append(few[:0], g.signals...)
	clear(g.signals)
	g.signals, g.unfinished = g.signals[:0], false
	if g.workspace != nil && !g.keepsWorkspace() {
		g.returnWorkspace()
	}
	g.mu.Unlock()
	for _, c := range signals {
		c.events.Signal()
	}
}

// Finish deals with the CQs that have overrun and the QPs that have ended.
func (g *Group) Finish() {
	for len(g.overrun)+len(g.ended) > 0 {
		overrun, ended := g.overrun, g.ended
		g.overrun, g.ended = nil, nil
		for _, c := range overrun {
			c.failQPs(g)
		}
		for _, q := range ended {
			q.owner.Ended(g)
		}
	}
	for _, c := range g.withheld {
		c.queue.Release()
	}
	g.withheld = nil
}

// Clock reads the clock.
func (g *Group) Clock() pace.Instant {
	g.now, g.untimed = Now(), 0
	return g.now
}

// A send or receive takes about as long as copying callCost bytes.
const callCost = 8 << 10

// roughClock is clock, except that the last reading will do after a few small sends
// and receives. A reading would add most of a hundredth to a message's latency.
func (g *Group) roughClock() pace.Instant {
	if g.untimed >= 8*callCost {
		g.Clock()
	}
	return g.now
}
