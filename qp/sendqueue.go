package qp

import (
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file is the engine's side of the send queue: requests come in, and their completions go out.

// Fresh returns how many requests have been posted and not yet taken, and the length of the first.
func (q *QP) Fresh() (n int, length uint64) {
	sq := &q.Requester.sq
	if n = int(sq.Posted() - sq.Tail()); n > 0 {
		length = sq.At(sq.Tail()).Total
	}
	return n, length
}

// Defer lets n more requests be posted with no doorbell. The owner then owes a call of TakeSends.
func (q *QP) Defer(n uint64) {
	if q.check != nil { // each buffer must be seen as it was posted
		q.notePosts()
	} else {
		q.Requester.sq.Defer(n)
	}
}

// TakeSends starts on the requests that have been posted, and returns how many they are.
func (q *QP) TakeSends() int {
	r := &q.Requester
	r.sq.Listen()
	first, msn := r.sq.Take(), r.nextMSN
	var always uint8
	if q.config.SignalAll {
		always = uint8(verbs.SendSignaled)
	}
	locals := false
	for pos, tail := first, r.sq.Tail(); pos != tail; pos++ {
		w := r.sq.At(pos)
		w.Class, w.Flags, w.MSN = operationOf(w).class, w.Flags|always, msn
		if w.Class != local {
			msn++
		} else {
			locals = true
		}
	}
	r.nextMSN = msn
	if !q.plain || locals || q.attr.State != verbs.StateRTS {
		q.tookUnusual(locals)
	}
	return int(r.sq.Tail() - first)
}

func (q *QP) tookUnusual(locals bool) {
	q.TracePosts()
	q.notePosts()
	switch state := q.attr.State; {
	case state == verbs.StateErr, state == verbs.StateSQE:
		q.Requester.flush()
	case state < verbs.StateRTS: // they raced with a reset
		q.Requester.clear()
	case locals:
		q.Requester.settle()
	}
	q.Requester.lingerEarly()
}

// clear drops every request.
func (r *Requester) clear() {
	r.sq.Reset()
	if p := r.q.probe; p != nil {
		p.noted = r.sq.Head()
	}
	r.cursor, r.result.done = cursor{next: r.sq.Head(), begun: r.sq.Head()}, 0
	r.flush()
}

// flush fails every request.
func (r *Requester) flush() {
	for r.sq.Len() > 0 {
		r.finish(verbs.WRFlushErr)
	}
	r.next, r.begun, r.offset, r.fetches, r.landing = r.sq.Head(), r.sq.Head(), 0, 0, false
	r.result.close()
	r.result.steps.cancel()
	r.ahead.clear()
}

// finish takes the oldest request off the queue.
func (r *Requester) finish(status verbs.Status) {
	q, w := r.q, r.sq.Pop()
	if q.check != nil {
		q.tagRequest(w, status)
	}
	if status == verbs.Success {
		switch w.Class {
		case local:
		case Fetching:
			q.stats.SentMessages++
			q.stats.ReceivedMessages++
			q.stats.ReceivedBytes += w.Total
		default:
			q.stats.SentMessages++
			q.stats.SentBytes += w.Total
		}
		if !w.Has(verbs.SendSignaled) {
			return
		}
	} else {
		q.Counts.SendFailed(status)
	}
	cq := q.config.SendCQ
	e := cq.Reserve()
	e.ID, e.Status, e.ByteLen = w.ID, uint32(status), uint32(w.Total)
	e.Opcode, e.QPN = uint32(operationOf(w).completion), q.config.Num
	r.sq.Report()
	cq.Commit(e, false)
}
