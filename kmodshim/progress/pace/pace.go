// Package pace decides who does a group of sockets' I/O, and what may wait.
//
// A message takes a few microseconds between spinning threads and ten times that
// once one must wake. So a thread that polls does the I/O itself, under a lease
// that keeps the background thread off the sockets. During a lease, output may
// wait for the caller's next call, since the background thread looks in at each
// tick and finds whatever was left behind. The rules are handed the time.
package pace

import "time"

// Instant is a reading of a monotonic clock.
type Instant = time.Duration

const (
	// T is how long a caller may be away and still count as present.
	T = 100 * time.Microsecond

	// It takes this many empty polls, each within T of the last call, to earn a
	// lease. A program that has armed a CQ is probably about to sleep.
	pollsForLease, pollsForArmedLease = 4, 64

	// ackGrace lets a program poll its other CQ before it replies. It may run
	// from the start of the read.
	ackGrace = 8 * time.Microsecond
	// LazyAck is how long an acknowledgement that nobody waits for may wait for a ride.
	LazyAck = 500 * time.Microsecond
	// driveAtLeast bounds how long a present caller may leave the sockets unread.
	driveAtLeast = time.Millisecond
	// The first post after a poll leaves at once, unless the last burst was this long.
	longBurst = 8
	// maxDeferred bounds the bytes of posts that wait to leave together.
	maxDeferred = 1 << 20
	// idleBeforeYield is how long a poller finds nothing before it offers its core.
	idleBeforeYield = 30 * time.Microsecond
)

// habit is a guess about what the program does next. One that has cost a stall
// needs more evidence the next time.
type habit struct{ seen, doubt uint16 }

func (h *habit) on() bool { return h.seen > h.doubt }

func (h *habit) confirm() {
	const trusted = 1024
	if h.seen = min(h.seen+1, trusted); h.seen == trusted {
		h.doubt = 0
	}
}

func (h *habit) drop() { h.seen = 0 }

func (h *habit) stalled() { h.seen, h.doubt = 0, min(2*h.doubt+1, 63) }

// Rules is the state of one group. The zero value has no lease.
type Rules struct {
	leased                            bool
	lastCall, lastDrive, lastDelivery Instant
	lastWork                          Instant
	polls                             int // empty ones, close together

	burst     int // posts since the last poll that found its CQ empty
	lastBurst int
	deferred  uint64

	replies  habit // it posts soon after each delivery, so acknowledgements can ride
	batches  habit // it polls soon after a burst of posts, so those can leave together
	returns  habit // it comes back to wait after arming, so the lease can stay
	answered bool  // the last delivery has had its post
}

// Leased reports whether callers have the sockets.
func (r *Rules) Leased() bool { return r.leased }

// Release ends the lease.
func (r *Rules) Release() { r.leased, r.polls = false, 0 }

// Called notes that a caller is still here, after work that took a while.
func (r *Rules) Called(now Instant) { r.lastCall = now }

// Posted notes the time of a post.
func (r *Rules) Posted(now Instant) {
	if !r.answered && now-r.lastDelivery < T {
		r.replies.confirm()
	}
	r.lastCall, r.lastWork, r.answered = now, now, true
}

// Replied is Posted with no time, and reports whether that will do: it does for the first post
// after a delivery, from a program that is known to reply at once.
func (r *Rules) Replied() bool {
	if r.answered || !r.leased || !r.replies.on() {
		return false
	}
	r.replies.confirm()
	r.answered = true
	return true
}

// Post notes a doorbell for n requests, the first of which has this length. It returns how many
// more may be posted to the queue while they all wait for the next poll, or 0 to send them now.
// A queue that was already waiting has used that up.
func (r *Rules) Post(n int, length uint64, waiting bool) (more uint64) {
	r.deferred += uint64(n) * length
	if waiting || !r.leased || !r.batches.on() || r.burst+n == 1 && r.lastBurst < longBurst || r.deferred >= maxDeferred {
		r.deferred = 0
		return 0
	}
	return (maxDeferred-r.deferred)/(length+1) + 1
}

// Took counts requests that the engine has started on.
func (r *Rules) Took(n int) { r.burst += n }

// Streaming reports whether many posts have left singly since the last empty poll.
func (r *Rules) Streaming() bool { return r.burst >= longBurst && (!r.leased || !r.batches.on()) }

// Poll notes a poll that found its CQ empty. That ends a burst, and the caller
// then sends whatever waits.
func (r *Rules) Poll(now Instant) {
	present := now-r.lastCall < T
	r.lastCall = now
	if !present {
		r.polls = 0
	}
	if r.burst > 0 {
		if r.burst > 1 && present {
			r.batches.confirm()
		}
		r.lastBurst, r.burst, r.deferred = r.burst, 0, 0
	}
}

// Overdue reports whether a caller must read the sockets even though it has no need to.
func (r *Rules) Overdue(now Instant) bool { return r.leased && now-r.lastDrive > driveAtLeast }

// Drive notes that a caller reads the sockets, and reports whether that starts a lease.
func (r *Rules) Drive(now Instant, armed bool) (starts bool) {
	r.lastDrive = now
	r.polls++
	if r.leased || r.polls < pollsForLease || armed && !r.returns.on() && r.polls < pollsForArmedLease {
		return false
	}
	r.leased = true
	return true
}

// Worked notes that bytes have moved, and whether a request of the peer's was among them.
func (r *Rules) Worked(now Instant, delivered bool) {
	r.lastWork = now
	if delivered {
		r.lastDelivery, r.answered = now, false
	}
}

// Idle returns how long polls have found nothing, if that is a while, and otherwise 0.
func (r *Rules) Idle(now Instant) time.Duration {
	if now-r.lastWork <= idleBeforeYield {
		return 0
	}
	return now - r.lastWork
}

// InGrace reports whether CallerHolds would surely hold.
func (r *Rules) InGrace(now, since Instant) bool { return r.replies.on() && now-since <= ackGrace }

// CallerHolds reports whether a polling caller may go on holding the
// acknowledgements that have been owed since then.
// While more input waits, one acknowledgement can serve several messages.
func (r *Rules) CallerHolds(now, since Instant, leftEmpty, backlog bool) bool {
	if r.leased && backlog && now-since < T {
		return true
	}
	if !r.leased || !r.replies.on() {
		return false
	}
	if leftEmpty && now-since > ackGrace || now-since > T {
		r.replies.drop()
	}
	return r.replies.on()
}

// ThreadHolds is CallerHolds for the background thread.
func (r *Rules) ThreadHolds(now, since Instant, armed bool) bool {
	if r.replies.on() && now-since >= T {
		r.replies.stalled()
	}
	return r.replies.on() && !armed
}

// Arm notes that a CQ was armed, and reports whether the lease must end.
func (r *Rules) Arm() (release bool) {
	if r.returns.on() {
		return false
	}
	r.polls = 0
	return r.leased
}

// Waited notes whether a caller that spun for an event got one.
func (r *Rules) Waited(rewarded bool) {
	if rewarded {
		r.returns.confirm()
	} else {
		r.returns.drop()
	}
}

// Absent reports whether the background thread should take the sockets back. It
// is told what it found waiting, since those guesses were wrong.
func (r *Rules) Absent(now Instant, posts, armed bool) bool {
	if !r.leased || now-r.lastCall < T {
		return false
	}
	if posts {
		r.batches.stalled()
	}
	if armed {
		r.returns.stalled()
	}
	return true
}
