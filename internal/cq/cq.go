// Package cq is a completion queue: its entries, its arming and its overrun. It
// has no lock and no clock of its own.
package cq

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// MaxSize bounds a queue. Memory is taken only as it fills.
const MaxSize = 1 << 22

// Owner hears from a Queue, during the call that causes it.
type Owner interface {
	// Notify delivers the event that Arm asked for.
	Notify()
	// Arrived reports the completion that Watch asked about.
	Arrived()
	// Overrun says, once, that a completion found the queue full.
	Overrun()
	// StartTimer asks for a call of Queue.Timer after d.
	StartTimer(d time.Duration)
}

// Config is what a Queue is made with.
type Config struct {
	Size          int
	Clock         func() time.Duration // stamps completions, if not nil
	IgnoreOverrun bool                 // a full queue drops its oldest entry
}

type arming uint8

const (
	unarmed arming = iota
	forSolicited
	forAny
)

type entry struct {
	wc verbs.WC
	// Polling a send's completion frees the slots up to its own, as on hardware.
	freed *uint32
	upTo  uint32
}

// Queue holds completions until they are polled.
type Queue struct {
	config  Config
	owner   Owner
	entries fifo.Queue[entry]
	overrun bool
	watched bool

	shelf Shelf
	offer uint64 // the turn of the completion on the shelf, or 0

	armed  arming
	count  int           // moderation: an event waits for this many completions,
	period time.Duration // or this long after the first
	seen   int
}

// New returns an empty queue.
func New(c Config, owner Owner) (*Queue, error) {
	q := &Queue{config: c, owner: owner}
	return q, q.Resize(c.Size)
}

// Size returns how many entries the queue can hold.
func (q *Queue) Size() int { return q.config.Size }

// Len returns how many it holds.
func (q *Queue) Len() int {
	q.Notice()
	return q.entries.Len()
}

// Resize changes the size, and keeps the entries.
func (q *Queue) Resize(size int) error {
	switch {
	case size < 1 || size > MaxSize:
		return fault.Invalid("a CQ takes 1 to %d entries, not %d", MaxSize, size)
	case size < q.Len():
		return fault.Invalid("the CQ holds %d entries, more than the new size of %d", q.Len(), size)
	}
	q.config.Size = size
	return nil
}

// Push adds a completion. If freed is not nil, polling it stores upTo there.
func (q *Queue) Push(wc *verbs.WC, solicited bool, freed *uint32, upTo uint32) {
	if q.overrun {
		return
	}
	if q.withdraw(); q.entries.Len() == q.config.Size {
		if !q.config.IgnoreOverrun {
			q.overrun = true
			q.owner.Overrun()
			return
		}
		q.pop()
	}
	e := q.entries.Push()
	e.wc, e.freed, e.upTo = *wc, freed, upTo
	if q.config.Clock != nil {
		e.wc.Timestamp = q.config.Clock()
	}
	if q.watched {
		q.watched = false
		q.owner.Arrived()
	}
	if q.armed == forAny || q.armed == forSolicited && (solicited || wc.Status != verbs.Success) {
		if q.seen++; q.seen >= q.count || q.period == 0 {
			q.fire()
		} else if q.seen == 1 {
			q.owner.StartTimer(q.period)
		}
	}
}

func (q *Queue) pop() *verbs.WC {
	e := q.entries.Pop()
	if e.freed != nil {
		*e.freed, e.freed = e.upTo, nil
	}
	return &e.wc
}

// Poll moves completions into dst, oldest first.
func (q *Queue) Poll(dst []verbs.WC) int {
	q.withdraw()
	n := min(len(dst), q.entries.Len())
	for i := range n {
		dst[i] = *q.pop()
	}
	return n
}

// Purge drops the completions of one QP.
func (q *Queue) Purge(qpn uint32) {
	q.withdraw()
	q.entries.Remove(func(e *entry) bool { return e.wc.QPN == qpn })
}

// Overrun reports whether the queue has overrun. It then takes nothing more.
func (q *Queue) Overrun() bool { return q.overrun }

// Arm asks for one event, on the next completion or the next solicited or failed one.
func (q *Queue) Arm(solicitedOnly bool) {
	if solicitedOnly {
		q.armed = max(q.armed, forSolicited)
	} else {
		q.armed = forAny
	}
}

// Watch asks to hear of the next completion, whatever the arming.
func (q *Queue) Watch() { q.watched = true }

// Armed reports whether an event has been asked for and not yet given.
func (q *Queue) Armed() bool { return q.armed != unarmed }

// Moderate holds each event until count completions have come or period has
// passed. With either at zero, events are not held.
func (q *Queue) Moderate(count int, period time.Duration) {
	q.count, q.period = count, period
	q.Timer()
}

// Timer gives an event that moderation holds.
func (q *Queue) Timer() {
	if q.seen > 0 {
		q.fire()
	}
}

func (q *Queue) fire() {
	q.armed, q.seen = unarmed, 0
	q.owner.Notify()
}
