package session

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/report"
)

// notReadyLimit is how long a UC message waits for a QP that has not reached RTR.
const notReadyLimit = 500 * time.Millisecond

// Next is what follows an attempt to connect.
type Next uint8

// After Stop or Retry, a connection that the attempt made is to be reset.
const (
	Stop  Next = iota // the dial is over
	Retry             // pause, and make another attempt
	Bound             // the dial is over, and its connection is the link
)

// Connect starts a dial, unless there is a link or a dial, or neither would be of use.
func (s *Session) Connect() {
	switch {
	case s.linked, s.dial != nil, s.lost:
	case s.translated() && !s.nat.Dials:
		s.trouble = errNotDialled
	default:
		s.dial = s.owner.StartDial(s.peer, s.peerID != 0)
	}
}

func (s *Session) stopDial() {
	if s.dial != nil {
		s.dial.Cancel()
	}
	s.dial, s.offered = nil, false
}

// Offer returns the greeting for a connection that d has made. It is not to be sent if d has been cancelled.
func (s *Session) Offer(d *Dial) framing.Greeting {
	if d == s.dial {
		s.epoch++
		s.offered = true
	}
	return s.greeting(framing.Offered)
}

// Dialled acts on how one of d's attempts ended: with the peer's answer if one came, and
// with an error unless that passed CheckAnswer. Silence is left to Check.
func (s *Session) Dialled(now Instant, d *Dial, answer *framing.Greeting, err error) Next {
	if d != s.dial {
		return Stop
	}
	s.offered = false
	switch {
	case err == nil:
		if err = s.bind(now, answer); err == nil {
			if s.owner.Stretch(s.config.Timeout) > s.config.Timeout {
				d.Port.forgive(now) // it takes connections, and congestion may have cut the others off
			}
			return Bound
		}
		s.stopDial()
		s.peerGone(now, err, true)
	case Absent(err):
		if s.KeepsLink() && s.peerID == 0 {
			s.config.Log.Warnf("%v: %v; behind address translation, the server must publish all of TCPVERBS_PORTS under the same numbers", s.owner, err)
		}
		// Before its first connection a peer may yet appear, as on a NIC.
		s.peerGone(now, err, s.peerID != 0)
	default:
		s.epoch = max(s.epoch, answer.Epoch)
		s.turnedAway(err, d.RefusedFor())
	}
	if d == s.dial && !s.config.QP.Requester.Outstanding() && (!s.KeepsLink() || Absent(err)) {
		s.stopDial()
	}
	if d != s.dial {
		return Stop
	}
	return Retry
}

// turnedAway gives up on a peer that is there, once it has refused connections for too long.
func (s *Session) turnedAway(why error, span time.Duration) {
	limit := s.limit()
	s.trouble = why
	if errors.Is(why, errNotYet) {
		s.failAt = 0
		if !s.reliable() {
			limit = min(limit, notReadyLimit)
		} else if retry := s.retryTime(); s.config.QP.Strict() && retry != 0 && s.peerID == 0 {
			limit, why = retry, report.Strictly(fmt.Errorf("timeout and retry_cnt allow %v, and %w", retry, why))
		} else if span > time.Second && s.peerID == 0 && !s.warnedOfWait && s.config.QP.Requester.Outstanding() {
			s.warnedOfWait = true
			s.config.Log.Warnf("%v: a request has waited a second: %v", s.owner, why)
		}
	}
	if limit != 0 && span > s.owner.Stretch(limit) && s.config.QP.Requester.Outstanding() {
		s.giveUp(noAnswer(span, why))
	}
}

func noAnswer(span time.Duration, why error) error {
	return fmt.Errorf("%w: %w", fault.New(syscall.ETIMEDOUT, "no answer for %v", span.Round(time.Millisecond)), why)
}
