package qp

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Requester is the sending half of a QP. A protocol calls Next for a request, takes its payload from
// Source, and says how much has gone with Advance. Later it tells of the peer's answer.
type Requester struct {
	q      *QP
	sq     queue.Send
	result Sink // of the read or atomic that is being answered
	ahead  readAhead
	finder mem.Finder
	cursor
}

// cursor has the requester's places in the send queue, which keep the order head <= next <= begun <= tail.
type cursor struct {
	next    uint64 // the request to send now,
	offset  uint32 // and how much of it has gone
	begun   uint64 // the first request of which nothing has ever gone
	nextMSN framing.MSN
	fetches int // reads and atomics between head and next
	long    int // those of them that the peer does not carry out as they arrive

	// A local fault in the request at next waits here until that is the oldest.
	status verbs.Status
	why    error

	hold     hold
	until    time.Duration // when that ends, or 0
	stall    stall
	refusals int // of the oldest request, less those that Ready forgave
	invalid  framing.Cause

	staged  bool // the payload at next is read ahead
	landing bool // the oldest request has all its result, which is not yet in memory
}

// Outstanding reports whether some request waits on the peer.
func (r *Requester) Outstanding() bool {
	return r.sq.Len() > 0 && (r.q.attr.State == verbs.StateRTS || r.draining())
}

// InFlight reports whether the peer may have seen part of an unfinished request.
func (r *Requester) InFlight() bool { return r.sq.Head() != r.begun }

func (r *Requester) draining() bool { return r.q.attr.State == verbs.StateSQD && r.InFlight() }

// Pending reports whether Next is worth calling.
func (r *Requester) Pending() bool { return r.next != r.sq.Tail() && r.sendable() != nil }

// Behind returns the payload of up to n requests after the one that Next returns.
func (r *Requester) Behind(n uint32) (bytes uint64) {
	for pos := r.next + 1; pos < min(r.sq.Tail(), r.next+1+uint64(n)); pos++ {
		if w := r.sq.At(pos); w.Class == Carrying {
			bytes += w.Total
		}
	}
	return bytes
}

// Position counts the requests, of any kind, before the one that Next returns.
func (r *Requester) Position() uint64 { return r.next }

// Upcoming returns the length of the request that Next will return, if that has a payload.
func (r *Requester) Upcoming() uint64 {
	if w := r.sendable(); w != nil && w.Class == Carrying {
		return w.Total
	}
	return 0
}

// sendable returns the request at next, if its turn has come.
func (r *Requester) sendable() *queue.SendWQE {
	if r.next == r.sq.Tail() || r.hold > toTry || r.why != nil || r.q.attr.State != verbs.StateRTS && r.next == r.begun {
		return nil
	}
	w := r.sq.At(r.next)
	if r.fetches > 0 && (w.Has(verbs.SendFence) || w.Class == Fetching && !r.mayFetch(w)) {
		return nil
	}
	if r.wireIsFull() && w.Class != local && r.q.config.Type == verbs.RC {
		return nil
	}
	return w
}

func (r *Requester) wireIsFull() bool { return r.next-r.sq.Head() >= MaxInFlight }

// mayFetch reports whether a read or an atomic may join those in flight. Short ones are carried out
// as they arrive, so a program that has asked for the most cannot tell if more are on their way.
func (r *Requester) mayFetch(w *queue.SendWQE) bool {
	asked := r.q.attr.MaxRdAtomic
	return r.fetches < int(asked) || asked == framing.MaxReads && r.fetches < r.q.ReadDepth() && r.long == 0 && w.Total <= CopyLimit
}

// count adds a read or an atomic to those in flight, or with -1 takes it away.
func (r *Requester) count(w *queue.SendWQE, change int) {
	r.fetches += change
	if w.Total > CopyLimit {
		r.long += change
	}
}

