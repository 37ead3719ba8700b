package kmodshim

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// parkTime is how long a greeting waits for its QP to reach RTR.
const parkTime = 100 * time.Millisecond

// session is what outlives a connected QP's connections. It lasts from RTR to ERR
// or RESET. docs/wire.md has the rules that this file follows.
type session struct {
	gid verbs.GID // of the peer
	qpn uint32

	id, peerID uint64
	epoch      uint32 // the highest that either side has offered
	bound      uint32 // that of the last connection; no lower one is accepted

	link   *link
	dial   *dial
	parked chan struct{} // closed at RTR, for a greeting that came early

	lastHeard pace.Instant
	trouble   error       // why there is no link
	doom      *time.Timer // the peer has gone, and outstanding work fails when this fires
	dead      bool        // and no connection can save it
}

func newSessionID() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.NativeEndian.Uint64(b[:]) | 1
}

func (q *QP) beginSession() {
	s := &q.session
	s.gid, s.qpn = q.machine.Peer()
	s.id, s.lastHeard = newSessionID(), now()
	if s.parked != nil {
		close(s.parked)
		s.parked = nil
	}
}

// endSession says goodbye, and forgets the peer.
func (q *QP) endSession(g *group) {
	s := &q.session
	if l := s.link; l != nil {
		last := g.tools().output(batchSize)
		q.machine.Farewell(last)
		g.hangUp(l, last)
		g.kit.recycle(last)
	}
	s.dial.stop()
	s.reprieve()
	*s = session{parked: s.parked}
}

// restartSession readies an idle QP for a peer that has been reset.
func (q *QP) restartSession() {
	s := &q.session
	s.dial.stop()
	s.reprieve()
	*s = session{gid: s.gid, qpn: s.qpn, id: newSessionID(), lastHeard: s.lastHeard, trouble: s.trouble}
	q.machine.Restart()
}

func (s *session) reprieve() {
	if s.doom != nil {
		s.doom.Stop()
		s.doom = nil
	}
}

// greeting returns this side's, for an offer or an answer.
func (q *QP) greeting(verdict framing.Verdict) framing.Greeting {
	s := &q.session
	hello := framing.Greeting{
		Kind: q.kind, Verdict: verdict, SrcQPN: q.num, DstQPN: s.qpn, Session: s.id, PeerSession: s.peerID, Epoch: s.epoch,
	}
	hello.Requests, hello.Responses = q.machine.Positions()
	return hello
}

// accept decides on a greeting that names q. If the verdict is Accepted it has
// taken the connection and answered.
func (q *QP) accept(conn *greet.Conn, theirs framing.Greeting) (verdict framing.Verdict, epoch uint32) {
	g := q.lockAsleep()
	defer func() { g.unlock() }()
	s := &q.session
	if q.machine.State() < verbs.StateRTR && !q.closed && theirs.PeerSession == 0 && s.parked == nil {
		parked := make(chan struct{})
		s.parked = parked
		g.unlock()
		select {
		case <-parked:
		case <-time.After(parkTime):
		}
		if g = q.lockAsleep(); s.parked == parked {
			s.parked = nil
		}
	}
	if verdict = q.judge(g, verbs.GIDOf(conn.Peer().Addr()), &theirs); verdict != framing.Accepted {
		return verdict, 0
	}
	if s.epoch = max(s.epoch, theirs.Epoch); theirs.Epoch <= s.bound || s.dial.offered() && q.winsCrossing() {
		return framing.NotYet, s.epoch
	}
	fd, tls, err := conn.Detach()
	if err != nil {
		q.dev.log.Warnf("%v: cannot take a connection: %v", q, err)
		return framing.Accepted, 0
	}
	theirs.Epoch = s.epoch
	q.bind(g, &link{fd: fd, tls: tls}, &theirs, true)
	return framing.Accepted, 0
}

// judge decides whether a greeting is from this session's peer.
func (q *QP) judge(g *group, from verbs.GID, theirs *framing.Greeting) framing.Verdict {
	s := &q.session
	switch {
	case q.closed, q.machine.State() == verbs.StateErr:
		return framing.Gone
	case !q.machine.Receiving() && theirs.PeerSession == 0:
		return framing.NotYet
	case !q.machine.Receiving():
		return framing.Gone
	case from != s.gid || theirs.SrcQPN != s.qpn || theirs.Session == 0:
		return framing.WrongPeer
	case theirs.PeerSession != 0 && theirs.PeerSession != s.id:
		return framing.Gone
	case s.dead:
		return framing.NotYet
	case s.peerID != 0 && theirs.Session != s.peerID:
		// Either the peer was reset and we missed its goodbye, or this is a
		// stranger. Only the peer's own port can say which.
		q.verifyPeer(g)
		return framing.NotYet
	}
	return framing.Accepted
}

