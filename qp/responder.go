package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// responder is the receiving side of a QP.
type responder struct {
	expect      uint64 // requests carried out; its low bits are the next MSN
	started     bool   // OpStart has shown the right PSN
	chosen      uint32 // the SRQ that the last OpSelect named
	established bool   // a request has come since RESET

	message  message
	sink     sink
	target   [1]verbs.SGE // of a write
	held     receive
	holding  bool
	stall    stall
	skipping bool // frames are discarded until the refused request starts again

	replies
}

// message is what is known of the request that is arriving.
type message struct {
	open, write, takesReceive bool
}

// A refusal ends the QP once the responses before it have gone.
type refusal struct {
	code   framing.NakCode
	status verbs.Status // of the receive, if the request took one
	why    error
}

func isWrite(op framing.Opcode) bool {
	return op >= framing.OpWriteFirst && op <= framing.OpWriteOnlyImm
}

func isSend(op framing.Opcode) bool {
	return op <= framing.OpSendOnlyImm || op == framing.OpSendLastInv || op == framing.OpSendOnlyInv
}

// start checks the PSN that precedes a connection's first request.
func (q *QP) start(psn uint32) {
	s := &q.resp
	if s.started = psn == q.attr.RQPSN; !s.started {
		s.skipping, s.nak, s.nakCode = true, true, framing.NakSequence
	}
}

// beginRequest checks the header of a request's frame, and decides where its payload goes.
func (q *QP) beginRequest(h *framing.Header) error {
	s, begins := &q.resp, h.Opcode.Begins()
	inTurn := h.MSN == framing.MSN(s.expect)
	if q.config.Type == verbs.UC { // which may lose any part of a message
		inTurn, s.started = true, true
		s.message.open = s.message.open && !begins
	}
	startsAgain := begins && inTurn && s.started
	switch {
	case s.refusal != nil, s.skipping && !startsAgain:
		return nil
	case !s.started:
		return violation("its first request has no START before it")
	case !inTurn:
		return violation("it sent request %d in place of %d", h.MSN, framing.MSN(s.expect))
	case begins == s.message.open:
		return violation("its %v is out of order", h.Opcode)
	case !begins:
		return q.continueRequest(h)
	}
	s.message, s.skipping, s.starved, s.ready = message{}, false, false, false
	if !s.established && q.attr.State == verbs.StateRTR {
		q.owner.Raise(verbs.EventCommEst)
	}
	s.established = true
	switch {
	case q.typ == verbs.XRCSend:
		return violation("%v is not for an %v QP", h.Opcode, q.typ)
	case q.lacksSRQ(), q.Strict() && q.refusedStrictly(h):
	case isSend(h.Opcode):
		q.beginSend(h)
	case isWrite(h.Opcode):
		q.beginWrite(h)
	case q.config.Type != verbs.RC:
		return violation("%v is not for a UC QP", h.Opcode)
	case h.Opcode == framing.OpRead:
		q.read(h)
	case h.Opcode == framing.OpFlush:
		q.flush(h)
	default:
		q.atomic(h)
	}
	return nil
}

func (q *QP) continueRequest(h *framing.Header) error {
	s := &q.resp
	end, ends := h.Offset+h.Length, h.Opcode.Ends()
	if isWrite(h.Opcode) != s.message.write || h.Offset != s.sink.done || end > s.sink.total || ends != (end == s.sink.total) ||
		ends && s.message.write && h.Opcode.HasImm() != s.message.takesReceive {
		return violation("its %v of %d bytes at %d does not continue the message", h.Opcode, h.Length, h.Offset)
	}
	q.frame = request
	return nil
}

func (q *QP) beginSend(h *framing.Header) {
	s := &q.resp
	if s.message = (message{takesReceive: true}); !q.needReceive() {
		return
	}
	if uint64(h.Total) > s.held.room {
		q.refuse(framing.NakInvalidRequest, verbs.LocLenErr, tooLong(h.Total, &s.held))
		return
	}
	q.accept(s.sink.open(&q.rq.user, s.held.list(), h.Total, verbs.AccessLocalWrite))
}

func tooLong(total uint32, w *receive) error {
	return framing.CauseLength.Errorf("a message of %d bytes does not fit the %d of the receive with wr_id %#x", total, w.room, w.id)
}

