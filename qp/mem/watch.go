package mem

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Loss is a way in which pages leave their addresses.
type Loss uint32

// The losses.
const (
	Unmapped Loss = iota // as by munmap: a shared page lives on elsewhere
	Emptied              // as by MADV_DONTNEED, which leaves a shared page where it is
	Removed              // as by MADV_REMOVE, which takes a shared page from everybody
	Moved                // as by mremap
)

// The shape of a Summary.
const (
	GranuleBits = 16
	Granules    = 1 << 18
)

// Summary tells code that cannot take a lock which addresses are surely not registered.
type Summary struct {
	Serial atomic.Uint64 // of the last registration
	Live   atomic.Uint64 // how many there are
	// Counts has, at addr >> GranuleBits % Granules, how many registrations touch such a granule.
	Counts [Granules]atomic.Uint32
}

// index finds the registrations that overlap a range. Each is filed by its size, rounded up
// to a power of two, and by where it starts in units of that size.
type index struct {
	mu      sync.Mutex
	summary *Summary
	bySize  [bits.UintSize]map[uintptr]map[*pages]struct{}
}

// watched has every registration of the process, once Watch has been called.
var watched index

// Watch promises that Lose will hear of pages that leave, and has s kept up to date.
// It comes before any registration.
func Watch(s *Summary) { watched.summary = s }

func (x *index) add(r *pages) {
	if r == nil || x.summary == nil {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	size, place := r.file()
	if x.bySize[size] == nil {
		x.bySize[size] = map[uintptr]map[*pages]struct{}{}
	}
	if x.bySize[size][place] == nil {
		x.bySize[size][place] = map[*pages]struct{}{}
	}
	x.bySize[size][place][r] = struct{}{}
	r.serial = x.summary.Serial.Add(1)
	x.summary.count(r.extent, 1)
}

func (x *index) remove(r *pages) {
	if r == nil || x.summary == nil {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	size, place := r.file()
	if delete(x.bySize[size][place], r); len(x.bySize[size][place]) == 0 {
		delete(x.bySize[size], place)
	}
	x.summary.count(r.extent, -1)
}

func (r *pages) file() (size int, place uintptr) {
	size = bits.Len(uint(r.end - r.start - 1))
	return size, r.start >> size
}

func (s *Summary) count(e extent, change int) {
	s.Live.Add(uint64(change))
	first := e.start >> GranuleBits
	for i := range min((e.end-1)>>GranuleBits-first+1, Granules) {
		s.Counts[(first+i)%Granules].Add(uint32(change))
	}
}

// Lose takes the pages from start to end out of the regions that were registered up to a
// serial number, and reports whether any had them. Like closing a region, it does not stop
// an access that is under way.
func Lose(start, end uintptr, how Loss, serial uint64) (took bool) {
	x := &watched
	x.mu.Lock()
	defer x.mu.Unlock()
	visit := func(filed map[*pages]struct{}) {
		for r := range filed {
			took = r.serial <= serial && r.lose(extent{start, end}, how) || took
		}
	}
	for size, places := range x.bySize {
		first, last := max(start>>size, 1)-1, end>>size
		if last-first < uintptr(len(places)) {
			for place := first; place <= last; place++ {
				visit(places[place])
			}
			continue
		}
		for _, filed := range places {
			visit(filed)
		}
	}
	return took
}
