package qp

import (
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file is the engine's side of the send queue: requests come in, and their completions go out.

// Fresh returns how many requests have been posted and not yet taken, and the length of the first.
func (q *QP) Fresh() (n int, length uint64) {
	if n = int(q.sq.Posted() - q.sq.Tail()); n > 0 {
		length = q.sq.At(q.sq.Tail()).Total
	}
	return n, length
}

// Type returns the QP's transport service, which for XRC is RC.
func (q *QP) Type() verbs.QPType { return q.config.Type }

// Defer lets n more requests be posted with no doorbell. The owner then owes a call of TakeSends.
func (q *QP) Defer(n uint64) {
	if q.Strict() { // each buffer must be seen as it was posted
		q.scrutinize()
	} else {
		q.sq.Defer(n)
	}
}

// TakeSends starts on the requests that have been posted, and returns how many they are.
func (q *QP) TakeSends() int {
	q.sq.Listen()
	first, msn := q.sq.Take(), q.req.nextMSN
	var always uint8
	if q.config.SignalAll {
		always = uint8(verbs.SendSignaled)
	}
	locals := false
	for pos, tail := first, q.sq.Tail(); pos != tail; pos++ {
		w := q.sq.At(pos)
		w.Class, w.Flags, w.MSN = operationOf(w).class, w.Flags|always, msn
		if w.Class != local {
			msn++
		} else {
			locals = true
		}
	}
	q.req.nextMSN = msn
	if q.general || locals || q.attr.State != verbs.StateRTS {
		q.tookUnusual(locals)
	}
	return int(q.sq.Tail() - first)
}

func (q *QP) tookUnusual(locals bool) {
	if q.TracePosts(); q.Strict() {
		q.scrutinize()
	}
	switch state := q.attr.State; {
	case state == verbs.StateErr, state == verbs.StateSQE:
		q.flushSends()
	case state < verbs.StateRTS: // they raced with a reset
		q.dropSends()
	case locals, q.config.Type == verbs.UD:
		q.advance()
	}
}

func (q *QP) dropSends() {
	q.sq.Reset()
	q.req = requester{next: q.sq.Head(), begun: q.sq.Head()}
}

// finishSend takes the oldest request off the queue.
func (q *QP) finishSend(status verbs.Status) {
	w := q.sq.Pop()
	if status == verbs.Success {
		switch w.Class {
		case local:
		case fetching:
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
	}
	cq := q.config.SendCQ
	e := cq.Reserve()
	e.ID, e.Status, e.ByteLen = w.ID, uint32(status), uint32(w.Total)
	e.Opcode, e.QPN = uint32(operationOf(w).completion), q.config.Num
	q.sq.Report()
	cq.Commit(e, false)
}
