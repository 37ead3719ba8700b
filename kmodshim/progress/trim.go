package progress

import "time"

// trimEvery is how long a link in shared memory must be idle to give its pages back.
const trimEvery = 250 * time.Millisecond

// grew has l trimmed once it is idle.
func (g *Group) grew(l *Conn) {
	if g.grown == nil {
		g.grown = map[*Conn]struct{}{}
	}
	if g.grown[l] = struct{}{}; len(g.grown) == 1 {
		Restart(&g.trimmer, trimEvery, g.trim)
	}
}

func (g *Group) trim() {
	g.LockAsleep()
	defer g.Unlock()
	for l := range g.grown {
		if l.Local.Trim() {
			delete(g.grown, l)
		}
	}
	if len(g.grown) > 0 {
		g.trimmer.Reset(trimEvery)
	}
}
