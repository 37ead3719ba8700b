package progress

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// This file keeps track of who may still be using registered memory: a group's caller, a batch that
// has not all left, or the kernel, after a zero-copy send.

const (
	// releaseTime is how long the kernel gets to release zero-copy sends. It takes a round trip.
	releaseTime = 100 * time.Millisecond
	releasePoll = 50 * time.Microsecond
)

var errHeldMemory = errors.New("the kernel held on to memory that is being deregistered")

// inUse is the groups that may be touching registered memory: those that have been locked
// since Quiesce last looked at them, or whose output points into it.
type inUse struct {
	mu     sync.Mutex // taken after any other lock
	groups map[*Group]struct{}
}

func (u *inUse) set(g *Group, in bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case !in:
		delete(u.groups, g)
	case u.groups == nil:
		u.groups = map[*Group]struct{}{g: {}}
	default:
		u.groups[g] = struct{}{}
	}
}

func (u *inUse) list() []*Group {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.groups))
}

// memory is a group's part in that.
type memory struct {
	g       *Group
	inUse   bool               // the group is in Engine.inUse, or has ended
	holders map[*Conn]struct{} // links whose output may point into registered memory
	closing []*closing         // while there are any, failed completions are withheld
}

// closing is a use of registered memory that goes on after its link or its QP has ended.
type closing struct {
	member
	done chan struct{}
}

// enter follows each taking of the group's lock.
func (m *memory) enter() {
	if !m.inUse {
		m.inUse = true
		m.g.engine.inUse.set(m.g, true)
	}
}

// hold notes that l's output may point into registered memory after the group is unlocked.
func (m *memory) hold(l *Conn) {
	if m.holders == nil {
		m.holders = map[*Conn]struct{}{}
	}
	m.holders[l] = struct{}{}
}

// reap takes back l's batches if the kernel has released them all: notices may come in any order.
func (m *memory) reap(l *Conn) {
	if l.pinned && l.pinner.Released() {
		for _, out := range l.held {
			m.g.work().recycle(out)
		}
		l.pinned, l.held, l.recalled = false, nil, false
	}
}

// close detaches l, and closes it with orderly, or if that is nil with a reset. If the kernel holds
// its memory, that happens in the background.
func (m *memory) close(l *Conn, orderly func()) {
	m.reap(l)
	batches := append(l.held, l.out)
	m.g.detach(l)
	end := func() {
		if l.pinned {
			closePinned(l, orderly)
		} else if orderly != nil {
			orderly()
		} else {
			l.Link.Abort()
		}
		for _, out := range batches { // the kernel had their headers too
			if out != nil {
				out.Reset(0)
			}
		}
	}
	if l.pinned {
		m.g.Await(end)
	} else {
		end()
	}
}

// Await runs wait in the background. Until it returns, failed completions are withheld and UnlockAndWait blocks.
func (g *Group) Await(wait func()) {
	c := &closing{done: make(chan struct{})}
	c.group.Store(g)
	g.memory.closing = append(g.memory.closing, c)
	g.engine.closing.Add(1)
	go func() {
		wait()
		g := c.LockAsleep()
		g.memory.closing, g.unfinished = slices.DeleteFunc(g.memory.closing, func(other *closing) bool { return other == c }), true
		g.Unlock()
		g.engine.closing.Add(-1)
		close(c.done)
	}()
}

func closePinned(l *Conn, orderly func()) {
	for deadline := Now() + releaseTime/10; orderly != nil && Now() < deadline; time.Sleep(releasePoll) {
		if l.pinner.Released() {
			orderly()
			return
		}
	}
	l.pinner.Revoke(releaseTime) // only a reset takes back memory that the program may now change
	l.Link.Abort()
}

// Quiesce returns once nothing will touch r through a key that was removed before the call.
func (e *Engine) Quiesce(r *mem.Range) {
	deadline := Now() + releaseTime
	e.mu.Lock() // so that no group merges or ends meanwhile
	defer e.mu.Unlock()
	for _, g := range e.inUse.list() {
		for !g.memory.vacate(r, Now() >= deadline) {
			time.Sleep(releasePoll)
		}
	}
}

// vacate takes the lock, and reports whether it has made sure that no link refers to r, here or
// in the kernel. With force it always does.
func (m *memory) vacate(r *mem.Range, force bool) (done bool) {
	g := m.g
	g.Lock()
	defer g.UnlockAndWait()
	done = true
	for l := range m.holders {
		m.reap(l)
		switch {
		case !l.out.MayBorrow(r) && !slices.ContainsFunc(l.held, func(o *link.Output) bool { return o.MayBorrow(r) }):
		case l.pinned && !force:
			l.recalled, done = true, false
		case l.pinned:
			g.Break(l, errHeldMemory) // and the session resumes
		case !l.out.Detach():
			g.out.sourceGone(l)
		}
		if l.out == nil && !l.pinned {
			delete(m.holders, l)
		}
	}
	g.Finish()
	if len(m.holders)+len(m.closing) == 0 {
		m.inUse = false
		g.engine.inUse.set(g, false)
	}
	return done
}
