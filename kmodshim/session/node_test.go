package session_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// node is a process with one QP, and what package kmodshim would be to its session.
type node struct {
	*world
	program
	self    session.Address
	peer    *node
	qp      *qp.QP
	stream  *stream.Connected
	session session.Session

	link    *socket
	pair    [2]uint64 // the link's session ids: ours, and the peer's
	heard   session.Instant
	sockets []*socket
	watched bool
	ended   bool

	stoppedUntil session.Instant
	shortUntil   session.Instant // it has no descriptors until then
	destroyed    bool            // its QP is
	dead         bool
}

// offer is a greeting as it was sent.
type offer struct {
	framing.Greeting
	from     verbs.GID
	to       *node
	inputs   int // world.inputs when it was made
	stranger bool
}

func (n *node) String() string { return fmt.Sprintf("%v QP %d", n.now, n.self.QPN) }

func (n *node) Debugf(format string, args ...any) { n.t.Logf(format, args...) }
func (n *node) Infof(format string, args ...any)  { n.t.Logf(format, args...) }

// Warnf fails the test, unless the warning is of a slow or mistaken peer, as the simulation has.
func (n *node) Warnf(format string, args ...any) {
	if !strings.Contains(format, "has waited a second") && !strings.Contains(format, "turned away QP") {
		n.t.Fatalf(format, args...)
	}
}

func (n *node) Random() uint64         { return n.random.Uint64() }
func (n *node) Heard() session.Instant { return n.heard }
func (n *node) Health() session.Health { return n.link.health() }
func (n *node) Keepalive(on bool) bool { return n.link.keepalive(on) }

func (n *node) Answered(time.Duration) {}

func (n *node) Stretch(limit time.Duration) time.Duration {
	if n.congestedUntil != 0 && n.now-n.congestedUntil <= limit {
		return congestion.Factor * limit
	}
	return limit
}

func (n *node) StartTimer(d time.Duration) { n.later(d, func() { n.session.Timer(n.now) }) }

func (n *node) DropLink() {
	n.link.abort()
	n.link = nil
}

// later runs f in the process after d, or once it is no longer stopped.
func (n *node) later(d time.Duration, f func()) {
	n.after(d, func() {
		switch {
		case n.dead:
		case n.now < n.stoppedUntil:
			n.later(n.stoppedUntil-n.now+n.upTo(time.Millisecond), f)
		default:
			f()
			n.progress()
		}
	})
}

// progress follows whatever the process does.
func (n *node) progress() {
	for n.link != nil && n.stream.Urgency() != link.Nothing {
		var out link.Output
		out.Reset(1 + n.random.IntN(2*messageSize))
		n.stream.Fill(&out)
		n.link.write(slices.Concat(out.Parts()...))
		n.stream.Sent()
	}
	if n.ended {
		n.endSession()
	}
	n.poll()
}

func (n *node) endSession() {
	if n.link != nil {
		var out link.Output
		out.Reset(1)
		n.stream.Farewell(&out)
		n.link.hangUp(slices.Concat(out.Parts()...))
	}
	n.link, n.ended = nil, false
	n.session.End()
}

// kick follows a post.
func (n *node) kick() {
	if n.qp.Requester.Outstanding() {
		n.session.Connect()
		if !n.watched {
			n.watched = true
			n.session.Watch(n.now)
			n.scheduleCheck()
		}
	}
	n.progress()
}

func (n *node) scheduleCheck() {
	every := session.CheckInterval(n.timeout)
	due := n.now + every
	n.later(every, func() {
		n.watched = n.session.Check(n.now, n.now-due)
		if n.watched {
			n.scheduleCheck()
		}
	})
}

func (n *node) bind(s *socket, theirs *framing.Greeting, ours uint64) {
	require.Nil(n.t, n.link, "%v has two links", n)
	n.link, n.heard, n.pair = s, 0, [2]uint64{ours, theirs.Session}
	s.keepalive(false)
	s.readable = func() { n.later(0, func() { n.read(s) }) }
	s.readable()
}

func (n *node) read(s *socket) {
	if s != n.link {
		return
	}
	var err error
	if len(s.in) > 0 {
		n.inputs++
		n.heard, n.lastInput[n.pair] = n.now, n.inputs
		var taken int
		taken, err = n.stream.Receive(s.in)
		s.in = s.in[taken:]
	}
	if err == nil {
		err = s.err
	}
	if err != nil {
		require.NotErrorIs(n.t, err, framing.ErrMalformed)
		n.session.LinkFailed(n.now, err)
	}
}

