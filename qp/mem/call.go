package mem

import (
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Call is a system call of the program's that may take pages from their addresses.
//
// Regions cannot give the pages up beforehand, since the call may fail, nor afterwards, since new
// memory may be there by then. So from Begin until the call returns, an access to those pages waits.
type Call struct {
	Number uintptr // munmap, mmap, mremap, shmat, shmdt, madvise that empties, or brk with the old break second
	Args   [5]uintptr
	Serial uint64 // later registrations are of other memory
	// Await returns what the kernel did, an errno negated, or false if that takes too long.
	// It is not called after End.
	Await func() (result int64, ok bool)
	// Quiesce returns once no access to a range that has begun is still under way.
	Quiesce func(*Range)

	risked []loss   // what the call takes if it succeeds
	held   []*pages // the regions that have some of that
	// sources is what mremap is to move to a fixed place, as it was. Linux 6.17 moves several
	// mappings one by one, and leaves the destination alone between them.
	sources []mapping

	mu      sync.Mutex
	settled bool
	taken   []loss
}

// Begin comes before the call, and reports whether any region is at risk. If so, End must follow.
func (c *Call) Begin() bool {
	c.risked = c.risks()
	for _, l := range c.risked {
		before := len(c.held)
		for _, r := range watched.overlapping(l.extent, c.Serial) {
			if r.keepsAny(l.extent) {
				r.detours.Add(oneCall)
				changes.Add(1)
				c.held = append(c.held, r)
			}
		}
		if len(c.held) > before {
			c.quiesce(l.extent)
		}
	}
	for _, r := range c.held { // last, or Quiesce would wait for an access that waits for the call
		r.mu.Lock()
		r.calls = append(r.calls, c)
		r.mu.Unlock()
	}
	return len(c.held) > 0
}

// End comes after the call, with or without Begin. It returns once no region will touch what was taken.
func (c *Call) End() {
	if c.held == nil {
		c.risked = c.risks()
	}
	c.settle()
	for _, l := range c.taken {
		took := false
		for _, r := range watched.overlapping(l.extent, c.Serial) {
			took = r.lose(l) || took
		}
		if took {
			c.quiesce(l.extent)
		}
	}
}

func (c *Call) quiesce(e extent) { c.Quiesce(&Range{Addr: e.start, Length: uint64(e.end - e.start)}) }

func (c *Call) mayTake(addr uintptr) bool {
	return slices.ContainsFunc(c.risked, func(l loss) bool { return l.has(addr) })
}

// settle waits for the call, and frees the regions that it holds. A waiting access does that itself,
// since the caller of End may be in another call's Quiesce, and waiting for that access.
func (c *Call) settle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.settled {
		return true
	}
	result, ok := c.Await()
	if !ok {
		return false
	}
	c.taken, c.settled = c.outcome(result), true
	for _, r := range c.held {
		for _, l := range c.taken {
			r.lose(l)
		}
		r.mu.Lock()
		r.calls = slices.DeleteFunc(r.calls, func(other *Call) bool { return other == c })
		r.mu.Unlock()
		r.detours.Add(-oneCall)
	}
	return true
}

// run is the pages that the kernel takes an address and a length to mean: none, if it refuses them.
func run(addr, length uintptr) extent {
	if e := pagesOf(addr, uint64(length)); e.start == addr && e.start < e.end {
		return e
	}
	return extent{}
}

// risks lists what the call may take. For mremap, what may move comes first.
func (c *Call) risks() []loss {
	a := c.Args
	switch c.Number {
	case unix.SYS_MREMAP:
		old, stays := run(a[0], a[1]), run(a[0], min(a[1], a[2]))
		risked := []loss{{stays, moved}, {extent{max(old.start, stays.end), old.end}, unmapped}}
		if a[3]&unix.MREMAP_FIXED != 0 {
			risked = append(risked, loss{run(a[4], a[2]), unmapped})
			if stays == run(a[0], a[2]) && stays == old {
				c.sources, _ = mappingsOf(old)
			}
		}
		return risked
	case unix.SYS_MADVISE:
		if int32(a[2]) == unix.MADV_REMOVE {
			return []loss{{run(a[0], a[1]), removed}}
		}
		return []loss{{run(a[0], a[1]), emptied}}
	case unix.SYS_SHMAT:
		return []loss{{run(a[1]&^(pageSize-1), segmentSize(a[0])), unmapped}}
	case unix.SYS_SHMDT:
		return []loss{{attachment(a[0]), unmapped}}
	case unix.SYS_BRK:
		return []loss{{extent{pagesOf(a[0], 0).end, pagesOf(a[1], 0).end}, unmapped}}
	}
	return []loss{{run(a[0], a[1]), unmapped}}
}

