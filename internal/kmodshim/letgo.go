package kmodshim

import (
	"maps"
	"slices"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/mem"
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/qp"
)

// inUse is the groups that may be touching registered memory: those that have been locked
// since LetGo last looked at them, or whose output points into it.
type inUse struct {
	mu     sync.Mutex // taken after any other lock
	groups map[*group]struct{}
}

func (u *inUse) set(g *group, in bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case !in:
		delete(u.groups, g)
	case u.groups == nil:
		u.groups = map[*group]struct{}{g: {}}
	default:
		u.groups[g] = struct{}{}
	}
}

func (u *inUse) list() []*group {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.groups))
}

// locked follows each taking of g's lock.
func (g *group) locked() {
	if !g.inUse {
		g.inUse = true
		g.dev.inUse.set(g, true)
	}
}

// hold notes that l's output may point into registered memory after g is unlocked.
func (g *group) hold(l *link) {
	if g.holders == nil {
		g.holders = map[*link]struct{}{}
	}
	g.holders[l] = struct{}{}
}

// LetGo is Device.LetGo on every device, for memory that is leaving its regions.
func LetGo(r *mem.Range) {
	for _, d := range opened.list() {
		d.LetGo(r)
	}
}

// LetGo returns once nothing will touch r through a key that was removed before the call.
func (d *Device) LetGo(r *mem.Range) {
	deadline := now() + releaseTime
	d.mu.Lock() // so that no group merges or ends meanwhile
	defer d.mu.Unlock()
	for _, g := range d.inUse.list() {
		g.lock()
		for l := range g.holders {
			if g.letGo(l, r, deadline); !l.watchingRoom && !l.zeroCopy.Busy() {
				delete(g.holders, l)
			}
		}
		if g.settle(); len(g.holders) == 0 {
			g.inUse = false
			d.inUse.set(g, false)
		}
		g.unlock()
	}
}

// letGo makes sure that nothing queued on l, here or in the kernel, refers to r.
func (g *group) letGo(l *link, r *mem.Range, deadline pace.Instant) {
	switch {
	case !l.out.MayBorrow(r) && !slices.ContainsFunc(l.lent, func(o *qp.Output) bool { return o.MayBorrow(r) }):
	case !l.awaitRelease(deadline):
		g.breakLink(l, errHeldMemory) // and the session resumes
	case l.out != nil && !l.out.Detach():
		g.sourceGone(l)
	}
}
