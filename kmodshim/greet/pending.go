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
	// A full set throws out its oldest connection once that has had its grace.
	// A small set has a short grace, so that a backlog of silent connections
	// with an honest one behind them still drains in seconds.
	maxGrace, minGrace = time.Second, 200 * time.Millisecond

	retryPause = 5 * time.Millisecond
)

// processPending is shared by all listeners, as descriptors and memory are.
var processPending = sync.OnceValue(func() *pendingSet {
	return newPendingSet(min(max(fds.Limit()/descriptorShare, 1), maxUngreeted))
})

// pendingSet holds the connections that have not greeted yet. Turning newcomers away
// when it is full would let a stranger lock everyone out, so it makes room instead.
type pendingSet struct {
	size  int
	grace time.Duration

	mu    sync.Mutex
	conns list.List // of *pendingConn, oldest first
}

type pendingConn struct {
	conn     *Conn
	listener *Listener
	since    time.Time
	place    *list.Element // nil once it has left; guarded by pendingSet.mu
}

func newPendingSet(size int) *pendingSet {
	return &pendingSet{size: size, grace: max(maxGrace*time.Duration(size)/maxUngreeted, minGrace)}
}

// enter returns nil if the set is full.
func (b *pendingSet) enter(l *Listener, c *Conn) *pendingConn {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.conns.Len() >= b.size {
		return nil
	}
	s := &pendingConn{conn: c, listener: l, since: time.Now()}
	s.place = b.conns.PushBack(s)
	return s
}

// leave reports whether s was still in the set. Whoever gets true owns the connection.
func (b *pendingSet) leave(s *pendingConn) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s.place == nil {
		return false
	}
	b.conns.Remove(s.place)
	s.place = nil
	return true
}

// evictOverdue ends the oldest connection if its grace is over.
func (b *pendingSet) evictOverdue() bool {
	b.mu.Lock()
	oldest := b.conns.Front()
	b.mu.Unlock()
	if oldest == nil {
		return false
	}
	s := oldest.Value.(*pendingConn)
	if time.Since(s.since) < b.grace {
		return false
	}
	if b.leave(s) {
		s.conn.Abort()
		s.listener.host.Log.Warnf("too many connections have not greeted; dropped one from %s", s.conn.peer.Addr())
	}
	return true
}

// abortAll ends the connections of one listener.
func (b *pendingSet) abortAll(l *Listener) {
	var conns []*pendingConn
	b.mu.Lock()
	for e := b.conns.Front(); e != nil; e = e.Next() {
		if s := e.Value.(*pendingConn); s.listener == l {
			conns = append(conns, s)
		}
	}
	b.mu.Unlock()
	for _, s := range conns {
		if b.leave(s) {
			s.conn.Abort()
		}
	}
}
