package progress

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// batchSize is how much one send offers the kernel: by default, all that a socket can hold. To stay
	// in the cache, a batch is small if it is sealed, or if more than a few links have plenty to send.
	// What is unsent must be copied if its memory is deregistered, so only a few large ones wait in all groups together.
	batchSize, smallBatchSize, fewLinks = 4 << 20, 256 << 10, 4

	// Below pinFrom, pinning pages costs more than copying them.
	pinFrom = 128 << 10
	maxHeld = 64

	// A link that cannot say when it has room is tried after waits that double.
	firstBackoff, lastBackoff = 25 * time.Microsecond, 50 * time.Millisecond
)

var errUnmapped = errors.New("registered memory was unmapped or protected while it was being sent")

// sender moves a group's output.
type sender struct {
	g        *Group
	due      [link.Frames + 1]duties // links with output, by urgency
	deferred []*QP                   // their posts ring no doorbell, and wait for the next flush
	blocked  int                     // descriptors that are watched for room
}

// duties is a stack of links, through their Conn.below.
type duties struct {
	top   *Conn
	since pace.Instant
}

func (d *duties) pop(u link.Urgency) *Conn {
	l := d.top
	d.top, l.below[u], l.listed[u] = l.below[u], nil, false
	return l
}

// Note puts l, which may be nil, on the list that its output calls for, and so the links that are tied to it.
func (g *Group) Note(l *Conn) {
	if l != nil && l.tied != nil {
		for _, one := range *l.tied {
			g.out.note(one)
		}
	} else if l != nil {
		g.out.note(l)
	}
}

func (s *sender) note(l *Conn) {
	if !l.blocked && !l.closed && !l.listed[link.Frames] {
		s.list(l, l.Protocol.Urgency())
	}
}

// Flush sends one batch on each link whose output is at least that urgent.
func (g *Group) Flush(least link.Urgency) {
	s := &g.out
	if len(s.deferred) > 0 {
		s.takeDeferred()
	}
	for u := link.Frames; u >= least; u-- {
		for d := &s.due[u]; d.top != nil; {
			if d.top.below[u] == nil || d.top.sender != nil {
				s.sendAlone(d.pop(u))
			} else {
				s.sendTogether(d, u)
			}
		}
	}
}

// takeDeferred starts on the requests that were posted with no doorbell.
func (s *sender) takeDeferred() {
	for i, q := range s.deferred {
		q.deferred, s.deferred[i] = false, nil
		q.take(s.g)
	}
	s.deferred = s.deferred[:0]
}

func (s *sender) list(l *Conn, u link.Urgency) {
	if u == link.Nothing || l.listed[u] {
		return
	}
	d := &s.due[u]
	if d.top == nil {
		d.since = s.g.now
	}
	l.listed[u], l.below[u], d.top = true, d.top, l
}

// has reports whether some link is listed with just that urgency.
func (s *sender) has(u link.Urgency) bool { return s.due[u].top != nil }

// owes is has, after forgetting the links whose acknowledgements have found a ride.
func (s *sender) owes(u link.Urgency) bool {
	for d := &s.due[u]; d.top != nil; d.pop(u) {
		if l := d.top; !l.closed && !l.blocked && l.Protocol.Urgency() >= u {
			return true
		}
	}
	return false
}

// sendTogether sends a batch on each of a few links of a list, in one call.
func (s *sender) sendTogether(d *duties, u link.Urgency) {
	var sending [sockio.BatchSize]*Conn
	n := 0
	for d.top != nil && n < len(sending) {
		if l := d.pop(u); !l.blocked && s.prepare(l) {
			sending[n] = l
			n++
		}
	}
	s.send(slices.DeleteFunc(sending[:n], (*Conn).Closed)) // one that breaks may close those that are tied to it
}

// sendAlone sends a batch on one link. The usual one is a single piece, which leaves whole.
func (s *sender) sendAlone(l *Conn) {
	if l.out != nil || l.TLS != nil || l.tied != nil || l.closed || l.watchingRoom || s.blocked > 0 {
		if !l.blocked && s.prepare(l) {
			s.send([]*Conn{l})
		}
		return
	}
	k := s.g.work()
	out := k.next()
	limit := s.limit(l)
	out.SetLimit(limit)
	l.Protocol.Fill(out)
	if out.Borrowed() > 0 || out.Full() {
		l.out = k.output(limit)
		s.send([]*Conn{l})
		return
	} else if len(out.Buf) == 0 {
		return
	}
	var n int
	var errno unix.Errno
	if l.sender == nil {
		n, errno = sockio.Send(l.fd, out.Buf)
	} else {
		n, errno = l.sender.Send(out.Buf)
	}
	if n == len(out.Buf) {
		s.g.untimed += callCost + n
		out.Clear()
		l.Protocol.Sent()
		if l.awaits() && l.Loss.Sent(s.g.now) {
			l.startLooking(s.g)
		}
		s.rode(l)
		return
	}
	l.out = k.output(limit)
	if errno = s.sent(l, n, errno, false); errno != 0 {
		s.failed(l, errno)
	}
}

// rode forgets l's acknowledgements, which have left with its frames, if that is cheap. Otherwise owes does.
func (s *sender) rode(l *Conn) {
	if d := &s.due[link.WantedAck]; d.top == l {
		d.pop(link.WantedAck)
	}
	if d := &s.due[link.LazyAck]; d.top == l {
		d.pop(link.LazyAck)
	}
}

