package kmodshim

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/pace"
)

// atOnce is how many connections a device has between SYN and answer at one port.
// Thousands would overflow its backlog, and wait out lost SYNs.
const atOnce = 64

// gate is what the dials to one port share: their turns, and what they have learnt
// of it. So one that waits for a turn, or for room in the backlog, is judged by
// those ahead of it. A gate lasts only while it has a dial.
type gate struct {
	to    netip.AddrPort
	turns chan struct{}
	dials int // guarded by gates.mu

	excused atomic.Int64 // when the port last showed life, or we lacked the means to ask
	missed  atomic.Int64 // when a connect last failed, with no excuse since it began
}

type gates struct {
	mu  sync.Mutex
	all map[netip.AddrPort]*gate
}

func (s *gates) enter(to netip.AddrPort) *gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.all[to]
	if t == nil {
		if t = (&gate{to: to, turns: make(chan struct{}, atOnce)}); s.all == nil {
			s.all = map[netip.AddrPort]*gate{}
		}
		s.all[to] = t
	}
	t.dials++
	return t
}

func (s *gates) leave(t *gate) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.dials--; t.dials == 0 {
		delete(s.all, t.to)
	}
}

func (t *gate) excuse(at pace.Instant) { t.excused.Store(int64(at)) }

func (t *gate) lastExcused() pace.Instant { return pace.Instant(t.excused.Load()) }

// miss notes a connect that had no answer.
func (t *gate) miss(began, at pace.Instant) {
	if t.lastExcused() < began {
		t.missed.Store(int64(at))
	}
}

// missedSince reports whether the port has been found out of reach after at.
func (t *gate) missedSince(at pace.Instant) bool { return pace.Instant(t.missed.Load()) > at }
