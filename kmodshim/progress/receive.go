package progress

import (
	"errors"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

const (
	// spillSize is read beyond a directly placed payload: its tail and the next header.
	spillSize = 256
	// maxRounds bounds the reads of one socket in one pass.
	maxRounds = 8
	// The poller is asked on one pass in askEvery, or on each of the next
	// crowdedFor once it has named a socket other than the last busy one.
	askEvery, crowdedFor = 8, 64
	// maxStall bounds how long unreliable messages wait for a receive.
	maxStall = 20 * time.Millisecond
)

var (
	errUnmapped   = errors.New("registered memory was unmapped or protected while it was being sent")
	errHeldMemory = errors.New("the kernel held on to memory that is being deregistered")
)

// read is a receive that a batch has queued.
type read struct {
	link            *Conn
	direct, size, n int
	errno           unix.Errno
	full            bool
}

// pass reads what has arrived, and lists the output that is due. It stops early
// once c, if not nil, has a completion: reading ahead of a program only finds it
// out of receives. It reports whether there was anything to do.
func (g *Group) pass(c *CQ, askPoller bool) (worked bool) {
	if len(g.stalled) > 0 {
		worked = g.unstall()
	}
	if g.polled != g.hot || g.blocked > 0 || len(g.stalled) > 0 || g.polled != nil && (g.streak < busyPollAfter || g.polled.zeroCopy.Busy()) {
		g.reviewBusyPoll()
	}
	g.passes++
	if len(g.recent) > 0 {
		worked = g.scan(c) || worked
		if g.spinning && !askPoller && g.blocked+g.crowded == 0 && (len(g.recent) == len(g.conns) || g.hot == nil && g.passes%askEvery != 0) {
			return worked
		}
	}
	if l := g.hot; l != nil && !askPoller && g.blocked+g.crowded == 0 && (g.passes%askEvery != 0 || len(g.conns) == 1) && !l.zeroCopy.Busy() {
		return g.read(c, l) || worked // the last busy socket is tried unasked
	}
	k := g.work()
	ready, heard := g.ask(k)
	worked = g.readRounds(c, ready) || heard || worked
	for _, l := range k.rung {
		g.listen(l)
	}
	clear(k.rung)
	k.rung = k.rung[:0]
	return worked
}

// read reads one link, by a plain call unless large payloads are arriving. It reports whether any bytes came.
func (g *Group) read(c *CQ, l *Conn) bool {
	k := g.work()
	if l.QP.Machine.Bulk() || l.stash != nil {
		k.ready = append(k.ready[:0], l)
		return g.readRounds(c, k.ready)
	}
	var n int
	var errno unix.Errno
	buffer := k.first[:]
	if s, ok := l.Link.(tcpbind.Socket); ok {
		n, errno = s.Receive(buffer)
	} else {
		n, errno = l.Link.Receive(buffer)
	}
	if g.backlog = n == len(buffer); n > 0 {
		g.arrived(l, 0, buffer[:n])
	} else if errno != unix.EAGAIN {
		g.received(l, errno, 0, nil)
	}
	return n > 0
}

// ask returns the links that the poller finds readable, and whether it had anything to say.
func (g *Group) ask(k *workspace) (ready []*Conn, heard bool) {
	if len(g.conns) == 0 {
		return nil, false
	}
	ready, g.crowded = k.ready[:0], max(0, g.crowded-1)
	for _, event := range g.poller.Ready(k.events[:]) {
		if l := g.conns[event.FD()]; l != nil {
			heard = true
			ready = g.sort(l, &event, ready)
		}
	}
	if g.polled != nil {
		ready = append(ready, g.polled)
	}
	k.ready = ready
	return ready, heard
}

// readRounds reads the links, and again those that filled their reads. It reports whether any bytes came.
func (g *Group) readRounds(c *CQ, ready []*Conn) (worked bool) {
	k := g.work()
	for round := 0; len(ready) > 0 && round < maxRounds && (round == 0 || c == nil || c.queue.Len() == 0); round++ {
		again := ready[:0]
		for start := 0; start < len(ready); start += tcpbind.BatchSize {
			links := ready[start:min(len(ready), start+tcpbind.BatchSize)]
			worked = g.readLinks(links) > 0 || worked
			for i := range links {
				if r := &k.reads[i]; r.full {
					again = append(again, r.link)
				}
			}
		}
		ready = again
	}
	g.backlog = len(ready) > 0
	return worked
}

// sort acts on the poller's word about l, and adds l to ready if it has input.
func (g *Group) sort(l *Conn, event *tcpbind.Event, ready []*Conn) []*Conn {
	if l.Local != nil {
		if event.Has(tcpbind.Readable | tcpbind.Trouble) {
			l.Local.Answer()
		}
		if l.blocked && l.Local.Room() {
			l.blocked = false
			g.list(l, qp.Frames)
		}
		g.workspace.rung = append(g.workspace.rung, l)
		return append(ready, l)
	}
	if l.zeroCopy.Busy() && event.Has(tcpbind.Trouble) {
		g.reap(l)
	}
	if event.Has(tcpbind.Writable) {
		l.blocked = false
		g.list(l, qp.Frames)
	}
	if !event.Has(tcpbind.Readable | tcpbind.Trouble) {
		return ready
	}
	if g.hot != nil && g.hot != l {
		g.crowded = crowdedFor
	}
	return append(ready, l)
}

// readLinks reads each of a few links once, and returns how many bytes came.
func (g *Group) readLinks(links []*Conn) (total int) {
	k := g.work()
	for i, l := range links {
		r := &k.reads[i]
		if *r = (read{}); !l.closed && l.stash == nil {
			r.link = l
			k.batch.Receive(l.Link, k.plan(r, k.buffer(i)))
		}
	}
	g.run()
	for i, op := 0, 0; i < len(links); i++ {
		if r := &k.reads[i]; r.link != nil {
			r.n, r.errno = k.batch.Result(op)
			op++
		}
	}
	for i := range links {
		if r := &k.reads[i]; r.link != nil && !r.link.closed {
			placed := min(r.n, r.direct)
			total, r.full = total+r.n, r.n == r.size
			g.received(r.link, r.errno, placed, k.buffer(i)[:r.n-placed])
		}
	}
	return total
}

// received acts on the outcome of a read.
func (g *Group) received(l *Conn, errno unix.Errno, placed int, p []byte) {
	switch {
	case placed+len(p) > 0:
		g.arrived(l, placed, p)
	case errno == unix.EAGAIN, errno == unix.EINTR:
	case errno == unix.EFAULT && l.QP.Machine.Faulted(): // the bytes are still in the socket
	case errno != 0:
		g.Break(l, errno)
	default:
		g.Break(l, io.EOF)
	}
}

// plan returns where a read goes: straight into a region, or into buffer.
func (k *workspace) plan(r *read, buffer []byte) [][]byte {
	parts, bulk := k.parts[:0], false
	if r.link.TLS == nil {
		parts, bulk = r.link.Stream.Target(parts)
	}
	for _, p := range parts {
		r.direct += len(p)
	}
	if bulk {
		buffer = buffer[:spillSize]
	}
	r.size, k.parts = r.direct+len(buffer), append(parts, buffer)
	return k.parts
}

// arrived hands a read to l's stream: placed bytes are already where they belong.
func (g *Group) arrived(l *Conn, placed int, p []byte) {
	machine := l.QP.Machine
	before := machine.Delivered()
	g.heardFrom(l)
	if placed > 0 {
		l.Stream.Placed(placed)
	}
	if l.TLS != nil {
		l.TLS.Feed(p)
		g.open(l)
	} else if l.stash != nil {
		g.consume(l, p)
	} else if n, err := l.Stream.Receive(p); n < len(p) || err != nil {
		g.leftOver(l, p[n:], err)
	}
	g.untimed += callCost + placed + len(p)
	g.rules.Worked(g.roughClock(), machine.Delivered() != before)
	if !l.blocked && !l.closed {
		g.list(l, l.Stream.Urgency())
	}
}

// open decrypts all that l's TLS stream has been fed.
func (g *Group) open(l *Conn) {
	k := g.work()
	if k.plain == nil {
		k.plain = make([]byte, readSize)
	}
	for !l.closed {
		n, err := l.TLS.Open(k.plain)
		if err != nil {
			g.Break(l, err)
		}
		if n == 0 {
			return
		}
		g.consume(l, k.plain[:n])
	}
}

func (g *Group) consume(l *Conn, p []byte) {
	if l.stash != nil {
		l.stash = append(l.stash, p...)
		return
	}
	if n, err := l.Stream.Receive(p); n < len(p) || err != nil {
		g.leftOver(l, p[n:], err)
	}
}

// leftOver deals with input that l's stream has not taken.
func (g *Group) leftOver(l *Conn, p []byte, err error) {
	if err != nil {
		g.Break(l, err)
		return
	}
	l.stash, l.stashAt = slices.Clone(p), g.Clock()
	g.watch(l)
	g.stalled = append(g.stalled, l)
	g.wantTick()
}

// unstall offers stashed input again, and reports whether any was taken.
func (g *Group) unstall() (worked bool) {
	g.stalled = slices.DeleteFunc(g.stalled, func(l *Conn) bool {
		if l.closed {
			return true
		}
		if g.now-l.stashAt > maxStall {
			l.QP.Machine.StopWaiting()
		}
		n, err := l.Stream.Receive(l.stash)
		if n > 0 {
			worked, l.stashAt = true, g.now
		}
		if l.stash = l.stash[n:]; err != nil {
			g.Break(l, err)
		} else if len(l.stash) == 0 {
			l.stash = nil
			g.watch(l)
		}
		return l.stash == nil
	})
	return worked
}
