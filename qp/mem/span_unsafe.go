package mem

import (
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// RangeOf describes a slice.
func RangeOf(buf []byte) Range {
	addr := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))
	return Range{Addr: addr, Length: uint64(len(buf)), IOVA: uint64(addr), Bytes: buf}
}

// Span is memory that Resolve has passed. It is good until the caller drops its lock.
type Span struct {
	grant  *grant
	offset uint64
	length uint32
}

func (s Span) addr() uintptr { return s.grant.Addr + uintptr(s.offset) }

// Addr returns where the span is in the process, or 0 if no memory is behind it.
func (s Span) Addr() uintptr {
	if s.grant == nil || s.grant.null {
		return 0
	}
	return s.addr()
}

// Gone reports whether any of its pages is known to have left its address.
func (s Span) Gone() bool {
	if s.grant == nil || s.grant.pages == nil || s.grant.pages.whole() {
		return false
	}
	for e := pagesOf(s.addr(), uint64(s.length)); !e.empty(); e.start += pageSize {
		if s.grant.pages.fateOf(e.start) != kept {
			return true
		}
	}
	return false
}

// Misalignment returns how far into an aligned word of eight bytes the span starts.
func (s Span) Misalignment() uint32 { return uint32(s.addr() % wordSize) }

// Direct returns the memory itself, for the kernel or Guard to touch. It is nil where the
// memory must go through Load and Store: behind a window, on demand, with a Backing, or if some has gone or may be going.
func (s Span) Direct() []byte {
	if s.grant == nil || !s.grant.direct() {
		return nil
	}
	return unsafe.Slice((*byte)(pointer(s.addr())), s.length)
}

func (g *grant) direct() bool { return g.window == nil && g.pages != nil && g.pages.whole() }

// Load copies the span into p, which is as long. It reads each aligned word in one piece.
func (s Span) Load(p []byte) bool { return s.transfer(p, false) }

// Store copies p, which is as long, into the span. It writes each aligned word in one
// piece. The last eight bytes land in order, after all before them, and are written
// once: programs spin on them, and may clear them as soon as they change.
func (s Span) Store(p []byte) bool { return s.transfer(p, true) }

func (s Span) transfer(p []byte, store bool) (ok bool) {
	if len(p) == 0 {
		return true
	}
	g, addr := s.grant, s.addr()
	if g.null {
		if !store {
			clear(p)
		}
		return true
	}
	if g.window != nil && !g.window.enter(g) {
		return false
	}
	if g.Backing != nil {
		ok = g.backed(store, func() { moveWords(addr, p, store) })
	} else if g.pages == nil {
		ok = populate(addr, uint64(len(p)), store) && move(addr, p, store)
	} else {
		ok = g.pages.whole() && move(addr, p, store) || g.pages.salvage(addr, p, store)
	}
	if g.window != nil {
		g.window.leave()
	}
	return ok
}

// Update atomically replaces the span, an aligned word, with change of its value.
func (s Span) Update(change func(old uint64) uint64) (old uint64, ok bool) {
	g, addr := s.grant, s.addr()
	if g.window != nil {
		if !g.window.enter(g) {
			return 0, false
		}
		defer g.window.leave()
	}
	update := func() { old = Place(addr).Update(change) }
	if g.Backing != nil {
		ok = g.backed(true, update)
	} else if g.pages == nil {
		ok = populate(addr, wordSize, true) && Guard(update)
	} else {
		ok = g.pages.whole() && Guard(update) || g.pages.salvageWord(addr, update)
	}
	return old, ok
}

// Flush checks that a key grants the placements on a range, or on its whole region. For a
// persistent one it returns sync, which waits until the pages of a mapped file have been written.
func (u *User) Flush(addr, length uint64, key uint32, want verbs.Access, wholeRegion bool) (sync func() error, _ error) {
	g := u.Domain.table.lookup(key)
	if g != nil && wholeRegion {
		addr, length = g.IOVA, g.Length
	}
	first := verbs.SGE{Addr: addr, Length: uint32(min(max(length, 1), math.MaxUint32)), LKey: key}
	span, ok := u.Resolve(first, want)
	if !ok || !span.grant.covers(addr, length) {
		return nil, u.Explain(first, want)
	} else if want&verbs.AccessFlushPersistent == 0 {
		return nil, nil
	}
	return func() error {
		start := span.addr() &^ (pageSize - 1)
		if _, _, errno := unix.Syscall(unix.SYS_MSYNC, start, span.addr()-start+uintptr(length), unix.MS_SYNC); errno != 0 {
			return os.NewSyscallError("msync", errno)
		}
		return nil
	}, nil
}
