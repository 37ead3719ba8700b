package progress

import (
	"container/heap"
	"math"
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/link"
)

const never pace.Instant = math.MaxInt64

// A Timer calls Func under its group's lock. Whoever polls the group meets it to some microseconds. Otherwise
// the runtime's timer does, to about a millisecond, once any lease has ended. Output that Func notes is sent.
type Timer struct {
	Func    func(g *Group)
	soonest time.Duration // the least that the runtime's timer is set to for its sake
	at      pace.Instant
	place   int // in the heap, plus one
}

// timers are a group's.
type timers struct {
	g          *Group
	next       pace.Instant // the earliest
	heap       timerHeap
	backstop   *time.Timer
	backstopAt pace.Instant
}

// SetTimer has t go off at a time, in place of any other.
func (g *Group) SetTimer(t *Timer, at pace.Instant) {
	g.StopTimer(t)
	t.at = at
	heap.Push(&g.timers.heap, t)
	g.timers.arm()
}

// StopTimer undoes SetTimer, unless t has gone off.
func (g *Group) StopTimer(t *Timer) {
	if t.place > 0 {
		heap.Remove(&g.timers.heap, t.place-1)
	}
}

func (s *timers) arm() {
	s.next = never
	if len(s.heap) == 0 {
		return
	}
	s.next = s.heap[0].at
	at := max(s.next, s.g.now+s.heap[0].soonest)
	if at < s.backstopAt && !s.g.spin.on { // waking a thread would interrupt the spinner
		s.backstopAt = at
		Restart(&s.backstop, at-Now(), s.wake)
	}
}

func (s *timers) wake() {
	s.g.LockAsleep()
	defer s.g.Unlock()
	s.g.Clock()
	s.backstopAt = never
	if s.run() {
		s.g.Flush(link.Frames)
	}
}

// run calls the timers that are due, and reports whether there were any.
func (s *timers) run() (ran bool) {
	for now := s.g.now; len(s.heap) > 0 && s.heap[0].at <= now; ran = true {
		heap.Pop(&s.heap).(*Timer).Func(s.g)
	}
	s.arm()
	return ran
}

type timerHeap []*Timer

func (h timerHeap) Len() int { return len(h) }

func (h timerHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timerHeap) Push(t any) {
	*h = append(*h, t.(*Timer))
	t.(*Timer).place = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h, t.place = nil, (*h)[:last], 0
	return t
}

// Restart sets one of the runtime's timers, which it makes with f if there is none.
func Restart(timer **time.Timer, d time.Duration, f func()) {
	if *timer == nil {
		*timer = time.AfterFunc(d, f)
	} else {
		(*timer).Reset(d)
	}
}
