package qp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file tells package check what the QP does, and makes the waits that it asks for.

// checkState is a probe's part in that.
type checkState struct {
	noted     uint64        // the first request that the check has not heard of
	lingering bool          // the requester is held for it
	landsAt   time.Duration // when bytes that wait for a poll must land, or 0
}

func (q *QP) beginCheck(p *Probes) {
	rq := q.Responder.rq
	q.check = p.Checker.NewQP(check.QPConfig{
		Num: q.config.Num, Ordinal: p.Ordinal, Type: q.config.Type, User: &q.user, Attr: &q.attr,
		SendCQ: check.Of(q.config.SendCQ), Receives: rq.check, Wake: p.Wake,
	})
	if !rq.shared {
		rq.setCheck(q.check.OwnReceives())
	}
	q.copies = p.Checker.Full // so that it sees every byte
}

// stateChanging comes before a change that the program has asked for.
func (q *QP) stateChanging(next *verbs.QPAttr) {
	switch {
	case q.check == nil:
	case next.State == verbs.StateErr, next.State == verbs.StateReset:
		q.check.Stopping()
	case next.State == verbs.StateRTR && q.attr.State == verbs.StateInit:
		source, peer, _ := q.config.Sources.Resolve(&next.AH) // a UD QP has only the first
		q.check.Connect(source, peer, next.DestQPN)
	}
}

func (q *QP) endCheck(reset bool) {
	if q.check != nil {
		q.check.End(reset)
	}
}

// notePosts tells of the requests that have been posted since it last did.
func (q *QP) notePosts() {
	if q.check == nil || q.attr.State < verbs.StateRTS {
		return
	}
	for p, sq := q.probe, &q.Requester.sq; p.noted < sq.Posted(); p.noted++ {
		w := sq.At(p.noted)
		class := operationOf(w).class
		q.check.Posted(w, class == Carrying, class == Fetching, q.config.SignalAll || w.Has(verbs.SendSignaled))
	}
}

// lingers reports whether the request at next must wait before it is sent.
func (r *Requester) lingers() bool {
	wait := r.q.check.Wait(int(r.next - r.sq.Head()))
	r.q.probe.lingering = wait > 0
	if wait > 0 {
		r.pause(delayed, wait)
	}
	return wait > 0
}

// lingerEarly is lingers before the protocol is told that there is something to send. It would
// send its acknowledgements at once, in place of with the request.
func (r *Requester) lingerEarly() {
	if r.q.check != nil && r.hold == free && r.next == r.begun && r.sendable() != nil {
		r.lingers()
	}
}

// Race says that the QP's requests come from callers which know nothing of each other, until RESET.
func (q *QP) Race() {
	if q.check != nil {
		q.check.Racing = true
	}
}

// Wake follows Probes.Wake.
func (q *QP) Wake() {
	if r := &q.Requester; q.check != nil && q.probe.lingering && r.hold == delayed {
		r.until = 0
		r.resume()
	}
}

// Hurry ends the waits of a QP under check for good: see check.QP.Hurry. It reports whether it is such a QP.
func (q *QP) Hurry(how string) bool {
	if q.check == nil || !q.check.Full {
		return false
	}
	q.check.Hurry(how)
	q.Wake()
	return true
}

// awaitPoll follows a completion whose bytes may wait for it to be polled.
func (q *QP) awaitPoll() {
	if p := q.probe; p.landsAt == 0 && q.check.Full {
		p.landsAt = q.check.Due()
		if p.landsAt != 0 {
			q.setTimer()
		}
	}
}

func (q *QP) landOverdue(now time.Duration) {
	if p := q.probe; p != nil && p.landsAt != 0 && p.landsAt <= now {
		q.check.Expire()
		p.landsAt = q.check.Due()
	}
}

// store is Span.Store for the bytes of a message.
func (q *QP) store(claim *check.Claim, span mem.Span, p []byte) bool {
	if q.check == nil || span.Addr() == 0 {
		return span.Store(p)
	}
	return q.check.Store(claim, span, p)
}

// claimFor says that the message which has begun is for a claim, which may be nil, and will complete on cq.
func (s *Sink) claimFor(claim *check.Claim, cq *queue.CQ) {
	if claim != nil && s.open {
		s.claim = claim
		s.steps.q.check.Arriving(claim, s.total, !s.stepwise && cq.Gate() != nil && !mem.AnyOffloaded())
	}
}

// tagReceive comes before the completion of the receive that the responder holds.
func (r *Responder) tagReceive(e *queue.CQE) any {
	claim, length := r.held.claim, e.ByteLen
	if e.Opcode == uint32(verbs.WCRecvWriteImm) {
		length = 0
	}
	r.held.claim = nil
	defer r.q.awaitPoll()
	return r.q.check.Received(claim, length, verbs.Status(e.Status))
}

// tagRequest comes before that of a request, if it is to have one.
func (q *QP) tagRequest(w *queue.SendWQE, status verbs.Status) {
	claim := q.check.Finished(status)
	if status != verbs.Success || w.Has(verbs.SendSignaled) {
		q.config.SendCQ.Tag = claim
	}
	if w.Class == Fetching {
		q.awaitPoll()
	}
}

// serving tells of a one-sided request of the peer's.
func (r *Responder) serving(req *Request) {
	at := verbs.SGE{Addr: req.Addr, Length: req.Length, LKey: req.Key}
	if req.Op != verbs.OpRead && operations[req.Op].class != Carrying {
		at.Length = wordSize
	}
	var span mem.Span
	for _, right := range [...]verbs.Access{verbs.AccessRemoteWrite, verbs.AccessRemoteRead, verbs.AccessRemoteAtomic} {
		if found, ok := r.user.Resolve(at, right); ok {
			span = found
			break
		}
	}
	r.q.check.Serving(req.Op, span, at.Length)
}

// pause is a step that takes a moment.
func pause() *step {
	return &step{blocks: true, call: func() error {
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(check.PiecePause))), nil) // a shorter one will do
		return nil
	}}
}

// SetCheck puts a new shared queue under check.
func (r *RecvQueue) SetCheck(c *check.Checker) { r.setCheck(c.NewReceives(&r.user)) }

func (r *RecvQueue) setCheck(c *check.Receives) {
	if c != nil {
		r.check, r.plain, r.noted, r.ring.Attentive = c, false, r.ring.Head(), true
		r.ring.Listen()
	}
}

// notePosts is QP.notePosts for receives. The caller has locked r.
func (r *RecvQueue) notePosts() {
	for ; r.check != nil && r.noted < r.ring.Posted(); r.noted++ {
		r.check.Posted(r.ring.At(r.noted))
	}
}
