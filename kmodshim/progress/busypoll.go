package progress

import (
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// This file has the links that are read unasked while a caller or the worker spins on the group.

const (
	// The kernel tells epoll of each packet before a reader may have it. So a socket that has
	// brought busyPollAfter reads in a row leaves the poller.
	busyPollAfter = 64
	// maxRecent bounds the links in shared memory that every pass looks at. The others ring.
	maxRecent = 64
)

// startSpinning says that passes will follow one another closely, until stopSpinning.
func (g *Group) startSpinning() {
	g.spinning = true
	for _, l := range g.recent {
		g.listen(l)
	}
}

// stopSpinning makes every link wake the poller again.
func (g *Group) stopSpinning() {
	if g.spinning {
		g.spinning, g.unfinished = false, true
		g.reviewBusyPoll()
		for _, l := range g.recent {
			g.listen(l)
		}
	}
}

// heardFrom notes that l has brought input.
func (g *Group) heardFrom(l *Conn) {
	switch l.heard = g.now; {
	case l == g.hot:
		g.streak = min(g.streak+1, busyPollAfter)
	case l.Local == nil:
		g.hot, g.streak = l, 1
	case !l.recent:
		g.remember(l)
	}
}

// Favour treats l as if it had brought much input, unless another link has brought some. The kernel
// also tells epoll of each frame that a packet socket has sent.
func (g *Group) Favour(l *Conn) {
	if !l.closed && (g.hot == nil || g.hot == l) {
		g.hot, g.streak = l, busyPollAfter
	}
}

// reviewBusyPoll takes the hot socket out of the poller, or puts one back. It must
// run before the poller is asked.
func (g *Group) reviewBusyPoll() {
	var want *Conn
	if l := g.hot; l != nil && g.streak == busyPollAfter && g.spinning && l.interest() == tcpbind.Readable && !l.zeroCopy.Busy() {
		want = l
	}
	switch was := g.polled; was {
	case want:
	case nil:
		g.polled = want
		g.poller.Remove(want.fd)
	default:
		g.polled, g.streak = nil, 0
		if err := g.poller.Add(was.fd, was.interest()); err != nil {
			g.Break(was, err)
		}
	}
}

// remember makes a link in shared memory one of the recent, if there is room or one has been quiet.
func (g *Group) remember(l *Conn) {
	const quiet = time.Millisecond
	if len(g.recent) < maxRecent {
		l.recent, g.recent = true, append(g.recent, l)
		return
	}
	g.hand = (g.hand + 1) % maxRecent
	if old := g.recent[g.hand]; l.heard-old.heard > quiet {
		old.recent, l.recent, g.recent[g.hand] = false, true, l
		g.listen(old)
	}
}

func (g *Group) forget(l *Conn) {
	if l.recent {
		l.recent, g.recent = false, slices.DeleteFunc(g.recent, func(other *Conn) bool { return other == l })
	}
}

// listen makes sure that a link in shared memory gets a pass when it has work.
func (g *Group) listen(l *Conn) {
	if l.closed {
		return
	}
	ready := false
	if l.recent && g.spinning {
		l.Local.Ignore()
	} else {
		ready = l.Local.Listen(l.stash == nil, l.watchingRoom)
	}
	if ready != l.roused {
		l.roused = ready
		g.poller.Change(l.fd, l.interest())
	}
}

// scan serves the recent links, and reports whether any had work.
func (g *Group) scan(c *CQ) (worked bool) {
	for i := 0; i < len(g.recent); i++ { // a link that breaks leaves the list
		l := g.recent[i]
		if l.blocked && l.Local.Room() {
			l.blocked, worked = false, true
			g.list(l, qp.Frames)
		}
		if l.Local.Pending() && l.stash == nil {
			worked = g.read(c, l) || worked
		}
	}
	return worked
}
