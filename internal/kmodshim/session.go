package kmodshim

import (
	"crypto/rand"
	"encoding/binary"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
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
		QP: q.machine, Kind: q.kind, Self: q.address(), Timeout: q.dev.host.Settings.Timeout, Log: q.dev.log,
	}, (*sessionOwner)(q))
}

func (q *QP) address() session.Address { return session.Address{GID: q.dev.GID, QPN: q.num} }

func (q *QP) beginSession() {
	s := &q.session
	if s.Begin(now()); s.ready != nil {
		close(s.ready)
		s.ready = nil
	}
}

// endSession says goodbye, and forgets the peer.
func (q *QP) endSession(g *group) {
	if l := q.session.link; l != nil {
		last := g.tools().output(batchSize)
		q.machine.Farewell(last)
		g.hangUp(l, last)
		g.kit.recycle(last)
	}
	q.session.link = nil
	q.session.End()
}

// dial starts connecting the session, unless that is under way or of no use.
func (q *QP) dial() { q.session.Connect() }

func (q *QP) linkBroken(why error) { q.session.LinkFailed(now(), why) }

// accept puts an offer to the session. If the verdict is Accepted it has taken the connection.
func (q *QP) accept(conn *greet.Conn, offer framing.Greeting) (verdict framing.Verdict, epoch uint32) {
	g, s := q.lockAsleep(), &q.session
	defer func() { g.unlock() }()
	if s.Early(&offer) && !q.closed && s.ready == nil {
		ready := make(chan struct{})
		s.ready = ready
		g.unlock()
		select {
		case <-ready:
		case <-time.After(session.EarlyWait):
		}
		if g = q.lockAsleep(); s.ready == ready {
			s.ready = nil
		}
	}
	if q.closed {
		return framing.Gone, 0
	}
	if verdict, epoch = s.Judge(g.clock(), verbs.GIDOf(conn.Peer().Addr()), &offer); verdict != framing.Accepted {
		g.note(s.link)
		g.flush(qp.WantedAck) // a probe
		return verdict, epoch
	}
	fd, tls, err := conn.Detach()
	if err != nil {
		q.dev.log.Warnf("%v: cannot take a connection: %v", q, err)
	} else if answer, ok := s.Accept(g.now, offer); ok {
		q.bind(g, &link{fd: fd, tls: tls}, answer.Append(nil))
	} else {
		tcpbind.Abort(fd)
	}
	return verdict, epoch
}

// keepDialling makes attempts for as long as the session asks.
func (q *QP) keepDialling(d *dial, looped bool) {
	defer d.end()
	offer := func() framing.Greeting {
		defer q.lockAsleep().unlock()
		return q.session.Offer(&d.Dial)
	}
	attempt := d.attempt
	if looped {
		attempt = d.loopBack
	}
	for next := session.Retry; next == session.Retry && d.pause(); {
		l, answer, err := attempt(offer)
		g := q.lockAsleep()
		if next = q.session.Dialled(now(), &d.Dial, &answer, err); next == session.Bound {
			q.bind(g, l, nil)
		} else if err == nil {
			tcpbind.Abort(l.fd)
		}
		g.unlock()
	}
}

// bind starts driving the connection that the session has chosen, with the answer to its offer if one is due.
func (q *QP) bind(g *group, l *link, answer []byte) {
	if err := tcpbind.Tune(l.fd, q.currentOptions()); err != nil {
		q.dev.log.Warnf("%v: %v", q, err)
	}
	l.qp, l.stream, q.session.link = q, q.machine, l
	if err := g.attach(l, answer); err != nil {
		l.closed = true
		q.linkBroken(err)
		return
	}
	g.start(l)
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
	restart(&q.session.timer, d, func() {
		defer q.lockAsleep().unlock()
		q.session.Timer(now())
	})
}

func (q *sessionOwner) StartDial(to session.Address, resuming bool) *session.Dial {
	d := q.dev.newDial(to, (*QP)(q).currentOptions())
	d.Resuming = resuming
	go (*QP)(q).keepDialling(d, to == (*QP)(q).address())
	return &d.Dial
}

func (q *sessionOwner) Heard() session.Instant { return q.session.link.heard }

func (q *sessionOwner) Health() session.Health { return readHealth(q.session.link.fd) }

func (q *sessionOwner) Keepalive(on bool) bool {
	l := q.session.link
	return l.keepalive.set(l.fd, on)
}

func (q *sessionOwner) DropLink() {
	q.group.Load().abort(q.session.link)
	q.session.link = nil
}
