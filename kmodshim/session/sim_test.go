package session_test

import (
	"math/rand/v2"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// recovery is how long it may take to get through once a partition has healed.
const recovery = 3 * time.Second

// world is two nodes that are aimed at each other.
type world struct {
	network
	t         *rapid.T
	transport verbs.QPType
	timeout   time.Duration // TCPVERBS_TIMEOUT
	retryCode uint8         // the QPs' timeout attribute
	blind     bool          // the kernel sends no keepalives on a dial's first connections
	troubled  bool          // faults are being made
	nodes     [2]*node

	// Both have had time to get over the last partition then. Another before it would add to the silence.
	recoveredAt session.Instant

	congestedUntil session.Instant // other connections get slow answers until then

	offers    []offer           // all that were sent
	inputs    int               // reads on any link
	lastInput map[[2]uint64]int // the last of those by one session from another
}

func address(ip string, qpn uint32) session.Address {
	return session.Address{GID: verbs.GIDOf(netip.MustParseAddr(ip)), QPN: qpn}
}

func newWorld(t *rapid.T, transport verbs.QPType) *world {
	w := &world{
		network: network{
			random:  rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)),
			now:     time.Hour,
			latency: rapid.SampledFrom([]time.Duration{50 * time.Microsecond, time.Millisecond, 3 * time.Millisecond}).Draw(t, "latency"),
		},
		t: t, transport: transport, lastInput: map[[2]uint64]int{},
		timeout:   rapid.SampledFrom([]time.Duration{6 * time.Second, 10 * time.Second}).Draw(t, "TCPVERBS_TIMEOUT"),
		retryCode: rapid.SampledFrom([]uint8{14, 8, 12, 19, 0}).Draw(t, "timeout"),
		blind:     rapid.Bool().Draw(t, "no keepalives"),
	}
	a, b := w.newNode(address("192.0.2.2", 7)), w.newNode(address(rapid.SampledFrom([]string{"192.0.2.1", "192.0.2.2", "192.0.2.3"}).Draw(t, "peer"), 8))
	w.nodes, a.peer, b.peer = [2]*node{a, b}, b, a
	for _, n := range w.nodes { // one may be dialled before it is ready
		n.later(w.upTo(time.Second), n.start)
	}
	return w
}

// limits returns those of docs/reliability.md: for a peer that has gone, and for a silent one or 0.
func (w *world) limits() (gone, silent time.Duration) {
	switch {
	case w.transport == verbs.UC:
		return 0, w.timeout
	case w.retryCode == 0:
		return 50 * time.Millisecond, 0
	}
	retry := 8 * 4096 * time.Nanosecond << w.retryCode
	return min(max(retry, 50*time.Millisecond), 500*time.Millisecond), max(retry, w.timeout)
}

// noticing returns how long it may take to find that a quiet connection leads nowhere.
func (w *world) noticing() time.Duration {
	if w.blind {
		return 2500 * time.Millisecond
	}
	return 1500 * time.Millisecond
}

func (w *world) pick() *node { return w.nodes[w.random.IntN(2)] }

func (w *world) idle() bool { return w.nodes[0].idle() && w.nodes[1].idle() }

// troubles are what may befall a node without its peer being the worse for it.
var troubles = []struct {
	name string
	do   func(n *node)
}{
	{"post", func(n *node) { n.later(0, n.post) }},
	{"post on both sides", func(n *node) { n.later(0, n.post); n.peer.later(0, n.peer.post) }},
	{"reset both ends", func(n *node) {
		if s := n.lastSocket(); s != nil {
			s.fail(syscall.ECONNRESET)
			s.peer.fail(syscall.ECONNRESET)
		}
	}},
	{"reset one end", func(n *node) {
		if s := n.lastSocket(); s != nil {
			s.fail(syscall.ECONNRESET)
		}
	}},
	{"partition", func(n *node) {
		if n.now > n.recoveredAt && n.started() {
			n.healsAt = n.now + n.upTo(n.timeout-recovery)
			n.recoveredAt = max(n.healsAt, n.stoppedUntil, n.peer.stoppedUntil) + recovery
		}
	}},
	{"stop", func(n *node) {
		if n.started() {
			n.stoppedUntil = max(n.stoppedUntil, n.now+n.upTo(2*n.timeout))
		}
		if n.now < n.recoveredAt {
			n.recoveredAt = max(n.recoveredAt, n.stoppedUntil+recovery)
		}
	}},
	{"run out of descriptors", func(n *node) { n.shortUntil = max(n.shortUntil, n.now+n.upTo(2*n.timeout)) }},
	{"deliver an old offer", func(n *node) {
		if len(n.offers) > 0 {
			n.intrude(n.offers[n.random.IntN(len(n.offers))])
		}
	}},
	{"call as a stranger", (*node).impersonate},
}

