package qp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the requester's handling of what the peer says about its requests.

// acknowledge completes the requests before ack.
func (q *QP) acknowledge(ack framing.MSN) error {
	oldest := q.msnAt(q.sq.Head())
	if !oldest.Before(ack) {
		return nil
	}
	if q.msnAt(q.req.next)-oldest < ack-oldest {
		return violation("it acknowledges request %d, which has not been sent", ack-1)
	}
	for q.sq.Head() != q.req.next {
		if w := q.sq.Front(); w.MSN == ack {
			break
		} else if w.Class == fetching {
			return violation("it acknowledges request %d without answering it", w.MSN)
		}
		q.finishSend(verbs.Success)
	}
	if q.req.refusals = 0; q.sq.Len() > 0 || q.attr.NotifySQDrained {
		q.advance()
	}
	return nil
}

// beginResponse checks the header of a frame that answers a read or an atomic.
func (q *QP) beginResponse(h *framing.Header) error {
	r, w := &q.req, (*queue.SendWQE)(nil)
	if r.fetches > 0 {
		w = q.sq.Front()
	}
	if w == nil || w.Class != fetching || w.MSN != h.MSN || (w.Op == verbs.OpRead) == (h.Opcode == framing.OpAtomicAck) {
		return violation("nothing awaits its %v for request %d", h.Opcode, h.MSN)
	}
	end := uint64(h.Offset) + uint64(h.Length)
	if w.Op != verbs.OpRead {
		binary.NativeEndian.PutUint64(r.word[:], h.Value)
		end = uint64(len(r.word))
	}
	if h.Offset != r.result.done || end > w.Total || h.Opcode.Ends() != (end == w.Total) {
		return violation("its %v of %d bytes at %d does not fit a read of %d", h.Opcode, h.Length, h.Offset, w.Total)
	}
	if h.Offset == 0 {
		if err := r.result.open(&q.user, w.List(), uint32(w.Total), verbs.AccessLocalWrite); err != nil {
			q.FailSend(verbs.LocProtErr, err)
			return nil
		}
	}
	if q.frame = response; w.Op != verbs.OpRead {
		q.placeResponse(r.word[:])
	}
	return nil
}

func (q *QP) placeResponse(p []byte) {
	if err := q.req.result.put(p); err != nil {
		q.FailSend(verbs.LocProtErr, err)
	}
}

func (q *QP) finishResponse() {
	r := &q.req
	r.count(q.sq.Front(), -1)
	r.refusals, r.result.done = 0, 0
	q.finishSend(verbs.Success)
	q.advance()
}

var refusals = map[framing.NakCode]struct {
	status verbs.Status
	why    string
}{
	framing.NakInvalidRequest: {verbs.RemInvReqErr, "the peer found it too long for its receive, misaligned, or not allowed by its qp_access_flags"},
	framing.NakAccess:         {verbs.RemAccessErr, "the peer's key does not allow it"},
	framing.NakOperation:      {verbs.RemOpErr, "the peer's receive has a bad key"},
	framing.NakSequence:       {verbs.RetryExcErr, "the peer's rq_psn is not this QP's sq_psn"},
}

var causes = map[framing.Cause]string{
	framing.CauseKey:       "the peer has no such key",
	framing.CauseDomain:    "the key is not of the protection domain of the peer's QP",
	framing.CauseRight:     "the peer's key lacks that right",
	framing.CauseRange:     "the key is good, and the range is outside its region",
	framing.CauseUnmapped:  "the peer has unmapped or protected that memory",
	framing.CauseQPAccess:  "the peer's qp_access_flags lack that right",
	framing.CauseLength:    "it is too long for the peer's receive",
	framing.CauseAlignment: "its address is not aligned to 8 bytes",
	framing.CauseDepth:     "more reads and atomics are in flight than the peer's max_dest_rd_atomic",
	framing.CauseMTU:       "the peer is in strict mode, and has another path_mtu",
}

// refused handles a refusal, which the peer sends only of the oldest request.
func (q *QP) refused(h *framing.Header) error {
	if !q.InFlight() || q.sq.Front().MSN != h.MSN {
		return violation("it refuses request %d, which is not the oldest in flight", h.MSN)
	}
	if h.Nak == framing.NakRNR {
		q.notReady(h.RNRTimer)
		return nil
	}
	refusal, w := refusals[h.Nak], q.sq.Front()
	why := errors.New(cmp.Or(causes[h.Cause], refusal.why))
	if h.Nak == framing.NakOperation { // the cause is in the receive, and not in the request
		why = errors.New(refusal.why)
	}
	if h.Nak == framing.NakAccess && operations[w.Op].completion != verbs.WCSend {
		why = fmt.Errorf("%w: %d bytes at %#x, rkey %#x", why, w.Total, w.Addr, w.Key)
	}
	q.FailSend(refusal.status, why)
	return nil
}

func (q *QP) notReady(timer uint8) {
	const (
		forever = 7
		// A retry may send the whole window again, and OpReady ends the wait
		// anyway. So waits are not short, and those with no limit grow.
		shortest, longest = time.Millisecond, 64 * time.Millisecond
		// A poll here reads the socket, so a program that empties its CQ before it posts
		// again can be outrun as it never is on a NIC. It gets one try beyond rnr_retry.
		grace = 50 * time.Millisecond
	)
	r := &q.req
	q.stats.RNRWaits++
	q.notePeerStarved()
	wait := max(rnrWait(timer), shortest)
	switch retries := int(q.attr.RNRRetry); {
	case retries == forever:
		wait = max(wait, min(shortest<<min(r.refusals, 10), longest))
	case r.refusals >= retries && q.Strict():
		q.FailSend(verbs.RNRRetryExcErr, fmt.Errorf("strict: the peer had no receive posted in time, and rnr_retry is %d", retries))
		return
	case r.refusals == retries:
		wait = grace
	case r.refusals > retries:
		q.FailSend(verbs.RNRRetryExcErr, fmt.Errorf("the peer had no receive posted, and rnr_retry is %d", retries))
		return
	}
	r.refusals++
	r.waiting = true
	q.rewind(q.sq.Head(), 0)
	q.owner.StartTimer(wait)
}

// rnrWait decodes min_rnr_timer. From code 2, 20 µs, every second code doubles,
// and 0 stands for 32.
func rnrWait(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch code {
	case 0:
		code = 32
	case 1:
		return unit
	}
	return unit * time.Duration(2+code%2) << (code/2 - 1)
}

// peerReady retries at once, and does not count the refusal.
func (q *QP) peerReady(msn framing.MSN) {
	if r := &q.req; r.waiting && q.sq.Front().MSN == msn {
		r.waiting = false
		r.refusals--
	}
}

// Timer ends the wait that Owner.StartTimer announced.
func (q *QP) Timer() {
	if q.req.waiting = false; q.probe != nil && q.Receiving() {
		q.TracePosts()
		q.advance()
	}
}
