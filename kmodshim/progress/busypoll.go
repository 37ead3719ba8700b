package progress

import "github.com/tcpverbs/tcpverbs/tcpbind"

// The kernel tells epoll of each packet before a reader may have it. So during a
// lease, a link that has brought busyPollAfter reads in a row leaves the poller, and
// every pass reads it unasked.
const busyPollAfter = 64

// heardFrom notes that l has brought input.
func (g *Group) heardFrom(l *Conn) {
	if g.hot != l {
		g.hot, g.streak = l, 0
	}
	g.streak, l.heard = min(g.streak+1, busyPollAfter), g.now
}

// reviewBusyPoll takes the hot link out of the poller, or puts a link back. It must
// run before the poller is asked, and when a lease ends.
func (g *Group) reviewBusyPoll() {
	var want *Conn
	if l := g.hot; l != nil && g.streak == busyPollAfter && g.rules.Leased() && l.interest() == tcpbind.Readable && !l.zeroCopy.Busy() {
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