// Next returns the request whose turn has come, or nil. It may go on from offset, for up to left bytes of
// payload. If that is CopyLimit or less from the start, they go in one piece, and Source checks their keys.
func (r *Requester) Next() (w *queue.SendWQE, offset, left uint32) {
	for w = r.sendable(); w != nil && !r.mayStart(w); w = r.sendable() {
		r.settle()
	}
	if w != nil && w.Class == Carrying {
		left = uint32(w.Total) - r.offset
		r.staged = r.offloads(w)
		if r.staged {
			if left = r.readAhead(position{r.next, r.offset}); left == 0 {
				return nil, 0, 0
			}
		}
	}
	if r.hold == toTry {
		left = min(left, CopyLimit)
	}
	return w, r.offset, left
}

// mayStart reports whether the request at next is the protocol's to send.
func (r *Requester) mayStart(w *queue.SendWQE) bool {
	switch p := r.q.probe; {
	case r.offset > 0:
		return true
	case w.Class == local, p != nil && r.next == r.begun && p.strikesRequest(w):
		return false
	case r.q.check != nil && r.lingers():
		return false
	case r.q.check != nil:
		r.q.check.Start(int(r.next - r.sq.Head()))
	}
	r.status, r.why = r.check(w)
	return r.why == nil
}

// check finds the faults that keep a request from starting.
func (r *Requester) check(w *queue.SendWQE) (verbs.Status, error) {
	q, want, limit := r.q, verbs.Access(0), r.q.config.bounds.message
	if w.Class == Fetching {
		want = verbs.AccessLocalWrite
	}
	if q.config.Type == verbs.UD {
		if q.Strict() {
			limit = mtuBytes(q.probe.ActiveMTU())
		}
		if !q.probe.tracing() { // nothing else needs a datagram's number
			w.MSN = 0
		}
	}
	switch {
	case w.Total > limit:
		return verbs.LocLenErr, fmt.Errorf("%d bytes are more than the %d that a message can have", w.Total, limit)
	case w.Op == verbs.OpRead && w.Count > q.config.bounds.readSGE:
		return verbs.LocQPOpErr, fmt.Errorf("its %d elements are more than the device's max_sge_rd of %d", w.Count, q.config.bounds.readSGE)
	case w.Class == Fetching && w.Op != verbs.OpRead && w.Total != wordSize:
		return verbs.LocLenErr, fmt.Errorf("the result takes 8 bytes, not %d", w.Total)
	}
	if q.Strict() {
		if err := q.probe.checkRequest(w); err != nil {
			return verbs.RemInvReqErr, err
		}
	}
	if w.Class == Carrying && w.Total <= CopyLimit {
		return verbs.Success, nil
	}
	return verbs.LocProtErr, checkList(&q.user, w.List(), uint32(w.Total), want)
}

// Source returns the payload of the request that Next returned.
func (r *Requester) Source(w *queue.SendWQE) Source {
	if w.Class != Carrying {
		return Source{q: r.q}
	} else if w.Count == 0 {
		return Source{q: r.q, bytes: w.Inline()}
	} else if r.staged {
		return r.ahead.source(r.q)
	}
	return Source{q: r.q, user: &r.q.user, list: w.List()}
}

// TSOHeader returns the header of such a request, if it is verbs.OpTSO.
func (r *Requester) TSOHeader(w *queue.SendWQE) []byte { return r.sq.Header(w) }

// Advance says that the request that Next returned has started, and n more bytes of its payload have gone.
func (r *Requester) Advance(w *queue.SendWQE, n uint32) {
	if r.hold == toTry {
		// A peer that takes it says so with Ready, but an older release says nothing.
		r.pause(trying, 64*time.Millisecond)
	}
	if q := r.q; q.probe != nil && q.config.Type == verbs.UD { // no batch takes it from the queue
		q.probe.traceMessages(trace.Sent, w.Dest().QPN, w.MSN, 1)
	}
	r.begun, r.offset = max(r.begun, r.next+1), r.offset+n
	if w.Class != Carrying || uint64(r.offset) == w.Total {
		r.pass(w)
	}
}

