package cm

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

// session drives a machine: it gives it a stream and a clock, and delivers its
// events. The manager's lock guards it.
type session struct {
	machine
	id *ID

	name, peerName uint64 // of the two sides, in greetings
	epoch          uint32 // of a passive session's latest stream

	stream  *greet.Conn // nil between streams
	written int         // how many of said are on it

	timer   *time.Timer
	timed   phase  // the phase that timer limits
	onClose func() // lets go of the dialler or the door

	key      sessionKey  // of a passive session, in its door
	orphaned *time.Timer // limits a passive session's wait for a new stream
}

func newSession(id *ID, m machine, onClose func()) *session {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	return &session{machine: m, id: id, name: binary.BigEndian.Uint64(random[:]) | 1, timed: closed, onClose: onClose}
}

// sync carries out whatever the machine has decided since the last call.
// Messages are written before it returns, so a program may exit straight after
// a call. They are too few and small to fill a socket.
func (s *session) sync() {
	s.flush()
	for _, e := range s.events {
		if e.Type == ConnectRequest {
			e.Listener = s.id.origin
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
		s.limitPhase()
	}
	if !s.needsStream() && s.onClose != nil {
		if s.stream != nil {
			_ = s.stream.Close() // the peer needs nothing more from us
			s.stream = nil
		}
		s.onClose()
		s.onClose = nil
	}
}

func (s *session) flush() {
	if s.stream == nil || s.written == len(s.said) {
		return
	}
	var frames []byte
	for ; s.written < len(s.said); s.written++ {
		frames = appendFrame(frames, s.written, s.said[s.written])
	}
	_ = s.stream.SetWriteDeadline(time.Now().Add(time.Second))
	if _, err := s.stream.Write(frames); err != nil {
		s.stream.Abort() // its reader finds out, and takes it from there
	}
}

func (s *session) limitPhase() {
	if s.timer != nil {
		s.timer.Stop()
	}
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
		defer s.id.m.mu.Unlock()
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

// attach makes conn the session's stream. The first written messages are on it.
func (s *session) attach(conn *greet.Conn, written int) {
	if s.stream != nil {
		s.stream.Abort()
	}
	// Probes show the dialler a reset that only the listener saw, while the
	// listener still waits for it. Without them the stream merely mends later.
	_ = conn.Control(func(fd int) { _ = tcpbind.SetKeepalive(fd, s.id.m.patience()/3) })
	s.stream, s.written = conn, written
	s.sync()
}

// read feeds the machine from conn, starting with message number n, until conn
// fails. It reports whether the session was still relying on conn, and why it
// failed. The caller must not hold the manager's lock.
func (s *session) read(conn *greet.Conn, n int) (lost bool, err error) {
	mu := &s.id.m.mu
	for ; ; n++ {
		msg, err := readFrame(conn, n)
		if err == nil && msg.Type == framing.CMDisconnect {
			s.id.settle(true)
		}
		mu.Lock()
		if s.stream != conn {
			mu.Unlock()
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
			s.id.m.host.Log.Warnf("rdma_cm: dropping the connection with %v: %v", conn.Peer().Addr(), err)
			s.lose(err)
		} else if errors.Is(err, io.EOF) && s.phase == parting {
			s.lose(errPeerGone) // it has heard our last word
		}
		s.sync()
		lost = s.needsStream()
		mu.Unlock()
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
	defer s.id.m.mu.Unlock()
	if s.epoch == epoch {
		s.lose(cause)
		s.sync()
	}
}

// appendFrame appends message number n, which has been checked.
func appendFrame(b []byte, n int, msg framing.CMMessage) []byte {
	payload, _ := msg.AppendBinary(nil)
	h := framing.Header{Opcode: framing.OpCM, MSN: framing.MSN(n), Length: uint32(len(payload))}
	return append(h.Append(b), payload...)
}

// readFrame reads message number n. It judges the header before it makes room
// for the payload.
func readFrame(r io.Reader, n int) (msg framing.CMMessage, err error) {
	var (
		head    [framing.HeaderSize]byte
		decoder framing.Decoder
	)
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return msg, err
	}
	piece, _, err := decoder.Next(head[:])
	if err != nil {
		return msg, err
	}
	h := decoder.Header()
	if !piece.Start || h.Opcode != framing.OpCM || h.Length > maxPayload || h.MSN != framing.MSN(n) {
		return msg, fmt.Errorf("%w: header %x where CM message %d should be", framing.ErrMalformed, head, n)
	}
	payload := make([]byte, h.Length)
	if _, err := io.ReadFull(r, payload); err != nil {
		return msg, err
	}
	err = msg.UnmarshalBinary(payload)
	return msg, err
}
