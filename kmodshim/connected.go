package kmodshim

import (
	"crypto/rand"
	"encoding/binary"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// connected is the transport of an RC, UC or XRC queue pair: its session, with the connection and the timer that that acts on.
type connected struct {
	idle
	q        *QP
	protocol *stream.Connected
	session  session.Session
	link     *connection
	lanes    *lanes // of that, or nil
	timer    *time.Timer
	ready    chan struct{} // closed at RTR, for an offer that came early
}

func newConnected(q *QP) *connected {
	c := &connected{q: q, protocol: stream.NewConnected(q.Machine)}
	c.session = session.New(session.Config{
		QP: q.Machine, Stream: c.protocol, Kind: q.kind, QPN: q.num, Timeout: q.dev.host.Settings.Timeout, Log: q.dev.log,
	}, c)
	return c
}

func (c *connected) begin() {
	c.session.Begin(progress.Now())
	if c.ready != nil {
		close(c.ready)
		c.ready = nil
	}
}

func (c *connected) kick(g *progress.Group) {
	q := c.q
	g.Note(q.Conn)
	if !q.Machine.Requester.Outstanding() {
		return
	}
	if g.Watch(&q.QP) {
		c.session.Watch(progress.Now())
	}
	if q.Conn == nil {
		c.session.Connect()
	}
}

func (c *connected) check(g *progress.Group, now pace.Instant, late time.Duration) bool {
	waits := c.session.Check(now, late)
	g.Note(c.q.Conn)
	return waits
}

// end says goodbye, and forgets the peer.
func (c *connected) end(g *progress.Group) {
	if c.lanes != nil {
		g.HangUp(&c.link.Conn, c.lanes.protocol.Farewell)
		c.lanes.end(g, true)
	} else if c.link != nil {
		g.HangUp(&c.link.Conn, c.protocol.Farewell)
	}
	c.link, c.lanes, c.q.Conn = nil, nil, nil
	c.session.End()
}

func (c *connected) connections(yield func(*connection) bool) {
	if c.lanes != nil {
		for _, l := range c.lanes.all {
			if !l.Closed() && !yield(l) {
				return
			}
		}
	} else if c.link != nil {
		yield(c.link)
	}
}

func (c *connected) count(s *verbs.QPStats) { s.Reconnects = c.session.Resumes() }

// accept puts an offer to the session.
func (c *connected) accept(conn *arrival, reply *framing.Greeting) {
	q, s, offer := c.q, &c.session, conn.greeting
	g := q.LockAsleep()
	defer func() { g.Unlock() }()
	if s.Early(&offer) && !q.Closed && c.ready == nil {
		ready := make(chan struct{})
		c.ready = ready
		g.Unlock()
		select {
		case <-ready:
		case <-time.After(session.EarlyWait):
		}
		g = q.LockAsleep()
		if c.ready == ready {
			c.ready = nil
		}
	}
	if q.Closed {
		reply.Verdict = framing.Gone
		return
	}
	if offer.Features&framing.FeatureJoin != 0 {
		reply.Verdict = framing.Gone
		if c.lanes.accept(g, conn) {
			reply.Verdict = framing.Accepted
		}
		return
	}
	from := verbs.GIDOf(conn.Peer().Addr())
	reply.Verdict, reply.Epoch = s.Judge(g.Clock(), from, &offer)
	if reply.Verdict != framing.Accepted {
		if reply.Verdict == framing.WrongPeer {
			s.Explain(from, &offer, reply)
		}
		g.Note(q.Conn)
		g.Flush(link.WantedAck) // a probe
		return
	}
	s.WantLanes(q.wantedLanes())
	l, err := q.take(conn)
	if err != nil {
		q.dev.log.Warnf("%v: cannot take a connection: %v", q, err)
	} else if answer, ok := s.Accept(progress.Now(), offer); ok {
		c.bind(g, l, conn.answer(l, answer))
	} else {
		l.Link.Abort()
	}
}

// keepDialling makes attempts for as long as the session asks.
func (c *connected) keepDialling(d *dial, looped bool) {
	q := c.q
	defer d.end()
	offer := func() framing.Greeting {
		defer q.LockAsleep().Unlock()
		c.session.WantLanes(q.wantedLanes())
		return c.session.Offer(&d.Dial)
	}
	attempt := d.attempt
	if looped {
		attempt = d.loopBack
	}
	for next := session.Retry; next == session.Retry && d.pause(); {
		l, answer, err := attempt(offer)
		g := q.LockAsleep()
		next = c.session.Dialled(progress.Now(), &d.Dial, &answer, err)
		if next == session.Bound {
			c.bind(g, l, nil)
		} else if err == nil {
			l.Link.Abort()
		}
		g.Unlock()
	}
}

// bind starts driving the connection that the session has chosen, with the answer to its offer if one is due.
func (c *connected) bind(g *progress.Group, l *connection, answer []byte) {
	q := c.q
	if err := l.tune(q.currentOptions()); err != nil {
		q.dev.log.Warnf("%v: %v", q, err)
	}
	peer, _ := q.Machine.Peer()
	l.Protocol, l.ZeroCopy = c.protocol, q.kind != unreliable && !q.dev.host.IsLocal(peer.Addr())
	l.Broken = func(why error) { c.session.LinkFailed(progress.Now(), why) }
	c.link, q.Conn = l, &l.Conn
	if c.session.KeepsLink() { // a translator forgets a quiet connection, and the peer cannot dial
		c.Keepalive(true)
	}
	if c.session.Lanes() > 1 && l.local == nil && !l.Looped {
		c.lanes = newLanes(c, l)
		if answer == nil {
			c.lanes.dial()
		}
	}
	q.attach(g, l, answer)
	q.dropUnfit(g) // its options may have changed during the dial
}

// The rest implement session.Owner.

func (c *connected) String() string { return c.q.String() }

func (c *connected) Random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.NativeEndian.Uint64(b[:])
}

