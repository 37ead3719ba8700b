package check

import (
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// QPConfig describes a queue pair.
type QPConfig struct {
	Num, Ordinal uint32
	Type         verbs.QPType
	User         *mem.User
	Attr         *verbs.QPAttr
	SendCQ       *CQ       // or nil
	Receives     *Receives // or nil
	// Wake ends a wait that Wait asked for. It is called with no lock.
	Wake func()
}

// QP checks a queue pair, until RESET. This file has its life, and sends.go and arrivals.go have its work.
type QP struct {
	*Checker
	QPConfig
	own, peer address
	space     uint64
	live      bool // it takes messages
	// Racing says that its requests come from callers which know nothing of each other.
	Racing  bool
	hurried bool // its requests wait no more
	waiting bool // it is in all.waiting

	sends   fifo.Queue[*Claim] // that have not finished
	posts   uint64
	fenced  uint64 // the number of the last that had a fence
	failure *Claim // whose failed completion has not been polled

	unpolled fifo.Queue[*Claim] // that have arrived, and may be hidden or watched
	arrivals uint64             // its part of all.heard
	shown    uint64             // receives whose completions have been polled
	writes   uint64             // of the peer's
}

// NewQP returns the check of a QP in RESET.
func (c *Checker) NewQP(config QPConfig) *QP { return &QP{Checker: c, QPConfig: config} }

// Connect follows the move to RTR.
func (q *QP) Connect(source, peer verbs.GID, qpn uint32) {
	all.Lock()
	defer all.Unlock()
	q.own, q.peer, q.space, q.live = address{source, q.Num}, address{peer, qpn}, spaceOf(peer), true
	if all.qps == nil {
		all.qps = map[address]*QP{}
	}
	all.qps[q.own] = q
	if q.Type == verbs.UD {
		q.datagrams[q] = struct{}{}
	}
	if q.Receives != nil {
		q.Receives.listeners++
		q.Receives.headroom = max(q.Receives.headroom, uint64(q.grh()))
	}
}

func (q *QP) connected() bool { return q.Type == verbs.RC || q.Type == verbs.UC }

func (q *QP) unstarted() iter.Seq[*Claim] {
	return func(yield func(*Claim) bool) {
		for at := q.sends.Head(); at != q.sends.Tail(); at++ {
			if c := *q.sends.At(at); !c.started && !yield(c) {
				return
			}
		}
	}
}

// unsent returns the first message that the peer cannot have had, and for which the program has not waited, or nil.
func (q *QP) unsent() *Claim {
	for c := range q.unstarted() {
		if c.role == source && c.due != 0 && !c.expendable && q.connected() && (c.polls == all.polls || q.Now() < c.due) {
			return c
		}
	}
	return nil
}

// Hurry lets the QP's requests start at once, since the program is done with it. Unless how is empty, it says
// in what way, and a message that has not left is misuse.
func (q *QP) Hurry(how string) {
	all.Lock()
	defer all.Unlock()
	q.hurried = true
	if how == "" {
		return
	}
	if c := q.unsent(); c != nil {
		say := q.errorf
		if q.loop.shape == c.shape && q.loop.turns > 1 {
			say = q.warnf
		}
		say(report.Unfinished, c.posted(), place{}, how+" before the completion of %v, which a card may never send", c)
	}
	q.landAll()
	q.judgeFailure()
	judgeRoused(true)
}

type shape struct {
	op     verbs.Opcode
	length uint64
}

// A loop is the last sends of a device whose completions were polled, while they are alike. A benchmark
// ends by its count, and leaves some more of those behind.
type loop struct {
	shape
	turns int
}

func (l *loop) count(c *Claim) {
	if l.shape != c.shape {
		*l = loop{shape: c.shape}
	}
	l.turns++
}

// Stopping comes before the program moves the QP to ERR or RESET.
func (q *QP) Stopping() {
	all.Lock()
	defer all.Unlock()
	if c := q.unsent(); c != nil {
		q.warnf(report.Unfinished, c.posted(), q.here("the QP was stopped"), "%v is flushed before it has been sent; if the peer needs it, wait for its completion", c)
	}
}

// End comes before the QP enters ERR, or with reset drops its work.
func (q *QP) End(reset bool) {
	all.Lock()
	defer all.Unlock()
	q.landAll()
	if r := q.Receives; r != nil && q.live {
		r.listeners--
		for at := r.claims.Head(); r.qp != nil && at != r.claims.Tail(); at++ {
			c := *r.claims.At(at)
			c.unwatch()
			if q.connected() {
				c.inspect()
			} else { // UCX frees its datagrams' buffers first
				c.inspectAs(q.warnf)
			}
		}
	}
	if q.live {
		delete(all.qps, q.own)
		delete(q.datagrams, q)
	}
	q.live, q.hurried = false, true
	all.waiting = slices.DeleteFunc(all.waiting, func(other *QP) bool { return other == q })
	for reset && q.sends.Len() > 0 {
		c := *q.sends.Pop()
		c.drop()
		q.SendCQ.forget(c)
	}
}

func (q *QP) judgeFailure() {
	if c := q.failure; c != nil && q.SendCQ != nil {
		q.errorf(report.UnseenError, c.posted(), place{}, "%v failed with %v, and that completion was never polled", c, c.status)
	}
}

// Failed hears why the oldest request, or else something of the peer's, has failed.
func (q *QP) Failed(err error, ofOldest bool) {
	all.Lock()
	defer all.Unlock()
	var c *Claim
	if ofOldest && q.sends.Len() > 0 {
		c = *q.sends.Front()
	}
	if strict, ok := errors.AsType[report.StrictError](err); ok {
		q.errorf(report.Strict, c.posted(), place{}, "QP %#x: %v", q.Num, strict.Unwrap())
	}
	if unknown, ok := errors.AsType[mem.UnknownKey](err); ok && (c == nil || !c.excused) {
		if stack, dead := q.deadKeys[unknown.Key]; dead {
			q.errorf(report.Deregistered, c.posted(), place{"deregistered", stack}, "QP %#x was given a key whose region has been deregistered: %v", q.Num, err)
		}
	}
}

// Blame reports misuse of the QP by the verb that this thread is in.
func (q *QP) Blame(rule report.Rule, what error) {
	all.Lock()
	defer all.Unlock()
	q.errorf(rule, q.here("called"), place{}, "QP %#x: %v", q.Num, what)
}

// Due returns when Expire is next to be called, or 0.
func (q *QP) Due() time.Duration {
	all.Lock()
	defer all.Unlock()
	if c := q.oldestHidden(); c != nil {
		return c.landsAt
	}
	return 0
}
