package progress

import (
	"fmt"
	"time"
)

// armingCheck looks out for a program that waits for the event of a CQ which it has not armed.
type armingCheck struct {
	timer           *time.Timer
	running, warned bool
	missed          bool   // under check, the program has been given one
	announced       uint64 // the completions up to the last event
	stuck           uint64 // one more than those that had been polled, if some were waiting at the last look
	seconds         int    // since then
}

// watchArming follows an event, or a wait for one. The caller holds the lock.
func (c *CQ) watchArming() {
	if v := &c.arming; !v.running && !v.warned {
		v.running, v.stuck = true, 0
		Restart(&v.timer, time.Second, c.checkArming)
	}
}

func (c *CQ) checkArming() {
	g := c.LockAsleep()
	defer g.Unlock()
	v, q := &c.arming, c.queue
	v.running = !c.closed && (!q.Armed() || c.checked != nil && q.ArmedForAny() && q.Len() > 0)
	if !v.running {
		return
	}
	// Those that an event has announced may yet be seen to.
	switch polled, awaited := q.Polled(), c.channel.awaited.Load(); {
	case q.Len() == 0 || (polled < v.announced || v.announced == 0) && !awaited:
		v.stuck = 0
	case v.stuck != polled+1:
		v.stuck, v.seconds = polled+1, 1
	case !awaited && v.seconds < 10: // it may be busy, and not asleep in a poll of its own
		v.seconds++
	default:
		state := "is not armed"
		if q.Armed() {
			state = "was armed only after they came"
		}
		what := fmt.Sprintf("a CQ has had %d completions unpolled for over %d s, and %s, so no event will announce them; "+
			"call ibv_req_notify_cq again after each event, and then poll until it is empty", q.Len(), v.seconds, state)
		if c.checked != nil && (q.Armed() || v.announced > 0) { // or else it may only share the channel
			c.missedEvent(g, what)
		} else {
			v.warned = true
			c.engine.log.Warnf("%s", what)
		}
		return
	}
	v.timer.Reset(time.Second)
}
