package qp

import (
	"time"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the two parties that a QP calls, during the call that causes it.

// Owner is the QP's place in the world. It must not call back.
type Owner interface {
	// Raise delivers an asynchronous event.
	Raise(verbs.EventType)
	// Failed reports a fault that has completed a request in error or ended the QP.
	Failed(err error)
	// Warn reports what a program is unlikely to intend, once for each kind of cause.
	Warn(what error)
	// Ended says that the QP has entered ERR. Before the program can poll, the owner must end its links.
	Ended()
	// Now reads a monotonic clock.
	Now() time.Duration
	// SetTimer asks for a call of QP.Timer at that time, in place of any earlier request.
	SetTimer(at time.Duration)
	// Background runs work, which may block, beside the QP's callers. Then it runs done as one of them, and
	// drives the QP's links again.
	Background(work, done func())
}

// Protocol is what carries a QP's messages, as the QP sees it.
type Protocol interface {
	// Reset says that the QP is in RESET.
	Reset()
	// Answering returns how many responses to reads and atomics have still to leave.
	Answering() int
	// Replenished says that a receive has been posted since a request was found NotReady.
	Replenished()
	// Expired says that the time given to SetDeadline has come.
	Expired()
}

// Passive is a Protocol that needs to hear of nothing. Others may embed it.
type Passive struct{}

// Reset implements Protocol.
func (Passive) Reset() {}

// Answering implements Protocol.
func (Passive) Answering() int { return 0 }

// Replenished implements Protocol.
func (Passive) Replenished() {}

// Expired implements Protocol.
func (Passive) Expired() {}

// SetProtocol gives a new QP its protocol.
func (q *QP) SetProtocol(p Protocol) { q.protocol = p }

// Now reads the owner's clock.
func (q *QP) Now() time.Duration { return q.owner.Now() }

// SetDeadline asks for a call of Protocol.Expired at that time, in place of any earlier request. A program
// that polls meets it to some microseconds, and one that sleeps to about a millisecond.
func (q *QP) SetDeadline(at time.Duration) {
	q.deadline = at
	q.setTimer()
}

func (q *QP) setTimer() {
	at := sooner(q.deadline, q.Requester.until)
	if q.probe != nil {
		at = sooner(at, q.probe.landsAt)
	}
	if at != 0 {
		q.owner.SetTimer(at)
	}
}

// sooner takes 0 for never.
func sooner(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

// Timer follows Owner.SetTimer.
func (q *QP) Timer() {
	if !q.Receiving() {
		return
	}
	q.TracePosts()
	now, r := q.owner.Now(), &q.Requester
	q.landOverdue(now)
	if r.until != 0 && r.until <= now {
		r.until = 0
		r.resume()
	}
	if q.deadline != 0 && q.deadline <= now {
		q.deadline = 0
		q.protocol.Expired()
	}
	q.setTimer()
}
