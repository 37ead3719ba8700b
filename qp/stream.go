package qp

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// DirectFrom is the payload size from which reading straight into a region beats copying.
const DirectFrom = 32 << 10

// ErrGoodbye is how Receive says that the peer has ended the session.
var ErrGoodbye = errors.New("the peer's QP was destroyed, reset or moved to ERR")

// Urgency says how soon a stream's output should leave.
type Urgency uint8

// The urgencies, in rising order.
const (
	Nothing   Urgency = iota
	LazyAck           // an acknowledgement that nobody waits for
	WantedAck         // one that the peer's program may be polling for
	Frames            // requests, responses or refusals
)

// Stream is the protocol's end of one connection: a connected QP, or a Path.
type Stream interface {
	// Receive consumes bytes, which may stop anywhere in a frame, and does not
	// keep them. It stops short only while an unreliable message waits for a
	// receive. An error is ErrGoodbye or wraps framing.ErrMalformed, and ends the connection.
	Receive(p []byte) (n int, err error)
	// Target appends the memory where the next bytes belong, if they are worth
	// reading straight into it. Bulk says that large payloads are arriving.
	Target(parts [][]byte) (_ [][]byte, bulk bool)
	// Placed accounts for n bytes that were read into a Target.
	Placed(n int)

	// Urgency says whether Fill has anything to add.
	Urgency() Urgency
	// Fill adds frames to out, which must all be sent before the next Fill.
	Fill(out *Output)
	// Sent says that they have been.
	Sent()
}

type frameKind uint8

const (
	between frameKind = iota
	discarded
	request
	response
)

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", framing.ErrMalformed, fmt.Sprintf(format, args...))
}

// Receive implements Stream.
func (q *QP) Receive(p []byte) (done int, _ error) {
	if q.predictable() && q.Receiving() {
		if done = q.receivePredicted(p); done == len(p) {
			return done, nil
		}
	}
	return q.receive(p, done)
}

func (q *QP) receive(p []byte, done int) (int, error) {
	h := q.decoder.Header()
	for done < len(p) && q.Receiving() {
		if q.config.Type == verbs.UC && q.frame == between && mayTakeReceive(framing.Opcode(p[done])) && q.wouldOutrun() {
			return done, nil
		}
		piece, n, err := q.decoder.Next(p[done:])
		if done, q.midway = done+n, !piece.End; piece.Start {
			err = q.beginFrame(h)
		}
		if err != nil {
			return done, err
		}
		if q.place(piece.Payload); piece.End {
			q.endFrame(h)
		}
		if done < len(p) && predicted[p[done]] && q.predictable() && q.Receiving() {
			done += q.receivePredicted(p[done:])
		}
	}
	return len(p), nil
}

func (q *QP) place(p []byte) {
	switch {
	case len(p) == 0:
	case q.frame == request:
		q.placeRequest(p)
	case q.frame == response:
		q.placeResponse(p)
	}
}

func mayTakeReceive(op framing.Opcode) bool {
	return op.Begins() && (isSend(op) || op == framing.OpWriteOnlyImm || op == framing.OpWriteFirst)
}

func (q *QP) beginFrame(h *framing.Header) error {
	q.frame = discarded
	if h.Length > 0 {
		q.bulk = h.Length >= DirectFrom
	}
	reliable := q.config.Type == verbs.RC
	if reliable {
		if q.Strict() {
			q.checkAcknowledged(h.Ack)
		}
		if err := q.acknowledge(h.Ack); err != nil || !q.Receiving() {
			return err
		}
	}
	switch op := h.Opcode; {
	case op.IsRequest():
		return q.beginRequest(h)
	case op == framing.OpGoodbye:
		return ErrGoodbye
	case !reliable, op == framing.OpDatagram, op == framing.OpDatagramImm, op == framing.OpCM:
		return violation("%v is not for an %v QP", op, q.config.Type)
	case op == framing.OpAck:
	case op == framing.OpNak:
		return q.refused(h)
	case op == framing.OpReady:
		q.peerReady(h.MSN)
	case op == framing.OpSelect:
		return q.choose(h.PSN)
	case op == framing.OpStart:
		q.start(h.PSN)
	default:
		return q.beginResponse(h)
	}
	return nil
}

