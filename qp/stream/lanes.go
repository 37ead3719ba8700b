package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file spreads long payloads over a QP's further connections. lane.go takes them in.
//
// Frames are made in the usual order, for whichever lane has room. A middle frame that goes to another lane
// becomes a piece there, and leaves a GAP on the first. So whatever a lane waits for was made earlier,
// and waits cannot form a cycle.

const (
	// maxAhead bounds the frames that wait for the first lane while the others go on.
	maxAhead = 64 << 10
	// maxRun keeps a run of writes well within the range of an MSN.
	maxRun     = 1 << 10
	serialMask = 1<<24 - 1
)

// Sizes say how a message is cut.
type Sizes struct {
	Edge        uint32 // its first and last frames, which go on the first lane: from 8 to qp.CopyLimit
	Least, Most uint32 // the others; a message of less than two is not cut
}

// Lanes is the protocol of the first lane of an RC or XRC queue pair. It lasts as long as that link.
type Lanes struct {
	*Connected
	sizes Sizes
	count uint32 // with the first

	// Output.
	ahead   link.Output  // frames for the first lane that were made while another was filled
	filling *link.Output // that other's batch, meanwhile
	made    uint32       // pieces
	run     framing.MSN  // plain writes in a row that were cut,
	runEnd  uint64       // and the requester's position after them

	// Input.
	next  uint32 // the serial of the piece that the next GAP stands for
	taken bool   // a lane is putting that piece into its message's Sink
	early map[uint32]earlyPiece
}

// Spread returns what drives a new link in place of c, so that lanes may join it.
func (c *Connected) Spread(sizes Sizes) *Lanes {
	c.lanes = &Lanes{Connected: c, sizes: sizes, count: 1, early: map[uint32]earlyPiece{}}
	return c.lanes
}

// Join returns the protocol of a further lane.
func (s *Lanes) Join() *Lane {
	s.count++
	return &Lane{s: s}
}

// Urgency implements link.Protocol.
func (s *Lanes) Urgency() link.Urgency {
	if len(s.ahead.Buf) > 0 {
		return link.Frames
	}
	return s.Connected.Urgency()
}

// Fill implements link.Protocol. It leaves the other lanes their share.
func (s *Lanes) Fill(out *link.Output) {
	if response, request := s.upcoming(); s.cuts(max(response, request)) {
		out.SetLimit(min(out.Limit(), int(s.share(uint32(max(response, request))))))
	} else if s.count > 1 {
		out.SetLimit(min(out.Limit(), int(s.sizes.Most)))
	}
	s.catchUp(out)
	s.Connected.Fill(out)
}

// Probe implements link.Prober.
func (s *Lanes) Probe(out *link.Output, ask bool) {
	s.catchUp(out)
	s.Connected.Probe(out, ask)
}

// Farewell is Connected's.
func (s *Lanes) Farewell(out *link.Output) {
	s.catchUp(out)
	s.Connected.Farewell(out)
}

func (s *Lanes) catchUp(out *link.Output) {
	out.Buf, s.ahead.Buf = append(out.Buf, s.ahead.Buf...), s.ahead.Buf[:0]
}

func (s *Lanes) cuts(total uint64) bool { return s.count > 1 && total >= 2*uint64(s.sizes.Least) }

// longest returns the most that a frame may carry from an offset on.
func (s *Lanes) longest(offset, total uint32) uint32 {
	switch rest := total - offset; {
	case !s.cuts(uint64(total)):
		return rest
	case offset == 0, rest <= s.sizes.Edge:
		return s.sizes.Edge
	default:
		return min(rest-s.sizes.Edge, s.share(total))
	}
}

// share returns the size of a message's pieces. Each costs a packet and an ACK, so they are as large as leaves work for every lane.
func (s *Lanes) share(total uint32) uint32 {
	const line = 64
	work := uint64(total) + s.q.Requester.Behind(s.count)
	for i := 1; i < min(s.Answering(), int(s.count)); i++ {
		work += uint64(s.responses.At(s.unsent + uint32(i)).Length())
	}
	return max(uint32(min((work/uint64(s.count)+line-1)&^(line-1), uint64(s.sizes.Most))), s.sizes.Least)
}

// upcoming returns the lengths of the next response and request.
func (s *Lanes) upcoming() (response, request uint64) {
	if s.replying() {
		response = uint64(s.responses.At(s.unsent).Length())
	}
	return response, s.q.Requester.Upcoming()
}

// due reports whether the next frame of a response, and of a request, is one that any lane may make.
func (s *Lanes) due() (response, request bool) {
	if !s.q.Receiving() || len(s.ahead.Buf) >= maxAhead {
		return false, false
	}
	answering, asking := s.upcoming()
	return s.cuts(answering), s.cuts(asking)
}

// fillOther gives a further lane its next pieces.
func (s *Lanes) fillOther(out *link.Output) {
	out.SetLimit(min(out.Limit(), int(s.sizes.Most)))
	s.ahead.SetLimit(out.Limit())
	s.filling = out
	for more, before := true, s.made; more && s.made == before; {
		response, _ := s.due()
		more = response && s.sendResponse(&s.ahead)
		_, request := s.due()
		more = request && s.sendRequest(&s.ahead) || more
	}
	s.filling = nil
	s.q.Responder.Enforce()
}

// noteRequest follows each frame of a request.
func (s *Lanes) noteRequest(w *queue.SendWQE, offset uint32) {
	at := s.q.Requester.Position()
	switch {
	case w.Op != verbs.OpWrite || !s.cuts(w.Total):
		s.run = 0
	case offset == 0 && at == s.runEnd:
		s.run = min(s.run+1, maxRun)
	case at+1 != s.runEnd || offset == 0:
		s.run = 1
	}
	s.runEnd = at + 1
}

// divert is Connected.frame while a further lane is filled.
func (s *Lanes) divert(h *framing.Header, source *qp.Source) (err error) {
	ahead, out := &s.ahead, s.filling
	aheadStart, start := ahead.Mark(), out.Mark()
	if h.Opcode.Begins() || h.Length <= s.sizes.Edge { // as is whatever has a message's last word
		ahead.Buf = h.Append(ahead.Buf)
		if err = source.CopyTo(ahead, h.Offset, h.Length); err != nil {
			ahead.Truncate(aheadStart)
		}
		return err
	}
	piece := framing.Header{Opcode: framing.OpReadRespPiece, MSN: h.MSN, Offset: h.Offset, Length: h.Length, PSN: s.made & serialMask}
	if h.Opcode.IsRequest() {
		piece.Opcode = framing.OpPiece
	}
	if h.Opcode == framing.OpWriteMiddle && s.q.Requester.Position()+1 == s.runEnd {
		piece.Addr, piece.Key, piece.Ack = h.Addr+uint64(h.Offset), h.Key, s.run
	}
	out.Buf = piece.Append(out.Buf)
	if err = source.AddTo(out, h.Offset, h.Length); err != nil {
		out.Truncate(start)
		return err
	}
	s.made++
	ahead.Buf = (&framing.Header{Opcode: framing.OpGap, Ack: h.Ack}).Append(ahead.Buf)
	return nil
}
