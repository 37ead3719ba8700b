package progress

import (
	"github.com/tcpverbs/tcpverbs/qp/check"
)

// This file has a CQ's polls and events under check.

func (c *CQ) pollChecked(room int) {
	g := c.Lock()
	if c.queue.Len() == 0 {
		g.Unlock()
		check.Idle()
		c.serve()
		g = c.Lock()
	} else if g.lease.Overdue(g.Clock()) {
		g.lease.polled(c)
	}
	c.checked.Poll(room)
	g.Unlock()
}

// dawdle lets a completion slip in before the CQ is armed, as one may on any device.
func (c *CQ) dawdle() {
	committed := func() uint64 {
		defer c.Lock().Unlock()
		return c.queue.Polled() + uint64(c.queue.Len())
	}
	before, until := committed(), Now()+c.checked.Arming()
	check.Idle()
	for Now() < until && committed() == before {
		c.serve()
	}
}

// armedLate looks out for a program that will not poll for the completions which no event is due for.
func (c *CQ) armedLate() {
	if c.arming.missed {
		c.queue.Remind()
	} else if c.queue.Len() > 0 {
		c.watchArming()
	}
}

// missedEvent gives such a program the event, so that it need not hang.
func (c *CQ) missedEvent(g *Group, what string) {
	c.checked.Rousing(what)
	if !c.queue.Armed() {
		g.armed++
	}
	c.arming.missed, c.arming.running = true, false
	c.queue.Arm(false)
	c.queue.Remind()
}