// verifyPeer finds out whether the known peer is still there, with as little disturbance as it can.
func (q *QP) verifyPeer(g *group) {
	switch l := q.session.link; {
	case l == nil, l.prober.start(l.fd):
	case q.kind == reliable:
		g.clock()
		q.probe(g)
		g.flush(qp.WantedAck)
	default: // UC has no frame that does nothing
		g.breakLink(l, errSilent)
	}
	q.dial()
}

func (q *QP) winsCrossing() bool {
	if order := q.dev.GID.Addr().Compare(q.session.gid.Addr()); order != 0 {
		return order < 0
	}
	return q.num < q.session.qpn
}

// bind makes l the session's connection, and resumes from the peer's greeting.
func (q *QP) bind(g *group, l *link, theirs *framing.Greeting, answer bool) {
	s := &q.session
	if err := q.machine.Resume(theirs.Requests, theirs.Responses); err != nil {
		tcpbind.Abort(l.fd)
		if q.dev.log.Warnf("%v: dropped a connection: %v", q, err); !answer {
			q.peerGone(err, true)
		}
		return
	}
	if s.link != nil {
		g.abort(s.link)
	}
	if s.peerID != 0 {
		q.reconnects++
		q.dev.log.Infof("%v: resumed on a new connection", q)
	}
	s.dial.stop()
	s.reprieve()
	s.dial, s.link, s.trouble = nil, l, nil
	s.peerID, s.bound, s.epoch = theirs.Session, theirs.Epoch, max(s.epoch, theirs.Epoch)
	var greeting []byte
	if answer {
		greeting = q.greeting(framing.Accepted).Append(nil)
		if err := tcpbind.Tune(l.fd, q.currentOptions()); err != nil {
			q.dev.log.Warnf("%v: %v", q, err)
		}
	}
	l.qp, l.stream = q, q.machine
	if err := g.attach(l, greeting); err != nil {
		q.linkBroken(err)
		return
	}
	g.start(l)
}

// linkBroken decides what follows the loss of the session's connection.
func (q *QP) linkBroken(why error) {
	s := &q.session
	// The peer may be waiting for an acknowledgement, and not have heard of the break.
	awaited := q.kind == reliable && s.link.heard != 0 && now()-s.link.heard < probeEvery
	s.link, s.trouble = nil, fmt.Errorf("the connection ended: %w", why)
	switch {
	case !q.machine.Receiving():
	case errors.Is(why, qp.ErrGoodbye):
		q.peerGone(why, true)
	case errors.Is(why, framing.ErrMalformed):
		if q.kind == reliable && q.machine.InFlight() {
			q.machine.FailSend(verbs.BadRespErr, why)
			return
		}
		q.dev.log.Warnf("%v: dropped the connection: %v", q, why)
		q.peerGone(why, true)
	default:
		q.dev.log.Debugf("%v: %v", q, s.trouble)
		if q.machine.Outstanding() || awaited {
			q.dial()
		}
	}
}

// peerGone acts on word that the peer's QP is not there. If that is final, the
// session is over. An idle QP stays as it is.
func (q *QP) peerGone(why error, final bool) {
	s := &q.session
	s.trouble = why
	switch {
	case q.kind == unreliable:
		q.machine.DropSends()
		q.restartSession()
		return
	case !final:
	case q.machine.InFlight():
		s.dial.stop()
		s.dial, s.dead = nil, true
	default:
		q.restartSession()
	}
	if !q.machine.Outstanding() || s.doom != nil {
		return
	}
	// A NIC would retry for a while. In that time a program that is shutting down
	// moves its QP to ERR, and sees flushes rather than a failure.
	const shortest, longest = 50 * time.Millisecond, 500 * time.Millisecond
	var doom *time.Timer
	doom = time.AfterFunc(min(max(retryWindow(new(q.machine.Query())), shortest), longest), func() {
		defer q.lockAsleep().unlock()
		if s.doom == doom {
			q.giveUp(s.trouble)
		}
	})
	s.doom = doom
	q.dial()
}

// giveUp fails the work that cannot reach the peer.
func (q *QP) giveUp(why error) {
	if q.kind == reliable {
		q.machine.FailSend(verbs.RetryExcErr, why)
		return
	}
	q.dev.log.Infof("%v: dropped what could not be sent: %v", q, why)
	q.machine.DropSends()
	q.session.dial.stop() // the next message starts afresh
	q.session.dial = nil
}
