package kmodshim

import (
	"net/netip"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

// releaseTime is how long the kernel gets to let go of zero-copy sends. It takes a round trip.
const releaseTime = 100 * time.Millisecond

// link is one greeted connection, and the stream that is bound to it.
type link struct {
	fd     int
	qp     *QP
	stream qp.Stream
	route  *route         // of a UD queue pair
	tls    *secure.Stream // or nil
	looped bool           // it leads back to its own QP, which needs no goodbye
	closed bool

	out          *qp.Output // the batch that has not all left
	blocked      bool       // only the poller's word will send more
	watchingRoom bool       // the poller is asked for that word
	listed       [qp.Frames + 1]bool

	heard     pace.Instant // when input last came, or 0
	keepalive keepalive

	// Input that waits for a receive, and since when.
	stash   []byte
	stashAt pace.Instant

	zeroCopy tcpbind.ZeroCopy
	lent     []*qp.Output // sent, but the kernel may still read them
}

func (l *link) interest() (i tcpbind.Interest) {
	if l.stash == nil {
		i = tcpbind.Readable
	}
	if l.watchingRoom {
		i |= tcpbind.Writable
	}
	return i
}

func (l *link) peer() netip.Addr {
	if l.route != nil {
		return l.route.gid.Addr()
	}
	gid, _ := l.qp.machine.Peer()
	return gid.Addr()
}

// attach starts driving l, and sends greeting ahead of its frames. On an error l is closed.
func (g *group) attach(l *link, greeting []byte) error {
	if err := g.poller.Add(l.fd, tcpbind.Readable); err != nil {
		tcpbind.Abort(l.fd)
		return err
	}
	g.links[l.fd] = l
	if l.tls != nil || l.qp.kind != reliable || g.dev.host.IsLocal(l.peer()) {
		l.zeroCopy.Stop()
	}
	if len(greeting) > 0 {
		l.out = g.tools().output(batchSize)
		l.out.Append(greeting)
		g.seal(l)
	}
	g.list(l, qp.Frames)
	return nil
}

// start moves what a newly attached link has waiting, both ways.
func (g *group) start(l *link) {
	g.clock()
	if l.tls != nil && !l.closed {
		g.open(l) // the handshake may have read past the greeting
	}
	g.flush(qp.LazyAck)
}

// detach takes l out of the group. The caller closes its socket.
func (g *group) detach(l *link) {
	g.poller.Remove(l.fd)
	delete(g.links, l.fd)
	delete(g.holders, l)
	if l.watchingRoom {
		g.blocked--
	}
	if g.hot == l {
		g.hot = nil
	}
	if g.solo == l {
		g.solo = nil
	}
	l.closed, l.out, l.stash, l.lent = true, nil, nil, nil
}

// abort closes l with a reset, unless it is closed.
func (g *group) abort(l *link) {
	if !l.closed {
		l.zeroCopy.Revoke(l.fd, releaseTime)
		g.detach(l)
		tcpbind.Abort(l.fd)
	}
}

// breakLink ends a link that has failed, and lets its QP decide what follows.
func (g *group) breakLink(l *link, why error) {
	if l.closed {
		return
	}
	g.abort(l)
	if l.route != nil {
		l.qp.pathBroken(l, why)
	} else {
		l.qp.linkBroken(why)
	}
}

// hangUp closes l in good order, once the rest of its batch and then last have
// left. Nothing refers to registered memory afterwards.
func (g *group) hangUp(l *link, last *qp.Output) {
	// Only a reset takes back memory that the program may now change.
	if l.looped || !l.awaitRelease(now()+releaseTime/10) || l.out != nil && !l.out.Detach() {
		g.abort(l)
		return
	}
	var rest []byte
	if l.out != nil {
		rest = slices.Concat(l.out.Parts()...)
	}
	g.detach(l)
	g.dev.linger(l.fd, l.tls, rest, last.Parts())
}

// awaitRelease reports whether the kernel has let go of every zero-copy send by the deadline.
func (l *link) awaitRelease(deadline pace.Instant) bool {
	for l.zeroCopy.Reap(l.fd); l.zeroCopy.Busy() && now() < deadline; l.zeroCopy.Reap(l.fd) {
		time.Sleep(50 * time.Microsecond)
	}
	return !l.zeroCopy.Busy()
}
