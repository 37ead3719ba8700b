package qp

import (
	"errors"
	"slices"

	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

var errOutOfPlace = errors.New("part of it was placed out of turn, and does not fit")

// Part places bytes from the middle of a message ahead of their turn, in which the message's Sink adopts it.
// It keeps back the bytes at each end that share a word with their neighbours.
type Part struct {
	parent  *Sink  // of its message, if that had begun,
	message uint64 // and which that was
	offset  uint32

	inner            Sink // of the whole words
	head, tail, done uint32
	ends             []byte // the head, and then the tail
	err              error
}

// Part returns one for n bytes at an offset in the message that is arriving, or nil if they must wait.
func (s *Sink) Part(offset, n uint32) *Part {
	p := &Part{parent: s, message: s.messages, offset: offset}
	if !p.current() || !p.begin(s, n) {
		return nil
	}
	return p
}

// Relaxed returns a Part for n bytes of a write that has not begun, if its region
// has IBV_ACCESS_RELAXED_ORDERING. Otherwise it returns nil. The write has at least a word more.
func (r *Responder) Relaxed(addr uint64, key, n uint32) *Part {
	q := r.q
	if !q.plain || mem.AnyOffloaded() || r.refusal != nil || q.config.XRCD != nil || q.attr.Access&verbs.AccessRemoteWrite == 0 {
		return nil
	}
	p, write := new(Part), Sink{
		user: r.user, list: []verbs.SGE{{Addr: addr, Length: n + wordSize, LKey: key}}, total: n + wordSize,
		want: verbs.AccessRemoteWrite | verbs.AccessRelaxedOrdering, steps: steps{q: q},
	}
	if !p.begin(&write, n) {
		return nil
	}
	return p
}

func (p *Part) begin(s *Sink, n uint32) bool {
	if s.stepwise || s.claim != nil || uint64(p.offset)+uint64(n)+wordSize > uint64(s.total) {
		return false
	}
	start, end := p.offset, s.boundary(p.offset+n)
	for start < end && s.boundary(start) != start {
		start++
	}
	if start >= end {
		return false
	}
	p.head, p.tail = start-p.offset, p.offset+n-end
	p.inner.steps.q, p.inner.failed = s.steps.q, func(err error) { p.err = err }
	return p.inner.begin(s.user, slices.Collect(slice(s.list, start, end-start)), end-start, s.want)
}

// current reports whether its message is still arriving, and has not passed it.
func (p *Part) current() bool {
	s := p.parent
	return s == nil || s.open && s.messages == p.message && s.done > 0 && s.done <= p.offset
}

// Put takes the next bytes. If they cannot be placed, Adopt tells of that.
func (p *Part) Put(b []byte) bool {
	if !p.current() {
		p.inner.open, p.err = false, errOutOfPlace
	}
	n := uint32(len(b))
	from, to := min(n, p.head-min(p.head, p.done)), min(n, p.head+p.inner.total-min(p.head+p.inner.total, p.done))
	p.ends, p.done = append(append(p.ends, b[:from]...), b[to:]...), p.done+n
	p.inner.Put(b[from:to])
	return true
}

// Target is Sink's.
func (p *Part) Target(parts [][]byte, n uint32) [][]byte {
	if p.done < p.head || !p.current() {
		return parts
	}
	return p.inner.Target(parts, min(n, p.inner.total-p.inner.done))
}

// Placed is Sink's, and reports what Put does.
func (p *Part) Placed(n int) bool {
	p.done += uint32(n)
	p.inner.Placed(n)
	return true
}

// Adopt takes a finished Part as the message's next bytes. It reports what Put does.
func (s *Sink) Adopt(p *Part) bool {
	switch {
	case !s.open:
	case p.err != nil:
		s.check(p.err)
	case s.stepwise:
		s.check(errOutOfPlace)
	case s.Put(p.ends[:p.head]) && s.check(s.store(s.done-s.held, s.carry[:s.held])):
		s.done, s.held = s.done+p.inner.total, 0
		s.Put(p.ends[p.head:])
	}
	return s.open
}
