package kmodshim

import (
	"crypto/rand"
	"encoding/binary"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// connected is an RC or UC queue pair's session, with the socket and the timer that it acts on.
type connected struct {
	session.Session
	link  *link
	timer *time.Timer
	ready chan struct{} // closed at RTR, for an offer that came early
}

func (q *QP) initSession() {
	q.session.Session = session.New(session.Config{
		QP: q.Machine, Kind: q.kind, QPN: q.num, Timeout: q.dev.host.Settings.Timeout, Log: q.dev.log,
	}, (*sessionOwner)(q))
}

func (q *QP) beginSession() {
	s := &q.session
	s.Begin(progress.Now())
	if s.ready != nil {
		close(s.ready)
		s.ready = nil
	}
}

// endSession says goodbye, and forgets the peer.
func (q *QP) endSession(g *progress.Group) {
	if l := q.session.link; l != nil {
		g.HangUp(&l.Conn, q.Machine.Farewell)
	}
	q.session.link, q.Conn = nil, nil
	q.session.End()
}

// accept puts an offer to the session. If the verdict is Accepted it has taken the connection.
// Otherwise reply is to be sent.
func (q *QP) accept(conn *arrival, reply *framing.Greeting) {
	g, s, offer := q.LockAsleep(), &q.session, conn.greeting
	defer func() { g.Unlock() }()
	if s.Early(&offer) && !q.Closed && s.ready == nil {
		ready := make(chan struct{})
		s.ready = ready
		g.Unlock()
		select {
		case <-ready:
		case <-time.After(session.EarlyWait):
		}
		g = q.LockAsleep()
		if s.ready == ready {
			s.ready = nil
		}
	}
	if q.Closed {
		reply.Verdict = framing.Gone
		return
	}
	from := verbs.GIDOf(conn.Peer().Addr())
	reply.Verdict, reply.Epoch = s.Judge(g.Clock(), from, &offer)
	if reply.Verdict != framing.Accepted {
		if reply.Verdict == framing.WrongPeer {
			s.Explain(from, &offer, reply)
		}
		g.Note(q.Conn)
		g.Flush(qp.WantedAck) // a probe
		return
	}
	l, err := q.take(conn)
	if err != nil {
		q.dev.log.Warnf("%v: cannot take a connection: %v", q, err)
	} else if answer, ok := s.Accept(progress.Now(), offer); ok {
		q.bind(g, l, conn.answer(l, answer))
	} else {
		l.Link.Abort()
	}
}

// keepDialling makes attempts for as long as the session asks.
func (q *QP) keepDialling(d *dial, looped bool) {
	defer d.end()
	offer := func() framing.Greeting {
		defer q.LockAsleep().Unlock()
		return q.session.Offer(&d.Dial)
	}
	attempt := d.attempt
	if looped {
		attempt = d.loopBack
	}
	for next := session.Retry; next == session.Retry && d.pause(); {
		l, answer, err := attempt(offer)
		g := q.LockAsleep()
		next = q.session.Dialled(progress.Now(), &d.Dial, &answer, err)
		if next == session.Bound {
			q.bind(g, l, nil)
		} else if err == nil {
			l.Link.Abort()
		}
		g.Unlock()
	}
}

// bind starts driving the connection that the session has chosen, with the answer to its offer if one is due.
func (q *QP) bind(g *progress.Group, l *link, answer []byte) {
	if err := l.tune(q.currentOptions()); err != nil {
		q.dev.log.Warnf("%v: %v", q, err)
	}
	peer, _ := q.Machine.Peer()
	l.QP, l.Stream, l.ZeroCopy = &q.QP, q.Machine.Stream(), q.kind != unreliable && (l.Local != nil || !q.dev.host.IsLocal(peer.Addr()))
	l.Broken = func(why error) { q.session.LinkFailed(progress.Now(), why) }
	q.session.link, q.Conn = l, &l.Conn
	if q.session.KeepsLink() { // a translator forgets a quiet connection, and the peer cannot dial
		(*sessionOwner)(q).Keepalive(true)
	}
	q.attach(g, l, answer)
}

// sessionOwner has the methods that the session calls, under the group's lock.
type sessionOwner QP

func (q *sessionOwner) String() string { return (*QP)(q).String() }

func (q *sessionOwner) Random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.NativeEndian.Uint64(b[:])
}

func (q *sessionOwner) StartTimer(d time.Duration) {
	progress.Restart(&q.session.timer, d, func() {
		defer q.LockAsleep().Unlock()
		q.session.Timer(progress.Now())
	})
}

func (q *sessionOwner) StartDial(to session.Address, resuming bool) *session.Dial {
	d := q.dev.newDial(q.Machine.Source(), to, (*QP)(q).currentOptions())
	d.Resuming = resuming
	go (*QP)(q).keepDialling(d, to == session.Address{GID: q.Machine.Source(), QPN: q.num} && !q.session.KeepsLink())
	return &d.Dial
}

func (q *sessionOwner) Answered(waited time.Duration) {
	peer, _ := q.Machine.Peer()
	congestion.Answered(peer.Addr(), waited)
}

func (q *sessionOwner) Stretch(limit time.Duration) time.Duration {
	peer, _ := q.Machine.Peer()
	return congestion.Stretch(peer.Addr(), limit)
}

func (q *sessionOwner) Heard() session.Instant { return q.session.link.Heard() }

func (q *sessionOwner) Health() session.Health { return q.session.link.health() }

func (q *sessionOwner) Keepalive(on bool) bool {
	l := q.session.link
	on = on || q.session.KeepsLink()
	return l.Local != nil || l.keepalive.set(l.fd, on)
}

func (q *sessionOwner) DropLink() {
	q.Group().Abort(q.Conn)
	q.session.link, q.Conn = nil, nil
}
