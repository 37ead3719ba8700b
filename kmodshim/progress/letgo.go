package progress

import (
	"maps"
	"slices"
	"sync"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// inUse is the groups that may be touching registered memory: those that have been locked
// since LetGo last looked at them, or whose output points into it.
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

// locked follows each taking of g's lock.
func (g *Group) locked() {
	if !g.inUse {
		g.inUse = true
		g.engine.inUse.set(g, true)
	}
}

// hold notes that l's output may point into registered memory after g is unlocked.
func (g *Group) hold(l *Conn) {
	if g.holders == nil {
		g.holders = map[*Conn]struct{}{}
	}
	g.holders[l] = struct{}{}
}

// LetGo returns once nothing will touch r through a key that was removed before the call.
func (e *Engine) LetGo(r *mem.Range) {
	deadline := Now() + releaseTime
	e.mu.Lock() // so that no group merges or ends meanwhile
	defer e.mu.Unlock()
	for _, g := range e.inUse.list() {
		g.Lock()
		for l := range g.holders {
			if g.letGo(l, r, deadline); !l.watchingRoom && !l.zeroCopy.Busy() {
				delete(g.holders, l)
			}
		}
		if g.Finish(); len(g.holders) == 0 {
			g.inUse = false
			e.inUse.set(g, false)
		}
		g.Unlock()
	}
}

// letGo makes sure that nothing queued on l, here or in the kernel, refers to r.
func (g *Group) letGo(l *Conn, r *mem.Range, deadline pace.Instant) {
	switch {
	case !l.out.MayBorrow(r) && !slices.ContainsFunc(l.lent, func(o *qp.Output) bool { return o.MayBorrow(r) }):
	case !l.awaitRelease(deadline):
		g.Break(l, errHeldMemory) // and the session resumes
	case !l.detachOutput():
		g.sourceGone(l)
	case l.Local != nil: // the end of a loan rings no bell
		g.listen(l)
	}
}
