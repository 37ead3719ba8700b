package queue

import "github.com/tcpverbs/tcpverbs/internal/fifo"

// A Gate stands between a CQ and its pollers, who then see completions only after Show. Events come as ever.
type Gate interface {
	// Pass sees each completion just before they can, with the Tag that it was committed with.
	Pass(e *CQE, tag any)
}

// gating is a CQ's part in that.
type gating struct {
	gate Gate
	Tag  any             // for the next completion
	tags fifo.Queue[any] // of those that are hidden
}

// SetGate gives an empty queue a gate, unless it drops its oldest entries.
func (q *CQ) SetGate(g Gate) {
	if !q.config.IgnoreOverrun {
		q.gate, q.unusual = g, true
	}
}

// Gate returns that, or nil.
func (q *CQ) Gate() Gate { return q.gate }

// Hidden returns how many completions Show can show.
func (q *CQ) Hidden() int { return max(0, q.tags.Len()-q.withheld) }

// Show lets pollers see the next n.
func (q *CQ) Show(n int) {
	if n == 0 {
		return
	}
	for range n {
		e, tag := q.at(q.tail-uint64(q.tags.Len())), q.tags.Pop()
		q.gate.Pass(e, *tag)
		*tag = nil
	}
	publish(&q.Shared.Tail, q.tail-uint64(q.tags.Len()))
}

// ArmedForAny reports whether the next completion will bring an event at once.
func (q *CQ) ArmedForAny() bool { return q.armed == forAny && q.period == 0 }

// Remind gives the event that has been asked for, if there are completions.
func (q *CQ) Remind() {
	if q.Armed() && q.Len() > 0 {
		q.fire()
	}
}