func (c *connected) StartTimer(d time.Duration) {
	progress.Restart(&c.timer, d, func() {
		defer c.q.LockAsleep().Unlock()
		c.session.Timer(progress.Now())
	})
}

func (c *connected) StartDial(to session.Address, resuming bool) *session.Dial {
	d := c.q.dev.newDial(c.q.Machine.Source(), to, c.q.currentOptions())
	d.Resuming = resuming
	go c.keepDialling(d, to == session.Address{GID: c.q.Machine.Source(), QPN: c.q.num} && !c.session.KeepsLink())
	return &d.Dial
}

func (c *connected) Answered(waited time.Duration) {
	peer, _ := c.q.Machine.Peer()
	congestion.Answered(peer.Addr(), waited)
}

func (c *connected) Stretch(limit time.Duration) time.Duration {
	peer, _ := c.q.Machine.Peer()
	return congestion.Stretch(peer.Addr(), limit)
}

func (c *connected) Heard() session.Instant {
	at := c.link.Heard()
	for l := range c.connections {
		at = max(at, l.Heard())
	}
	return at
}

// Health is that of the lane that is worst off.
func (c *connected) Health() session.Health {
	h := c.link.health()
	for l := range c.connections {
		if l == c.link {
			continue
		}
		if other := l.health(); !other.Delivered() || other.Probes > 0 { // or else it is only idle
			h = h.Worse(other)
		}
	}
	return h
}

func (c *connected) Keepalive(on bool) bool {
	l := c.link
	on = on || c.session.KeepsLink()
	for other := range c.connections {
		if other != l {
			other.keepalive.set(other.fd, on)
		}
	}
	return l.local != nil || l.keepalive.set(l.fd, on)
}

func (c *connected) DropLink() {
	c.q.Group().Abort(c.q.Conn)
	if c.lanes != nil {
		c.lanes.end(c.q.Group(), false)
	}
	c.link, c.lanes, c.q.Conn = nil, nil, nil
}