func (n *node) started() bool { return n.qp.Receiving() && n.peer.qp.Receiving() }

// lastSocket returns the link, or a connection that might become it.
func (n *node) lastSocket() *socket {
	if n.link != nil || len(n.sockets) == 0 {
		return n.link
	}
	return n.sockets[len(n.sockets)-1]
}

// intrude makes an offer on a connection whose caller then leaves.
func (w *world) intrude(o offer) {
	s := w.call(o, false)
	s.readable = s.abort
	w.after(recovery, s.abort)
}

// impersonate makes an offer that is the peer's own but for one thing.
func (n *node) impersonate() {
	o := offer{Greeting: n.peer.session.Offer(new(session.Dial)), from: n.peer.self.GID, to: n, stranger: true}
	o.Epoch += 100
	switch flaw := n.random.IntN(5); {
	case flaw == 0:
		o.from = address("192.0.2.9", 0).GID
	case flaw == 1:
		o.SrcQPN++
	case flaw == 2:
		o.PeerSession = n.Random() | 1
	case flaw == 3 && n.transport == verbs.RC && n.pair[1] != 0: // before that, nothing tells it from the peer
		o.Session, o.PeerSession = n.Random()|1, o.PeerSession*n.random.Uint64N(2)
	default:
		o.Session = 0
	}
	n.intrude(o)
}

// suffer runs both programs through any troubles, and then checks that all their work gets done.
func (w *world) suffer() {
	w.troubled = true
	pauses := []time.Duration{1, w.latency, 4 * w.latency, 10 * w.latency, 300 * time.Millisecond, 3 * time.Second}
	for range rapid.IntRange(0, 80).Draw(w.t, "steps") {
		n, trouble := w.pick(), troubles[w.random.IntN(len(troubles)+3)%len(troubles)]
		w.t.Logf("%v: %s", n, trouble.name)
		trouble.do(n)
		w.run(w.upTo(pauses[w.random.IntN(len(pauses))]))
	}
	w.troubled = false
	a, b := w.nodes[0], w.nodes[1]
	w.run(max(w.now, w.healsAt, a.stoppedUntil, b.stoppedUntil, a.shortUntil, b.shortUntil) - w.now + recovery)
	require.True(w.t, w.runUntil(recovery, w.idle), "requests still wait, with nothing in their way")
	w.run(recovery)
	if w.transport == verbs.RC {
		for _, n := range w.nodes {
			require.Equal(w.t, n.messages, n.peer.received)
			require.Equal(w.t, n.adds, n.peer.counter())
		}
	}
}

// reach checks that n's messages get through. UC may lose one in finding that its connection is dead.
func (n *node) reach() {
	arrived := func() bool { return n.idle() && n.peer.received == n.messages }
	n.send()
	if n.transport == verbs.UC && !n.runUntil(recovery, arrived) {
		n.send()
	}
	require.True(n.t, n.runUntil(recovery, arrived), "%v does not reach its peer", n)
}

// simulate runs an ending after troubles, in many worlds. -rapid.checks makes them more.
func simulate(t *testing.T, ending func(a, b *node)) {
	for _, transport := range []verbs.QPType{verbs.RC, verbs.UC} {
		t.Run(transport.String(), rapid.MakeCheck(func(t *rapid.T) {
			w := newWorld(t, transport)
			w.suffer()
			a := w.pick()
			ending(a, a.peer)
		}))
	}
}

func TestLivePeerIsNeverFailed(t *testing.T) {
	simulate(t, func(a, b *node) {
		a.reach()
		b.reach()
	})
}

func TestCrossedDialsMakeOneLink(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, verbs.RC)
		w.latency = 50 * time.Microsecond // so that nobody tries again meanwhile
		w.run(time.Second)
		a, b := w.nodes[0], w.nodes[1]
		a.send()
		b.send()
		require.True(t, w.runUntil(time.Second, w.idle))
		require.LessOrEqual(t, len(w.offers), 2)
		require.Zero(t, a.session.Resumes()+b.session.Resumes())
	})
}

func TestHealedPartitionDoesNotWaitForTCP(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, verbs.RC)
		w.run(time.Second)
		a := w.pick()
		a.reach()
		outage := w.upTo(w.timeout - recovery)
		w.healsAt = w.now + outage
		a.send()
		require.True(t, w.runUntil(outage+2*time.Second, w.idle))
	})
}

func TestEachLinkStartsTheTimeLimitAfresh(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, verbs.RC)
		a := w.pick()
		w.run(time.Second)
		a.send()
		for range 4 {
			require.True(t, w.runUntil(w.timeout, func() bool { return a.link != nil }))
			w.healsAt = w.now + w.timeout - recovery
			a.link.fail(syscall.ECONNRESET)
			w.run(w.latency)
		}
		require.True(t, w.runUntil(w.timeout, w.idle))
	})
}

