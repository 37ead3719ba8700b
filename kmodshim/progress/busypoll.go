package progress

import (
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/link/sockio"
)

const (
	// The kernel tells epoll of each packet before a reader may have it. So a socket that has
	// brought busyPollAfter reads in a row leaves the poller.
	busyPollAfter = 64
	// maxRecent bounds the link.Peekers that every pass looks at. The others ring.
	maxRecent = 64
	// Entering the engine takes as long as dozens of looks at a Peeker. So for a few polls after
	// input, while an answer is likely, each looks many times.
	dwellScans, dwellLooks = 16, 100
)

// spinner has the links that are read unasked while a caller or the worker spins on a group.
type spinner struct {
	g      *Group
	on     bool
	hot    *Conn   // the last socket to bring input
	streak int     // its reads in a row
	polled *Conn   // the socket that is not in the poller
	recent []*Conn // Peekers that have brought input
	scans  uint    // since any input
	hand   int     // the last of them that was offered to another
}

// start says that passes will follow one another closely, until stop.
func (s *spinner) start() {
	s.on = true
	for _, l := range s.recent {
		s.listen(l)
	}
}

// stop makes every link wake the poller again.
func (s *spinner) stop() {
	if s.on {
		s.on, s.g.unfinished = false, true
		s.g.timers.arm()
		s.review()
		for _, l := range s.recent {
			s.listen(l)
		}
	}
}

// heardFrom notes that l has brought input.
func (s *spinner) heardFrom(l *Conn) {
	l.heard, s.scans = s.g.now, 0
	switch {
	case l == s.hot:
		s.streak = min(s.streak+1, busyPollAfter)
	case l.peeker == nil:
		s.hot, s.streak = l, 1
	case !l.recent:
		s.remember(l)
	}
}

// Favour treats l as if it had brought much input, unless another link has brought some. The kernel
// also tells epoll of each frame that a packet socket has sent.
func (g *Group) Favour(l *Conn) {
	if s := &g.spin; !l.closed && (s.hot == nil || s.hot == l) {
		s.hot, s.streak = l, busyPollAfter
	}
}

// review takes the hot socket out of the poller, or puts one back. It must
// run before the poller is asked.
func (s *spinner) review() {
	var want *Conn
	if l := s.hot; l != nil && s.streak == busyPollAfter && s.on && l.interest() == sockio.Readable && !l.pinned {
		want = l
	}
	switch was := s.polled; was {
	case want:
	case nil:
		s.polled = want
		s.g.poller.Remove(want.fd)
	default:
		s.polled, s.streak = nil, 0
		if err := s.g.poller.Add(was.fd, was.interest()); err != nil {
			s.g.Break(was, err)
		}
	}
}

// remember makes a Peeker one of the recent, if there is room or one has been quiet.
func (s *spinner) remember(l *Conn) {
	const quiet = time.Millisecond
	if len(s.recent) < maxRecent {
		l.recent, s.recent = true, append(s.recent, l)
		return
	}
	s.hand = (s.hand + 1) % maxRecent
	if old := s.recent[s.hand]; l.heard-old.heard > quiet {
		old.recent, l.recent, s.recent[s.hand] = false, true, l
		s.listen(old)
	}
}

func (s *spinner) forget(l *Conn) {
	if s.hot == l {
		s.hot = nil
	}
	if s.polled == l {
		s.polled = nil
	}
	if l.recent {
		l.recent, s.recent = false, slices.DeleteFunc(s.recent, func(other *Conn) bool { return other == l })
	}
}

// listen makes sure that a Peeker gets a pass when it has work.
func (s *spinner) listen(l *Conn) {
	if l.closed {
		return
	}
	ready := false
	if l.recent && s.on {
		l.peeker.Ignore()
	} else {
		ready = l.peeker.Listen(l.stash == nil, l.watchingRoom)
	}
	if ready != l.unannounced {
		l.unannounced = ready
		s.g.poller.Change(l.fd, l.interest())
	}
}

// scan serves the recent links, and reports whether any had work.
func (s *spinner) scan(c *CQ) (worked bool) {
	// The first polls after input may be of other CQs, on the way to its completion.
	s.scans++
	if c != nil && len(s.recent) == 1 && s.scans > 2 && s.scans <= dwellScans {
		for i, p := 0, s.recent[0].peeker; i < dwellLooks && !p.Pending(); i++ {
		}
	}
	for i := 0; i < len(s.recent); i++ { // a link that breaks leaves the list
		l := s.recent[i]
		if l.blocked && l.peeker.Room() {
			worked = true
			s.g.out.unblock(l)
		}
		if l.peeker.Pending() && l.stash == nil {
			worked = s.g.in.read(c, l) || worked
		}
	}
	return worked
}
