package session

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

const (
	// redialAfter is how long a connection may be silent before a new one is
	// tried. TCP's own waits double, and would outlast a partition that has healed.
	redialAfter = 2 * time.Second
	// ProbeEvery is how often a quiet connection is tested while something waits on it.
	ProbeEvery = time.Second
)

// ErrSilent is why a connection is given up that has had no error of its own.
var ErrSilent = errors.New("it fell silent")

// Health is what the kernel knows of a connection's other end. The zero value is nothing.
type Health struct {
	Known      bool
	SinceHeard time.Duration // since anything came from the peer's kernel
	Unacked    uint32        // segments in flight
	Unsent     uint32        // bytes written and not yet sent
	Probes     uint32        // keepalive or zero-window probes not yet answered
	Backoff    uint32        // times the retransmission timer has doubled
}

// AliveAt returns when the peer's kernel last had nothing to answer, or answered.
func (h Health) AliveAt(now Instant) Instant {
	switch {
	case !h.Known:
		return 0
	case h.Delivered() && h.Probes == 0: // a keepalive that this host's own queue drops is not counted
		return now - max(0, h.SinceHeard-redialAfter)
	case h.Unacked == 0 && h.Probes == 0:
		return now
	}
	return now - h.SinceHeard
}

// Worse returns whichever of two connections is in more doubt.
func (h Health) Worse(other Health) Health {
	const now = 1 << 62
	if a, b := h.AliveAt(now), other.AliveAt(now); !h.Stuck() && (other.Stuck() || b < a || b == a && h.Delivered()) {
		return other
	}
	return h
}

// Delivered reports whether the peer's kernel has all that was written.
func (h Health) Delivered() bool { return h.Unacked == 0 && h.Unsent == 0 }

// Stuck reports whether TCP has retried in vain for a while.
func (h Health) Stuck() bool {
	return h.SinceHeard > redialAfter && (h.Unacked > 0 && h.Backoff > 1 || h.Probes > 1)
}

// CheckInterval returns how often to check on a peer that is given timeout to answer.
func CheckInterval(timeout time.Duration) time.Duration {
	return min(max(timeout/8, 5*time.Millisecond), 250*time.Millisecond)
}

// retryTime returns how long a NIC would retry, or 0 for ever.
func (s *Session) retryTime() time.Duration {
	a := s.config.QP.Query()
	if a.Timeout == 0 {
		return 0
	}
	try := 4096 * time.Nanosecond << a.Timeout
	if s.config.QP.Strict() { // ConnectX cards raise timeout to 16, and wait twice that
		try = max(try, 4096*time.Nanosecond<<17)
	}
	return try * time.Duration(a.RetryCount+1)
}

// limit returns how long the peer may keep a request waiting, or 0 for ever.
func (s *Session) limit() time.Duration {
	retry := s.retryTime()
	if retry == 0 && s.reliable() {
		return 0
	}
	if s.config.QP.Strict() && s.reliable() {
		return retry
	}
	return max(retry, s.config.Timeout)
}

// Watch says that a request has begun to wait, while Check was not being called.
// From now on it is, every CheckInterval, until it reports false.
func (s *Session) Watch(now Instant) { s.alive = now }

// Check judges whether the peer is alive, and reports whether anything still waits on it. The time
// by which the call is late is not held against the peer. The QP may have a probe to send afterwards.
func (s *Session) Check(now Instant, late time.Duration) bool {
	s.alive = min(s.alive+late, now)
	waiting := s.config.QP.Requester.Outstanding()
	var h Health
	if s.linked {
		heard := s.owner.Heard()
		if !s.reliable() || waiting && heard <= now-CheckInterval(s.config.Timeout) { // or else no need to ask
			h = s.owner.Health()
		}
		alive := max(s.alive, heard, h.AliveAt(now))
		s.owner.Answered(alive - s.alive)
		s.alive = alive
	}
	// A UC request completes as it is written, and only TCP knows whether it arrived.
	if !waiting && h.Delivered() {
		if s.linked {
			s.owner.Keepalive(false)
		}
		return false
	}
	if s.dial != nil {
		s.alive = max(s.alive, s.dial.Port.Alive())
	}
	switch silence := now - s.alive; {
	case s.overdue(silence, h):
		why := cmp.Or(s.trouble, ErrSilent)
		if s.linked {
			s.LinkFailed(now, ErrSilent)
		}
		s.alive = now
		if s.config.QP.Strict() && s.reliable() {
			why = fmt.Errorf("strict: timeout and retry_cnt allow %v, and %w", s.retryTime(), why)
		}
		s.giveUp(noAnswer(silence, why))
	case h.Stuck(), s.linked && silence > max(s.config.Timeout/2, redialAfter):
		// TCP does not back off when this host's own queue drops a packet, so it may never look
		// stuck. A SYN still fits into a queue that has no room for a full segment.
		s.LinkFailed(now, ErrSilent)
	case !h.Delivered():
		s.owner.Keepalive(true) // which also keeps window probes frequent
	case h.Known:
		s.probe(now)
	}
	return true
}

func (s *Session) overdue(silence time.Duration, h Health) bool {
	if limit := s.limit(); limit != 0 && silence > limit && silence > s.owner.Stretch(limit) {
		return true
	}
	// A UC message is better lost than late.
	return !s.reliable() && (h.Stuck() || s.dial != nil && s.dial.Port.MissedSince(s.alive))
}

// probe tests a quiet link. The kernel takes a second over that, if it can do it at all. So RC
// also repeats its last acknowledgement, which draws a reset from a peer that has lost the connection.
func (s *Session) probe(now Instant) {
	probing := s.owner.Keepalive(true)
	if s.reliable() && (s.probed <= s.owner.Heard() || !probing && now-s.probed >= ProbeEvery) {
		s.probed = now
		s.config.Stream.RepeatAck()
	}
}