// lose has the peer go in the middle of some traffic, and checks when n learns of that.
func (n *node) lose(going func(), earliest, latest time.Duration) {
	for range n.random.IntN(4) {
		n.post()
	}
	n.run(n.upTo(8 * n.latency))
	n.mayFail, n.peer.mayFail = true, true
	went := n.now
	going()
	n.post()
	if latest == 0 {
		require.False(n.t, n.runUntil(5*n.timeout, n.idle), "with a timeout of 0 it waits for ever")
		return
	}
	require.True(n.t, n.runUntil(latest, n.idle), "%v still waits after %v", n, latest)
	if n.transport == verbs.RC {
		require.GreaterOrEqual(n.t, n.failedAt-went, earliest)
	} else {
		require.Equal(n.t, verbs.StateRTS, n.qp.State())
	}
}

func (n *node) kill(resets bool) {
	n.dead = true
	for _, s := range n.sockets {
		if resets {
			s.abort()
		}
		s.closed = true
	}
}

func TestPeerThatHasGoneIsReportedSoon(t *testing.T) {
	for name, going := range map[string]func(*node){
		"killed":    func(n *node) { n.kill(true) },
		"in ERR":    func(n *node) { n.modify(verbs.StateErr) },
		"destroyed": func(n *node) { n.modify(verbs.StateReset); n.destroyed = true },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(a, b *node) {
				gone, _ := a.limits()
				a.lose(func() { going(b) }, gone, gone+40*a.latency)
			})
		})
	}
}

func TestRebootedHostIsFoundByAProbe(t *testing.T) {
	simulate(t, func(a, b *node) {
		gone, _ := a.limits()
		a.lose(func() { b.kill(false) }, gone, gone+a.noticing())
	})
}

func TestSilentPeerIsGivenItsTime(t *testing.T) {
	simulate(t, func(a, _ *node) {
		_, silent := a.limits()
		latest := silent + min(silent, a.noticing()+8*a.latency)
		// It may last have been heard a check before it went.
		a.lose(func() { a.healsAt = a.now + time.Hour }, silent-session.CheckInterval(a.timeout), latest)
	})
}

// congest has a's connections lose everything for a while, in which others get through with difficulty.
func congest(t *rapid.T, span func(w *world) time.Duration) (a *node, d time.Duration) {
	w := newWorld(t, verbs.RC)
	w.retryCode = 14
	w.run(time.Second)
	a, d = w.pick(), span(w)
	a.send()
	w.run(w.upTo(10 * w.latency)) // it is connecting, greeting or connected
	w.healsAt, w.congestedUntil = w.now+d, w.now+d
	a.send()
	return a, d
}

func TestCongestionIsNotSilence(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, d := congest(t, func(w *world) time.Duration { return w.upTo(5 * w.timeout) })
		require.True(t, a.runUntil(d+2*recovery, a.world.idle))
		require.Equal(t, a.messages, a.peer.received)
	})
}

func TestCongestionHidesNoPeerForLong(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, d := congest(t, func(w *world) time.Duration { return w.upTo(10 * w.timeout) })
		a.healsAt, a.mayFail = a.now+time.Hour, true
		require.True(t, a.runUntil(min(d+a.timeout, 6*a.timeout)+a.noticing(), a.idle))
		require.NotZero(t, a.failedAt)
	})
}

// reset takes the QP back to RESET, and the peer may or may not hear its goodbye.
func (n *node) reset(heard bool) {
	if !heard && n.link != nil {
		n.link.closed = true
	}
	n.modify(verbs.StateReset)
	n.run(40 * n.latency)
}

func TestPeerThatNeverGetsReadyIsGivenItsTime(t *testing.T) {
	simulate(t, func(a, b *node) {
		a.reach()
		b.reach()
		b.reset(true)
		_, silent := a.limits()
		a.lose(func() {}, silent-8*a.latency, silent+min(silent, time.Second))
	})
}

func TestIdleQPGoesOnWithAPeerThatWasReset(t *testing.T) {
	simulate(t, func(a, b *node) {
		b.reset(a.random.IntN(2) == 0)
		b.start()
		b.reach()
		a.reach()
	})
}

// A peer that was reset cannot say how far the old requests got, so they must not be sent to it again.
func TestRequestsInFlightFailIfThePeerWasReset(t *testing.T) {
	simulate(t, func(a, b *node) {
		a.reach()
		a.mayFail, b.mayFail = true, true
		a.send()
		a.runUntil(recovery, func() bool { return b.received == a.messages })
		b.reset(false)
		b.start()
		b.send()
		gone, _ := a.limits()
		require.True(a.t, a.runUntil(gone+a.noticing(), a.idle))
		require.True(a.t, a.transport == verbs.UC || a.failedAt != 0)
	})
}
