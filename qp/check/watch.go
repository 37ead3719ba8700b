package check

import (
	"math/bits"
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/watchpoint"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file finds a program that reads a buffer too soon, or writes what was there already. A watchpoint on its first
// word does that. There are few, so they go to the newest of a sample of buffers, and to the oldest.

type watch struct {
	thread     int
	point      *watchpoint.Point // or nil, once another buffer has taken it
	addr       uintptr
	start, end uint32 // of the watched bytes, in the list
	hits       []watchpoint.Hit
	hitAt      uint64 // the count of polls when it was first seen to have any, plus one
	heard      uint64 // as of the landing, for one that goes on after that
}

// watchAt watches as much as it can of the word at an offset in the list, or returns nil.
func (c *Claim) watchAt(thread int, offset uint32) *watch {
	sge := c.at(int(offset))
	span, _ := c.user.Resolve(sge, 0)
	if thread == 0 || span.Direct() == nil || !watchpoint.Available() {
		return nil
	}
	if len(all.watches) == watchpoint.PerThread {
		all.watches[1].stop()
	}
	size := min(1<<bits.TrailingZeros(uint(span.Addr())|wordSize), 1<<(bits.Len32(sge.Length)-1))
	w := &watch{thread: thread, point: watchpoint.Set(thread, span.Addr(), size), addr: span.Addr(), start: offset, end: offset + uint32(size)}
	if w.point == nil {
		return nil
	}
	all.watches = append(all.watches, w)
	return w
}

// watchStart watches the first word of a message, unless another request uses the memory too.
func (c *Claim) watchStart(thread int, offset uint32) {
	for i := range c.uses {
		a := c.uses[i].area
		if a == nil || a.scratch || a.newest[source] != nil || len(all.areas.overlapping(a.extent)) > 1 {
			return
		}
	}
	c.first = c.watchAt(thread, offset)
}

// stop keeps the hits so far, and gives the watchpoint up.
func (w *watch) stop() {
	if w == nil || w.point == nil {
		return
	}
	w.hits = slices.Clone(w.point.Hits())
	w.point.Close()
	w.point = nil
	all.watches = slices.DeleteFunc(all.watches, func(other *watch) bool { return other == w })
}

// unwatch stops watching, since the device is about to use the memory. What the program has done so far still counts.
func (c *Claim) unwatch() {
	c.first.stop()
	c.last.stop()
}

func noticeHits() {
	for _, w := range all.watches {
		if w.hitAt == 0 && len(w.point.Hits()) > 0 {
			w.hitAt = all.polls + 1
		}
	}
}

// meant returns the first hit that is surely meant for the buffer, or nil. Functions on strings
// read past the end of a neighbour, so theirs count only if an argument points at the word.
func (w *watch) meant() *watchpoint.Hit {
	for i := range w.hits {
		if h := &w.hits[i]; !inStringCode(uintptr(h.PC)) || slices.ContainsFunc(h.Args[:], func(arg uint64) bool { return arg-uint64(w.addr) < uint64(w.end-w.start) }) {
			return h
		}
	}
	return nil
}

// copiedInline reports whether a hit is our own copy of inline data: one buffer serves for the question and its answer.
func (w *watch) copiedInline(h watchpoint.Hit) bool {
	return h.Args[0] == uint64(w.addr) && isOurCopy(&h)
}

// judgeWatch judges the hits before a message has landed.
func (c *Claim) judgeWatch() {
	const fewHits, manyPolls = 2, 4
	w := c.first
	c.unwatch()
	c.first = nil
	switch {
	case w == nil:
	case slices.ContainsFunc(w.hits, w.copiedInline):
		c.excused = true
	case w.start >= c.length:
	case w.end+wordSize <= c.length:
		c.touched(w.meant())
	case c.op == verbs.OpRead: // programs wait for a short read by looking now and then
	// It is at the end, on which a program may spin. But then it would have looked again between its polls.
	case len(w.hits) <= fewHits && w.hitAt != 0 && all.polls >= w.hitAt+manyPolls && c.landsAt > c.checker.Now():
		c.touched(w.meant())
	}
}

func (c *Claim) touched(h *watchpoint.Hit) {
	if h != nil && !c.excused {
		c.excused = true
		c.checker.errorf(c.rule(), c.posted(), place{"touched", stackOfHit(h)}, "the program reads or writes the buffer of %v before its completion has been polled", c)
	}
}

// landWatched lands bytes whose completion is not being polled, and watches on. A program
// may use them once it has seen their end arrive, but not because it has slept.
func (c *Claim) landWatched(alone bool) {
	w := c.first
	if w == nil || w.end+wordSize > c.length || !alone || (w.addr+uintptr(c.length-w.start))%wordSize != 0 { // one watchpoint must cover the end
		c.land()
		return
	}
	c.landThen(func() {
		c.last = c.watchAt(w.thread, c.length-wordSize)
		if c.last == nil {
			return
		}
		c.first = c.watchAt(w.thread, w.start)
		if c.first == nil {
			c.last.stop()
			return
		}
		c.first.heard = all.heard
	})
}

func (c *Claim) judgeAfterLanding() {
	first, last := c.first, c.last
	if first == nil || last == nil {
		return
	}
	intact := first.point != nil && last.point != nil && first.heard == all.heard
	c.unwatch()
	c.first, c.last = nil, nil
	if h, spin := first.meant(), last.meant(); intact && h != nil && (spin == nil || spin.Time > h.Time) {
		c.touched(h)
	}
}
