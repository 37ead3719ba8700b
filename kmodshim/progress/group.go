package progress

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link/sockio"
)

// Group is the CQs that share QPs, with those QPs and their connections. It has one lock, which
// its methods, and those of its parts, need unless they take it. Nothing sleeps under that lock.
type Group struct {
	engine *Engine
	mu     sync.Mutex

	cqs     map[*CQ]struct{}
	qps     map[*QP]struct{}
	conns   map[int]*Conn  // by descriptor
	poller  *sockio.Poller // of those, while there is a QP
	checked bool           // its requests may be held back, and then an acknowledgement should go on waiting for them
	armed   int            // CQs, and goroutines asleep in CQ.Wait

	now           pace.Instant // as of the latest reading under the lock
	untimed       int          // the I/O since then: its bytes, and callCost for each call
	workspace     *workspace   // borrowed until unlock
	lastWorkspace int

	// Each part has a file.
	lease    lease
	out      sender
	in       receiver
	spin     spinner
	timers   timers
	watchdog watchdog
	memory   memory

	// What Unlock has still to do, besides seeing whether the workspace must go back.
	unfinished bool
	ended      []*QP
	overrun    []*CQ
	withheld   []*CQ
	signals    []*Channel
}

func newGroup(e *Engine, c *CQ) *Group {
	g := &Group{engine: e, checked: c.checked != nil, cqs: map[*CQ]struct{}{c: {}}, qps: map[*QP]struct{}{}, conns: map[int]*Conn{}}
	g.lease.g, g.out.g, g.in.g, g.spin.g, g.watchdog.g, g.memory.g = g, g, g, g, g, g
	g.timers = timers{g: g, next: never, backstopAt: never}
	return g
}

// member is a CQ or a QP: its group changes when groups merge.
type member struct{ group atomic.Pointer[Group] }

// Lock locks the member's group, and returns it.
func (m *member) Lock() *Group {
	if g := m.group.Load(); g.mu.TryLock() {
		if g.memory.inUse && m.group.Load() == g {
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
		g.Lock()
		if m.group.Load() == g {
			return g
		}
		g.Unlock()
	}
}

// LockAsleep is Lock for goroutines and timers. There may be thousands, and if
// they spun they would keep the holder from its core.
func (m *member) LockAsleep() *Group {
	for {
		g := m.group.Load()
		g.LockAsleep()
		if m.group.Load() == g {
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
		yield()
		if g.tryLock() {
			return
		}
	}
	g.LockAsleep()
}

func (g *Group) tryLock() bool {
	got := g.mu.TryLock()
	if got {
		g.memory.enter()
	}
	return got
}

// LockAsleep is Lock with no spinning.
func (g *Group) LockAsleep() {
	g.mu.Lock()
	g.memory.enter()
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

// UnlockAndWait is Unlock that then waits until the links which have ended have left registered memory alone.
func (g *Group) UnlockAndWait() {
	g.Finish()
	closing := slices.Clone(g.memory.closing)
	g.Unlock()
	for _, c := range closing {
		<-c.done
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
	if len(g.memory.closing) > 0 {
		return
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

// roughClock is Clock, except that the last reading will do after a few small sends
// and receives. A reading would add most of a hundredth to a message's latency.
func (g *Group) roughClock() pace.Instant {
	if g.untimed >= 8*callCost {
		g.Clock()
	}
	return g.now
}