func (q *QP) beginWrite(h *framing.Header) {
	s := &q.resp
	s.message = message{write: true, takesReceive: h.Opcode.HasImm() || !h.Opcode.Ends() && h.Flags&framing.FlagTakesReceive != 0}
	if s.message.takesReceive && !q.needReceive() || h.Total > 0 && !q.allows(verbs.AccessRemoteWrite) {
		return
	}
	s.target[0] = verbs.SGE{Addr: h.Addr, Length: h.Total, LKey: h.Key}
	q.accept(s.sink.open(&q.user, s.target[:], h.Total, verbs.AccessRemoteWrite))
}

// accept lets a message's payload in, unless opening its sink failed.
func (q *QP) accept(err error) {
	if err != nil {
		q.misplaced(err)
		return
	}
	q.resp.message.open, q.frame = true, request
}

// misplaced refuses the message whose memory could not be written.
func (q *QP) misplaced(err error) {
	if q.resp.message.write {
		q.refuse(framing.NakAccess, verbs.LocAccessErr, fmt.Errorf("refused the peer's write: %w", err))
	} else {
		q.refuse(framing.NakOperation, verbs.LocProtErr, fmt.Errorf("the receive with wr_id %#x: %w", q.resp.held.id, err))
	}
}

// needReceive takes a receive, or else turns the request away for now.
func (q *QP) needReceive() bool {
	if q.takeReceive() {
		return q.probe == nil || !q.injectIntoArrival()
	}
	s := &q.resp
	if s.skipping = true; q.config.Type == verbs.UC {
		q.drop(noReceive, func() error { return errNoReceive })
		return false
	}
	q.stats.RNRRefusals++
	q.noteStarved()
	s.starved, s.nak, s.nakCode = true, true, framing.NakRNR
	return false
}

func (q *QP) allows(right verbs.Access) bool {
	if q.attr.Access&right == 0 {
		q.refuse(framing.NakInvalidRequest, verbs.LocAccessErr,
			framing.CauseQPAccess.Errorf("refused the peer's request: qp_access_flags lacks %s", mem.RightName(right)))
	}
	return q.attr.Access&right != 0
}

func (q *QP) placeRequest(p []byte) {
	if err := q.resp.sink.put(p); err != nil {
		q.misplaced(err)
	}
}

// finishRequest delivers a send or write whose last frame, h, has been placed.
func (q *QP) finishRequest(h *framing.Header) {
	s := &q.resp
	invalidates := h.Opcode == framing.OpSendLastInv || h.Opcode == framing.OpSendOnlyInv
	if invalidates {
		if err := q.user.Invalidate(h.Key, true); err != nil {
			q.refuse(framing.NakAccess, verbs.LocAccessErr, fmt.Errorf("refused the peer's invalidation: %w", err))
			return
		}
	}
	if s.message.takesReceive {
		opcode := verbs.WCRecv
		if s.message.write {
			opcode = verbs.WCRecvWriteImm
		}
		e := q.finishReceive(opcode, s.sink.total, q.attr.DestQPN)
		if invalidates {
			e.SetInvalidated(h.Key)
		} else if h.Opcode.HasImm() {
			e.SetImm(h.Imm)
		}
		q.config.RecvCQ.Commit(e, h.Flags&framing.FlagSolicited != 0)
	}
	if q.config.Type == verbs.UC {
		q.traceMessages(trace.Arrived, q.attr.DestQPN, h.MSN, 1)
	}
	q.carriedOut(h.Flags, s.sink.total)
}

func (q *QP) carriedOut(flags framing.Flags, bytes uint32) {
	s := &q.resp
	s.expect++
	s.message = message{}
	s.ackWanted = s.ackWanted || flags&framing.FlagAckWanted != 0
	q.stats.ReceivedMessages++
	q.stats.ReceivedBytes += uint64(bytes)
}

// Delivered returns a count that grows with each message that arrives.
func (q *QP) Delivered() uint64 { return q.resp.expect }

// flushWord reads as zero, under a key that no region can have. mlx5 devices keep such a word for
// finding out that earlier writes have landed, and UCX's strong fence reads this one on any other.
var flushWord = verbs.SGE{Length: 8, LKey: 0xFF}

