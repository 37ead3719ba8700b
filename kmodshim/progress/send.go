package progress

import (
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// batchSize is how much one send offers the kernel: by default, all that a socket can hold. To stay
	// in the cache, a batch is small if it is sealed, or if more than a few links have plenty to send.
	batchSize, smallBatchSize, fewLinks = 4 << 20, 256 << 10, 4

	// The peer in shared memory waits between one batch and the next.
	localBatchSize = 8 << 20

	// Below zeroCopyFrom, pinning pages costs more than copying them.
	zeroCopyFrom = 128 << 10
	maxLent      = 64
)

// Note puts l on the list that its output calls for.
func (g *Group) Note(l *Conn) {
	if l != nil && !l.blocked && !l.closed && !l.listed[qp.Frames] {
		g.list(l, l.Stream.Urgency())
	}
}

func (g *Group) list(l *Conn, u qp.Urgency) {
	if u == qp.Nothing || l.listed[u] {
		return
	}
	d := &g.due[u]
	if d.top == nil {
		d.since = g.now
	}
	l.listed[u], l.below[u], d.top = true, d.top, l
}

// owes reports whether some link has output of just that urgency. It forgets
// those whose acknowledgements have found a ride.
func (g *Group) owes(u qp.Urgency) bool {
	for d := &g.due[u]; d.top != nil; d.pop(u) {
		if l := d.top; !l.closed && !l.blocked && l.Stream.Urgency() >= u {
			return true
		}
	}
	return false
}

func (d *duties) pop(u qp.Urgency) *Conn {
	l := d.top
	d.top, l.below[u], l.listed[u] = l.below[u], nil, false
	return l
}

// Flush sends one batch on each link whose output is at least that urgent.
func (g *Group) Flush(least qp.Urgency) {
	if len(g.deferred) > 0 {
		g.takeDeferred()
	}
	for u := qp.Frames; u >= least; u-- {
		for d := &g.due[u]; d.top != nil; {
			if d.top.below[u] == nil || d.top.Local != nil {
				g.sendAlone(d.pop(u))
			} else {
				g.sendTogether(d, u)
			}
		}
	}
}

// sendTogether sends a batch on each of a few links of a list, in one call.
func (g *Group) sendTogether(d *duties, u qp.Urgency) {
	var sending [tcpbind.BatchSize]*Conn
	n := 0
	for d.top != nil && n < len(sending) {
		if l := d.pop(u); !l.blocked && g.prepare(l) {
			sending[n] = l
			n++
		}
	}
	g.send(sending[:n])
}

// sendAlone sends a batch on one link. The usual one is a single piece, which leaves whole.
func (g *Group) sendAlone(l *Conn) {
	if l.out != nil || l.TLS != nil || l.closed || l.watchingRoom || g.blocked > 0 {
		if !l.blocked && g.prepare(l) {
			g.send([]*Conn{l})
		}
		return
	}
	k := g.work()
	out := k.next()
	out.SetLimit(batchSize)
	l.Stream.Fill(out)
	p := out.Flat()
	if out.Borrowed() > 0 || out.Full() {
		l.out = k.output(batchSize)
		g.send([]*Conn{l})
	} else if len(p) > 0 {
		n, errno := l.send(p)
		if g.untimed += callCost + n; n == len(p) {
			out.Clear()
			l.Stream.Sent()
			g.rode(l)
			return
		}
		l.out = k.output(batchSize)
		if errno = g.sent(l, n, errno, false); errno != 0 {
			g.sendFailed(l, errno)
		}
	}
}

// send spares a socket the call through the interface.
func (l *Conn) send(p []byte) (int, unix.Errno) {
	if s, ok := l.Link.(tcpbind.Socket); ok {
		return s.Send(p)
	}
	return l.Link.Send(p)
}

// rode forgets l's acknowledgements, which have left with its frames, if that is cheap. Otherwise owes does.
func (g *Group) rode(l *Conn) {
	if d := &g.due[qp.WantedAck]; d.top == l {
		d.pop(qp.WantedAck)
	}
	if d := &g.due[qp.LazyAck]; d.top == l {
		d.pop(qp.LazyAck)
	}
}