// outcome lists what the call took. A region that has pages where the kernel has put a new mapping has
// lost them, even if that was to a call which nobody reported.
func (c *Call) outcome(result int64) []loss {
	a, at := c.Args, uintptr(result)
	switch {
	case c.Number == unix.SYS_MADVISE && result < 0:
		return advised(c.risked[0], a[2], syscall.Errno(-result))
	case len(c.sources) > 0:
		return append(holes(c.risked), c.arrivals(result >= 0)...)
	case c.Number == unix.SYS_BRK, result < 0: // a call that fails may have unmapped some pages first
		return holes(c.risked)
	case c.Number == unix.SYS_MMAP:
		return []loss{{run(at, a[1]), unmapped}}
	case c.Number == unix.SYS_SHMAT:
		return []loss{{run(at, segmentSize(a[0])), unmapped}}
	case c.Number == unix.SYS_MREMAP && at == a[0]:
		return []loss{c.risked[1], {extent{run(at, a[1]).end, run(at, a[2]).end}, unmapped}}
	case c.Number == unix.SYS_MREMAP:
		return []loss{c.risked[0], c.risked[1], {run(at, a[2]), unmapped}}
	}
	return c.risked
}

// arrivals returns both ends of each of mremap's sources that has moved.
func (c *Call) arrivals(all bool) (took []loss) {
	shift := c.Args[4] - c.Args[0]
	for _, m := range c.sources {
		part := m.clip(c.risked[0].extent)
		if now, _ := mappingAt(part.start); all || now.empty() {
			took = append(took, loss{part, moved}, loss{extent{part.start + shift, part.end + shift}, unmapped})
		}
	}
	return took
}

// holes returns the parts that are no longer mapped.
func holes(risked []loss) (found []loss) {
	for _, l := range risked {
		mappings, known := mappingsOf(l.extent)
		for _, m := range mappings {
			found = append(found, loss{extent{l.start, m.start}, l.how})
			l.start = m.end
		}
		if known {
			found = append(found, l)
		}
	}
	return found
}

// advised returns what madvise took although it failed. It passes over holes, but stops at the first mapping
// that refuses, and does not say which. The program's thread still waits, so repeating the advice finds that out.
func advised(l loss, advice uintptr, errno syscall.Errno) (took []loss) {
	if errno == unix.ENOMEM {
		return []loss{l}
	}
	mappings, _ := mappingsOf(l.extent)
	for _, m := range mappings[:max(len(mappings), 1)-1] {
		part := m.clip(l.extent)
		if _, _, errno := unix.Syscall(unix.SYS_MADVISE, part.start, part.end-part.start, advice); errno != 0 {
			break
		}
		took = append(took, loss{part, l.how})
	}
	return took
}

func segmentSize(id uintptr) uintptr {
	var segment unix.SysvShmDesc
	_, _ = unix.SysvShmCtl(int(int32(id)), unix.IPC_STAT, &segment) // if this fails, so does shmat
	return uintptr(segment.Segsz)
}

// attachment returns what shmdt would unmap at addr: mprotect or munmap may have cut a segment into pieces.
func attachment(addr uintptr) extent {
	first, _ := mappingAt(addr)
	e := extent{addr, addr}
	for m := first; m.shared && m.start == e.end && m.inode == first.inode && m.offset == uint64(m.start-addr); m, _ = mappingAt(e.end) {
		e.end = m.end
	}
	return e
}
