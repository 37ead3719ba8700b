package ethernet

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// Counters count the frames that some rules have taken.
type Counters struct{ Packets, Bytes atomic.Uint64 }

func (c *Counters) add(bytes int) {
	c.Packets.Add(1)
	c.Bytes.Add(uint64(bytes))
}

// Rule is a flow of one Receiver.
type Rule struct {
	Match
	Type verbs.FlowType
	Text string
	Own  Counters

	rank        int // the lowest takes a frame
	traps, drop bool
	tag         uint32
	shared      *Counters
	receiver    *Receiver
}

const snifferRank, defaultRank = -1, 1 << 16

// NewRule checks a flow. Its frames are also counted in shared, unless that is nil.
func NewRule(f *verbs.Flow, shared *Counters) (*Rule, error) {
	m, err := MatchOf(f)
	r := &Rule{Match: m, Type: f.Type, Text: describe(f), rank: defaultRank, drop: f.Drop, tag: f.Tag, shared: shared}
	switch f.Type {
	case verbs.FlowNormal:
		r.rank, r.traps = int(f.Priority), !f.DontTrap
	case verbs.FlowSniffer:
		r.rank = snifferRank
	}
	return r, err
}

// Destination returns the MAC address that the rule asks for, and the bits of it that count.
func (r *Rule) Destination() (mac, mask [6]byte) {
	first := func(k *Key) [6]byte { return [6]byte(be.AppendUint32(be.AppendUint32(nil, k[0]), k[1])) }
	return first(&r.Value), first(&r.Mask)
}

// Table is the rules of one port. A frame costs a look-up for each different mask among them.
type Table struct {
	sync.RWMutex // a Receiver's caller holds it for reading
	classes      []*class
	byMask       map[Key]*class
}

type class struct {
	mask  Key
	rules map[Key][]*Rule
}

// Add puts a rule in force.
func (t *Table) Add(r *Rule, to *Receiver) {
	t.Lock()
	defer t.Unlock()
	c := t.byMask[r.Mask]
	if c == nil {
		if t.byMask == nil {
			t.byMask = map[Key]*class{}
		}
		c = &class{r.Mask, map[Key][]*Rule{}}
		t.byMask[r.Mask], t.classes = c, append(t.classes, c)
	}
	r.receiver, c.rules[r.Value] = to, append(c.rules[r.Value], r)
}

// Remove undoes Add.
func (t *Table) Remove(r *Rule) {
	t.Lock()
	defer t.Unlock()
	c := t.byMask[r.Mask]
	c.rules[r.Value] = without(c.rules[r.Value], r)
	if len(c.rules[r.Value]) == 0 {
		delete(c.rules, r.Value)
	}
	if len(c.rules) == 0 {
		delete(t.byMask, r.Mask)
		t.classes = without(t.classes, c)
	}
}

func without[T comparable](list []T, item T) []T {
	i := slices.Index(list, item)
	return slices.Delete(list, i, i+1)
}

// Receiver is one QP's view of a Table. Each sees its own copy of a frame, and decides for itself.
type Receiver struct {
	Table   *Table
	matched []*Rule
	rank    int
}

// Steer reports whether the receiver gets a frame, and with which tag.
func (v *Receiver) Steer(k *Key) (tag uint32, gets bool) {
	v.matched, v.rank = v.matched[:0], defaultRank
	for _, c := range v.Table.classes {
		for _, r := range c.rules[k.under(&c.mask)] {
			v.matched = append(v.matched, r)
			if r.traps {
				v.rank = min(v.rank, r.rank)
			}
		}
	}
	var best *Rule
	dropped := false
	for _, r := range v.matched {
		dropped = dropped || r.drop && r.rank == v.rank
		if r.receiver == v && r.rank <= v.rank && (best == nil || r.rank < best.rank) {
			best = r
		}
	}
	if best == nil || dropped && best.rank == v.rank {
		return 0, false
	}
	return best.tag, true
}

// Count credits the frame of the last Steer to those of the receiver's rules that took it.
func (v *Receiver) Count(bytes int) {
	for _, r := range v.matched {
		if r.receiver == v && r.rank <= v.rank {
			r.Own.add(bytes)
			if r.shared != nil {
				r.shared.add(bytes)
			}
		}
	}
}
