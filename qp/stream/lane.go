package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file takes in pieces. Each is checked as a middle frame, in the turn that its GAP gives it. Before that
// it may be placed, if its message is arriving or its region has relaxed ordering. Otherwise its lane waits.

// maxEarly bounds how many pieces ahead of its turn one may be placed.
const maxEarly = 1 << 10

// placer is a qp.Sink or a qp.Part.
type placer interface {
	Put(p []byte) bool
	Target(parts [][]byte, n uint32) [][]byte
	Placed(n int) bool
}

type earlyPiece struct {
	header framing.Header
	part   *qp.Part
}

// Lane is the protocol of a further lane. It is a link.Protocol and a link.Placer.
type Lane struct {
	s       *Lanes
	decoder framing.Decoder
	header  int      // bytes of the next header that have come
	waiting bool     // a header has come, and its payload has nowhere to go yet
	into    placer   // or nil, to discard it
	part    *qp.Part // the same, if it is early
}

// Urgency implements link.Protocol.
func (l *Lane) Urgency() link.Urgency {
	if response, request := l.s.due(); response || request {
		return link.Frames
	}
	return link.Nothing
}

// Fill implements link.Protocol. The first lane may then have more to send.
func (l *Lane) Fill(out *link.Output) { l.s.fillOther(out) }

// Sent implements link.Protocol.
func (*Lane) Sent() {}

// Receive implements link.Protocol. Any lane that waits may then be able to go on.
func (l *Lane) Receive(p []byte) (done int, err error) {
	for done < len(p) && l.s.q.Receiving() && err == nil {
		n := 0
		if l.decoder.Remaining() == 0 {
			n, err = l.readHeader(p[done:])
		} else if err = l.choose(); l.waiting || err != nil {
			return done, err
		} else {
			n, err = l.readPayload(p[done:])
		}
		done += n
	}
	return len(p), err
}

func (l *Lane) readHeader(p []byte) (int, error) {
	if op := framing.Opcode(p[0]); l.header == 0 && op != framing.OpPiece && op != framing.OpReadRespPiece {
		return 0, violation("%v is not for a further lane", op)
	}
	piece, n, err := l.decoder.Next(p[:min(len(p), framing.PieceHeaderSize-l.header)])
	l.header, l.waiting = (l.header+n)%framing.PieceHeaderSize, piece.Start
	return n, err
}

func (l *Lane) readPayload(p []byte) (int, error) {
	s, h := l.s, l.decoder.Header()
	piece, n, _ := l.decoder.Next(p) // only headers fail
	if l.into != nil && !l.into.Put(piece.Payload) {
		l.discard()
	}
	if !piece.End {
		return n, nil
	}
	part := l.part
	l.into, l.part = nil, nil
	if part == nil {
		s.closeGap()
		return n, nil
	}
	if s.distance(h) >= maxEarly {
		return n, violation("it sent piece %d twice", h.PSN)
	}
	s.early[h.PSN] = earlyPiece{*h, part}
	return n, s.adopt()
}

func (l *Lane) discard() {
	l.into = nil
	l.s.discard()
}

// choose finds a place for the piece that waits, if there is one yet.
func (l *Lane) choose() error {
	s, h := l.s, l.decoder.Header()
	switch ahead := s.distance(h); {
	case !l.waiting:
	case ahead > serialMask/2, ahead == 0 && s.taken:
		return violation("it sent piece %d twice", h.PSN)
	case ahead == 0 && s.gap:
		if s.mustWait(s.middle(h)) {
			return nil
		}
		sink, err := s.begin(h)
		if sink != nil {
			l.into = sink
		}
		l.waiting, s.taken = false, true
		return err
	case ahead < maxEarly:
		if l.part = s.partFor(h); l.part != nil {
			l.into, l.waiting = l.part, false
		}
	}
	return nil
}

// Bulk implements link.Placer.
func (*Lane) Bulk() bool { return true }

// Target implements link.Placer.
func (l *Lane) Target(parts [][]byte) ([][]byte, bool) {
	left := l.decoder.Remaining()
	if l.into == nil || left == 1 || !l.s.q.Receiving() {
		return parts, left <= 1 || l.waiting
	}
	more := l.into.Target(parts, uint32(left-1)) // so that the piece ends in Receive
	return more, len(more) > len(parts) || left <= 2*qp.MaxHeld
}

// Placed implements link.Placer.
func (l *Lane) Placed(n int) {
	if !l.into.Placed(n) {
		l.discard()
	}
	l.decoder.Skip(n)
}

// distance returns how many pieces come before h's.
func (s *Lanes) distance(h *framing.Header) uint32 { return (h.PSN - s.next) & serialMask }

// middle returns the frame that a piece is, in its turn.
func (s *Lanes) middle(h *framing.Header) framing.Opcode {
	if op, _, _, _ := s.q.Responder.Arriving(); h.Opcode == framing.OpReadRespPiece {
		return framing.OpReadRespMid
	} else if op == verbs.OpSend {
		return framing.OpSendMiddle
	}
	return framing.OpWriteMiddle
}

// begin checks a piece in its turn, and returns where it goes, if anywhere.
func (s *Lanes) begin(h *framing.Header) (sink *qp.Sink, err error) {
	m := framing.Header{Opcode: s.middle(h), MSN: h.MSN, Offset: h.Offset, Length: h.Length}
	if m.Opcode.IsRequest() {
		err = s.beginRequest(&m)
	} else {
		err = s.beginResponse(&m)
	}
	sink, s.sink = s.sink, nil
	return sink, err
}

// partFor returns where a piece may go ahead of its turn, or nil.
func (s *Lanes) partFor(h *framing.Header) *qp.Part {
	r := &s.q.Responder
	if h.Opcode == framing.OpReadRespPiece {
		if w, done := s.q.Requester.Awaiting(); w != nil && w.MSN == h.MSN && done > 0 {
			return s.q.Requester.Result().Part(h.Offset, h.Length)
		}
		return nil
	}
	switch _, _, _, arriving := r.Arriving(); {
	case s.skipping || !s.heardStart:
	case arriving && h.MSN == s.expected():
		return r.Sink().Part(h.Offset, h.Length)
	case h.MSN-s.expected() < h.Ack:
		return r.Relaxed(h.Addr, h.Key, h.Length)
	}
	return nil
}

// adopt closes the GAP that is open, if its piece has been placed.
func (s *Lanes) adopt() error {
	piece, ok := s.early[s.next]
	if !ok || !s.gap || s.taken {
		return nil
	}
	sink, err := s.begin(&piece.header)
	if sink != nil && !sink.Adopt(piece.part) {
		s.discard()
	}
	s.closeGap()
	return err
}

func (s *Lanes) closeGap() {
	delete(s.early, s.next)
	s.next, s.taken, s.gap, s.midway = (s.next+1)&serialMask, false, false, false
}
