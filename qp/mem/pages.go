package mem

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
)

// fate is what has become of a registered page. A card would still have the page, pinned.
type fate uint32

const (
	kept    fate = iota
	dropped      // nobody can see the page any more, so a write to it is discarded
	distant      // somebody may see it at another address, so no request can succeed

	fateBits, fatesPerWord = 2, 16
)

// A loss is pages that leave their addresses.
type loss struct {
	extent
	how way
}

type way uint8

const (
	unmapped way = iota // as by munmap: a shared page lives on elsewhere
	emptied             // as by MADV_DONTNEED, which leaves a shared page where it is
	removed             // as by MADV_REMOVE, which takes a shared page from everybody
	moved               // as by mremap
)

// The parts of pages.detours: a bit, and a count above it.
const someLost, oneCall = 1, 2

// pages is the memory behind one registration that is not on demand.
type pages struct {
	extent
	grant    *grant
	mappings []mapping // as they were at registration, if that is known
	serial   uint64    // its place in the order of registrations

	detours atomic.Int32                    // the reasons to go a page at a time
	fates   atomic.Pointer[[]atomic.Uint32] // nil until a page goes
	warned  atomic.Bool

	mu    sync.RWMutex // read-locked during an access to one page
	calls []*Call      // that are under way
}

func (r *pages) whole() bool { return r.detours.Load() == 0 }

// enter read-locks r once no call that may take the page at addr is under way, or gives up.
func (r *pages) enter(addr uintptr) bool {
	for {
		r.mu.RLock()
		i := slices.IndexFunc(r.calls, func(c *Call) bool { return c.mayTake(addr) })
		if i < 0 {
			return true
		}
		call := r.calls[i]
		r.mu.RUnlock()
		if !call.settle() {
			return false
		}
	}
}

func (r *pages) locate(fates []atomic.Uint32, addr uintptr) (word *atomic.Uint32, shift uintptr) {
	page := (addr - r.start) / pageSize
	return &fates[page/fatesPerWord], page % fatesPerWord * fateBits
}

func (r *pages) fateOf(addr uintptr) fate {
	fates := r.fates.Load()
	if fates == nil {
		return kept
	}
	word, shift := r.locate(*fates, addr)
	return fate(word.Load() >> shift % (1 << fateBits))
}

// original returns the mapping that had addr at registration. One that is not known counts as shared.
func (r *pages) original(addr uintptr) mapping {
	i, _ := slices.BinarySearchFunc(r.mappings, addr+1, func(m mapping, end uintptr) int { return cmp.Compare(m.end, end) })
	if i == len(r.mappings) {
		return mapping{extent: r.extent, shared: true, inode: math.MaxUint64}
	}
	return r.mappings[i]
}

func (r *pages) keepsAny(e extent) bool {
	for e = e.clip(r.extent); !e.empty(); e.start += pageSize {
		if r.fateOf(e.start) == kept {
			return true
		}
	}
	return false
}

// lose notes a loss, and reports whether it took any pages that were left.
func (r *pages) lose(l loss) (took bool) {
	for e := l.clip(r.extent); !e.empty(); {
		m := r.original(e.start)
		switch part := e.clip(m.extent); {
		case l.how == moved, l.how == unmapped && m.shared:
			took = r.mark(part, distant) || took
		case l.how == emptied && !m.shared: // the kernel spares a huge page that the range ends in
			part.end = min(part.end, l.end&^(max(m.pageSize, pageSize)-1))
			took = r.mark(part, dropped) || took
		case l.how != emptied:
			took = r.mark(part, dropped) || took
		}
		e.start = m.end
	}
	return took
}

// mark gives a fate to the pages of e that are still kept, and reports whether there were any.
func (r *pages) mark(e extent, f fate) (took bool) {
	r.detours.Or(someLost)
	changes.Add(1)
	if r.fates.Load() == nil {
		r.fates.CompareAndSwap(nil, new(make([]atomic.Uint32, (r.end-r.start)/pageSize/fatesPerWord+1)))
	}
	for addr, fates := e.start, *r.fates.Load(); addr < e.end; addr += pageSize {
		if r.fateOf(addr) == kept {
			word, shift := r.locate(fates, addr)
			word.Or(uint32(f) << shift)
			took = true
		}
	}
	return took
}

// salvage is a copy, a page at a time, for when some have gone, may be going or have faulted.
// It does what a card would where that is possible, and reports whether it was.
func (r *pages) salvage(addr uintptr, p []byte, store bool) bool {
	for len(p) > 0 {
		part := p[:min(uintptr(len(p)), pageSize-addr%pageSize)]
		if !r.salvagePage(addr, part, store) {
			return false
		}
		addr, p = addr+uintptr(len(part)), p[len(part):]
	}
	return true
}

func (r *pages) salvagePage(addr uintptr, p []byte, store bool) bool {
	if !r.enter(addr) {
		return false
	}
	defer r.mu.RUnlock()
	if r.fateOf(addr) == kept && move(addr, p, store) {
		return true
	}
	if onlyProtected := r.examine(addr); onlyProtected {
		return force(addr, p, store)
	}
	return store && r.fateOf(addr) == dropped
}

// salvageWord is salvage for an atomic update of the word at addr.
func (r *pages) salvageWord(addr uintptr, update func()) bool {
	if !r.enter(addr) {
		return false
	}
	defer r.mu.RUnlock()
	if r.fateOf(addr) == kept && Guard(update) {
		return true
	}
	r.examine(addr)
	return false
}

// examine finds out why the page at addr cannot be used, and logs that once for the region. It
// reports whether the page is an anonymous one that has only been protected.
func (r *pages) examine(addr uintptr) (onlyProtected bool) {
	what := "was unmapped, replaced or emptied"
	if r.fateOf(addr) == kept {
		page := pagesOf(addr, 1)
		switch now, known := mappingAt(addr); {
		case !known:
			what = "faulted"
		case !now.has(addr):
			r.lose(loss{page, unmapped})
		case now.file() && now.readable && !populate(addr, 1, false):
			what = "was cut off its file"
			r.lose(loss{page, removed})
		default:
			what, onlyProtected = "was protected", !now.file() && !r.original(addr).file()
		}
	}
	if g := r.grant; !r.warned.Swap(true) {
		g.domain.log.Warnf("a request used the region of key %#x, %d bytes at %#x, whose memory at %#x %s while registered; deregister it first",
			g.key, g.Length, g.Addr, addr, what)
	}
	return onlyProtected
}