// send offers the kernel the batches that some links have ready.
func (g *Group) send(links []*Conn) {
	var lending [tcpbind.BatchSize]bool
	var failed [tcpbind.BatchSize]unix.Errno
	batch := g.work().batch
	for i, l := range links {
		lending[i] = l.out.Borrowed() >= zeroCopyFrom && len(l.lent) < maxLent && l.zeroCopy.Usable(l.fd)
		batch.Send(l.Link, l.out.Parts(), lending[i] || l.Local != nil && l.ZeroCopy && l.out.Borrowed() > 0)
	}
	g.run()
	for i, l := range links {
		count, errno := batch.Result(i)
		failed[i] = g.sent(l, count, errno, lending[i])
	}
	for i, l := range links {
		if failed[i] != 0 {
			g.sendFailed(l, failed[i])
		}
	}
	g.owes(qp.WantedAck)
	g.owes(qp.LazyAck)
}

// prepare gives l a batch, and reports whether there is anything to send.
func (g *Group) prepare(l *Conn) bool {
	if l.closed || l.out != nil {
		return !l.closed
	}
	limit := batchSize
	if l.Local != nil && l.ZeroCopy {
		limit = localBatchSize
	} else if l.TLS != nil || g.blocked > fewLinks {
		limit = smallBatchSize
	}
	out := g.work().output(limit)
	if l.Stream.Fill(out); len(out.Parts()) == 0 {
		g.workspace.recycle(out)
		g.setBlocked(l, false)
		return false
	}
	l.out = out
	g.seal(l)
	return !l.closed
}

// seal encrypts l's batch, if l has a key.
func (g *Group) seal(l *Conn) {
	if l.TLS == nil {
		return
	}
	k := g.work()
	var cipher []byte
	var err error
	if !mem.Guard(func() { cipher, err = l.TLS.Seal(k.cipher[:0], l.out.Parts()) }) {
		g.sourceGone(l)
		return
	}
	if k.cipher = l.out.Replace(cipher); err != nil {
		g.Break(l, err)
	}
}

// sent accounts for a send, and returns the errno if it broke the connection.
func (g *Group) sent(l *Conn, n int, errno unix.Errno, lent bool) unix.Errno {
	g.untimed += callCost + n
	switch {
	case errno == 0 && lent:
		l.zeroCopy.Sent++
		l.QP.ZeroCopySends++
		g.hold(l)
	case errno == 0, errno == unix.EAGAIN, errno == unix.EINTR:
	case lent: // past the memlock limit, or memory that cannot be pinned
		l.zeroCopy.Stop()
	default:
		return errno
	}
	if !l.out.Advance(n) {
		g.setBlocked(l, true)
		return 0
	}
	if l.zeroCopy.Busy() {
		l.lent = append(l.lent, l.out)
	} else {
		g.workspace.recycle(l.out)
	}
	l.out = nil
	l.Stream.Sent()
	// More than a batch goes on from the poller, so that no call runs for long.
	g.setBlocked(l, l.Stream.Urgency() == qp.Frames)
	g.Note(l)
	return 0
}

// sendFailed first reads what the peer said before it went: that may complete requests.
func (g *Group) sendFailed(l *Conn, errno unix.Errno) {
	if errno == unix.EFAULT {
		g.sourceGone(l)
	}
	for !l.closed && errno != unix.EPROTO && g.readLinks([]*Conn{l}) > 0 {
	}
	g.Break(l, errno)
}

// sourceGone drops a connection whose batch cannot be finished, since part of a frame
// may have left. The session resumes, and the QP then finds the request that is to blame.
func (g *Group) sourceGone(l *Conn) {
	if l.QP.Machine.Faulted(); l.QP.Machine.Type() != verbs.RC {
		g.engine.log.Warnf("%v: messages were lost: %v", l.QP.owner, errUnmapped)
	}
	g.Break(l, errUnmapped)
}

func (g *Group) setBlocked(l *Conn, blocked bool) {
	changed := l.watchingRoom != blocked
	if l.blocked, l.watchingRoom = blocked, blocked; changed && blocked {
		g.hold(l)
	}
	switch {
	case l.Local != nil && blocked:
		g.listen(l)
	case l.Local != nil, !changed:
	case blocked:
		g.blocked++
		g.poller.Change(l.fd, l.interest())
	default:
		g.blocked--
		g.poller.Change(l.fd, l.interest())
	}
}

// watch follows a change in whether l takes input.
func (g *Group) watch(l *Conn) {
	if l.Local != nil {
		g.listen(l)
	} else {
		g.poller.Change(l.fd, l.interest())
	}
}

// reap takes back the batches that the kernel has let go of.
func (g *Group) reap(l *Conn) {
	if l.zeroCopy.Reap(l.fd); l.zeroCopy.Busy() {
		return // notices may come out of order, so none is known to be free
	}
	for _, out := range l.lent {
		g.work().recycle(out)
	}
	l.lent = nil
}
