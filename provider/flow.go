package provider

import (
	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Flow is a steering rule that is in force.
type Flow struct{ object }

// CreateFlow steers frames to a raw packet QP, and counts them in counters unless that is nil.
// The QP gets copies: the host's own stack still sees every frame.
func (q *QP) CreateFlow(flow verbs.Flow, counters *Counters) (*Flow, error) {
	f, uses := new(Flow), []*object{&q.object}
	var shared *ethernet.Counters
	if counters != nil {
		shared, uses = &counters.counts, append(uses, &counters.object)
	}
	rule, err := ethernet.NewRule(&flow, shared)
	f.describe = func() string { return rule.Text }
	return made(f, q.dev.create(&f.object, kindFlow, uses, func() (func() error, error) {
		if err == nil {
			err = q.shim.AddRule(rule)
		}
		return always(func() { q.shim.RemoveRule(rule) }), err
	}))
}

// Close withdraws the rule.
func (f *Flow) Close() error { return f.close() }

// Counters count the frames that some flows have taken.
type Counters struct {
	object
	counts ethernet.Counters
}

// CreateCounters returns counters at zero.
func (d *Device) CreateCounters() (*Counters, error) {
	c := new(Counters)
	return made(c, d.create(&c.object, kindCounters, nil, func() (func() error, error) { return nothing, nil }))
}

// Read returns the counts.
func (c *Counters) Read() (packets, bytes uint64) {
	return c.counts.Packets.Load(), c.counts.Bytes.Load()
}

// Close closes counters that no flow uses.
func (c *Counters) Close() error { return c.close() }
