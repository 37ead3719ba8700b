package progress

import (
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/loss"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// LingerTime bounds how long a closed connection goes on sending its last bytes.
const LingerTime = 10 * time.Second

// Conn is a link, and the protocol that is bound to it. Its owner sets the exported fields before Attach.
type Conn struct {
	Link     link.Link
	TLS      *secure.Stream // or nil
	QP       *QP
	Protocol link.Protocol
	Loss     *loss.Watch // or nil, if it is not to be probed
	// Broken hears that the connection has failed, and has been closed.
	Broken   func(why error)
	Looped   bool // it leads back to its own QP, which needs no goodbye
	ZeroCopy bool // the kernel may hold on to registered memory, if the link is a link.Pinner

	fd     int
	closed bool

	// What else those are, or nil.
	sender   link.Sender
	receiver link.Receiver
	peeker   link.Peeker
	pinner   link.Pinner
	placer   link.Placer

	out          *link.Output // the batch that has not all left
	large        bool         // it counts in Engine.largeBatches
	blocked      bool         // it waits for room,
	watchingRoom bool         // of which the poller is to tell,
	retry        Timer        // or else this,
	backoff      time.Duration
	listed       [link.Frames + 1]bool
	below        [link.Frames + 1]*Conn

	recent      bool // it is in spinner.recent
	unannounced bool // it is a Peeker, and has work for which no bell may ring

	heard   pace.Instant // when input last came, or 0
	probing probing

	// Input that its protocol cannot take yet, and since when.
	stash   []byte
	stashAt pace.Instant
	stalled bool // it is in receiver.stalled

	tied   *[]*Conn // see Tie
	hungUp bool     // it was reset while stalled

	pinned   bool           // the kernel may hold memory of its zero-copy sends,
	held     []*link.Output // such as these batches, which have all left
	recalled bool           // it makes no more until those are released
}

func (l *Conn) interest() (i sockio.Interest) {
	switch {
	case l.unannounced: // its descriptor always has room
		return sockio.Readable | sockio.Writable
	case l.peeker != nil:
		return sockio.Readable
	}
	if l.stash == nil {
		i = sockio.Readable
	}
	if l.watchingRoom {
		i |= sockio.Writable
	}
	return i
}

// Heard returns when input last came, or 0.
func (l *Conn) Heard() pace.Instant { return l.heard }

// Blocked reports whether output waits for room.
func (l *Conn) Blocked() bool { return l.blocked }

// Stalled reports whether input waits for its protocol.
func (l *Conn) Stalled() bool { return l.stash != nil }

// Closed reports whether the group has stopped driving l.
func (l *Conn) Closed() bool { return l.closed }

// Attach starts driving l, and sends greeting ahead of its frames.
func (g *Group) Attach(l *Conn, greeting []byte) {
	l.fd = l.Link.FD()
	if err := g.poller.Add(l.fd, sockio.Readable); err != nil {
		l.closed = true
		l.Link.Abort()
		l.Broken(err)
		return
	}
	g.conns[l.fd] = l
	l.sender, _ = l.Link.(link.Sender)
	l.receiver, _ = l.Link.(link.Receiver)
	l.peeker, _ = l.Link.(link.Peeker)
	if l.TLS == nil {
		l.placer, _ = l.Protocol.(link.Placer)
	}
	if l.TLS == nil && l.ZeroCopy {
		l.pinner, _ = l.Link.(link.Pinner)
	}
	l.beginProbing()
	l.Protocol = l.QP.Machine.Observed(l.Protocol)
	if l.peeker != nil {
		g.spin.remember(l)
		g.spin.listen(l)
	}
	if len(greeting) > 0 {
		l.out = g.work().output(batchSize)
		l.out.Buf = append(l.out.Buf, greeting...)
		g.out.seal(l)
	}
	g.out.list(l, link.Frames)
	g.Clock()
	if l.TLS != nil && !l.closed {
		g.in.open(l) // the handshake may have read past the greeting
	}
	g.Flush(link.LazyAck)
}

// rewatch follows a change in what l waits for.
func (g *Group) rewatch(l *Conn) {
	if l.peeker != nil {
		g.spin.listen(l)
	} else {
		g.poller.Change(l.fd, l.interest())
	}
}

// detach takes l out of the group. The caller closes its link.
func (g *Group) detach(l *Conn) {
	g.poller.Remove(l.fd)
	delete(g.conns, l.fd)
	delete(g.memory.holders, l)
	g.StopTimer(&l.retry)
	g.StopTimer(&l.probing.look)
	g.StopTimer(&l.probing.answer)
	g.spin.forget(l)
	g.out.setLarge(l, false)
	if l.watchingRoom && l.peeker == nil {
		g.out.blocked--
	}
	l.closed, l.out, l.stash, l.held = true, nil, nil, nil
}

// Abort closes l with a reset, unless it is closed.
func (g *Group) Abort(l *Conn) {
	if !l.closed {
		g.memory.close(l, nil)
	}
}

// Break ends a connection that has failed, and lets its owner decide what follows.
func (g *Group) Break(l *Conn, why error) {
	if !l.closed {
		g.Abort(l)
		l.Broken(why)
	}
}

// HangUp closes l in good order, once the rest of its batch and then what last adds have left.
func (g *Group) HangUp(l *Conn, last func(*link.Output)) {
	var rest []byte
	final := g.Collect(last)
	if l.Looped || l.out != nil && !mem.Guard(func() { rest = slices.Concat(l.out.Parts()...) }) {
		g.Abort(l)
		return
	}
	g.memory.close(l, func() { g.engine.linger(l, rest, final) })
}

// Collect returns the bytes that fill adds to a batch.
func (g *Group) Collect(fill func(*link.Output)) []byte {
	out := g.work().output(batchSize)
	defer g.workspace.recycle(out)
	fill(out)
	return slices.Concat(out.Parts()...)
}

// Linger is HangUp for a connection that was never attached.
func (g *Group) Linger(l *Conn, last func(*link.Output)) { g.engine.linger(l, nil, g.Collect(last)) }

// linger closes a link in the background, after rest and then last, which is plain text.
func (e *Engine) linger(l *Conn, rest, last []byte) {
	if l.TLS == nil {
		rest = append(rest, last...)
	} else {
		rest, _ = l.TLS.Seal(rest, [][]byte{last}) // a stream that has failed has nothing more to say
	}
	delivered := l.Link.Close(rest, LingerTime)
	e.closing.Add(1)
	go func() {
		<-delivered
		e.closing.Add(-1)
	}()
}
