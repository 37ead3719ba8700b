package mem

import (
	"cmp"
	"slices"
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

// pages is the memory behind one registration that is not on demand.
type pages struct {
	extent
	grant    *grant
	mappings []mapping // as they were at registration, if that is known
	serial   uint64    // its place in the order of registrations

	fates  atomic.Pointer[[]atomic.Uint32] // nil until a page goes
	warned atomic.Bool
}

func (r *pages) whole() bool { return r.fates.Load() == nil }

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
		return mapping{extent: r.extent, shared: true, file: true}
	}
	return r.mappings[i]
}

// lose notes a loss of the pages in e, and reports whether it took any that were left.
func (r *pages) lose(e extent, how Loss) (took bool) {
	for e = e.clip(r.extent); e.start < e.end; {
		m := r.original(e.start)
		switch part := e.clip(m.extent); {
		case how == Moved, how == Unmapped && m.shared:
			took = r.mark(part, distant) || took
		case how == Removed, !m.shared:
			took = r.mark(part, dropped) || took
		}
		e.start = m.end
	}
	return took
}

// mark gives a fate to the pages of e that are still kept, and reports whether there were any.
func (r *pages) mark(e extent, f fate) (took bool) {
	if r.whole() {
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

// salvage is a copy, a page at a time, for when some have gone or have faulted. It
// does what a card would where that is possible, and reports whether it was.
func (r *pages) salvage(addr uintptr, p []byte, store bool) bool {
	for len(p) > 0 {
		part := p[:min(uintptr(len(p)), pageSize-addr%pageSize)]
		if r.fateOf(addr) != kept || !move(addr, part, store) {
			if onlyProtected := r.examine(addr); onlyProtected && !force(addr, part, store) ||
				!onlyProtected && (!store || r.fateOf(addr) != dropped) {
				return false
			}
		}
		addr, p = addr+uintptr(len(part)), p[len(part):]
	}
	return true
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
			r.lose(page, Unmapped)
		case now.file && now.readable && !populate(addr, 1, false):
			what = "was cut off its file"
			r.lose(page, Removed)
		default:
			what, onlyProtected = "was protected", !now.file && !r.original(addr).file
		}
	}
	if g := r.grant; !r.warned.Swap(true) {
		g.domain.log.Warnf("a request used the region of key %#x, %d bytes at %#x, whose memory at %#x %s while registered; deregister it first",
			g.key, g.Length, g.Addr, addr, what)
	}
	return onlyProtected
}

// MappingEnd returns the end of the mapping that starts at addr, or addr if none does.
func MappingEnd(addr uintptr) uintptr {
	if m, _ := mappingAt(addr); m.start == addr {
		return m.end
	}
	return addr
}

func mappingAt(addr uintptr) (m mapping, known bool) {
	found, known := mappingsOf(extent{addr, addr + 1})
	if len(found) > 0 {
		m = found[0]
	}
	return m, known
}
