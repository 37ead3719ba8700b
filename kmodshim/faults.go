package kmodshim

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file does the injected harm that reaches beyond a QP's own queues.

var errPortDown = fmt.Errorf("the port is down: %w", qp.ErrInjected)

func (d *Device) probed() bool {
	return d.host.Settings.Strict || d.host.Trace != nil || d.host.Faults.Armed()
}

func (q *QP) probe() {
	h := q.dev.host
	q.Machine.Probe(qp.Probes{
		Strict: h.Settings.Strict, Checker: h.Checker, Wake: q.wake, ActiveMTU: h.ActiveMTU, Trace: h.Trace, Faults: h.Faults, Device: h.Name, Ordinal: q.ordinal,
		Strike: func(r *inject.Active) { go q.dev.strike(r, []*QP{q}) },
	})
}

// each calls f with each of some QPs that is still open, under its lock.
func each(qps []*QP, f func(*QP, *progress.Group)) {
	for _, q := range qps {
		g := q.LockAsleep()
		if !q.Closed {
			f(q, g)
		}
		g.Unlock()
	}
}

func (d *Device) allQPs() []*QP {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.qps))
}

// Inject puts rules in force. Events that are due at once have happened when it returns.
func (d *Device) Inject(plan inject.Plan) error {
	rules, err := d.host.Faults.Add(plan)
	if plan.Clears {
		d.mu.Lock()
		ends := d.outages
		d.outages = nil
		d.mu.Unlock()
		for end := range ends {
			(*end)()
		}
	}
	if len(rules) > 0 {
		each(d.allQPs(), func(q *QP, _ *progress.Group) { q.probe() })
	}
	for _, r := range rules {
		if r.Timed() && r.At == 0 {
			d.fire(r)
		} else if r.Timed() {
			time.AfterFunc(r.At, func() { d.fire(r) })
		}
	}
	return err
}

func (d *Device) fire(r *inject.Active) {
	var victims []*QP
	each(d.allQPs(), func(q *QP, _ *progress.Group) {
		if q.Machine.Receiving() && r.Suits(q.Machine.Subject(0)) {
			victims = append(victims, q)
		}
	})
	d.mu.Lock()
	closed := d.closed
	d.mu.Unlock()
	if !closed && d.host.Faults.Fire(r, victims != nil || r.StrikesDevice(d.host.Name)) {
		d.strike(r, victims)
	}
}

func (d *Device) strike(r *inject.Active, victims []*QP) {
	switch {
	case r.Effect == inject.Reset:
		each(victims, (*QP).breakLinks)
	case r.Event == verbs.EventPortErr:
		d.holdDown(r.For)
	case r.Event == verbs.EventDeviceFatal:
		d.fatal.Store(true)
		d.Raise(Event{Type: r.Event})
		each(d.allQPs(), func(q *QP, _ *progress.Group) { q.Machine.Abort(qp.ErrInjected) })
	case r.Effect == inject.DeviceEvent:
		d.Raise(Event{Type: r.Event})
	case r.Event == verbs.EventSRQErr:
		d.failSRQs(victims)
	case r.Event == verbs.EventCQErr:
		each(victims, func(q *QP, _ *progress.Group) { q.SpoilSendCQ(qp.ErrInjected) })
	default:
		each(victims, func(q *QP, _ *progress.Group) {
			(*qpOwner)(q).Raise(r.Event)
			if r.Event != verbs.EventPathMig && r.Event != verbs.EventPathMigErr {
				q.Machine.Abort(qp.ErrInjected)
			}
		})
	}
}

// Dead reports whether a fatal error has been injected into the device, which then makes nothing more.
func (d *Device) Dead() bool { return d.fatal.Load() }

func (q *QP) breakLinks(g *progress.Group) {
	for _, l := range slices.Collect(q.transport.connections) {
		g.Break(&l.Conn, qp.ErrInjected)
	}
}

func (d *Device) holdDown(span time.Duration) {
	if d.host.HoldDown(1) {
		d.Raise(Event{Type: verbs.EventPortErr})
		each(d.allQPs(), (*QP).breakLinks)
	}
	var end func()
	end = sync.OnceFunc(func() {
		d.mu.Lock()
		delete(d.outages, &end)
		d.mu.Unlock()
		if d.host.HoldDown(-1) {
			d.Raise(Event{Type: verbs.EventPortActive})
		}
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.outages == nil {
		d.outages = map[*func()]struct{}{}
	}
	d.outages[&end] = struct{}{}
	if span > 0 {
		time.AfterFunc(span, end)
	}
}

// failSRQs fails the SRQs of some QPs, and so every QP that uses one.
func (d *Device) failSRQs(victims []*QP) {
	failed := map[any]bool{}
	each(victims, func(q *QP, _ *progress.Group) {
		if !failed[q.SRQ] {
			failed[q.SRQ] = true
			d.Raise(Event{verbs.EventSRQErr, q.SRQ})
		}
	})
	each(d.allQPs(), func(q *QP, _ *progress.Group) {
		if q.Machine.Receiving() && failed[q.SRQ] {
			(*qpOwner)(q).Raise(verbs.EventQPFatal)
			q.Machine.Abort(qp.ErrInjected)
		}
	})
}