// send offers some links the batches that they have ready.
func (s *sender) send(links []*Conn) {
	var pin [sockio.BatchSize]bool
	var counts [sockio.BatchSize]int
	var errnos [sockio.BatchSize]unix.Errno
	batch := s.g.work().batch
	for i, l := range links {
		if l.sender != nil {
			counts[i], errnos[i] = l.sender.Gather(l.out.Parts())
			continue
		}
		pin[i] = l.pinner != nil && l.out.Borrowed() >= pinFrom && len(l.held) < maxHeld && !l.recalled && l.pinner.MayPin()
		batch.Send(l.fd, l.out.Parts(), pin[i])
	}
	s.g.run()
	op := 0
	for i, l := range links {
		if l.sender == nil {
			counts[i], errnos[i] = batch.Result(op)
			op++
		}
		errnos[i] = s.sent(l, counts[i], errnos[i], pin[i])
	}
	for i, l := range links {
		if errnos[i] != 0 {
			s.failed(l, errnos[i])
		}
	}
	s.owes(link.WantedAck)
	s.owes(link.LazyAck)
}

// limit returns the size of l's next batch. A link.Peeker's ring holds no more than a small one.
func (s *sender) limit(l *Conn) int {
	if l.peeker != nil || l.TLS != nil || s.blocked > fewLinks || s.g.engine.largeBatches.Load() > fewLinks {
		return smallBatchSize
	}
	return batchSize
}

// setLarge says whether l has a large batch that waits for room.
func (s *sender) setLarge(l *Conn, large bool) {
	switch {
	case large == l.large:
	case large:
		s.g.engine.largeBatches.Add(1)
	default:
		s.g.engine.largeBatches.Add(-1)
	}
	l.large = large
}

// prepare gives l a batch, and reports whether there is anything to send.
func (s *sender) prepare(l *Conn) bool {
	if l.closed || l.out != nil {
		return !l.closed
	}
	out := s.g.work().output(s.limit(l))
	l.Protocol.Fill(out)
	if l.tied != nil {
		s.noteTied(l, len(out.Parts()) > 0)
	}
	if len(out.Parts()) == 0 {
		s.g.workspace.recycle(out)
		s.awaitRoom(l, false)
		return false
	}
	l.out = out
	s.seal(l)
	return !l.closed
}

// seal encrypts l's batch, if l has a key.
func (s *sender) seal(l *Conn) {
	if l.TLS == nil {
		return
	}
	k := s.g.work()
	var cipher []byte
	var err error
	if !mem.Guard(func() { cipher, err = l.TLS.Seal(k.cipher[:0], l.out.Parts()) }) {
		s.sourceGone(l)
		return
	}
	k.cipher = l.out.Replace(cipher)
	if err != nil {
		s.g.Break(l, err)
	}
}

// sent accounts for a send, and returns the errno if it broke the connection.
func (s *sender) sent(l *Conn, n int, errno unix.Errno, pin bool) unix.Errno {
	g := s.g
	g.untimed += callCost + n
	switch {
	case errno == unix.EAGAIN, errno == unix.EINTR:
	case pin && errno != 0:
		l.pinner.Pinned(false)
	case pin:
		l.pinner.Pinned(true)
		l.pinned = true
		l.QP.ZeroCopySends++
	case errno == unix.ENOBUFS:
		s.backOff(l)
		return 0
	case errno != 0:
		return errno
	}
	l.backoff = 0
	whole := l.out.Advance(n)
	s.setLarge(l, !whole && l.out.Borrowed() > 2*smallBatchSize) // a small batch may end with a whole frame too many
	if l.pinned || !whole {
		g.memory.hold(l)
	}
	if !whole {
		s.awaitRoom(l, true)
		return 0
	}
	if l.pinned {
		l.held = append(l.held, l.out)
	} else {
		g.workspace.recycle(l.out)
	}
	l.out = nil
	l.Protocol.Sent()
	if l.awaits() && !l.probing.sending && l.Loss.Sent(g.now) {
		l.startLooking(g)
	}
	// More than a batch goes on from the poller, so that no call runs for long.
	s.awaitRoom(l, l.Protocol.Urgency() == link.Frames)
	g.Note(l)
	return 0
}

// awaitRoom has the poller say when l has room, or stops that.
func (s *sender) awaitRoom(l *Conn, on bool) {
	changed := l.watchingRoom != on
	l.blocked, l.watchingRoom = on, on
	switch {
	case l.peeker != nil && on:
		s.g.rewatch(l)
	case l.peeker != nil, !changed:
	case on:
		s.blocked++
		s.g.rewatch(l)
	default:
		s.blocked--
		s.g.rewatch(l)
	}
}

// backOff has l tried again after a while.
func (s *sender) backOff(l *Conn) {
	s.awaitRoom(l, false)
	s.g.memory.hold(l)
	l.blocked, l.backoff = true, min(max(2*l.backoff, firstBackoff), lastBackoff)
	l.retry.Func = func(g *Group) { g.out.unblock(l) }
	s.g.SetTimer(&l.retry, s.g.Clock()+l.backoff)
}

// unblock says that l may have room.
func (s *sender) unblock(l *Conn) {
	l.blocked = false
	s.list(l, link.Frames)
}

// failed first reads what the peer said before it went: that may complete requests.
func (s *sender) failed(l *Conn, errno unix.Errno) {
	if errno == unix.EFAULT {
		s.sourceGone(l)
	}
	for !l.closed && errno != unix.EPROTO && s.g.in.drain(l) {
	}
	s.g.Break(l, errno)
}

// sourceGone drops a connection whose batch cannot be finished, since part of a frame
// may have left. The session resumes, and the QP then finds the request that is to blame.
func (s *sender) sourceGone(l *Conn) {
	l.QP.Machine.Faulted()
	if l.QP.Machine.Type() != verbs.RC {
		s.g.engine.log.Warnf("%v: messages were lost: %v", l.QP.owner, errUnmapped)
	}
	s.g.Break(l, errUnmapped)
}
