package kmodshim

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// laneBacklog is how much a lane's socket holds unsent, and so how far a slow lane can fall behind.
	laneBacklog = 512 << 10
	// laneGrace is how long the other lanes outlast one that has broken. If the peer closed it, they last
	// while more may come: a peer that is ending has its last acknowledgement on the first.
	laneGrace    = 200 * time.Millisecond
	joinAttempts = 4
)

var (
	laneSizes = stream.Sizes{Edge: qp.CopyLimit, Least: 64 << 10, Most: framing.MaxPayload}

	errOneLane = errors.New("a rate limit needs one connection")
)

// lanes is a link to which further connections may be added. It lasts as long as the first.
type lanes struct {
	c        *connected
	protocol *stream.Lanes
	all      []*connection // from the first
	dials    []*dial
	grace    progress.Timer
}

// wantedLanes returns how many connections the QP should ask for. The kernel paces each by itself.
func (q *QP) wantedLanes() int {
	if q.rate() != 0 {
		return 1
	}
	return q.dev.host.Settings.Lanes
}

// newLanes is called before the first is attached.
func newLanes(c *connected, first *connection) *lanes {
	s := &lanes{c: c, protocol: c.protocol.Spread(laneSizes), all: []*connection{first}}
	first.Protocol, first.first = s.protocol, true
	tcpbind.LimitBacklog(first.fd, laneBacklog)
	return s
}

// dial starts to connect the further lanes.
func (s *lanes) dial() {
	q, offer := s.c.q, s.c.session.JoinOffer()
	gid, qpn := q.Machine.Peer()
	for range s.c.session.Lanes() - 1 {
		d := q.dev.newDial(q.Machine.Source(), session.Address{GID: gid, QPN: qpn}, q.currentOptions())
		s.dials = append(s.dials, d)
		go s.join(d, offer)
	}
}

// join adds one. If it cannot, the QP goes on with the others.
func (s *lanes) join(d *dial, offer framing.Greeting) {
	defer d.end()
	q := s.c.q
	var l *connection
	var answer framing.Greeting
	var err error
	offered := false
	for tries := 0; l == nil && !offered && tries < joinAttempts && d.pause(); tries++ {
		l, answer, err = d.attempt(func() framing.Greeting {
			offered = true
			return offer
		})
	}
	g := q.LockAsleep()
	defer g.Unlock()
	switch {
	case s.c.lanes != s:
		if l != nil {
			l.Link.Abort()
		}
	case l != nil:
		s.add(g, l, nil)
	case offered && answer.Verdict <= framing.Accepted: // the peer may have sent pieces on it
		s.broke(err)
	case answer.Verdict != framing.Gone: // or else the first lane is about to end
		q.dev.log.Warnf("%v: goes without a lane: %v", q, err)
	}
}

// accept takes a connection that offers to join, and reports whether it did.
func (s *lanes) accept(g *progress.Group, conn *arrival) bool {
	if s == nil || len(s.all) >= s.c.session.Lanes() {
		return false
	}
	answer, ok := s.c.session.Join(verbs.GIDOf(conn.Peer().Addr()), &conn.greeting)
	if !ok {
		return false
	}
	fd, tls, err := conn.Detach()
	if err == nil {
		s.add(g, newConnection(fd, tls), answer.Append(nil))
	}
	return err == nil
}

func (s *lanes) add(g *progress.Group, l *connection, answer []byte) {
	q, first := s.c.q, s.all[0]
	if err := l.tune(q.currentOptions()); err != nil {
		q.dev.log.Warnf("%v: %v", q, err)
	}
	tcpbind.LimitBacklog(l.fd, laneBacklog)
	l.Protocol, l.ZeroCopy, l.Broken = s.protocol.Join(), first.ZeroCopy, s.broke
	l.keepalive.set(l.fd, first.keepalive.asked)
	s.all = append(s.all, l)
	first.Tie(&l.Conn)
	q.attach(g, l, answer)
}

// broke hears that a further lane has failed. Pieces may be lost, so the session must resume.
func (s *lanes) broke(why error) {
	g, first := s.c.q.Group(), &s.all[0].Conn
	if errors.Is(why, framing.ErrMalformed) {
		g.Break(first, why)
		return
	}
	if s.grace.Func != nil {
		return
	}
	began := g.Clock()
	s.grace.Func = func(g *progress.Group) {
		quiet := g.Clock() - max(began, s.c.Heard())
		if errors.Is(why, io.EOF) && (quiet < laneGrace || quiet < progress.LingerTime && !first.Stalled()) {
			g.SetTimer(&s.grace, g.Clock()+laneGrace)
		} else {
			g.Break(first, fmt.Errorf("a lane: %w", why))
		}
	}
	g.SetTimer(&s.grace, began+laneGrace)
}

// end closes the further lanes, in good order or with a reset.
func (s *lanes) end(g *progress.Group, orderly bool) {
	g.StopTimer(&s.grace)
	for _, d := range s.dials {
		d.Cancel()
	}
	for _, l := range s.all[1:] {
		if orderly && !l.Closed() {
			g.HangUp(&l.Conn, func(*link.Output) {})
		} else {
			g.Abort(&l.Conn)
		}
	}
}
