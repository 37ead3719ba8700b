package stream

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

// session is a [cm.Channel]. The manager's lock guards it.
type session struct {
	m       *carrier
	conn    *cm.Conn
	dialled bool

	name, peerName uint64 // of the two sides, in greetings
	epoch          uint32 // of a passive session's latest stream

	// A new stream carries every message again, and the receiver skips those that it has heard.
	sent  []framing.CMMessage
	last  framing.CMMessage // of those
	heard int

	socket  *socket     // nil between streams
	timer   *time.Timer // for an active session's next single byte, or a passive one's wait for a new stream
	closed  bool
	onClose func() // ends the dialler, or leaves the acceptor
}

func (m *carrier) newSession(onClose func()) *session {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	return &session{m: m, name: binary.BigEndian.Uint64(random[:]) | 1, onClose: onClose}
}

func (s *session) Send(msg framing.CMMessage) {
	s.sent, s.last = append(s.sent, msg), msg
	s.sync()
}

func (s *session) Reached() bool { return s.peerName != 0 }

// Close has the dialler close second after a disconnect. Both ends close at
// once then, and closes that cross would leave its port in TIME_WAIT.
func (s *session) Close() {
	switch st := s.socket; {
	case st == nil:
	case s.dialled && s.last.Type == framing.CMDisconnect:
		s.m.AfterUnlock(func() { st.closeSecond(s.m.Timeout()) })
	default:
		s.m.AfterUnlock(st.close)
	}
	s.socket, s.closed = nil, true
	s.setTimer(nil)
	s.onClose()
}

func (s *session) setTimer(t *time.Timer) {
	if s.timer != nil {
		s.timer.Stop()
	}
	s.timer = t
}

func (s *session) unanswered() bool { return s.last.Type == framing.CMRequest && s.heard == 0 }

// saidAll reports whether the last message is one that has no answer.
func (s *session) saidAll() bool {
	return s.last.Type == framing.CMReject || s.last.Type == framing.CMReply && s.last.Space == framing.CMSpaceUDP
}

// attach makes st the session's socket.
func (s *session) attach(st *socket) {
	if s.socket != nil {
		s.socket.conn.Abort()
	}
	s.socket = st
	s.sync()
}

// sync gives the socket the messages that it has not had, and sets the pace of its keepalives.
// Only the dialler can mend a stream, and these show it a reset that the listener alone has heard.
func (s *session) sync() {
	st := s.socket
	if st == nil {
		return
	}
	for _, msg := range s.sent[st.queuedMessages:] {
		st.queueMessage(msg)
		s.m.AfterUnlock(st.flush)
	}
	if s.unanswered() || s.dialled && s.last.Type == framing.CMDisconnect {
		st.probe(eagerProbes)
	} else {
		st.probe(s.m.idleProbes())
	}
}

// probeWithBytes probes st while the request is unanswered, sooner than keepalives can.
func (s *session) probeWithBytes(st *socket, after time.Duration) {
	if !s.unanswered() {
		return
	}
	s.setTimer(time.AfterFunc(after, func() {
		s.m.Lock()
		defer s.m.Unlock()
		if s.socket == st && s.unanswered() && st.queueByte() {
			s.m.AfterUnlock(st.flush)
			s.probeWithBytes(st, min(2*after, lastByte))
		}
	}))
}

// read delivers what st brings, starting with message number n, until st
// fails. It reports whether the session was still relying on st, and why it
// failed. The caller must not hold the manager's lock.
func (s *session) read(st *socket, n int) (lost bool, err error) {
	for ; ; n++ {
		msg, err := st.read(n)
		if err == nil && msg.Type == framing.CMDisconnect {
			s.conn.Settle()
		}
		s.m.Lock()
		if s.socket != st {
			s.m.Unlock()
			return false, nil
		}
		if err == nil && n == s.heard {
			s.heard++
			err = s.conn.Receive(msg)
		}
		if err != nil {
			s.socket = nil
			st.conn.Abort()
		}
		if errors.Is(err, framing.ErrMalformed) {
			s.m.Host.Log.Warnf("rdma_cm: dropping the connection with %v: %v", st.conn.Peer().Addr(), err)
			s.conn.Lose(err)
		} else if errors.Is(err, io.EOF) && s.saidAll() {
			s.conn.Lose(cm.ErrPeerGone) // it has heard our last message
		}
		s.sync()
		lost = !s.closed
		s.m.Unlock()
		if err != nil || !lost {
			return lost, err
		}
	}
}

// giveUp ends the session for want of a stream, unless one newer than epoch has
// come. The caller must not hold the manager's lock.
func (s *session) giveUp(epoch uint32, cause error) {
	s.conn.Settle()
	s.m.Lock()
	defer s.m.Unlock()
	if s.epoch == epoch {
		s.conn.Lose(cause)
	}
}
