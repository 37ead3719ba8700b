// Package check finds misuse of the verbs that works by luck, and takes the liberties that cards take.
//
// A [Claim] stands for the memory of a request, for as long as the device owns that. Package qp tells when one is
// posted, starts and finishes. Each rule is sound: it is judged at a moment when the program cannot yet know that the
// device is done. The liberties make those moments come late. A request waits for the program's next poll, so a change to its
// buffer is seen, and arriving bytes wait in a copy until their completion is polled.
//
// It is no promised API, and may change in any release.
package check

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/internal/watchpoint"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// all is what the devices of a process share, since they share its memory. Its lock is taken after any other. It
// guards all of this package's types, and exported methods take it.
var all struct {
	sync.Mutex
	areas   areas
	qps     map[address]*QP // those that are connected
	waiting []*QP           // whose next request waits for a poll
	watches []*watch
	roused  []*CQ  // that have been given an event which was not due
	polls   uint64 // that have found a CQ empty
	heard   uint64 // messages and results, of any QP, that may have told the program something
	allowance
}

type address struct {
	gid verbs.GID
	qpn uint32
}

// Config is what a Checker is made with.
type Config struct {
	// Full is false in mere strict mode, which takes no liberty, and has only the rules SendBuffer and Fence.
	Full   bool
	Seed   uint64
	Ignore []report.Rule
	Now    func() time.Duration // a monotonic clock that all Checkers share
	Say    func(*report.Report)
}

// Checker checks one device. A nil one finds nothing.
type Checker struct {
	Config
	said map[finding]bool

	datagrams map[*QP]struct{}
	handles   map[Handle]int    // how many are open
	deadKeys  map[uint32]*Stack // where the latest were deregistered
	deadOrder fifo.Queue[uint32]
	loop      loop
	cqs       uint64 // that have been made
}

// A finding tells a report from those that only repeat it.
type finding struct {
	rule    report.Rule
	warning bool
	format  string
	stacks  [2]*Stack
}

// New returns a Checker.
func New(c Config) *Checker {
	if c.Full {
		go watchpoint.Available()
	}
	return &Checker{Config: c, said: map[finding]bool{}, datagrams: map[*QP]struct{}{}, handles: map[Handle]int{}, deadKeys: map[uint32]*Stack{}}
}

// Checks reports whether c is Full.
func (c *Checker) Checks() bool { return c != nil && c.Full }

// A place is a report.Place whose frames have not been looked up.
type place struct {
	what  string
	stack *Stack
}

func (c *Checker) here(what string) place {
	if !c.Full {
		return place{}
	}
	return place{what, Here()}
}

func (c *Checker) errorf(rule report.Rule, a, b place, format string, args ...any) {
	c.say(finding{rule: rule, format: format}, [2]place{a, b}, args)
}

func (c *Checker) warnf(rule report.Rule, a, b place, format string, args ...any) {
	c.say(finding{rule: rule, warning: true, format: format}, [2]place{a, b}, args)
}

func (c *Checker) say(f finding, places [2]place, args []any) {
	f.stacks = [2]*Stack{places[0].stack, places[1].stack}
	if c.said[f] || slices.Contains(c.Ignore, f.rule) || !c.Full && f.rule != report.SendBuffer && f.rule != report.Fence {
		return
	}
	c.said[f] = true
	r := report.Report{Rule: f.rule, Warning: f.warning, Message: fmt.Sprintf(f.format, args...), Places: []report.Place{}, Command: process.Command(), PID: os.Getpid()}
	for _, p := range places {
		if frames := p.stack.frames(); frames != nil {
			r.Places = append(r.Places, report.Place{What: p.what, Frames: frames})
		}
	}
	f.stacks, f.format = [2]*Stack{}, fmt.Sprint(f.format, r.Places) // Go's stacks differ in our own calls too
	if !c.said[f] {
		c.said[f] = true
		c.Say(&r)
	}
}

// Called reports the misuse of the verb that this thread is in.
func (c *Checker) Called(rule report.Rule, format string, args ...any) {
	if c.Checks() {
		all.Lock()
		defer all.Unlock()
		c.say(finding{rule: rule, warning: rule == report.Leak, format: format}, [2]place{c.here("called")}, args)
	}
}

// Refused hears why a verb has failed.
func (c *Checker) Refused(err error) {
	if strict, ok := errors.AsType[report.StrictError](err); ok {
		c.Called(report.Strict, "%v", strict.Unwrap())
	}
}

// Deregistering comes before a region of that key and memory is closed, or unless gone is only changed.
func (c *Checker) Deregistering(key uint32, memory *mem.Range, gone bool) {
	const keysKept = 1 << 16
	if !c.Checks() {
		return
	}
	all.Lock()
	defer all.Unlock()
	call := c.here("deregistered")
	for _, a := range slices.Clone(all.areas.overlapping(extent{start: uint64(memory.Addr), end: uint64(memory.Addr) + memory.Length})) {
		for _, u := range a.all() {
			claim := u.claim
			if u.sge.LKey != key || claim.checker != c {
				continue
			}
			if gone && claim.needsMemory() {
				c.errorf(report.Deregistered, claim.posted(), call, "a region is deregistered while %v still needs it; "+
					"poll its completion first, or move the QP to ERR", claim)
				claim.excused = true
			} else if gone {
				claim.judgeUnpolled(report.Deregistered, call, "the region of %v is deregistered", func() bool { return true })
			}
			claim.unwatch()
			claim.land()
		}
	}
	if gone {
		c.deadKeys[key], *c.deadOrder.Push() = call.stack, key
		if c.deadOrder.Len() > keysKept {
			delete(c.deadKeys, *c.deadOrder.Pop())
		}
	}
}

// Handle is what a datagram tells of its address handle.
type Handle struct {
	To  verbs.GID
	Tag uint8 // see queue.SendWQE.Handle
}

// CountHandle counts one that has been made or, with -1, destroyed.
func (c *Checker) CountHandle(to Handle, change int) {
	if !c.Checks() {
		return
	}
	all.Lock()
	defer all.Unlock()
	c.handles[to] += change
	if c.handles[to] > 0 {
		return
	}
	delete(c.handles, to)
	for q := range c.datagrams {
		for claim := range q.unstarted() {
			if claim.to == to {
				c.errorf(report.DestroyOrder, claim.posted(), c.here("destroyed"), "an address handle is destroyed before the completion of %v, which uses it", claim)
			}
		}
	}
}