func (q *QP) endFrame(h *framing.Header) {
	switch {
	case !h.Opcode.Ends():
	case q.frame == request:
		q.finishRequest(h)
	case q.frame == response:
		q.finishResponse()
	}
	q.frame = between
}

// arriving returns the sink of the frame being read, or nil.
func (q *QP) arriving() *sink {
	switch q.frame {
	case request:
		return &q.resp.sink
	case response:
		return &q.req.result
	}
	return nil
}

// Bulk reports whether large payloads are arriving, without which Target has nothing to say.
func (q *QP) Bulk() bool { return q.bulk }

// Target implements Stream.
func (q *QP) Target(parts [][]byte) ([][]byte, bool) {
	s := q.arriving()
	if s == nil || !q.bulk || q.wary {
		return parts, q.bulk && q.frame == between
	}
	more := s.target(parts, uint32(q.decoder.Remaining()))
	return more, len(more) > len(parts) || q.decoder.Remaining() <= maxHeld
}

// Placed implements Stream.
func (q *QP) Placed(n int) {
	if s := q.arriving(); s != nil {
		lead := s.lead[:min(n, len(s.lead))]
		q.place(lead)
		s.done += uint32(n - len(lead))
	}
	// A Target never holds a message's tail, so no message ends here.
	if q.decoder.Skip(n); q.decoder.Remaining() == 0 {
		q.frame, q.midway = between, false
	}
}

// Faulted tells the QP that memory which it gave out, in a Target or an Output, could not be
// reached. From then on it copies every payload itself, and so finds the request that is to blame.
// It reports whether that is news.
func (q *QP) Faulted() bool {
	news := !q.wary
	q.wary, q.general = true, true
	return news
}

// Urgency implements Stream.
func (q *QP) Urgency() Urgency {
	switch s := &q.resp; {
	case !q.Receiving():
	case s.owes(), q.req.next != q.sq.Tail() && q.sendable() != nil:
		return Frames
	case q.config.Type != verbs.RC:
	case s.ackWanted:
		return WantedAck
	case s.acked != framing.MSN(s.expect):
		return LazyAck
	}
	return Nothing
}

// Fill implements Stream. Responses and requests take turns, a frame each.
func (q *QP) Fill(out *Output) {
	s := &q.resp
	if s.replying() && q.Receiving() {
		q.replyPredicted(out)
	}
	if q.sendPredicted(out); q.req.next == q.sq.Tail() && s.acked == framing.MSN(s.expect) && !s.ackWanted && !s.owes() {
		return
	}
	for more := true; more && !out.Full() && q.Receiving(); {
		more = s.replying() && q.sendResponse(out)
		if q.Receiving() && q.sendRequest(out) {
			more = true
			q.sendPredicted(out)
		}
	}
	if s.refusal != nil && !s.replying() && q.Receiving() {
		q.failResponder()
	}
	if q.config.Type == verbs.RC && q.Receiving() {
		q.sendVerdicts(out)
		if !s.replying() && (s.ackWanted || s.acked != s.ack()) {
			q.control(out, &framing.Header{Opcode: framing.OpAck})
		}
	}
}

// Sent implements Stream. It completes the requests of a UC queue pair.
func (q *QP) Sent() {
	if q.config.Type == verbs.UC {
		q.completeSent()
	}
}

func (q *QP) completeSent() {
	if q.Strict() {
		q.checkBuffers(q.req.next)
	}
	for q.sq.Head() != q.req.next {
		q.finishSend(verbs.Success)
	}
	q.advance()
}

// Farewell adds the session's last frames: a refusal if one is due, and the goodbye.
func (q *QP) Farewell(out *Output) {
	if q.config.Type == verbs.RC {
		q.sendVerdicts(out)
	}
	q.control(out, &framing.Header{Opcode: framing.OpGoodbye})
}
