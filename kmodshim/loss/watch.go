// Package loss decides when to probe a TCP connection for a lost segment.
//
// The last segment of a request or an answer has nothing behind it, so TCP learns of its loss from a timer of
// 200 ms or more. We know sooner that an answer is overdue. A small frame sent then draws a SACK, and the kernel
// resends at once (RACK, RFC 8985). Probes are ordinary data, so they obey congestion control.
//
// The rules have no sockets, goroutines or clock: they are handed the time.
//
// It is no promised API, and may change in any release.
package loss

import "time"

// Instant is a reading of a monotonic clock, above 0.
type Instant = time.Duration

const (
	// The first probe waits for patience times the usual round trip, and at least minWait.
	patience, minWait = 2, 50 * time.Microsecond
	// Until it has been timed, a round trip is taken to be the kernel's, and at least firstGuess.
	firstGuess = 300 * time.Microsecond
	// Each further probe waits four times as long, up to maxWait, where the kernel's own timer is near. The first to
	// wait for lateWait is the last. That outlasts a delayed ACK, so anything still unacknowledged is a sign of loss.
	lateWait, maxWait = 50 * time.Millisecond, 100 * time.Millisecond
	// Probing in vain doubles the waits, up to maxDoubt times. A loss ends that, and each calmAfter sends undo one.
	maxDoubt, calmAfter = 8, sendsPerProbe
	// The usual round trip weighs as much as this many new ones.
	memory = 16
)

// Flight is what the kernel knows of a connection. The zero value calls for no probe.
type Flight struct {
	Unacked int  // segments that the peer's kernel may lack
	Unsent  bool // a probe would only queue
	Unread  bool // the silence is ours
	// Losses rises when a segment has had to be resent, or has come out of order.
	Losses uint32
	RTT    time.Duration // the least seen
}

// probes returns how many it takes. If the first's SACK also brings a delayed ACK of an earlier segment,
// Linux takes that delay for the round trip, and finds nothing overdue until a second's.
func (f *Flight) probes() int { return min(f.Unacked, 2) }

// Watch looks after one end of a connection. It has one caller at a time, who keeps a timer for it.
//
// The timer is lazy: traffic does not move it, and when it goes off Look says when to look again.
type Watch struct {
	// Asks says that the peer answers probes, which repairs its losses too.
	Asks bool

	budget *Budget
	flight func() Flight
	losses uint32

	near  bool    // the timer is set for a first probe
	last  Instant // when something last left or came
	asked Instant // when something last left, or 0 if something has come since

	// Since the last look.
	sends, trips int
	total        time.Duration // of those round trips

	usual       time.Duration
	doubt, calm int

	mark     uint64
	round    int
	roundAt  Instant // when the last ended
	unproven bool    // there have been probes, and no loss has shown since
}

// NewWatch returns one that asks the kernel by calling flight: now, and then only about silences.
func NewWatch(budget *Budget, flight func() Flight) *Watch {
	f := flight()
	return &Watch{budget: budget, flight: flight, losses: f.Losses, usual: max(f.RTT, firstGuess)}
}

// Sent notes that something has left, other than a probe or its answer, while an answer is
// awaited. It reports whether Start is needed.
func (w *Watch) Sent(now Instant) (start bool) {
	w.last, w.asked = now, now
	w.sends++
	return !w.near
}

// Heard notes input. It reports whether Start is needed, if an answer is still awaited.
func (w *Watch) Heard(now Instant) (start bool) {
	if w.asked != 0 {
		w.trips, w.total, w.asked = w.trips+1, w.total+now-w.asked, 0
	}
	w.last = now
	return !w.near
}

// Start returns when to Look. Unlike Sent and Heard, it needs a fresh reading of the clock.
func (w *Watch) Start(now Instant) Instant {
	if w.asked != 0 {
		w.asked = now
	}
	w.near, w.last = true, now
	return now + w.pause(0)
}

func (w *Watch) wait() time.Duration { return max(patience*w.usual, minWait) << w.doubt }

// Look says how many probes to send, each in a packet of its own, and when to look again, or 0 for not until Start. Mark is any
// number that changes as answers come. Other input does not end the back-off, or two ends that
// are both stuck would keep each other probing.
func (w *Watch) Look(now Instant, awaiting bool, mark uint64) (probes int, next Instant) {
	if w.sends > 0 || mark != w.mark || !awaiting {
		w.learn()
		w.mark, w.round = mark, 0
	}
	// With nothing to spend, thousands of connections would ask the kernel in vain. The last probe is free.
	for next = w.due(); next != 0 && next <= now && w.budget.spent() && w.pause(w.round) < lateWait; next = w.due() {
		w.round++
	}
	if awaiting && next != 0 && next <= now {
		f := w.read()
		awaiting = f.Unacked > 0 || f.Unsent || w.Asks
		free := f.Unacked > 0 && w.pause(w.round) >= lateWait
		for awaiting && !f.Unsent && !f.Unread && probes < max(f.probes(), 1) && (free || w.budget.spend()) {
			probes++
		}
		w.round, w.roundAt, w.unproven = w.round+1, now, w.unproven || probes > 0
		next = w.due()
	}
	if !awaiting {
		next = 0
	}
	w.near = next != 0 && w.round == 0
	return probes, next
}

func (w *Watch) pause(round int) time.Duration { return min(w.wait()<<(2*round), maxWait) }

func (w *Watch) due() Instant {
	if w.wait() > maxWait || w.round > 0 && w.pause(w.round-1) >= lateWait {
		return 0
	}
	return max(w.last, w.roundAt) + w.pause(w.round)
}

// learn takes in what has happened since the last look, once any silence is over.
func (w *Watch) learn() {
	if w.trips > 0 {
		total := min(w.total, 2*w.wait()*time.Duration(w.trips), maxWait*time.Duration(w.trips)) // one stall is no habit
		w.usual = (memory*w.usual + total) / time.Duration(memory+w.trips)
	}
	if w.calm += w.sends; w.calm >= calmAfter {
		w.doubt, w.calm = max(w.doubt-w.calm/calmAfter, 0), 0
	}
	if w.unproven {
		w.read()
	}
	if w.unproven && 2*w.wait() <= maxWait {
		w.doubt, w.calm = min(w.doubt+1, maxDoubt), 0
	}
	w.budget.earn(w.sends)
	w.sends, w.trips, w.total, w.unproven = 0, 0, 0, false
}

func (w *Watch) read() Flight {
	f := w.flight()
	if int32(f.Losses-w.losses) > 0 {
		w.budget.earn(probesPerLoss * sendsPerProbe)
		w.losses, w.doubt, w.unproven = f.Losses, 0, false
	}
	return f
}

// Answer returns how many frames to send in answer to the peer's probe, none of which may ask for another. The
// segment that brought it has acknowledged all that the peer had, so anything else may be lost.
func (w *Watch) Answer() int {
	f := w.read()
	if f.Unsent {
		return 0
	}
	return f.probes()
}
