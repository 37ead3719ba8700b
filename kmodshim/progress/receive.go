package progress

import (
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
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

// receiver moves a group's input.
type receiver struct {
	g       *Group
	passes  uint
	crowded int     // passes left in which to ask the poller each time
	backlog bool    // the last pass left input unread
	stalled []*Conn // links with a stash
}

// read is one of several that are made together.
type read struct {
	link            *Conn
	direct, size, n int
	errno           unix.Errno
	full            bool
}

// Sync reads what has arrived, and sends all that waits.
func (g *Group) Sync() {
	g.Clock()
	if g.poller != nil {
		g.in.pass(nil, true)
	}
	g.Flush(link.LazyAck)
}

// pass runs the timers, reads what has arrived, and lists the output that is due. It stops early
// once c, if not nil, has a completion: reading ahead of a program only finds it
// out of receives. It reports whether there was anything to do.
func (r *receiver) pass(c *CQ, askPoller bool) (worked bool) {
	g, spin := r.g, &r.g.spin
	if g.now >= g.timers.next {
		worked = g.timers.run()
	}
	if len(r.stalled) > 0 {
		worked = r.unstall() || worked
	}
	if spin.polled != spin.hot || g.out.blocked > 0 || len(r.stalled) > 0 || spin.polled != nil && (spin.streak < busyPollAfter || spin.polled.pinned) {
		spin.review()
	}
	r.passes++
	guess := !askPoller && g.out.blocked+r.crowded == 0
	if len(spin.recent) > 0 {
		worked = spin.scan(c) || worked
		if guess && spin.on && (len(spin.recent) == len(g.conns) || spin.hot == nil && r.passes%askEvery != 0) {
			return worked
		}
	}
	if l := spin.hot; guess && l != nil && (r.passes%askEvery != 0 || len(g.conns) == 1) && !l.pinned {
		return r.read(c, l) || worked // the last busy socket is tried unasked
	}
	k := g.work()
	ready, heard := r.ask(k)
	worked = r.readRounds(c, ready) || heard || worked
	for _, l := range k.rung {
		spin.listen(l)
	}
	clear(k.rung)
	k.rung = k.rung[:0]
	return worked
}

// read reads one link, by a plain call unless large payloads are arriving. It reports whether any bytes came.
func (r *receiver) read(c *CQ, l *Conn) bool {
	k := r.g.work()
	if l.stash != nil || l.placer != nil && l.placer.Bulk() {
		k.ready = append(k.ready[:0], l)
		return r.readRounds(c, k.ready)
	}
	var n int
	var errno unix.Errno
	buffer := k.first[:]
	if l.receiver == nil {
		n, errno = sockio.Receive(l.fd, buffer)
	} else {
		n, errno = l.receiver.Receive(buffer)
	}
	r.backlog = n == len(buffer)
	if n > 0 {
		r.arrived(l, 0, buffer[:n])
	} else if errno != unix.EAGAIN {
		r.received(l, errno, 0, nil)
	}
	return n > 0
}

// ask returns the links that the poller finds readable, and whether it had anything to say.
func (r *receiver) ask(k *workspace) (ready []*Conn, heard bool) {
	g := r.g
	if len(g.conns) == 0 {
		return nil, false
	}
	ready, r.crowded = k.ready[:0], max(0, r.crowded-1)
	for _, event := range g.poller.Ready(k.events[:]) {
		if l := g.conns[event.FD()]; l != nil {
			heard = true
			if r.hear(l, &event) {
				ready = append(ready, l)
			}
		}
	}
	if g.spin.polled != nil {
		ready = append(ready, g.spin.polled)
	}
	k.ready = ready
	return ready, heard
}

// hear acts on the poller's word about l, and reports whether l may have input.
func (r *receiver) hear(l *Conn, event *sockio.Event) bool {
	g, input := r.g, event.Has(sockio.Readable|sockio.Trouble)
	if l.peeker != nil {
		if input {
			l.peeker.Answer()
		}
		if l.blocked && l.peeker.Room() {
			g.out.unblock(l)
		}
		g.workspace.rung = append(g.workspace.rung, l)
		return true
	}
	if event.Has(sockio.Trouble) {
		g.memory.reap(l)
		l.hungUp = l.tied != nil && event.Has(unix.EPOLLHUP)
	}
	if event.Has(sockio.Writable) {
		g.out.unblock(l)
	}
	if input && g.spin.hot != nil && g.spin.hot != l {
		r.crowded = crowdedFor
	}
	return input
}

// readRounds reads the links, and again those that filled their reads. It reports whether any bytes came.
func (r *receiver) readRounds(c *CQ, ready []*Conn) (worked bool) {
	k := r.g.work()
	for round := 0; len(ready) > 0 && round < maxRounds && (round == 0 || c == nil || c.queue.Len() == 0); round++ {
		again := ready[:0]
		for start := 0; start < len(ready); start += sockio.BatchSize {
			links := ready[start:min(len(ready), start+sockio.BatchSize)]
			worked = r.readLinks(links) > 0 || worked
			for i := range links {
				if k.reads[i].full {
					again = append(again, k.reads[i].link)
				}
			}
		}
		ready = again
	}
	r.backlog = len(ready) > 0
	return worked
}

// readLinks reads each of a few links once, and returns how many bytes came.
func (r *receiver) readLinks(links []*Conn) (total int) {
	k := r.g.work()
	reads := k.reads[:len(links)]
	for i, l := range links {
		one := &reads[i]
		*one = read{}
		if l.closed || l.stash != nil {
			continue
		}
		one.link = l
		if parts := k.plan(one, k.buffer(i)); l.receiver == nil {
			k.batch.Receive(l.fd, parts)
		} else {
			one.n, one.errno = l.receiver.Scatter(parts)
		}
	}
	r.g.run()
	for i, op := 0, 0; i < len(reads); i++ {
		if one := &reads[i]; one.link != nil && one.link.receiver == nil {
			one.n, one.errno = k.batch.Result(op)
			op++
		}
	}
	for i := range reads {
		if one := &reads[i]; one.link != nil && !one.link.closed {
			placed := min(one.n, one.direct)
			total, one.full = total+one.n, one.n == one.size
			r.received(one.link, one.errno, placed, k.buffer(i)[:one.n-placed])
		}
	}
	return total
}

// plan returns where a read goes: straight into a region, or into buffer.
func (k *workspace) plan(r *read, buffer []byte) [][]byte {
	parts, little := k.parts[:0], false
	if r.link.placer != nil {
		parts, little = r.link.placer.Target(parts)
	}
	for _, p := range parts {
		r.direct += len(p)
	}
	if little {
		buffer = buffer[:spillSize]
	}
	r.size, k.parts = r.direct+len(buffer), append(parts, buffer)
	return k.parts
}

// received acts on the outcome of a read.
func (r *receiver) received(l *Conn, errno unix.Errno, placed int, p []byte) {
	switch {
	case placed+len(p) > 0:
		r.arrived(l, placed, p)
	case errno == unix.EAGAIN, errno == unix.EINTR:
	case errno == unix.EFAULT && l.QP.Machine.Faulted(): // the bytes are still in the socket
	case errno != 0:
		r.g.Break(l, errno)
	default:
		r.g.Break(l, io.EOF)
	}
}

// arrived hands a read to l's protocol: placed bytes are already where they belong.
func (r *receiver) arrived(l *Conn, placed int, p []byte) {
	g, responder := r.g, &l.QP.Machine.Responder
	before := responder.Count()
	g.spin.heardFrom(l)
	if placed > 0 {
		l.placer.Placed(placed)
	}
	if l.TLS != nil {
		l.TLS.Feed(p)
		r.open(l)
	} else {
		r.consume(l, p)
	}
	if l.tied != nil {
		r.releaseTied(l)
	}
	g.untimed += callCost + placed + len(p)
	g.lease.Worked(g.roughClock(), responder.Count() != before)
	if l.Loss != nil && l.Loss.Heard(g.now) && l.awaits() {
		l.startLooking(g)
	}
	if !l.blocked && !l.closed {
		g.out.list(l, l.Protocol.Urgency())
	}
}

// open decrypts all that l's TLS stream has been fed.
func (r *receiver) open(l *Conn) {
	k := r.g.work()
	if k.plain == nil {
		k.plain = make([]byte, readSize)
	}
	for !l.closed {
		n, err := l.TLS.Open(k.plain)
		if err != nil {
			r.g.Break(l, err)
		}
		if n == 0 {
			return
		}
		r.consume(l, k.plain[:n])
	}
}

func (r *receiver) consume(l *Conn, p []byte) {
	if l.stash != nil {
		l.stash = append(l.stash, p...)
	} else if n, err := l.Protocol.Receive(p); err != nil {
		r.g.Break(l, err)
	} else if n < len(p) {
		r.stall(l, p[n:])
	}
}

// stall keeps input that l's protocol has not taken, and reads no more meanwhile.
func (r *receiver) stall(l *Conn, p []byte) {
	l.stash, l.stashAt = slices.Clone(p), r.g.Clock()
	r.g.rewatch(l)
	if !l.stalled {
		l.stalled, r.stalled = true, append(r.stalled, l)
	}
	r.g.lease.wantTick()
}

// unstall offers stashed input again, and reports whether any was taken.
func (r *receiver) unstall() (worked bool) {
	for _, l := range r.stalled {
		if l.stash != nil && r.g.now-l.stashAt > maxStall {
			l.QP.Machine.Responder.StopWaiting()
		}
		if l.stash != nil && l.hungUp && r.g.now-l.stashAt > maxStall && !r.drain(l) {
			r.g.Break(l, unix.ECONNRESET) // it waits for what may never come
		}
		if l.stash != nil && r.offer(l) {
			worked = true
			if l.tied != nil {
				r.releaseTied(l)
			}
		}
	}
	r.stalled = slices.DeleteFunc(r.stalled, func(l *Conn) bool {
		l.stalled = l.stash != nil
		return !l.stalled
	})
	return worked
}

// offer is that for one link.
func (r *receiver) offer(l *Conn) bool {
	g := r.g
	n, err := l.Protocol.Receive(l.stash)
	l.stash = l.stash[n:]
	if n > 0 {
		l.stashAt = g.now
		g.Note(l)
	}
	if err != nil {
		g.Break(l, err)
	} else if len(l.stash) == 0 {
		l.stash = nil
		g.rewatch(l)
	}
	return n > 0
}
