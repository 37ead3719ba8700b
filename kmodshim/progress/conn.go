package progress

import (
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// releaseTime is how long the kernel gets to let go of zero-copy sends. It takes a round trip.
const releaseTime = 100 * time.Millisecond

// lingerTime bounds how long a closed connection goes on sending its last bytes.
const lingerTime = 10 * time.Second

// Conn is a greeted link, and the stream that is bound to it. Its owner sets the exported fields before Attach.
type Conn struct {
	Link   tcpbind.Link
	Local  *shmbind.Link  // the same, if it is in shared memory
	TLS    *secure.Stream // or nil
	QP     *QP
	Stream qp.Stream
	// Broken hears that the connection has failed, and has been closed.
	Broken   func(why error)
	Looped   bool // it leads back to its own QP, which needs no goodbye
	ZeroCopy bool // it may be lent registered memory

	fd     int
	closed bool

	out          *qp.Output // the batch that has not all left
	blocked      bool       // only the poller's word will send more
	watchingRoom bool       // the poller is asked for that word
	listed       [qp.Frames + 1]bool
	below        [qp.Frames + 1]*Conn

	recent bool // it is in Group.recent
	roused bool // it is in shared memory, and has work for which no bell may ring

	heard pace.Instant // when input last came, or 0

	// Input that waits for a receive, and since when.
	stash   []byte
	stashAt pace.Instant

	zeroCopy tcpbind.ZeroCopy
	lent     []*qp.Output // sent, but the kernel may still read them
}

func (l *Conn) interest() (i tcpbind.Interest) {
	switch {
	case l.roused: // its socket always has room
		return tcpbind.Readable | tcpbind.Writable
	case l.Local != nil:
		return tcpbind.Readable
	}
	if l.stash == nil {
		i = tcpbind.Readable
	}
	if l.watchingRoom {
		i |= tcpbind.Writable
	}
	return i
}

// Heard returns when input last came, or 0.
func (l *Conn) Heard() pace.Instant { return l.heard }

// Blocked reports whether output waits for room.
func (l *Conn) Blocked() bool { return l.blocked }

// Attach starts driving l, and sends greeting ahead of its frames.
func (g *Group) Attach(l *Conn, greeting []byte) {
	l.fd = l.Link.FD()
	if err := g.poller.Add(l.fd, tcpbind.Readable); err != nil {
		l.closed = true
		l.Link.Abort()
		l.Broken(err)
		return
	}
	g.conns[l.fd] = l
	if l.TLS != nil || l.Local != nil || !l.ZeroCopy {
		l.zeroCopy.Stop()
	}
	if l.Local != nil {
		l.Local.Grew = func() { l.QP.Group().grew(l) }
		g.remember(l)
		g.listen(l)
	}
	if len(greeting) > 0 {
		l.out = g.work().output(batchSize)
		l.out.Append(greeting)
		g.seal(l)
	}
	g.list(l, qp.Frames)
	g.Clock()
	if l.TLS != nil && !l.closed {
		g.open(l) // the handshake may have read past the greeting
	}
	g.Flush(qp.LazyAck)
}

// detach takes l out of the group. The caller closes its socket.
func (g *Group) detach(l *Conn) {
	g.poller.Remove(l.fd)
	delete(g.conns, l.fd)
	delete(g.holders, l)
	delete(g.grown, l)
	if g.forget(l); l.watchingRoom && l.Local == nil {
		g.blocked--
	}
	if g.hot == l {
		g.hot = nil
	}
	if g.polled == l {
		g.polled = nil
	}
	l.closed, l.out, l.stash, l.lent = true, nil, nil, nil
}

// Abort closes l with a reset, unless it is closed.
func (g *Group) Abort(l *Conn) {
	if !l.closed {
		l.zeroCopy.Revoke(l.fd, releaseTime)
		g.detach(l)
		l.Link.Abort()
	}
}

// Break ends a connection that has failed, and lets its owner decide what follows.
func (g *Group) Break(l *Conn, why error) {
	if l.closed {
		return
	}
	g.Abort(l)
	l.Broken(why)
}

// HangUp closes l in good order, once the rest of its batch and then what last adds have
// left. Nothing refers to registered memory afterwards.
func (g *Group) HangUp(l *Conn, last func(*qp.Output)) {
	final := g.Collect(last)
	// Only a reset takes back memory that the program may now change.
	if l.Looped || !l.awaitRelease(Now()+releaseTime/10) || !l.detachOutput() {
		g.Abort(l)
		return
	}
	var rest []byte
	if l.out != nil {
		rest = slices.Concat(l.out.Parts()...)
	}
	g.detach(l)
	g.engine.linger(l, rest, final)
}

// detachOutput copies what is unsent of l's batch, and reports whether it could.
func (l *Conn) detachOutput() bool {
	if l.out != nil && l.Local != nil {
		sent := l.Local.Recall()
		if l.out.Advance(max(sent, 0)); sent < 0 {
			return false
		}
	}
	return l.out == nil || l.out.Detach()
}

// Collect returns the bytes that fill adds to a batch.
func (g *Group) Collect(fill func(*qp.Output)) []byte {
	out := g.work().output(batchSize)
	defer g.workspace.recycle(out)
	fill(out)
	return slices.Concat(out.Parts()...)
}

// Linger is HangUp for a connection that was never attached.
func (g *Group) Linger(l *Conn, last func(*qp.Output)) { g.engine.linger(l, nil, g.Collect(last)) }

// linger closes a link in the background, after rest and then last, which is plain text.
func (e *Engine) linger(l *Conn, rest, last []byte) {
	if l.TLS == nil {
		rest = append(rest, last...)
	} else {
		rest, _ = l.TLS.Seal(rest, [][]byte{last}) // a stream that has failed has nothing more to say
	}
	delivered := l.Link.Close(rest, lingerTime)
	e.closing.Add(1)
	go func() {
		<-delivered
		e.closing.Add(-1)
	}()
}

// awaitRelease reports whether the kernel has let go of every zero-copy send by the deadline.
func (l *Conn) awaitRelease(deadline pace.Instant) bool {
	for l.zeroCopy.Reap(l.fd); l.zeroCopy.Busy() && Now() < deadline; l.zeroCopy.Reap(l.fd) {
		time.Sleep(50 * time.Microsecond)
	}
	return !l.zeroCopy.Busy()
}
