package inject

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Set is the rules that are in force on a device. It is safe for concurrent use, and nil has none.
type Set struct {
	log     *diag.Logger
	devices []string
	armed   atomic.Bool

	mu    sync.Mutex
	rules []*Active
}

// Active is a rule in force.
type Active struct {
	Rule
	since         time.Time
	random        *rand.Rand
	seen, strikes uint64
	waiting       bool // its time came when no QP suited it
}

// NewSet returns a set with no rules, which tells log of each fault. Rules may name any of the process's devices.
func NewSet(log *diag.Logger, devices ...string) *Set { return &Set{log: log, devices: devices} }

// Armed reports whether there has ever been a rule.
func (s *Set) Armed() bool { return s != nil && s.armed.Load() }

// Add puts a plan in force, and returns its rules. The caller sees to those that are Timed.
func (s *Set) Add(plan Plan) ([]*Active, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range plan.Rules {
		if r.device != "" && !slices.ContainsFunc(s.devices, func(name string) bool { return strings.EqualFold(name, r.device) }) {
			return nil, fmt.Errorf("the rule %q names no device; there are: %s", r.Text, strings.Join(s.devices, ", "))
		}
	}
	if plan.Clears {
		s.rules = nil
	}
	if len(s.rules)+len(plan.Rules) > MaxRules {
		return nil, fmt.Errorf("a device takes at most %d rules", MaxRules)
	}
	var added []*Active
	for i, r := range plan.Rules {
		if r.isEvent() && r.every == 0 && r.chance == 0 {
			r.times = max(r.times, 1)
		}
		added = append(added, &Active{Rule: r, since: time.Now(), random: rand.New(rand.NewPCG(plan.Seed, uint64(i)))})
		s.armed.Store(true)
	}
	s.rules = append(s.rules, added...)
	return added, nil
}

// Place is where an occasion arises. What is not known is left zero.
type Place struct {
	Device string
	Peer   netip.Addr
}

func (r *Rule) reaches(at Place) bool {
	return (r.device == "" || strings.EqualFold(r.device, at.Device)) && (!r.peer.IsValid() || r.peer == at.Peer.Unmap().WithZone(""))
}

// StrikesDevice reports whether the rule is an event of that device, whatever QPs it has.
func (r *Rule) StrikesDevice(name string) bool {
	return r.Effect == DeviceEvent && r.qpn|r.ordinal == 0 && r.reaches(Place{Device: name})
}

// Subject is the QP and the operation of an occasion.
type Subject struct {
	Place
	QPN, Ordinal uint32
	Transport    Transports
	SRQ          bool
	NoCQ         bool // as an XRC target has none
	Op           verbs.Opcode
	Delayed      bool // it has waited behind another, and needs no delay of its own
}

// Suits reports whether the rule can strike the QP.
func (r *Rule) Suits(qp Subject) bool {
	return r.suits&qp.Transport != 0 && r.reaches(qp.Place) && (r.qpn == 0 || r.qpn == qp.QPN) && (r.ordinal == 0 || r.ordinal == qp.Ordinal) &&
		(qp.SRQ || r.Event != verbs.EventSRQErr) && (!qp.NoCQ || r.Effect != QPEvent || r.Event != verbs.EventCQErr)
}

// Strikes counts a Request or an Arrival, and returns the rules that strike it.
func (s *Set) Strikes(o Occasion, on Subject) []*Active {
	return s.strikes(func(r *Active) bool {
		return (r.waiting || r.Occasion == o && !r.Timed()) && r.Suits(on) && (r.opcodes == 0 || r.opcodes&(1<<on.Op) != 0) &&
			(!on.Delayed || r.Effect != Delay)
	}, func() string { return fmt.Sprintf(" into %v of QP %#x", on.Op, on.QPN) })
}

// Fails counts a Call, and reports whether the fault of that name strikes it.
func (s *Set) Fails(name string, at Place) bool {
	return s.Armed() && s.strikes(func(r *Active) bool { return r.Name == name && r.reaches(at) }, func() string { return "" }) != nil
}

func (s *Set) strikes(concerns func(*Active) bool, where func() string) (struck []*Active) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.rules {
		if concerns(r) && r.due() {
			struck = append(struck, r)
			s.log.Noticef("injected %s%s", r.Text, where())
		}
	}
	return struck
}

func (r *Active) due() bool {
	if r.At+r.For != 0 {
		if age := time.Since(r.since); age < r.At || r.For != 0 && r.Event != verbs.EventPortErr && age >= r.At+r.For {
			return false
		}
	}
	r.seen++
	switch n := r.seen - r.after; {
	case r.seen <= r.after, r.times != 0 && r.strikes >= r.times, r.nth != 0 && n != r.nth, r.every != 0 && n%r.every != 0,
		r.chance != 0 && r.random.Float64()*100 >= r.chance:
		return false
	}
	r.strikes++
	return true
}

// Fire is for a Timed rule whose time has come, and reports whether it is to strike. If it has
// no victim yet, it waits for the next request or arrival that suits it.
func (s *Set) Fire(r *Active, hasVictim bool) bool {
	return s.strikes(func(other *Active) bool {
		if other == r {
			r.waiting = !hasVictim
		}
		return other == r && hasVictim
	}, func() string { return "" }) != nil
}
