package pace

import (
	"sync/atomic"
	"time"
)

const (
	// After work the background thread spins for a quarter of the time that it has
	// been busy, within these bounds. A pause of longer than maxSpin is a fresh start.
	minSpin, maxSpin = 2 * T, 2 * time.Millisecond

	// From longLease on, the thread sleeps for longSleep with this much timer
	// Slack, so that it wakes with the kernel's own tick and costs a spinning
	// caller no interrupt. Together they bound how long work can wait.
	longLease = 2 * time.Millisecond
	longSleep = time.Millisecond
	Slack     = 4 * time.Millisecond

	slowYield, yieldBan = time.Millisecond, 20 * time.Millisecond
)

// Lease is the time between the background thread's looks at a leased group. It
// grows by a quarter, since doubling makes two peers trade long stalls.
type Lease struct{ length time.Duration }

// Next returns how long to sleep, and whether with Slack.
func (l *Lease) Next() (sleep time.Duration, slack bool) {
	if l.length >= longLease {
		return longSleep, true
	}
	l.length = max(T, l.length+l.length/4)
	return l.length, false
}

// Yielding says when spinning threads should offer their core. Against a thread
// that only computes, each offer costs a whole time slice, so two slow ones
// close together ban them for a while. It is safe for concurrent use.
type Yielding struct{ bannedUntil, suspectUntil atomic.Int64 }

// Allowed reports whether yielding is worth trying.
func (m *Yielding) Allowed(now Instant) bool { return int64(now) >= m.bannedUntil.Load() }

// Yielded notes how long an offer took.
func (m *Yielding) Yielded(from, to Instant) {
	if to-from < slowYield {
		return
	}
	if int64(from) < m.suspectUntil.Load() {
		to += yieldBan
		m.bannedUntil.Store(int64(to))
	}
	m.suspectUntil.Store(int64(to + yieldBan/2))
}

// Nap is how long a real-time poller sleeps at a time.
const Nap = T / 2

// Naps says when a poller that finds nothing should sleep, if it is a real-time thread. Yielding does not give
// its core to an ordinary thread, and the work that it waits for may be one's. The naps thin out as they prove
// to be of no use. It is safe for concurrent use.
type Naps struct{ last atomic.Int64 }

// Due reports whether it is time for one, after so long with no work.
func (n *Naps) Due(now Instant, idle time.Duration) bool {
	const rarest = 4 * time.Millisecond
	if idle < T || now-Instant(n.last.Load()) < T+min(idle/8, rarest) {
		return false
	}
	n.last.Store(int64(now))
	return true
}

// Streak decides how long the background thread looks for more work before it
// sleeps. Sleeping triples a read's latency, and stalls a stream for as long as an
// idle core takes to wake, which in a virtual machine can be milliseconds.
type Streak struct{ since, last Instant }

// Worked notes work, and returns the end of the spinning, which may be now.
func (s *Streak) Worked(now Instant) (until Instant) {
	fresh := now-s.last > maxSpin
	s.last = now
	if fresh {
		s.since = now
		return now
	}
	return now + min(max((now-s.since)/4, minSpin), maxSpin)
}

// Waits says whether a caller about to sleep for an event should first spin for
// it: it should if the last one came soon. It is safe for concurrent use.
type Waits struct {
	began atomic.Int64
	slow  atomic.Bool
}

// Begin starts a wait, and returns the end of its spinning, which may be now.
func (w *Waits) Begin(now Instant) (until Instant) {
	w.began.Store(int64(now))
	if w.slow.Load() {
		return now
	}
	return now + T
}

// End notes that the event has come.
func (w *Waits) End(now Instant) { w.slow.Store(now-Instant(w.began.Load()) > 2*T) }
