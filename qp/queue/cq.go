package queue

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// MaxCQE bounds a CQ. Memory is taken only as it fills.
const MaxCQE = 1 << 22

// CQOwner hears from a CQ, during the call that causes it.
type CQOwner interface {
	// Notify delivers the event that Arm asked for.
	Notify()
	// Arrived reports the completion that Watch asked about.
	Arrived()
	// Overrun says, once, that a completion found the queue full.
	Overrun()
	// Withheld says that a failed completion, and those after it, wait for Release. Nothing
	// may use the memory of a flushed request once its program can see that.
	Withheld()
	// StartTimer asks for a call of CQ.Timer after d.
	StartTimer(d time.Duration)
}

// CQConfig is what a CQ is made with.
type CQConfig struct {
	Size          int
	Stamp         func(*CQE) // if not nil, sees each completion before a poller can
	IgnoreOverrun bool       // a full queue drops its oldest entry
}

type arming uint8

const (
	unarmed arming = iota
	forSolicited
	forAny
)

// CQ holds completions until they are polled.
type CQ struct {
	Shared *CompletionRing

	config   CQConfig
	owner    CQOwner
	entries  []CQE // a power of two long
	outgrown [][]CQE
	tail     uint64
	lost     CQE // stands in for the entry that an overrun has no room for

	gating
	unusual          bool // it has a Stamp or a gate
	overrun, watched bool
	withheld         int // completions

	armed  arming
	count  int           // moderation: an event waits for this many completions,
	period time.Duration // or this long after the first
	seen   int
}

// NewCQ returns an empty queue.
func NewCQ(c CQConfig, owner CQOwner) (*CQ, error) {
	q := &CQ{Shared: new(CompletionRing), config: c, owner: owner, unusual: c.Stamp != nil}
	q.grow()
	return q, q.Resize(c.Size)
}

// Size returns how many entries the queue can hold.
func (q *CQ) Size() int { return q.config.Size }

// Len returns how many it holds.
func (q *CQ) Len() int { return int(q.tail - q.head()) }

func (q *CQ) head() uint64 { return q.Shared.Head.Load() / headStep }

func (q *CQ) at(pos uint64) *CQE { return &q.entries[pos&uint64(len(q.entries)-1)] }

// Resize changes the size, and keeps the entries.
func (q *CQ) Resize(size int) error {
	switch {
	case size < 1 || size > MaxCQE:
		return fault.Invalid("a CQ takes 1 to %d entries, not %d", MaxCQE, size)
	case size < q.Len():
		return fault.Invalid("the CQ holds %d entries, more than the new size of %d", q.Len(), size)
	}
	q.config.Size = size
	return nil
}

// Reserve returns the next entry, zeroed. The caller fills it in, and calls Commit.
func (q *CQ) Reserve() *CQE {
	if n := q.Len(); (n >= len(q.entries) || n >= q.config.Size || q.overrun) && !q.makeRoom() {
		return &q.lost
	}
	e := q.at(q.tail)
	*e = CQE{}
	return e
}

func (q *CQ) makeRoom() bool {
	for !q.overrun {
		head := q.Shared.Head.Load()
		switch n := int(q.tail - head/headStep); {
		case n < min(q.config.Size, len(q.entries)):
			return true
		case n < q.config.Size:
			q.grow()
		case q.config.IgnoreOverrun:
			q.Shared.Head.CompareAndSwap(head, head+headStep)
		default:
			q.Spoil()
		}
	}
	return false
}

// Commit adds the entry that Reserve returned.
func (q *CQ) Commit(e *CQE, solicited bool) {
	if q.overrun {
		return
	}
	hidden := q.unusual && q.prepare(e)
	q.tail++
	if q.withheld > 0 || e.Status != uint32(verbs.Success) {
		q.withheld++
		if q.withheld == 1 {
			q.owner.Withheld()
		}
		return
	}
	if !hidden {
		publish(&q.Shared.Tail, q.tail)
	}
	if q.watched || q.armed != unarmed {
		q.announce(solicited)
	}
}

// prepare stamps a completion, and reports whether a gate hides it.
func (q *CQ) prepare(e *CQE) bool {
	if q.config.Stamp != nil {
		q.config.Stamp(e)
	}
	if q.gate != nil {
		*q.tags.Push(), q.Tag = q.Tag, nil
	}
	return q.gate != nil
}

// Release shows pollers the completions that were withheld, and gives any event that they are due.
func (q *CQ) Release() {
	publish(&q.Shared.Tail, q.tail-uint64(q.tags.Len()))
	for ; q.withheld > 0; q.withheld-- {
		q.announce(true)
	}
}

func (q *CQ) announce(solicited bool) {
	if q.watched {
		q.watched = false
		q.owner.Arrived()
	}
	if q.armed == forAny || q.armed == forSolicited && solicited {
		q.seen++
		if q.seen >= q.count || q.period == 0 {
			q.fire()
		} else if q.seen == 1 {
			q.owner.StartTimer(q.period)
		}
	}
}

// Purge drops the completions of one QP. The others close up towards the tail, so no
// entry moves to an earlier position, and no slot of a send queue is freed late.
func (q *CQ) Purge(qpn uint32) {
	q.Show(q.tags.Len())
	head, kept := q.Shared.Head.Or(1)/headStep, q.tail
	for pos := q.tail; pos != head; pos-- {
		if e := q.at(pos - 1); e.QPN != qpn {
			kept--
			if kept != pos-1 {
				*q.at(kept) = *e
			}
		}
	}
	q.Shared.Head.Store(kept * headStep)
}

// Spoil makes the queue take nothing more, as an overrun does.
func (q *CQ) Spoil() {
	if !q.overrun {
		q.overrun = true
		q.owner.Overrun()
	}
}

// Polled returns how many entries have ever been taken out.
func (q *CQ) Polled() uint64 { return q.head() }

// Overrun reports whether the queue has overrun. It then takes nothing more.
func (q *CQ) Overrun() bool { return q.overrun }

// Arm asks for one event, on the next completion or the next solicited or failed one.
func (q *CQ) Arm(solicitedOnly bool) {
	if solicitedOnly {
		q.armed = max(q.armed, forSolicited)
	} else {
		q.armed = forAny
	}
}

// Watch asks to hear of the next completion, whatever the arming.
func (q *CQ) Watch() { q.watched = true }

// Armed reports whether an event has been asked for and not yet given.
func (q *CQ) Armed() bool { return q.armed != unarmed }

// Moderate holds each event until count completions have come or period has
// passed. With either at zero, events are not held.
func (q *CQ) Moderate(count int, period time.Duration) {
	q.count, q.period = count, period
	q.Timer()
}

// Timer gives an event that moderation holds.
func (q *CQ) Timer() {
	if q.seen > 0 {
		q.fire()
	}
}

func (q *CQ) fire() {
	q.armed, q.seen = unarmed, 0
	q.owner.Notify()
}
