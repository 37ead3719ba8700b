package session_test

import (
	"io"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/session"
)

// network is virtual time, and TCP between two hosts.
type network struct {
	random *rand.Rand
	now    session.Instant
	events []event // the next is last

	latency time.Duration   // one way, at most
	healsAt session.Instant // nothing passes until then
}

type event struct {
	at  session.Instant
	run func()
}

func (w *network) after(d time.Duration, f func()) {
	at := w.now + d
	i, _ := slices.BinarySearchFunc(w.events, at, func(e event, at session.Instant) int { return int(at - e.at) })
	w.events = slices.Insert(w.events, i, event{at, f})
}

// runUntil lets up to d pass, and reports whether done came to hold.
func (w *network) runUntil(d time.Duration, done func() bool) bool {
	for end := w.now + d; !done(); {
		last := len(w.events) - 1
		if last < 0 || w.events[last].at > end {
			w.now = end
			return false
		}
		e := w.events[last]
		w.events, w.now = w.events[:last], e.at
		e.run()
	}
	return true
}

func (w *network) run(d time.Duration) { w.runUntil(d, func() bool { return false }) }

func (w *network) upTo(d time.Duration) time.Duration {
	return 1 + time.Duration(w.random.Int64N(int64(d)))
}

func (w *network) delay() time.Duration { return w.upTo(w.latency) }

func (w *network) partitioned() bool { return w.now < w.healsAt }

// socket is one end of a connection, as its kernel has it.
type socket struct {
	*network
	peer     *socket
	readable func() // the process has something to read, or an error

	in, out []byte // to be read, and to be acknowledged
	err     error  // follows in
	closing bool   // it closes once out has gone
	closed  bool

	sending         bool
	heard           session.Instant
	backoff, probes uint32
	keepalives      int  // odd while they are on; it tells one run of them from the next
	blind           bool // the kernel will not send them
}

func (w *network) socketPair(blind bool) (a, b *socket) {
	a = &socket{network: w, heard: w.now, blind: blind, readable: func() {}}
	b = new(*a)
	a.peer, b.peer = b, a
	return a, b
}

func (s *socket) write(p []byte) {
	s.out = append(s.out, p...)
	if !s.sending {
		s.sending = true
		s.after(s.delay(), s.transmit)
	}
}

// exchange reports whether a segment reaches the other end and is acknowledged.
func (s *socket) exchange() bool {
	switch {
	case s.partitioned():
		return false
	case s.peer.closed:
		s.fail(syscall.ECONNRESET)
		return false
	}
	s.heard, s.peer.heard, s.backoff, s.probes, s.peer.probes = s.now, s.now, 0, 0, 0
	return true
}

// transmit delivers what has been written, up to any byte.
func (s *socket) transmit() {
	switch {
	case s.closed:
	case !s.exchange():
		s.after(200*time.Millisecond<<min(s.backoff, 9), s.transmit)
		s.backoff++
	case len(s.out) == 0:
		s.sending = false
		if s.closing {
			s.closed, s.peer.err = true, io.EOF
			s.peer.readable()
		}
	default:
		n := min(len(s.out), 1+s.random.IntN(2*len(s.out)))
		s.peer.in, s.out = append(s.peer.in, s.out[:n]...), s.out[n:]
		s.sending = len(s.out) > 0 || s.closing
		if s.sending {
			s.after(s.delay(), s.transmit)
		}
		s.peer.readable()
	}
}

// fail ends the connection at this end, and tells only this end's process.
func (s *socket) fail(err error) {
	if !s.closed {
		s.closed, s.err = true, err
		s.readable()
	}
}

// abort closes with a reset, which a partition loses.
func (s *socket) abort() {
	wasOpen := !s.closed
	s.closed, s.readable = true, func() {}
	s.after(s.delay(), func() {
		if wasOpen && !s.partitioned() {
			s.peer.fail(syscall.ECONNRESET)
		}
	})
}

// hangUp closes in good order, after last.
func (s *socket) hangUp(last []byte) {
	s.closing, s.readable = true, func() {}
	s.write(last)
}

func (s *socket) keepalive(on bool) bool {
	if s.blind || on == (s.keepalives%2 == 1) {
		return on && !s.blind
	}
	s.keepalives++
	run := s.keepalives
	var probe func()
	probe = func() {
		if on && run == s.keepalives && !s.closed {
			if len(s.out) == 0 && !s.exchange() {
				s.probes++
			}
			s.after(session.ProbeEvery, probe)
		}
	}
	s.after(session.ProbeEvery, probe)
	return on
}

func (s *socket) health() session.Health {
	return session.Health{Known: true, SinceHeard: s.now - s.heard, Unacked: uint32(min(len(s.out), 1)), Probes: s.probes, Backoff: s.backoff}
}
