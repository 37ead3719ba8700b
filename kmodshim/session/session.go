// Package session keeps an RC or UC queue pair connected to its peer. It decides when to
// dial, which connection to take, where to resume, and when the peer has gone. The rules
// are those of docs/wire.md, and the time limits those of docs/reliability.md.
//
// It is a state machine, with no sockets, goroutines, clock or randomness. Events and
// the time go in, and calls on an [Owner] come out. One caller at a time may use a
// Session and its QP.
package session

import (
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Instant is a reading of a monotonic clock, which is past 0.
type Instant = time.Duration

// Owner acts for a Session, during the call that causes it, and must not call back.
type Owner interface {
	fmt.Stringer // names the QP in the log

	// Random returns bits that a stranger cannot guess.
	Random() uint64
	// StartTimer asks for a call of Session.Timer after d, in place of any earlier request.
	StartTimer(d time.Duration)
	// StartDial starts attempts to connect, each of which ends in Session.Dialled.
	StartDial(to Address, resuming bool) *Dial
	// Answered and Stretch are those of package congestion, for the peer's host.
	Answered(waited time.Duration)
	Stretch(limit time.Duration) time.Duration

	// The rest concern the link, and are called only while there is one.

	// Heard returns when input last came, or 0.
	Heard() Instant
	// Health asks the kernel about the other end.
	Health() Health
	// Keepalive starts or stops the kernel's probes, and reports whether they run.
	Keepalive(on bool) bool
	// DropLink resets the link, unless it is closed, and forgets it.
	DropLink()
}

// Logger takes what a Session has to say.
type Logger interface {
	Debugf(format string, args ...any)
	Infof(format string, args ...any)
	Warnf(format string, args ...any)
}

// Address names a QP.
type Address struct {
	GID verbs.GID
	QPN uint32
}

// Config is what a Session is made with.
type Config struct {
	QP      *qp.QP
	Stream  *stream.Connected // its protocol
	Kind    framing.Kind
	QPN     uint32
	Timeout time.Duration // the least time given to a silent peer
	Log     Logger
}

// Session is what outlives a QP's connections. The one that carries its frames is its link.
type Session struct {
	config                         Config
	owner                          Owner
	resumes                        uint64
	wantedLanes                    int
	warnedOfStranger, warnedOfWait bool
	state
}

// state lasts from RTR to ERR or RESET, or until the peer is found to have been reset.
type state struct {
	peer       Address
	nat        NAT
	id, peerID uint64 // peerID is 0 until the first link
	epoch      uint32 // the highest that either side has offered
	linkEpoch  uint32 // that of the last link
	lanes      int    // likewise

	// There is a link, or a dial, or neither.
	linked  bool
	dial    *Dial
	offered bool  // the dial's greeting awaits its answer
	trouble error // why there is no link

	alive  Instant // when the peer last showed life, or we began to wait for it
	probed Instant // when a frame last went to test the link
	failAt Instant // if not 0, the peer has gone and outstanding work fails then
	lost   bool    // it went with requests in flight, which no link can save
}

// New returns the Session of a QP that has not reached RTR.
func New(c Config, owner Owner) Session { return Session{config: c, owner: owner} }

// Resumes returns how many links have taken the place of an earlier one.
func (s *Session) Resumes() uint64 { return s.resumes }

func (s *Session) reliable() bool { return s.config.Kind != framing.KindUC }

// Begin starts a session, once the QP has reached RTR.
func (s *Session) Begin(now Instant) {
	s.peer.GID, s.peer.QPN = s.config.QP.Peer()
	s.id, s.alive = s.owner.Random()|1, now
	s.keepLink()
}

// End forgets the peer, at ERR or RESET. The owner says goodbye on the link, and closes it.
func (s *Session) End() {
	s.stopDial()
	s.state = state{}
}

// restart readies a QP with nothing in flight for a peer that has been reset.
func (s *Session) restart() {
	s.stopDial()
	s.state = state{peer: s.peer, nat: s.nat, id: s.owner.Random() | 1, alive: s.alive, trouble: s.trouble}
	s.config.Stream.Restart()
}

// bind resumes from the peer's greeting, whose connection becomes the link.
func (s *Session) bind(now Instant, theirs *framing.Greeting) error {
	if err := s.config.Stream.Resume(theirs.Requests, theirs.Responses); err != nil {
		s.config.Log.Warnf("%v: dropped a connection: %v", s.owner, err)
		return err
	}
	s.config.Stream.Agree(theirs)
	s.agreeOnLanes(theirs)
	if s.linked {
		s.owner.DropLink()
	}
	if s.peerID != 0 {
		s.resumes++
		s.config.Log.Infof("%v: resumed on a new connection", s.owner)
	}
	s.stopDial()
	s.linked, s.trouble, s.alive, s.probed, s.failAt = true, nil, now, 0, 0
	s.peerID, s.linkEpoch, s.epoch = theirs.Session, theirs.Epoch, max(s.epoch, theirs.Epoch)
	return nil
}

// LinkFailed drops the link, and decides what follows. The cause is an error of the
// connection's, or one that the QP returned for its input.
func (s *Session) LinkFailed(now Instant, why error) {
	q, heard := s.config.QP, s.owner.Heard()
	s.owner.DropLink()
	s.linked, s.trouble = false, fmt.Errorf("the connection ended: %w", why)
	switch malformed := errors.Is(why, framing.ErrMalformed); {
	case !q.Receiving():
	case errors.Is(why, stream.ErrGoodbye):
		s.peerGone(now, why, true)
	case malformed && s.reliable() && q.Requester.InFlight():
		q.Requester.Fail(verbs.BadRespErr, why)
	case malformed:
		s.config.Log.Warnf("%v: dropped the connection: %v", s.owner, why)
		s.peerGone(now, why, true)
	default:
		s.config.Log.Debugf("%v: %v", s.owner, s.trouble)
		// The peer may be waiting for an acknowledgement, and not have heard of the break.
		if awaited := s.reliable() && heard != 0 && now-heard < ProbeEvery; awaited || q.Requester.Outstanding() || s.KeepsLink() {
			s.Connect()
		}
	}
}

// peerGone acts on word that the peer's QP is not there. If that is final, the
// session is over. An idle QP stays as it is.
func (s *Session) peerGone(now Instant, why error, final bool) {
	q := s.config.QP
	s.trouble = why
	switch {
	case !s.reliable():
		s.config.Stream.DropSends()
		s.restart()
		return
	case final && q.Requester.InFlight():
		s.stopDial()
		s.lost = true
	case final:
		s.restart()
	}
	if q.Requester.Outstanding() && s.failAt == 0 {
		// A NIC would retry for a while. In that time a program that is shutting down
		// moves its QP to ERR, and sees flushes rather than a failure.
		const shortest, longest = 50 * time.Millisecond, 500 * time.Millisecond
		grace := min(max(s.retryTime(), shortest), longest)
		s.failAt = now + grace
		s.owner.StartTimer(grace)
		s.Connect()
	}
}

// Timer fails the work that waits for a peer that has gone, if that is due.
func (s *Session) Timer(now Instant) {
	if s.failAt != 0 && now >= s.failAt {
		s.giveUp(s.trouble)
	}
}

// giveUp fails the work that cannot reach the peer.
func (s *Session) giveUp(why error) {
	if s.reliable() {
		s.config.QP.Requester.Fail(verbs.RetryExcErr, why)
		return
	}
	s.config.Log.Infof("%v: dropped what could not be sent: %v", s.owner, why)
	s.config.Stream.DropSends()
	s.stopDial() // the next message starts afresh
}
