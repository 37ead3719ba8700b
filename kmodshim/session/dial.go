package session

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
)

const (
	firstPause, longestPause = time.Millisecond, 50 * time.Millisecond
	// A connect gets this long at first, which covers one lost SYN, and then more.
	// Starting afresh beats the kernel's own waits, which double.
	firstConnect = 1200 * time.Millisecond
	// Stall is how much longer than it should a step must take to show that one end was not running.
	Stall = time.Second
)

var (
	// ErrGone is the verdict of that name.
	ErrGone      = MarkAbsent(errors.New("the peer has no such QP, or it is in ERR or was reset"))
	errWrongPeer = MarkAbsent(errors.New("the peer's QP is of another type, or is not aimed at this address and QP; address translation needs rdma_cm"))
	errNotYet    = errors.New("the peer's QP has not reached RTR, or its port is down")
)

type absence struct{ error }

func (a absence) Unwrap() error { return a.error }

// MarkAbsent returns err as one for which Absent holds.
func MarkAbsent(err error) error { return absence{err} }

// Absent reports whether an attempt's error means that nobody is there to wait for.
func Absent(err error) bool {
	_, marked := errors.AsType[absence](err)
	return marked || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, framing.ErrVersion) || errors.Is(err, framing.ErrMalformed)
}

// CheckAnswer returns nil if the answer accepts the offer.
func CheckAnswer(offer, answer *framing.Greeting) error {
	switch answer.Verdict {
	case framing.Accepted:
	case framing.NotYet:
		return errNotYet
	case framing.WrongPeer:
		if answer.AimedAt != 0 {
			return MarkAbsent(fmt.Errorf("the peer's QP is not aimed at this address and QP: its dest_qp_num is %#x", answer.AimedAt))
		}
		return errWrongPeer
	default:
		return ErrGone
	}
	sameQPs := answer.Kind == offer.Kind && answer.SrcQPN == offer.DstQPN && answer.DstQPN == offer.SrcQPN
	sameSession := answer.Session != 0 && answer.PeerSession == offer.Session && answer.Epoch >= offer.Epoch &&
		(offer.PeerSession == 0 || answer.Session == offer.PeerSession)
	if !sameQPs || !sameSession && offer.Kind != framing.KindUD {
		return fmt.Errorf("%w: its answer does not match our greeting", framing.ErrMalformed)
	}
	return nil
}

// Port is what the dials to one TCP port have learnt of it. One that waits for its turn, or for
// room in the backlog, is judged by those ahead of it. Any number of callers may use it at once.
type Port struct{ alive, missed, forgiven atomic.Int64 }

// Alive returns when the port last showed life, or this host lacked the means to ask.
func (p *Port) Alive() Instant { return Instant(p.alive.Load()) }

// MissedSince reports whether the port has been found out of reach after at.
func (p *Port) MissedSince(at Instant) bool { return Instant(p.missed.Load()) > at }

// forgive says that the refusals up to now no longer count.
func (p *Port) forgive(now Instant) { p.forgiven.Store(int64(now)) }

// noteStall reports whether a step has outlasted its limit by so much that one end was not running.
// Nobody is blamed for that.
func (p *Port) noteStall(began, now Instant, limit time.Duration) bool {
	stalled := now-began > limit+Stall
	if stalled {
		p.forgive(now)
	}
	return stalled
}

// Dial paces a run of attempts to connect to one QP, of any kind. An attempt is a pause, a TCP
// connect, an offer and its answer. The methods are for whoever makes the attempts, in that order.
type Dial struct {
	Port   *Port
	Cancel func() // ends the attempt that is under way, and the dial
	// Resuming makes it start with a pause, lest it spin on a connection that breaks as soon as it is made.
	Resuming bool

	pause   time.Duration // before the next attempt
	misses  int           // connects in a row that had no answer
	refused interval      // the run of attempts that reached the peer and were not accepted
}

type interval struct{ first, last Instant }

// Pause returns how long to wait before the next attempt.
func (d *Dial) Pause() time.Duration {
	if d.pause == 0 && d.Resuming {
		d.pause = firstPause
	}
	pause := d.pause
	d.pause = min(max(2*pause, firstPause), longestPause)
	return pause
}

// Paused says that the wait is over.
func (d *Dial) Paused(began, now Instant) { d.Port.noteStall(began, now, 0) }

// ConnectLimit returns how long the next TCP connect may take.
func (d *Dial) ConnectLimit() time.Duration {
	return firstConnect * time.Duration(min(1+d.misses/4, 4))
}

// Connected says that it has succeeded.
func (d *Dial) Connected(began, now Instant) {
	d.Port.noteStall(began, now, d.ConnectLimit())
	d.misses = 0
	d.Port.alive.Store(int64(now))
}

// ConnectFailed says that it has not.
func (d *Dial) ConnectFailed(began, now Instant, err error) {
	if d.Port.noteStall(began, now, d.ConnectLimit()) || Absent(err) {
		return
	}
	d.misses++
	if d.Port.Alive() < began {
		d.Port.missed.Store(int64(now))
	}
}

// Shortage says that a step failed for this host's lack of something, which no peer is blamed for.
func (d *Dial) Shortage(now Instant) {
	d.misses, d.refused = 0, interval{}
	d.Port.alive.Store(int64(now))
}

// Awaiting is called every CheckInterval while a connection made at began awaits its answer. That
// may take any time: a stopped peer whose kernel answers is alive. It says to abort a connection
// that has fallen silent, or that is blind, since the kernel will not probe it.
func (d *Dial) Awaiting(began, now Instant, h Health, probing bool) (abort, blind bool) {
	d.Port.alive.Store(int64(max(d.Port.Alive(), h.AliveAt(now))))
	blind = !probing && now-began > redialAfter
	return blind || h.Stuck(), blind
}

// Refused says that a connection made at began has ended without being accepted.
func (d *Dial) Refused(began, now Instant) {
	d.Port.noteStall(began, now, 0)
	d.refused = interval{max(cmp.Or(d.refused.first, began), Instant(d.Port.forgiven.Load())), now}
}

// RefusedFor returns how long the peer has been turning connections away.
func (d *Dial) RefusedFor() time.Duration { return d.refused.last - d.refused.first }
