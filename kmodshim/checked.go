package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/link"
)

// This file sends the requests that the check has kept waiting.

func (q *QP) wake() {
	g := q.Lock()
	defer g.Unlock()
	if !q.Closed {
		q.Machine.Wake()
		q.transport.kick(g)
		g.Flush(link.Frames)
	}
}

// hurry is for a QP that its program is done with: see check.QP.Hurry.
func (q *QP) hurry(g *progress.Group, how string) {
	if q.Machine.Hurry(how) {
		q.transport.kick(g)
	}
}

func (d *Device) hurry(how string) {
	if d.host.Checker.Checks() {
		each(d.allQPs(), func(q *QP, g *progress.Group) {
			q.hurry(g, how)
			g.Flush(link.Frames)
		})
	}
}
