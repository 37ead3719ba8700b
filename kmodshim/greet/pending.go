package greet

import (
	"container/list"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

const (
	// maxUngreeted is how many connections may be between accept and greeting.
	maxUngreeted = 4096
	// Strangers get at most one in descriptorShare of the process's descriptors.
	descriptorShare = 4
	// A full lobby throws out its oldest connection once that has had its grace.
	// A small lobby has a short grace, so that a backlog of silent connections
	// with an honest one behind them still drains in seconds.
	maxGrace, minGrace = time.Second, 200 * time.Millisecond

	retryPause = 5 * time.Millisecond
)

// processLobby is shared by all listeners, as descriptors and memory are.
var processLobby = sync.OnceValue(func() *lobby {
	return newLobby(min(max(fds.Limit()/descriptorShare, 1), maxUngreeted))
})

// lobby holds the connections that have not greeted yet. Turning newcomers away
// when it is full would let a stranger lock everyone out, so it makes room instead.
type lobby struct {
	size  int
	grace time.Duration

	mu    sync.Mutex
	seats list.List // of *seat, oldest first
}

type seat struct {
	conn     *Conn
	listener *Listener
	since    time.Time
	place    *list.Element // nil once it has left; guarded by lobby.mu
}

func newLobby(size int) *lobby {
	return &lobby{size: size, grace: max(maxGrace*time.Duration(size)/maxUngreeted, minGrace)}
}

// enter returns nil if the lobby is full.
func (b *lobby) enter(l *Listener, c *Conn) *seat {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.seats.Len() >= b.size {
		return nil
	}
	s := &seat{conn: c, listener: l, since: time.Now()}
	s.place = b.seats.PushBack(s)
	return s
}

// leave reports whether s was still seated. Whoever gets true owns the connection.
func (b *lobby) leave(s *seat) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s.place == nil {
		return false
	}
	b.seats.Remove(s.place)
	s.place = nil
	return true
}

// evictOverdue ends the oldest connection if its grace is over.
func (b *lobby) evictOverdue() bool {
	b.mu.Lock()
	oldest := b.seats.Front()
	b.mu.Unlock()
	if oldest == nil {
		return false
	}
	s := oldest.Value.(*seat)
	if time.Since(s.since) < b.grace {
		return false
	}
	if b.leave(s) {
		s.conn.Abort()
		s.listener.host.Log.Warnf("too many connections have not greeted; dropped one from %s", s.conn.peer.Addr())
	}
	return true
}

// dismiss ends the connections of one listener.
func (b *lobby) dismiss(l *Listener) {
	var seats []*seat
	b.mu.Lock()
	for e := b.seats.Front(); e != nil; e = e.Next() {
		if s := e.Value.(*seat); s.listener == l {
			seats = append(seats, s)
		}
	}
	b.mu.Unlock()
	for _, s := range seats {
		if b.leave(s) {
			s.conn.Abort()
		}
	}
}
