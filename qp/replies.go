package qp

import (
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// replies is what the responder owes the peer. No acknowledgement or refusal
// passes a response that has not been sent.
type replies struct {
	// responses keeps the last maxReplies, sent or not: after a broken
	// connection the peer may lack any of them, and an atomic cannot be repeated.
	responses fifo.Queue[reply]
	unsent    uint32 // the first of them that is not all sent,
	offset    uint32 // and how much of it is
	spare     []byte // takes turns with their copies

	acked     framing.MSN // the last acknowledgement sent
	ackWanted bool

	nak     bool // a refusal is due
	nakCode framing.NakCode
	refusal *refusal
	starved bool // a request was refused for want of a receive,
	ready   bool // and one has been posted since
}

type reply struct {
	request uint64
	atomic  bool
	value   uint64
	source  [1]verbs.SGE
	domain  *mem.Domain // of its key, which on XRC changes from request to request
	// A short read is copied as it arrives, so that it cannot see a later write.
	copied []byte
}

var readResponse = operation{
	only: framing.OpReadRespOnly, first: framing.OpReadRespFirst, middle: framing.OpReadRespMid, last: framing.OpReadRespLast,
}

func (s *responder) replying() bool { return s.unsent != s.responses.Tail() }

// owes reports whether more than an acknowledgement is due.
func (s *responder) owes() bool { return s.nak || s.ready || s.refusal != nil || s.replying() }

// ack returns what a frame may acknowledge now.
func (s *responder) ack() framing.MSN {
	if s.replying() {
		return framing.MSN(s.responses.At(s.unsent).request)
	}
	return framing.MSN(s.expect)
}

// told notes that a frame has carried ack.
func (s *responder) told(ack framing.MSN) {
	s.acked = ack
	s.ackWanted = s.ackWanted && ack != framing.MSN(s.expect)
}

func (q *QP) maxReplies() uint32 {
	if q.agreed(framing.FeatureDeepReads) {
		return framing.MaxDeepReads
	}
	return framing.MaxReads
}

// Agree tells the QP of its peer's greeting, which has only features that both have or that it offers.
func (q *QP) Agree(theirs *framing.Greeting) {
	if q.features, q.peerMTU, q.peerServes = theirs.Features, 0, theirs.Serves; theirs.PathMTU <= uint8(verbs.MTU4096) {
		q.peerMTU = verbs.MTU(theirs.PathMTU)
	}
	if q.Strict() {
		q.features &^= framing.FeatureDeepReads
	}
}

func (q *QP) agreed(feature uint32) bool { return q.features&feature != 0 }

func (q *QP) hasRoomToReply() bool {
	s := &q.resp
	if s.responses.Tail()-s.unsent < q.maxReplies() {
		return true
	}
	q.refuse(framing.NakInvalidRequest, 0, framing.CauseDepth.Errorf("the peer has more than %d reads and atomics in flight", q.maxReplies()))
	return false
}

func (q *QP) queueReply() *reply {
	s := &q.resp
	if s.responses.Len() >= int(q.maxReplies()) {
		s.responses.Pop()
	}
	r := s.responses.Push()
	*r = reply{request: s.expect, domain: q.user.Domain, copied: r.copied[:0]}
	return r
}

func (q *QP) queueAtomic(old uint64) {
	r := q.queueReply()
	r.atomic, r.value = true, old
}

// nextCopy returns where the bytes of a short read go, ahead of queueRead.
func (s *responder) nextCopy(n uint32) []byte {
	s.spare = slices.Grow(s.spare[:0], int(n))[:n]
	return s.spare
}

func (q *QP) queueRead(source verbs.SGE) {
	r, s := q.queueReply(), &q.resp
	if r.source[0] = source; source.Length <= copyLimit {
		r.copied, s.spare = s.spare, r.copied
	}
}

// sendResponse adds the next frame of the oldest unsent response, and reports whether it could.
func (q *QP) sendResponse(out *Output) bool {
	s := &q.resp
	r := s.responses.At(s.unsent)
	total := r.source[0].Length
	h := framing.Header{MSN: s.ack(), Ack: s.ack(), Offset: s.offset, Length: out.payload(total - s.offset), Value: r.value}
	if h.Opcode = readResponse.frameOpcode(s.offset, h.Length, total); r.atomic {
		h.Opcode = framing.OpAtomicAck
	}
	if len(r.copied) > 0 {
		out.buf = append(h.Append(out.buf), r.copied[h.Offset:][:h.Length]...)
	} else if err := q.frameResponse(out, &h, r); err != nil {
		// Its region has gone. Whatever came after it is never acknowledged.
		s.expect, s.unsent, s.message = r.request, s.responses.Tail(), message{}
		q.denied("read", err)
		return false
	}
	if s.offset += h.Length; s.offset == total {
		s.unsent, s.offset = s.unsent+1, 0
		s.told(h.MSN + 1) // a response acknowledges its own request
		q.stats.SentMessages++
		if q.stats.SentBytes += uint64(total); r.atomic {
			q.stats.SentBytes += 8
		}
	}
	return true
}

func (q *QP) frameResponse(out *Output, h *framing.Header, r *reply) error {
	now := q.user.Domain
	q.user.Domain = r.domain
	err := out.frame(h, q, r.source[:], verbs.AccessRemoteRead)
	q.user.Domain = now
	return err
}

// control adds a frame that is all header.
func (q *QP) control(out *Output, h *framing.Header) {
	h.Ack = q.resp.ack()
	out.buf = h.Append(out.buf)
	q.resp.told(h.Ack)
}

// sendVerdicts adds what follows the responses: a refusal, and its withdrawal.
func (q *QP) sendVerdicts(out *Output) {
	s := &q.resp
	if s.replying() {
		return
	}
	if s.nak {
		s.nak = false
		h := framing.Header{Opcode: framing.OpNak, MSN: s.ack(), Nak: s.nakCode, RNRTimer: q.attr.MinRNRTimer}
		if s.refusal != nil && q.agreed(framing.FeatureDetail) {
			h.Cause = framing.CauseOf(s.refusal.why)
		}
		q.control(out, &h)
	}
	if s.ready {
		s.ready = false
		q.control(out, &framing.Header{Opcode: framing.OpReady, MSN: s.ack()})
	}
}
