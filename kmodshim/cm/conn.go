package cm

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
)

// session drives a machine: it gives it a stream and a clock, and delivers its
// events. The manager's lock guards it.
type session struct {
	machine
	id *ID

	name, peerName uint64 // of the two sides, in greetings
	epoch          uint32 // of a passive session's latest stream

	stream *stream // nil between streams
	nudger *time.Timer

	timer   *time.Timer
	timed   phase  // the phase that timer limits
	onClose func() // lets go of the dialler or the acceptor

	ends     ends        // of a passive session
	key      sessionKey  // of a passive session, in its acceptor
	orphaned *time.Timer // limits a passive session's wait for a new stream
}

func newSession(id *ID, m machine, onClose func()) *session {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	return &session{machine: m, id: id, name: binary.BigEndian.Uint64(random[:]) | 1, timed: closed, onClose: onClose}
}

// sync carries out whatever the machine has decided since the last call.
// Messages are written as the lock is dropped, and so before the call that
// caused them returns: a program may exit straight after it.
func (s *session) sync() {
	s.queue()
	for _, e := range s.events {
		if e.Type == ConnectRequest {
			e.Listener = s.id.origin
		}
		if e.Type == ConnectResponse {
			s.id.passToken(s.ours.QPN, s.theirs.QPN)
		}
		if e.Type == Established && s.lookup() {
			e.Path = s.id.path()
		}
		if e.Cause != nil {
			e.Cause = fmt.Errorf("connection with %v: %w", s.id.remote, e.Cause)
		}
		s.id.raise(e)
	}
	s.events = nil
	if s.phase == timewait && s.id.stage == destroyed {
		s.abandon()
	}
	if s.timed != s.phase {
		s.timed = s.phase
		if s.limitPhase(); s.phase == established && s.id.m.host.Faults.Armed() {
			s.injectIntoConnection()
		}
	}
	if s.needsStream() {
		s.probe()
	} else if s.onClose != nil {
		s.hangUp()
		stop(s.nudger)
		stop(s.orphaned)
		s.onClose()
		s.onClose = nil
	}
}

func stop(t *time.Timer) {
	if t != nil {
		t.Stop()
	}
}

func (s *session) dialled() bool { return s.ours.Type == framing.CMRequest }

// queue gives the stream the messages that it has not had.
func (s *session) queue() {
	if st := s.stream; st != nil && st.queuedMessages < len(s.said) {
		for _, msg := range s.said[st.queuedMessages:] {
			st.queueMessage(msg)
		}
		s.id.m.afterUnlock(st.flush)
	}
}

// hangUp lets go of the stream. After a disconnect both ends close at once, and
// closes that cross would leave the dialler's port in TIME_WAIT.
func (s *session) hangUp() {
	st, m := s.stream, s.id.m
	s.stream = nil
	switch {
	case st == nil:
	case s.dialled() && s.wasDisconnected:
		m.afterUnlock(func() { st.closeSecond(m.patience()) })
	default:
		m.afterUnlock(st.close)
	}
}

// probe sets the pace of keepalives. Only the dialler can mend a stream, and
// these show it a reset that the listener alone has heard.
func (s *session) probe() {
	switch {
	case s.stream == nil:
	case s.dialled() && (s.phase == requested || s.phase == disconnecting):
		s.stream.probe(eagerProbes)
	default:
		s.stream.probe(s.id.m.idleProbes())
	}
}

// nudge probes st while the request is unanswered, sooner than keepalives can.
func (s *session) nudge(st *stream, after time.Duration) {
	stop(s.nudger)
	if s.phase != requested {
		return
	}
	s.nudger = time.AfterFunc(after, func() {
		m := s.id.m
		m.mu.Lock()
		defer m.unlock()
		if s.stream == st && s.phase == requested && st.queueNudge() {
			m.afterUnlock(st.flush)
			s.nudge(st, min(2*after, lastNudge))
		}
	})
}

func (s *session) limitPhase() {
	stop(s.timer)
	var limit time.Duration
	switch s.phase {
	case requested, accepted:
		limit = answerLimit
	case disconnecting, parting:
		limit = s.id.m.patience()
	case timewait:
		limit = timewaitDelay
	default:
		return
	}
	limited := s.phase
	s.timer = time.AfterFunc(limit, func() {
		s.id.m.mu.Lock()
		defer s.id.m.unlock()
		if s.phase == limited {
			s.expire()
			s.sync()
		}
	})
}

// leave goes on without the ID, for as long as it takes to tell the peer.
func (s *session) leave() {
	if s.peerName == 0 {
		s.lose(errPeerGone) // no listener has been reached
	}
	s.abandon()
	s.sync()
}

// attach makes st the session's stream.
func (s *session) attach(st *stream) {
	if s.stream != nil {
		s.stream.conn.Abort()
	}
	s.stream = st
	s.sync()
}

// read feeds the machine from st, starting with message number n, until st
// fails. It reports whether the session was still relying on st, and why it
// failed. The caller must not hold the manager's lock.
func (s *session) read(st *stream, n int) (lost bool, err error) {
	m, conn := s.id.m, st.conn
	for ; ; n++ {
		msg, err := st.read(n)
		if err == nil && msg.Type == framing.CMDisconnect {
			s.id.settle(true)
		}
		m.mu.Lock()
		if s.stream != st {
			m.unlock()
			return false, nil
		}
		if err == nil {
			if err = s.receive(n, msg); err != nil {
				err = fmt.Errorf("%w: %w", framing.ErrMalformed, err)
			}
		}
		if err != nil {
			s.stream = nil
			conn.Abort()
		}
		if errors.Is(err, framing.ErrMalformed) {
			m.host.Log.Warnf("rdma_cm: dropping the connection with %v: %v", conn.Peer().Addr(), err)
			s.lose(err)
		} else if errors.Is(err, io.EOF) && s.phase == parting {
			s.lose(errPeerGone) // it has heard our last word
		}
		s.sync()
		lost = s.needsStream()
		m.unlock()
		if err != nil || !lost {
			return lost, err
		}
	}
}

// giveUp ends the session for want of a stream, unless one newer than epoch has
// come. The caller must not hold the manager's lock.
func (s *session) giveUp(epoch uint32, cause error) {
	s.id.settle(true)
	s.id.m.mu.Lock()
	defer s.id.m.unlock()
	if s.epoch == epoch {
		s.lose(cause)
		s.sync()
	}
}
