package progress

import (
	"time"

	"github.com/tcpverbs/tcpverbs/link"
)

// This file sends the probes that package loss calls for.

// sleeperWait is the least time between looks while nobody spins, since each then wakes a thread.
const sleeperWait = 500 * time.Microsecond

// probing is a Conn's part in that.
type probing struct {
	prober       link.Prober
	look, answer Timer
	sending      bool // its batch is a probe or an answer
}

// beginProbing clears l.Loss unless its protocol can probe.
func (l *Conn) beginProbing() {
	p := &l.probing
	if p.prober, _ = l.Protocol.(link.Prober); p.prober == nil || l.Loss == nil {
		l.Loss = nil
		return
	}
	p.look, p.answer = Timer{Func: l.look, soonest: sleeperWait}, Timer{Func: l.answer}
	// The answer waits until the reads are over, since a send that fails reads too.
	l.Loss.Asks = p.prober.OnProbe(func() { l.QP.Group().SetTimer(&p.answer, l.heard) })
}

// awaits reports whether l is probed, and waits for an answer.
func (l *Conn) awaits() bool { return l.Loss != nil && l.QP.Machine.Requester.InFlight() }

func (l *Conn) startLooking(g *Group) {
	if !l.closed {
		g.SetTimer(&l.probing.look, l.Loss.Start(g.Clock()))
	}
}

func (l *Conn) look(g *Group) {
	r := &l.QP.Machine.Requester
	_, done := r.Awaiting()
	probes, next := l.Loss.Look(g.now, l.awaits(), uint64(r.Oldest())<<32|uint64(done))
	if next != 0 {
		g.SetTimer(&l.probing.look, next)
	}
	for left := probes; left > 0; left-- {
		l.probe(g, l.Loss.Asks && left == 1)
	}
}

func (l *Conn) answer(g *Group) {
	for range l.Loss.Answer() {
		l.probe(g, false)
	}
}

// probe sends nothing if frames are on their way, which will serve.
func (l *Conn) probe(g *Group, ask bool) {
	if l.out != nil || l.closed || l.blocked || !l.QP.Machine.Receiving() {
		return
	}
	l.out = g.work().output(batchSize)
	l.probing.prober.Probe(l.out, ask)
	g.out.seal(l)
	if !l.closed {
		l.probing.sending = true
		g.out.send([]*Conn{l})
		l.probing.sending = false
	}
}
