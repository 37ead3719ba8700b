package check

import (
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the bytes that reach memory. Those of a receive or a read gather in a shadow, and
// land when their completion is polled. A program may spin on them instead, so they also land by themselves.

const longestShadow = 4 << 20

var shadows = sync.Pool{New: func() any { return new([]byte) }}

// arrival is the part of a Claim that a send lacks, and its outcome.
type arrival struct {
	shadow   *[]byte
	shadowed bool // its bytes go there
	hidden   bool // they are all there, and have not landed
	landsAt  time.Duration
	arrived  time.Duration
	length   uint32
	status   verbs.Status
	first    *watch // of its first word
	last     *watch // of its last, once that has landed with no poll
}

// Fetching returns the claim of the oldest request.
func (q *QP) Fetching() *Claim {
	all.Lock()
	defer all.Unlock()
	return *q.sends.Front()
}

// Arriving comes before the first byte of a message or a result, of at least that length, goes to a claim. With
// mayHide they pass through Store, and a completion will follow on a CQ that is checked.
func (q *QP) Arriving(c *Claim, length uint32, mayHide bool) {
	if !q.Full {
		return
	}
	all.Lock()
	defer all.Unlock()
	c.qp, c.length = q, length
	plain := !slices.ContainsFunc(c.uses, func(u use) bool { return u.area == nil || u.area.scratch })
	c.shadowed = mayHide && plain && length <= longestShadow && (c.receives != nil || c.signaled) && all.patience(q.Now()) > 0
	if c.shadow != nil {
		*c.shadow = (*c.shadow)[:0]
	}
	if !c.shadowed {
		c.settle()
	}
}

// Store takes the next bytes of what is arriving, for a span. With no claim they are a WRITE's. It reports what Span.Store does.
func (q *QP) Store(c *Claim, span mem.Span, p []byte) bool {
	all.Lock()
	defer all.Unlock()
	e := extentOf(span, uint32(len(p)))
	if c == nil && len(p) > wordSize || c != nil && c.receives != nil { // a word may be a mere doorbell, rung both ways
		q.judgeStore(e, c)
	}
	if c != nil && c.shadowed {
		if c.shadow == nil {
			c.shadow = shadows.Get().(*[]byte)
		}
		*c.shadow = append(*c.shadow, p...)
		return true
	}
	yield(e, true)
	return span.Store(p)
}

// Serving comes before a one-sided request of the peer's is carried out. Its bytes pass through Store, unless it is an atomic.
func (q *QP) Serving(op verbs.Opcode, span mem.Span, length uint32) {
	all.Lock()
	defer all.Unlock()
	q.hear()
	if span.Gone() {
		q.errorf(report.Unmapped, place{}, place{}, "the peer's %v on QP %#x uses memory that has been freed or unmapped since it was registered; a card would use the old pages", op, q.Num)
	}
	if span.Addr() != 0 && op != verbs.OpWrite && op != verbs.OpWriteImm {
		yield(extentOf(span, length), op != verbs.OpRead)
	}
}

func (q *QP) hear() {
	all.heard++
	q.arrivals++
}

// Received hears that a receive is complete, with that many bytes in its buffer. It returns the tag for its completion.
func (q *QP) Received(c *Claim, length uint32, status verbs.Status) *Claim {
	all.Lock()
	defer all.Unlock()
	c.qp, c.status = q, status
	if status != verbs.Success {
		c.drop()
		return c
	}
	q.arrived(c, length)
	return c
}

func (q *QP) arrived(c *Claim, length uint32) {
	q.hear()
	c.length = length
	if !c.shadowed || length == 0 {
		c.drop()
		return
	}
	scratch := false
	for i := range c.uses { // whatever else waits for this memory came first
		scratch = scratch || c.uses[i].area.scratch
		for _, a := range slices.Clone(all.areas.overlapping(c.uses[i].area.extent)) {
			if u := a.incoming(); u != nil {
				u.claim.land()
			}
		}
	}
	c.hidden, c.arrived = true, q.Now()
	if scratch { // it has become so meanwhile
		c.land()
		return
	}
	c.landsAt = c.arrived + all.patience(c.arrived)
	for q.unpolled.Len() > 0 && (*q.unpolled.Front()).done() {
		*q.unpolled.Pop() = nil
	}
	*q.unpolled.Push() = c
	if c.first == nil && c.receives != nil && q.dice(watching, q.arrivals).sampled(q.arrivals) {
		c.watchStart(c.receives.thread, q.grh())
	}
}

func (c *Claim) done() bool { return !c.hidden && c.first == nil }

func (q *QP) oldestHidden() *Claim {
	for at := q.unpolled.Head(); at != q.unpolled.Tail(); at++ {
		if c := *q.unpolled.At(at); c.hidden {
			return c
		} else if at == q.unpolled.Head() && c.done() {
			*q.unpolled.Pop() = nil
		}
	}
	return nil
}

// Expire lands the bytes that have waited long enough.
func (q *QP) Expire() {
	all.Lock()
	defer all.Unlock()
	now := q.Now()
	for at := q.unpolled.Head(); at != q.unpolled.Tail(); at++ {
		c := *q.unpolled.At(at)
		if !c.hidden {
			continue
		} else if c.landsAt > now {
			return
		}
		all.spend(c.arrived, now)
		c.landWatched(q.unpolled.Len() == 1)
	}
}

func (q *QP) landAll() {
	for q.unpolled.Len() > 0 {
		c := *q.unpolled.Pop()
		c.land()
		c.judgeAfterLanding()
	}
}

// settle judges what the program has done to the memory, which is about to be written.
func (c *Claim) settle() {
	c.judgeWatch()
	c.inspect()
}

// land stores the bytes that are hidden, if any.
func (c *Claim) land() { c.landThen(func() {}) }

// landThen calls beforeEnd when only the last word is left.
func (c *Claim) landThen(beforeEnd func()) {
	if !c.hidden {
		return
	}
	c.hidden = false
	c.settle()
	c.release()
	if c.shadow == nil {
		return
	}
	bytes := *c.shadow
	body := len(bytes) - min(len(bytes), wordSize)
	if span, _ := c.user.Resolve(c.at(body), 0); span.Addr() != 0 { // no word is torn
		body -= min(body, int(span.Misalignment()))
	}
	c.store(0, bytes[:body])
	beforeEnd()
	c.store(body, bytes[body:])
	*c.shadow = bytes[:0]
	shadows.Put(c.shadow)
	c.shadow = nil
}

const wordSize = 8

// store puts bytes at an offset in the list.
func (c *Claim) store(offset int, p []byte) {
	for len(p) > 0 {
		sge := c.at(offset)
		sge.Length = min(sge.Length, uint32(len(p)))
		span, ok := c.user.Resolve(sge, verbs.AccessLocalWrite)
		if ok {
			yield(extentOf(span, sge.Length), true)
		}
		if !ok || !span.Store(p[:sge.Length]) {
			c.status = verbs.LocProtErr
			return
		}
		offset, p = offset+int(sge.Length), p[sge.Length:]
	}
}

// at returns the rest of the element that has the byte at an offset in the list.
func (c *Claim) at(offset int) verbs.SGE {
	for i := range c.uses {
		sge := c.uses[i].sge
		if offset < int(sge.Length) {
			return verbs.SGE{Addr: sge.Addr + uint64(offset), Length: sge.Length - uint32(offset), LKey: sge.LKey}
		}
		offset -= int(sge.Length)
	}
	return verbs.SGE{}
}
