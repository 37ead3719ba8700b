package mem

import (
	"math/bits"
	"sync"
	"sync/atomic"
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

// Watch promises that a Call will tell of pages that leave, and has s kept up to date.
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
	delete(x.bySize[size][place], r)
	if len(x.bySize[size][place]) == 0 {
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

// overlapping returns the registrations, up to a serial number, that have addresses in e.
func (x *index) overlapping(e extent, serial uint64) (found []*pages) {
	if e.empty() {
		return nil
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	visit := func(filed map[*pages]struct{}) {
		for r := range filed {
			if r.serial <= serial && !r.clip(e).empty() {
				found = append(found, r)
			}
		}
	}
	for size, places := range x.bySize {
		first, last := max(e.start>>size, 1)-1, e.end>>size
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
	return found
}