// awaitGreeting calls f once, with the greeting that s brings or with why it brings none.
func (n *node) awaitGreeting(s *socket, f func(framing.Greeting, error)) {
	n.sockets = append(n.sockets, s)
	done := false
	s.readable = func() {
		n.later(0, func() {
			switch {
			case done:
			case len(s.in) >= framing.GreetingSize:
				g, err := framing.ReadGreeting(bytes.NewReader(s.in))
				done, s.in = true, s.in[framing.GreetingSize:]
				f(g, err)
			case s.err != nil:
				done = true
				f(framing.Greeting{}, s.err)
			}
		})
	}
}

// call opens a connection to the offer's node, sends it, and returns the caller's end.
func (w *world) call(o offer, blind bool) *socket {
	ours, theirs := w.socketPair(blind)
	o.to.awaitGreeting(theirs, func(_ framing.Greeting, err error) {
		if err != nil {
			return
		}
		lag := w.delay()
		if w.troubled && w.random.IntN(8) == 0 { // so that another can overtake it
			lag = w.upTo(session.Stall / 2)
		}
		o.to.later(lag, func() { o.to.answer(theirs, o) })
	})
	ours.write(o.Append(nil))
	return ours
}

func (n *node) answer(s *socket, o offer) {
	refusal := framing.Greeting{Kind: o.Kind, Verdict: framing.Gone}
	if !n.destroyed {
		refusal.Verdict, refusal.Epoch = n.session.Judge(n.now, o.from, &o.Greeting)
	}
	if refusal.Verdict != framing.Accepted {
		s.hangUp(refusal.Append(nil))
		return
	}
	answer, ok := n.session.Accept(n.now, o.Greeting)
	require.True(n.t, ok)
	require.False(n.t, o.stranger, "%v took a stranger's offer: %+v", n, o.Greeting)
	require.LessOrEqual(n.t, n.lastInput[[2]uint64{o.Session, answer.Session}], o.inputs,
		"%v took an offer whose sender has moved on: %+v", n, o.Greeting)
	s.write(answer.Append(nil))
	n.bind(s, &o.Greeting, answer.Session)
}

// dial makes the attempts of a session.Dial.
type dial struct {
	*node
	session.Dial
	socket    *socket
	blind     bool
	cancelled bool
}

func (n *node) StartDial(to session.Address, resuming bool) *session.Dial {
	require.Equal(n.t, n.peer.self, to)
	d := &dial{node: n, blind: n.blind}
	d.Dial = session.Dial{Port: new(session.Port), Resuming: resuming, Cancel: func() { d.cancelled = true }}
	d.attempt()
	return &d.Dial
}

func (d *dial) attempt() {
	paused := d.now
	d.later(d.Pause(), func() {
		d.Paused(paused, d.now)
		switch {
		case d.cancelled:
		case d.now < d.shortUntil:
			d.Shortage(d.now)
			d.finish(framing.Greeting{}, syscall.EMFILE)
		default:
			d.connect(d.now, d.delay())
		}
	})
}

// connect sends a SYN that arrives after wait.
func (d *dial) connect(began session.Instant, wait time.Duration) {
	fail := func(err error) {
		d.ConnectFailed(began, d.now, err)
		d.finish(framing.Greeting{}, err)
	}
	d.later(wait, func() {
		switch left := began + d.ConnectLimit() - d.now; {
		case d.cancelled:
		case d.partitioned() && left > time.Second:
			d.connect(began, time.Second)
		case d.partitioned():
			d.later(max(left, 0), func() { fail(context.DeadlineExceeded) })
		case d.peer.dead:
			fail(syscall.ECONNREFUSED)
		default:
			d.Connected(began, d.now)
			d.greet()
		}
	})
}

func (d *dial) greet() {
	began := d.now
	o := offer{Greeting: d.session.Offer(&d.Dial), from: d.self.GID, to: d.peer, inputs: d.inputs}
	d.offers = append(d.offers, o)
	s := d.call(o, d.blind)
	d.socket = s
	d.awaitGreeting(s, func(answer framing.Greeting, err error) {
		if err == nil {
			err = session.CheckAnswer(&o.Greeting, &answer)
			require.NotErrorIs(d.t, err, framing.ErrMalformed)
		}
		if err != nil {
			d.Refused(began, d.now)
		}
		d.finish(answer, err)
	})
	d.watch(s, began)
}

func (d *dial) watch(s *socket, began session.Instant) {
	d.later(session.CheckInterval(d.timeout), func() {
		if s != d.socket {
			return
		}
		abort, blind := d.Awaiting(began, d.now, s.health(), s.keepalive(true))
		d.blind = d.blind && !blind
		if abort || d.cancelled {
			s.fail(context.Canceled)
		}
		d.watch(s, began)
	})
}

func (d *dial) finish(answer framing.Greeting, err error) {
	s := d.socket
	d.socket = nil
	next := d.session.Dialled(d.now, &d.Dial, &answer, err)
	if next == session.Bound {
		d.bind(s, &answer, answer.PeerSession)
	} else if s != nil {
		s.abort()
	}
	if next == session.Retry {
		d.attempt()
	}
}