func (q *QP) read(h *framing.Header) {
	source := verbs.SGE{Addr: h.Addr, Length: h.Total, LKey: h.Key}
	if h.Total > 0 && !q.allows(verbs.AccessRemoteRead) || !q.hasRoomToReply() {
		return
	}
	span, ok := q.user.Resolve(source, verbs.AccessRemoteRead)
	if source == flushWord {
		clear(q.resp.nextCopy(h.Total))
		ok = true
	} else if ok && h.Total <= copyLimit {
		ok = span.Load(q.resp.nextCopy(h.Total))
	}
	if !ok {
		q.denied("read", q.user.Explain(source, verbs.AccessRemoteRead))
		return
	}
	q.queueRead(source)
	q.carriedOut(h.Flags, 0)
}

func (q *QP) atomic(h *framing.Header) {
	word, right := verbs.SGE{Addr: h.Addr, Length: 8, LKey: h.Key}, verbs.AccessRemoteAtomic
	if h.Opcode == framing.OpAtomicWrite {
		right = verbs.AccessRemoteWrite
	} else if !q.hasRoomToReply() {
		return
	}
	if !q.allows(right) {
		return
	}
	span, ok := q.user.Resolve(word, right)
	if h.Addr%8 != 0 || ok && span.Misalignment() != 0 {
		q.refuse(framing.NakInvalidRequest, 0, framing.CauseAlignment.Errorf("refused the peer's atomic: %#x is not aligned to 8 bytes", h.Addr))
		return
	}
	var old uint64
	if ok {
		old, ok = span.Update(atomicChange(h.Opcode, h.Value, h.Compare))
	}
	if !ok {
		q.denied("atomic", q.user.Explain(word, right))
		return
	}
	if h.Opcode != framing.OpAtomicWrite {
		q.queueAtomic(old)
	}
	q.carriedOut(h.Flags, 0)
}

// atomicChange returns what an atomic does to its word.
func atomicChange(op framing.Opcode, value, compare uint64) func(uint64) uint64 {
	return func(old uint64) uint64 {
		switch {
		case op == framing.OpFetchAdd:
			return old + value
		case op == framing.OpCompareSwap && old != compare:
			return old
		}
		return value
	}
}

// flush has nothing to do for visibility, since requests are carried out in order.
func (q *QP) flush(h *framing.Header) {
	const placements, wholeRegion = 3, 1 << 8
	want := verbs.Access(h.Value&placements) * verbs.AccessFlushGlobal
	if want == 0 || h.Value&^(placements|wholeRegion) != 0 {
		q.refuse(framing.NakInvalidRequest, 0, fmt.Errorf("refused the peer's flush: its type and level are %#x", h.Value))
	} else if err := q.user.Flush(h.Addr, h.Compare, h.Key, want, h.Value&wholeRegion != 0); err != nil {
		q.denied("flush", err)
	} else {
		q.carriedOut(h.Flags, 0)
	}
}

func (q *QP) denied(what string, why error) {
	q.refuse(framing.NakAccess, 0, fmt.Errorf("refused the peer's %s: %w", what, why))
}

// refuse turns the arriving request away for good.
func (q *QP) refuse(code framing.NakCode, status verbs.Status, why error) {
	s := &q.resp
	q.frame, s.message.open, s.skipping = discarded, false, true
	if q.config.Type == verbs.UC && code != framing.NakOperation {
		q.turnAway(status, why, s.message.takesReceive)
		return
	}
	s.refusal = &refusal{code, status, why}
	if !s.replying() {
		q.failResponder()
	}
}

// failResponder ends the QP for its refusal, which Farewell then sends.
func (q *QP) failResponder() {
	s := &q.resp
	f, event := s.refusal, verbs.EventQPReqErr
	s.nak, s.nakCode = true, f.code
	if f.code == framing.NakAccess {
		event = verbs.EventQPAccessErr
	}
	if s.message.takesReceive {
		q.cause = q.report(f.status, f.why)
		q.failReceive(f.status)
	} else {
		q.cause = q.report(refusals[f.code].status, f.why)
	}
	if !s.message.takesReceive || s.message.write {
		q.owner.Raise(event)
	}
	q.enterError()
}
