package qp

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has a requester's waits: above all, for its peer to post a receive.

// hold is what keeps a requester back.
type hold uint8

const (
	free    hold = iota
	toTry        // a wait has run out: only the start of the refused request may go
	trying       // that has gone, and the rest waits to hear how it fared
	refused      // for want of a receive
	delayed      // by a fault rule
)

// pause keeps the requester back for a time.
func (r *Requester) pause(why hold, d time.Duration) {
	r.hold, r.until = why, r.q.owner.Now()+d
	r.q.setTimer()
}

// resume follows the end of that time.
func (r *Requester) resume() {
	if r.hold == refused {
		r.hold = toTry
	} else if r.hold != toTry {
		r.hold = free
	}
	r.settle()
}

// NotReady acts on an RNR NAK of the oldest request, which is in flight: it will be sent again, or fail.
func (r *Requester) NotReady(timer uint8) {
	if wait := r.RNRWait(timer, 10); wait > 0 {
		r.rewind(r.sq.Head(), 0)
		r.pause(refused, wait)
	}
}

// RNRWait counts such a NAK. It returns how long to wait, or 0 if the request has failed.
func (r *Requester) RNRWait(timer uint8, doublings int) time.Duration {
	const (
		forever = 7
		// Ready ends the wait anyway. So waits are not short, and those with no limit grow.
		shortest = time.Millisecond
		// A poll here reads the socket, so a program that empties its CQ before it posts
		// again can be outrun as it never is on a NIC. It gets one try beyond rnr_retry.
		grace = 50 * time.Millisecond
	)
	q := r.q
	q.stats.RNRWaits++
	q.Counts[hw.RNRNaks]++
	r.warnIfStalled()
	wait := max(rnrWait(timer), shortest)
	switch retries := int(q.attr.RNRRetry); {
	case retries == forever:
		wait = max(wait, shortest<<min(r.refusals, doublings))
	case r.refusals >= retries && q.Strict():
		r.Fail(verbs.RNRRetryExcErr, report.Strictly(fmt.Errorf("the peer had no receive posted in time, and rnr_retry is %d", retries)))
		return 0
	case r.refusals == retries:
		wait = grace
	case r.refusals > retries:
		r.Fail(verbs.RNRRetryExcErr, fmt.Errorf("the peer had no receive posted, and rnr_retry is %d", retries))
		return 0
	}
	r.refusals++
	return wait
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

// Ready says that the peer has a receive for the oldest request, or has given it one. That ends a
// wait at once, and its refusal is not counted.
func (r *Requester) Ready() {
	if r.hold == refused {
		r.refusals--
	}
	if r.hold != delayed {
		r.hold = free
	}
}
