package progress

import (
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link/sockio"
)

// MaxWorkers bounds the background threads of a process.
const MaxWorkers = 4

// worker is a background thread. It serves the groups that no caller is driving.
type worker struct {
	poller *sockio.Poller // of the groups' pollers, and bell
	bell   int

	mu     sync.Mutex
	groups map[int]*Group // by their pollers' descriptors
	fresh  []*Group       // want ticks, and are not yet in ticks
	asleep bool

	// The rest is the thread's own.
	ticks     []tick
	slack     bool
	spinning  *Group
	spinUntil pace.Instant
	streak    pace.Streak
	lastYield pace.Instant
	yielding  pace.Yielding
}

type tick struct {
	group *Group
	at    pace.Instant
	slack bool
	lease pace.Lease
}

// workers last as long as the process, and cost nothing while idle.
var workers struct {
	sync.Mutex
	all []*worker
}

// assignWorker gives g to the least busy worker, or to a new one while there are cores for it.
func assignWorker(g *Group) (*worker, error) {
	workers.Lock()
	defer workers.Unlock()
	var w *worker
	least := 0
	for _, candidate := range workers.all {
		candidate.mu.Lock()
		if load := len(candidate.groups); w == nil || load < least {
			w, least = candidate, load
		}
		candidate.mu.Unlock()
	}
	if w == nil || least > 0 && len(workers.all) < min(MaxWorkers, runtime.NumCPU()) {
		if started, err := startWorker(); err == nil {
			w, workers.all = started, append(workers.all, started)
		} else if w == nil {
			return nil, err
		}
	}
	if err := w.poller.Add(g.poller.FD(), sockio.Readable); err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.groups[g.poller.FD()] = g
	return w, nil
}

func startWorker() (*worker, error) {
	poller, err := sockio.NewPoller()
	if err != nil {
		return nil, err
	}
	bell, err := fds.Open(func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK) })
	if err != nil {
		poller.Close()
		return nil, os.NewSyscallError("eventfd", err)
	}
	w := &worker{poller: poller, bell: bell, groups: map[int]*Group{}}
	if err := poller.Add(w.bell, sockio.Readable); err != nil {
		poller.Close()
		_ = fds.Close(w.bell)
		return nil, err
	}
	go w.run()
	return w, nil
}

func (w *worker) watch(g *Group) { w.poller.Change(g.poller.FD(), sockio.Readable) }

func (w *worker) drop(g *Group) {
	w.poller.Remove(g.poller.FD())
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.groups, g.poller.FD())
}

// schedule has g ticked until it clears its ticking.
func (w *worker) schedule(g *Group) {
	w.mu.Lock()
	w.fresh = append(w.fresh, g)
	wake := w.asleep
	w.asleep = false
	w.mu.Unlock()
	if wake {
		one := [8]byte{0: 1, 7: 1} // not zero in either byte order
		_, _ = unix.Write(w.bell, one[:])
	}
}

func (w *worker) run() {
	runtime.LockOSThread()
	shortenSlice()
	w.slack = true
	w.setSlack(false)
	var events [64]sockio.Event
	for turn := 0; ; turn++ {
		at := Now()
		w.runTicks(at)
		if w.spinning != nil && (at > w.spinUntil || !w.yielding.Allowed(at)) {
			w.spinOn(nil)
		}
		switch {
		case w.spinning == nil:
			w.dispatch(w.sleep(events[:]))
		case turn%(2*askEvery) == 0:
			w.dispatch(w.poller.Ready(events[:]))
		case !w.serve(w.spinning, false):
			w.yield(at)
		}
	}
}

// yield offers the core now and then, and at once after work, which the program may be waiting for.
func (w *worker) yield(at pace.Instant) {
	const every = 10 * time.Microsecond
	if at-w.lastYield > every {
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		w.lastYield = Now()
		w.yielding.Yielded(at, w.lastYield)
	}
}

func (w *worker) setSlack(slack bool) {
	if slack != w.slack {
		amount := time.Microsecond
		w.slack = slack
		if slack {
			amount = pace.Slack
		}
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(amount), 0, 0, 0)
	}
}

// sleep waits for input or the next tick.
func (w *worker) sleep(events []sockio.Event) []sockio.Event {
	timeout := time.Duration(-1)
	if len(w.ticks) > 0 {
		first, slack := w.ticks[0].at, true
		for _, t := range w.ticks {
			first, slack = min(first, t.at), slack && t.slack
		}
		w.setSlack(slack)
		timeout = max(0, first-Now())
	}
	w.mu.Lock()
	w.asleep = len(w.fresh) == 0
	if !w.asleep {
		timeout = 0
	}
	w.mu.Unlock()
	return w.poller.Wait(events, timeout)
}

func (w *worker) dispatch(events []sockio.Event) {
	for i := range events {
		w.mu.Lock()
		g := w.groups[events[i].FD()]
		w.asleep = false
		w.mu.Unlock()
		if g != nil {
			w.serve(g, true)
		} else if events[i].FD() == w.bell {
			var count [8]byte
			_, _ = unix.Read(w.bell, count[:])
		}
	}
}

// serve gives g a pass, and reports whether it had work. When work comes thick
// and fast the thread then spins on it, since sleeping would triple the latency.
func (w *worker) serve(g *Group, askPoller bool) bool {
	if askPoller {
		g.Lock()
	} else if !g.tryLock() {
		return false
	}
	worked, spin := g.lease.serve(askPoller)
	g.Unlock()
	if !spin && w.spinning == g {
		w.spinOn(nil)
	}
	if worked {
		w.spinUntil, w.lastYield = w.streak.Worked(Now()), 0
		if spin {
			w.spinOn(g)
		}
	}
	return worked
}

func (w *worker) spinOn(g *Group) {
	if w.spinning != nil && w.spinning != g {
		w.spinning.lease.rest()
	}
	w.spinning = g
}

func (w *worker) runTicks(at pace.Instant) {
	w.mu.Lock()
	for _, g := range w.fresh {
		w.ticks = append(w.ticks, tick{group: g, at: at + pace.T})
	}
	clear(w.fresh)
	w.fresh, w.asleep = w.fresh[:0], false
	w.mu.Unlock()

	for i := range w.ticks {
		t := &w.ticks[i]
		if t.at > at {
			continue
		}
		// A lock that is taken means that a caller is there.
		if g := t.group; g.tryLock() {
			lease := &g.lease
			if lease.worker == w && lease.ticking {
				lease.tick()
			}
			if lease.worker != w || !lease.ticking {
				t.group = nil
			} else if !lease.Leased() {
				t.lease = pace.Lease{}
			}
			g.Unlock()
		}
		var sleep time.Duration
		sleep, t.slack = t.lease.Next()
		t.at = at + sleep
	}
	w.ticks = slices.DeleteFunc(w.ticks, func(t tick) bool { return t.group == nil })
}
