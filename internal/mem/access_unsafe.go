package mem

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// grant is what a key allows. It never changes; it is replaced.
type grant struct {
	key    uint32
	access verbs.Access
	domain *Domain
	Range
	base unsafe.Pointer // Addr; nil on demand, where only the kernel may follow it

	region *Region // nil for an unbound window
	window *Window
	user   *User // the one QP that a window of type 2 serves
}

// pointer is for an address that is known to be mapped.
func pointer(addr uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&addr)) }

func advance(base unsafe.Pointer, offset uint64) unsafe.Pointer {
	if base == nil {
		return nil
	}
	return unsafe.Add(base, offset)
}

// RangeOf describes a slice.
func RangeOf(buf []byte) Range {
	addr := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))
	return Range{Addr: addr, Length: uint64(len(buf)), IOVA: uint64(addr), Bytes: buf}
}

// covers subtracts rather than adds: the peer chooses addr, so addr+n may wrap.
func (g *grant) covers(addr, n uint64) bool {
	offset := addr - g.IOVA
	return addr >= g.IOVA && offset <= g.Length && n <= g.Length-offset
}

// A User is a QP or SRQ, as keys see it.
type User struct{ Domain *Domain }

// Resolve checks that the key of sge grants want on all of it. Wanting no remote
// right is a local access. An element of no bytes needs no key.
func (u *User) Resolve(sge verbs.SGE, want verbs.Access) (Span, bool) {
	if sge.Length == 0 {
		return Span{}, true
	}
	g := u.Domain.table.lookup(sge.LKey)
	if g == nil || g.domain != u.Domain || g.access&want != want || !g.covers(sge.Addr, uint64(sge.Length)) ||
		g.window != nil && (want&remoteRights == 0 || g.user != nil && g.user != u) {
		return Span{}, false
	}
	return Span{grant: g, offset: sge.Addr - g.IOVA, length: sge.Length}, true
}

var rightNames = map[verbs.Access]string{
	verbs.AccessLocalWrite: "LOCAL_WRITE", verbs.AccessRemoteWrite: "REMOTE_WRITE",
	verbs.AccessRemoteRead: "REMOTE_READ", verbs.AccessRemoteAtomic: "REMOTE_ATOMIC",
}

// RightName returns the C name of one right.
func RightName(right verbs.Access) string { return "IBV_ACCESS_" + rightNames[right] }

// Explain says why Resolve, or a copy through its Span, failed.
func (u *User) Explain(sge verbs.SGE, want verbs.Access) error {
	key := sge.LKey
	switch g := u.Domain.table.lookup(key); {
	case g == nil:
		return fmt.Errorf("key %#x is not registered", key)
	case g.domain != u.Domain:
		return fmt.Errorf("key %#x is of another protection domain", key)
	case g.window != nil && want&remoteRights == 0:
		return fmt.Errorf("key %#x is a window's, which is no lkey", key)
	case g.region == nil:
		return fmt.Errorf("the window of key %#x is not bound", key)
	case g.user != nil && g.user != u:
		return fmt.Errorf("the window of key %#x is bound through another QP", key)
	case g.access&want != want:
		return fmt.Errorf("key %#x lacks %s", key, RightName(want))
	case !g.covers(sge.Addr, uint64(sge.Length)):
		return fmt.Errorf("key %#x covers %d bytes at %#x, not %d at %#x", key, g.Length, g.IOVA, sge.Length, sge.Addr)
	}
	return fmt.Errorf("the %d bytes at %#x under key %#x are not all mapped with that access", sge.Length, sge.Addr, key)
}

// Span is memory that Resolve has passed. It is good until the caller drops its lock.
type Span struct {
	grant  *grant
	offset uint64
	length uint32
}

func (s Span) addr() uintptr { return s.grant.Addr + uintptr(s.offset) }

func (s Span) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Add(s.grant.base, s.offset)), s.length)
}

// Direct returns the memory itself, or nil where it must go through Load and
// Store: behind a window, or on demand.
func (s Span) Direct() []byte {
	if s.grant == nil || s.grant.base == nil || s.grant.window != nil {
		return nil
	}
	return s.bytes()
}

// enter holds a window's binding until leave. It fails if that has changed.
func (s Span) enter() bool {
	if w := s.grant.window; w != nil {
		if w.mu.RLock(); w.grant != s.grant {
			w.mu.RUnlock()
			return false
		}
	}
	return true
}

func (s Span) leave() {
	if w := s.grant.window; w != nil {
		w.mu.RUnlock()
	}
}

// Load copies the span into p, which is as long.
func (s Span) Load(p []byte) bool {
	if len(p) == 0 || !s.enter() {
		return len(p) == 0
	}
	defer s.leave()
	if s.grant.base == nil {
		return kernelLoad(p, s.addr())
	}
	copy(p, s.bytes())
	return true
}

// Store copies p, which is as long, into the span. Its final `last` bytes, at most
// eight, land after all before them and are written once: programs spin on them,
// and may clear them as soon as they change.
func (s Span) Store(p []byte, last int) bool {
	if len(p) == 0 || !s.enter() {
		return len(p) == 0
	}
	ok := s.store(p, last)
	s.leave()
	return ok
}

func (s Span) store(p []byte, last int) bool {
	body := len(p) - last
	if s.grant.base == nil {
		return kernelStore(s.addr(), p[:body]) && kernelStore(s.addr()+uintptr(body), p[body:])
	}
	dst := s.bytes()
	copy(dst, p[:body])
	if last == 0 {
		return true
	}
	if runtime.GOARCH != "amd64" { // which keeps stores in order by itself
		var fence atomic.Uint32
		fence.Add(1)
	}
	if last == 8 {
		binary.NativeEndian.PutUint64(dst[body:], binary.NativeEndian.Uint64(p[body:]))
		return true
	}
	for i := body; i < len(p); i++ {
		dst[i] = p[i]
	}
	return true
}

// Aligned reports whether the span is a word that Update can take.
func (s Span) Aligned() bool { return s.addr()%8 == 0 }

// Update atomically replaces the span, an aligned word, with change of its value.
func (s Span) Update(change func(old uint64) uint64) (old uint64, ok bool) {
	if !s.enter() {
		return 0, false
	}
	defer s.leave()
	if s.grant.base == nil && !populate(s.addr(), 8, true) {
		return 0, false
	}
	for word := (*atomic.Uint64)(pointer(s.addr())); ; {
		old = word.Load()
		if value := change(old); value == old || word.CompareAndSwap(old, value) {
			return old, true
		}
	}
}
