package qp

import (
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file keeps order among changes to memory that cannot be made at once: those to a GPU's, those that
// wait for a disk, and whatever comes after either.

// maxStaged bounds the bytes that a QP has on their way to or from such memory, for each of its uses.
const maxStaged = 4 << 20

// A step is a copy, a call, or neither.
type step struct {
	user *mem.User // of a copy, whose key is checked as it starts
	at   verbs.SGE
	want verbs.Access
	copy mem.Copy

	call   func() error
	blocks bool // the call does, and so runs in the background

	then func(error) // if set, hears the outcome in place of steps.failed
	ends bool        // it is the last of its request

	engine            any // that makes its copy
	started, returned bool
	err               error
}

// steps is a queue of them, which finish in order.
type steps struct {
	q      *QP
	failed func(error)
	queue  fifo.Queue[*step]
	bytes  int
}

func (s *steps) idle() bool { return s.queue.Len() == 0 }

// add queues a step, which takes over a use of its buffer. The caller then calls run.
func (s *steps) add(next *step) {
	s.q.plain = false // the shortcuts know nothing of steps
	s.bytes += len(next.copy.Bytes)
	*s.queue.Push() = next
}

func (s *steps) pop() *step {
	slot := s.queue.Pop()
	first := *slot
	*slot, s.bytes = nil, s.bytes-len(first.copy.Bytes)
	return first
}

// run finishes the steps that it can, and starts those that may overlap with the first that is left.
func (s *steps) run() {
	defer s.q.awaitCopies()
	for !s.idle() {
		first := *s.queue.Front()
		if !first.started {
			s.start(first, nil)
		}
		finished, err := first.returned, first.err
		if first.engine != nil {
			finished, err = first.copy.Result()
		}
		if !finished {
			s.startAfter(first)
			return
		}
		s.pop()
		if first.then != nil {
			first.then(err)
		} else if err != nil {
			s.failed(err)
		}
		first.copy.Buffer.Release()
	}
}

func (s *steps) startAfter(first *step) {
	for at := s.queue.Head() + 1; first.engine != nil && at != s.queue.Tail(); at++ {
		if next := *s.queue.At(at); !next.started && (next.call != nil || !s.start(next, first.engine)) {
			break
		}
	}
}

// start starts a step, and reports whether it did. Given an engine, it does only what that will keep in order.
func (s *steps) start(next *step, engine any) bool {
	switch {
	case next.blocks:
		var err error
		s.q.owner.Background(func() { err = next.call() }, func() {
			next.returned, next.err = true, err
			s.q.Copied()
		})
	case next.call != nil:
		next.returned, next.err = true, next.call()
	case next.user == nil:
		next.returned = true
	default:
		span, ok := next.user.Resolve(next.at, next.want)
		memory := span.Offloaded()
		if engine != nil && (memory == nil || memory.Engine() != engine) {
			return false
		} else if memory != nil {
			next.engine = memory.Engine()
			s.q.startCopy(span, &next.copy)
		} else if !ok || !next.copy.Store || !s.q.store(nil, span, next.copy.Bytes) {
			next.err = next.user.Explain(next.at, next.want)
		}
		next.returned = memory == nil
	}
	next.started = true
	return true
}

// cancel forgets every step. Copies that have started go on: see Copying.
func (s *steps) cancel() {
	for !s.idle() {
		s.pop().copy.Buffer.Release()
	}
}

// offloaded reports whether any of a list's first n bytes are out of the CPU's reach.
func offloaded(user *mem.User, list []verbs.SGE, n uint32, want verbs.Access) bool {
	if !mem.AnyOffloaded() {
		return false
	}
	for sge := range slice(list, 0, n) {
		if span, _ := user.Resolve(sge, want); span.Offloaded() != nil {
			return true
		}
	}
	return false
}

func (q *QP) startCopy(span mem.Span, c *mem.Copy) {
	span.Start(c)
	q.running = append(q.running, c)
	q.unawaited++
}

// awaitCopies has Copied called once the copies that have just started have finished.
func (q *QP) awaitCopies() {
	if q.unawaited > 0 {
		fresh := waitFor(q.running[len(q.running)-q.unawaited:])
		q.unawaited = 0
		q.owner.Background(fresh, q.Copied)
	}
}

func waitFor(copies []*mem.Copy) func() {
	copies = slices.Clone(copies)
	return func() {
		for _, c := range copies {
			c.Wait()
		}
	}
}

// Copying returns nil, or else a function that waits for the QP's copies that are under way. Until then
// its program must not take their memory for its own, even after ERR or RESET.
func (q *QP) Copying() (wait func()) {
	if len(q.running) == 0 {
		return nil
	}
	return waitFor(q.running)
}

// Copied acts on the copies that have finished.
func (q *QP) Copied() {
	q.running = slices.DeleteFunc(q.running, func(c *mem.Copy) bool {
		finished, _ := c.Result()
		return finished
	})
	q.TracePosts()
	q.Requester.result.steps.run()
	q.Responder.sink.steps.run()
	q.Responder.Enforce()
}
