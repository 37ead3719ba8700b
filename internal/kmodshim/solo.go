package kmodshim

import "github.com/tcpverbs/tcpverbs/internal/tcpbind"

// The kernel tells epoll of each packet before a reader may have it. So during a
// lease, a link that has brought soloAfter reads in a row leaves the poller, and
// every pass reads it unasked.
const soloAfter = 64

// heardFrom notes that l has brought input.
func (g *group) heardFrom(l *link) {
	if g.hot != l {
		g.hot, g.streak = l, 0
	}
	g.streak, l.heard = min(g.streak+1, soloAfter), g.now
}

// reviewSolo takes the hot link out of the poller, or puts a link back. It must
// run before the poller is asked, and when a lease ends.
func (g *group) reviewSolo() {
	var want *link
	if l := g.hot; l != nil && g.streak == soloAfter && g.rules.Leased() && l.interest() == tcpbind.Readable && !l.zeroCopy.Busy() {
		want = l
	}
	switch was := g.solo; was {
	case want:
	case nil:
		g.solo = want
		g.poller.Remove(want.fd)
	default:
		g.solo, g.streak = nil, 0
		if err := g.poller.Add(was.fd, was.interest()); err != nil {
			g.breakLink(was, err)
		}
	}
}