// pass moves on from the request at next.
func (r *Requester) pass(w *queue.SendWQE) {
	r.next, r.offset = r.next+1, 0
	r.begun = max(r.begun, r.next)
	if w.Class == Fetching {
		r.count(w, 1)
	}
	if r.next != r.sq.Tail() && r.sq.At(r.next).Class == local {
		r.settle()
	}
}

// Discard says that the unreliable request that Next returned will not be sent. It counts as if it had been.
func (r *Requester) Discard(w *queue.SendWQE) {
	if err := checkList(&r.q.user, w.List(), uint32(w.Total), 0); err != nil {
		r.Fault(verbs.LocProtErr, err)
		return
	}
	r.q.stats.Dropped++
	r.pass(w)
}

// Fault fails the request that Next returned, once those before it have completed.
func (r *Requester) Fault(status verbs.Status, why error) {
	r.status, r.why = status, why
	r.settle()
}

// settle does whatever needs no protocol: local requests, and the faults of requests that have become the oldest.
func (r *Requester) settle() {
	q := r.q
	for w := r.sendable(); w != nil && w.Class == local; w = r.sendable() {
		if r.next == r.begun { // and not passed again after a refusal
			if q.probe != nil && q.probe.strikesRequest(w) {
				break
			}
			if r.status, r.why = verbs.MWBindErr, r.carryOutLocal(w); r.why != nil {
				break
			}
			r.begun++
		}
		r.next++
	}
	for r.sq.Head() != r.next && r.sq.Front().Class == local {
		r.finish(verbs.Success)
	}
	if why := r.why; why != nil && r.sq.Head() == r.next {
		r.why = nil
		r.Fail(r.status, why)
	}
	if q.attr.NotifySQDrained && q.attr.State == verbs.StateSQD && !r.InFlight() {
		q.attr.NotifySQDrained = false
		q.owner.Raise(verbs.EventSQDrained)
	}
}

func (r *Requester) carryOutLocal(w *queue.SendWQE) error {
	if w.Op == verbs.OpBindMW {
		return r.q.user.Bind(w.Bind())
	}
	return r.q.user.Invalidate(w.Key, false)
}

// Rewind makes the requester go on, at once, from a byte of a request in flight, or from the first that is
// not. It reports whether there is such a place, and otherwise changes nothing.
func (r *Requester) Rewind(msn framing.MSN, offset uint32) bool {
	pos := r.sq.Head()
	for pos != r.begun && (r.sq.At(pos).Class == local || r.sq.At(pos).MSN != msn) {
		pos++
	}
	if w := r.sq.At(pos); r.msnAt(pos) != msn || offset != 0 && (pos == r.begun || w.Class != Carrying || uint64(offset) >= w.Total) {
		return false
	}
	r.rewind(pos, offset)
	r.hold = free
	r.settle()
	return true
}

func (r *Requester) rewind(pos uint64, offset uint32) {
	if pos != r.next {
		r.why = nil // it will be found again
	}
	r.next, r.offset, r.fetches, r.long = pos, offset, 0, 0
	for at := r.sq.Head(); at != pos; at++ {
		if w := r.sq.At(at); w.Class == Fetching {
			r.count(w, 1)
		}
	}
}

// Lost says that an unreliable link has failed. What has wholly gone is complete, and the rest starts again.
func (r *Requester) Lost() {
	r.offset = 0
	r.CompleteSent()
}

// Renumber gives the oldest request an MSN, and the others those after it. None may be InFlight.
func (r *Requester) Renumber(first framing.MSN) {
	r.nextMSN = first
	for pos := r.sq.Head(); pos != r.sq.Tail(); pos++ {
		w := r.sq.At(pos)
		w.MSN = r.nextMSN
		if w.Class != local {
			r.nextMSN++
		}
	}
}

// msnAt returns the MSN of the first request, from pos on, that has one.
func (r *Requester) msnAt(pos uint64) framing.MSN {
	if pos == r.sq.Tail() {
		return r.nextMSN
	}
	return r.sq.At(pos).MSN
}
