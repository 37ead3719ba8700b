package progress

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/notify"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp/check"
)

// maxSpinCQs is the most CQs that a waiter will poll in turn rather than sleep.
const maxSpinCQs = 8

// Channel is a completion channel. The zero value is ready.
type Channel struct {
	events  notify.Queue[*CQ]
	waits   pace.Waits
	awaited atomic.Bool // a waiter has gone to sleep since the last event was taken

	few atomic.Pointer[[]*CQ] // the CQs, unless they are more than maxSpinCQs

	mu     sync.Mutex // taken after a group's lock
	cqs    map[*CQ]struct{}
	leased map[*CQ]struct{} // those whose polls have started a lease since the last wait
}

func (ch *Channel) setMember(c *CQ, member bool) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.cqs == nil {
		ch.cqs, ch.leased = map[*CQ]struct{}{}, map[*CQ]struct{}{}
	}
	if member {
		ch.cqs[c] = struct{}{}
	} else {
		delete(ch.cqs, c)
		delete(ch.leased, c)
	}
	ch.few.Store(nil)
	if len(ch.cqs) <= maxSpinCQs {
		ch.few.Store(new(slices.Collect(maps.Keys(ch.cqs))))
	}
}

func (ch *Channel) noteLease(c *CQ) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if _, member := ch.cqs[c]; member {
		ch.leased[c] = struct{}{}
	}
}

// concerned returns the CQs that a waiter must see to, and whether it may spin on them.
func (ch *Channel) concerned() (cqs []*CQ, spin bool) {
	if few := ch.few.Load(); few != nil {
		return *few, true
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if len(ch.leased) > 0 {
		cqs, ch.leased = slices.Collect(maps.Keys(ch.leased)), map[*CQ]struct{}{}
	}
	return cqs, false
}

// FD returns a descriptor from which eight bytes can be read for each event.
// That read, like a Spin that returns true, entitles the caller to one Take.
func (ch *Channel) FD() (int, error) { return ch.events.FD() }

// Spin serves the sockets for a moment on behalf of a caller that is about to
// sleep, and reports whether an event came. If none did, they are the worker's again.
func (ch *Channel) Spin() bool {
	cqs, spin := ch.concerned()
	if len(cqs) > 0 && cqs[0].checked != nil {
		check.Idle()
	}
	spun := false
	until := ch.waits.Begin(Now())
	got := ch.events.Spin(func() bool {
		if !spin || Now() >= until {
			return false
		}
		spun = true
		eachGroup(cqs, func(g *Group, c *CQ) {
			g.lease.polled(c)
		})
		return true
	})
	if spun || !got {
		eachGroup(cqs, func(g *Group, _ *CQ) {
			g.lease.Waited(got)
			if !got {
				g.lease.giveBack()
				for _, c := range cqs {
					if c.group.Load() == g && !c.queue.Armed() && c.arming.announced == 0 { // and it never was
						c.watchArming()
					}
				}
			}
		})
	}
	ch.awaited.Store(!got)
	return got
}

// eachGroup calls f under the lock of each CQ's group, passing over neighbours that share one.
func eachGroup(cqs []*CQ, f func(*Group, *CQ)) {
	var last *Group
	for _, c := range cqs {
		if c.group.Load() != last {
			last = c.Lock()
			f(last, c)
			last.Unlock()
		}
	}
}

// Take returns the CQ of the oldest event, unless that CQ has been closed meanwhile.
func (ch *Channel) Take() (*CQ, bool) {
	ch.waits.End(Now())
	ch.awaited.Store(false)
	return ch.events.Take()
}

// Wait returns the CQ of the next event.
func (ch *Channel) Wait(ctx context.Context) (*CQ, error) {
	if ch.Spin() {
		if c, ok := ch.Take(); ok {
			return c, nil
		}
	}
	defer func() {
		ch.waits.End(Now())
		ch.awaited.Store(false)
	}()
	return ch.events.Wait(ctx)
}

// Close closes a channel that no CQ uses.
func (ch *Channel) Close() { ch.events.Close() }
