package qp

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file explains what would otherwise be a silent hang.

// A warning is given once in a QP's life.
type warning uint8

const (
	noReceive warning = iota
	tooEarly
	wrongQKey
	wrongLength
	wrongAccess
	neverSignaled
	peerStarved
	starvedHere
)

func (q *QP) warned(w warning) bool { return q.reported&(1<<w) != 0 }

// first notes a warning, and reports whether it is new.
func (q *QP) first(w warning) bool {
	news := !q.warned(w)
	q.reported |= 1 << w
	return news
}

// A stall is a run of refusals of one request.
type stall struct {
	request uint64 // its position, plus one
	since   time.Duration
}

// lasts counts a refusal, and reports whether the run has gone on for a second.
func (s *stall) lasts(request uint64, now time.Duration) bool {
	if s.request != request+1 {
		*s = stall{request + 1, now}
	}
	return now-s.since >= time.Second
}

func (r *Requester) warnIfStalled() {
	if q, w := r.q, r.sq.Front(); r.stall.lasts(r.sq.Head(), q.owner.Now()) && q.first(peerStarved) {
		q.owner.Warn(fmt.Errorf("%v with wr_id %#x has waited a second for the peer to post a receive; rnr_retry is %d, and 7 means for ever",
			w.Op, w.ID, q.attr.RNRRetry))
	}
}

func (r *Responder) warnIfStalled() {
	if q := r.q; r.stall.lasts(r.count, q.owner.Now()) && q.first(starvedHere) {
		queue := "this QP"
		if r.rq.shared {
			queue = "its SRQ"
		}
		q.owner.Warn(fmt.Errorf("the peer's message has waited a second for a receive, and none is posted to %s", queue))
	}
}

// NoteFull hears that the send queue has refused a post for want of room.
func (q *QP) NoteFull() {
	sq := &q.Requester.sq
	taken := sq.Taken()
	if q.config.SignalAll || taken == 0 || taken < int(q.config.Cap.MaxSendWR) || q.attr.State != verbs.StateRTS || q.warned(neverSignaled) {
		return
	}
	for i := range uint64(taken) {
		if sq.At(sq.Posted() - 1 - i).Has(verbs.SendSignaled) {
			return
		}
	}
	q.first(neverSignaled)
	what := fmt.Errorf("the send queue is full for good: none of its %d requests is signalled, and only polling a completion frees slots; "+
		"set IBV_SEND_SIGNALED on at least one request in every %d", taken, q.config.Cap.MaxSendWR)
	q.owner.Warn(what)
	if q.check != nil {
		q.check.Blame(report.Unsignalled, what)
	}
}
