package check

import (
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A Claim is a request or a receive, from its post until the program may know that the device is done with its memory.
type Claim struct {
	checker  *Checker
	qp       *QP       // of a receive, the one that a message has taken it for
	receives *Receives // or nil, for a request of the send queue
	role     role      // of its own list
	op       verbs.Opcode
	id       uint64
	number   uint64 // its place among those of its queue
	stack    *Stack
	user     *mem.User
	uses     []use
	one      [1]use
	released bool
	excused  bool // a report has said what is wrong with it

	request
	arrival
}

// request is the part of a Claim that a receive lacks.
type request struct {
	remote            use
	poster, thread    int    // see Poster
	to                Handle // of a datagram
	shape             shape
	payload           uint32 // a checksum
	signaled, started bool
	expendable        bool          // it looks like a credit, which nobody needs at the end
	slept             bool          // its poster has gone to sleep in place of polling
	afterResult       bool          // a fence makes it wait for a result, which may rightly land in its buffer
	since, due, limit time.Duration // it waits from the first until the second, and for a poll until the third
	polls, heard      uint64        // the process's count as it was posted, and what foreign gave as it started
	peerShown         uint64        // likewise; of a datagram, its own QP's as it was posted
}

// A use is one element of a list.
type use struct {
	claim        *Claim
	role         role
	sge          verbs.SGE
	area         *area // or nil, if no memory is behind it
	older, newer *use

	summed bool
	sums   sums
	stores uint64 // the area's, as of that
}

func (c *Claim) String() string {
	switch {
	case c.receives == nil:
		return fmt.Sprintf("%v with wr_id %#x of QP %#x", c.op, c.id, c.qp.Num)
	case c.receives.qp == nil:
		return fmt.Sprintf("the receive with wr_id %#x of an SRQ", c.id)
	}
	return fmt.Sprintf("the receive with wr_id %#x of QP %#x", c.id, c.receives.qp.Num)
}

func (c *Claim) posted() place {
	switch {
	case c == nil:
		return place{}
	case c.receives != nil:
		return place{"the receive was posted", c.stack}
	}
	return place{postedAs[c.op%16], c.stack}
}

var postedAs = func() (texts [16]string) {
	for op := range texts {
		texts[op] = fmt.Sprintf("the %v was posted", verbs.Opcode(op))
	}
	return texts
}()

// rule is the one that a touch of its memory breaks.
func (c *Claim) rule() report.Rule {
	return [...]report.Rule{source: report.SendBuffer, target: report.ReceiveBuffer, result: report.ReadBuffer}[c.role]
}

// take makes the memory of a list the claim's.
func (c *Claim) take(list []verbs.SGE) {
	if c.uses = c.one[:min(len(list), 1)]; len(list) > 1 {
		c.uses = make([]use, len(list))
	}
	for i, sge := range list {
		u := &c.uses[i]
		u.claim, u.role, u.sge = c, c.role, sge
		if span, ok := c.user.Resolve(sge, 0); ok && span.Addr() != 0 {
			u.join(extentOf(span, sge.Length))
		}
	}
	c.takeSums()
}

func extentOf(span mem.Span, length uint32) extent {
	return extent{start: uint64(span.Addr()), end: uint64(span.Addr()) + uint64(length)}
}

// release gives its memory back to the program.
func (c *Claim) release() {
	c.released = true
	for i := range c.uses {
		all.areas.remove(&c.uses[i])
	}
	all.areas.remove(&c.remote)
}

// needsMemory reports whether the device may yet use it, for all that the program can know.
func (c *Claim) needsMemory() bool {
	switch {
	case c.released:
		return false
	case c.receives != nil:
		return c.qp != nil && c.qp.live || c.receives.listeners > 0
	}
	return c.role == result || !c.started
}

func (c *Claim) takeSums() {
	for i := range c.uses {
		if u := &c.uses[i]; u.area != nil && (u.role == source || c.checker.Full && !u.area.scratch) {
			u.sums, u.summed = u.checksum()
			u.stores = u.area.stores
		}
	}
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// sums are checksums. The tail of a long receive counts only if its message fills it: UCX up to 1.13 posts some bytes
// more than it has room for, and never uses them.
type sums struct{ body, tail uint32 }

// checksum covers all of the element, if that is plain memory. A message may need little of a very long
// receive, so of most of those it covers only the start and the tail.
func (u *use) checksum() (s sums, ok bool) {
	const long, tail, start, longest, firstFew = 1 << 10, 256, 16 << 10, 16 << 20, 16
	span, _ := u.claim.user.Resolve(u.sge, 0)
	bytes := span.Direct()
	if bytes == nil {
		return s, false
	}
	defer mem.EndGuard(mem.BeginGuard(), &ok)
	if n := len(bytes); u.role == target && n >= long {
		s.tail, bytes = crc32.Checksum(bytes[n-tail:], castagnoli), bytes[:n-tail]
		if n > longest || u.claim.number >= firstFew {
			bytes = bytes[:min(len(bytes), start)]
		}
	}
	s.body = crc32.Checksum(bytes, castagnoli)
	return s, true
}

// changed reports whether anything but the device has written to its memory.
func (c *Claim) changed() bool {
	for i := range c.uses {
		if u := &c.uses[i]; u.summed && u.area != nil && u.stores == u.area.stores && (u.role == source || !u.area.scratch) {
			if now, ok := u.checksum(); ok && (now.body != u.sums.body || now.tail != u.sums.tail && c.length >= u.sge.Length) {
				return true
			}
		}
	}
	return false
}

// inspect reports what the program has done to the memory since the post.
func (c *Claim) inspect() { c.inspectAs(c.checker.errorf) }

func (c *Claim) inspectAs(say func(rule report.Rule, a, b place, format string, args ...any)) {
	gone := func(u use) bool {
		span, _ := c.user.Resolve(u.sge, 0)
		return span.Gone()
	}
	switch {
	case c.excused:
	case slices.ContainsFunc(c.uses, gone):
		c.excused = true
		say(report.Unmapped, c.posted(), place{}, "the memory of %v has been freed or unmapped since it was registered; a card would use the old pages", c)
	case c.changed():
		c.excused = true
		say(c.rule(), c.posted(), place{}, "the buffer of %v changed before its completion; a card may use it until then", c)
	}
}

// yield makes way for the device to read an extent, or to write it. Bytes that wait for it land first, and
// the access is not taken for the program's.
func yield(e extent, writes bool) {
	var waiting []*Claim
	for _, a := range all.areas.overlapping(e) {
		if u := a.incoming(); u != nil && !a.scratch {
			u.claim.unwatch()
			if u.claim.hidden {
				waiting = append(waiting, u.claim)
			}
		}
		if writes {
			a.stores++
		}
	}
	for _, c := range waiting {
		c.land()
	}
}
