package mem

import (
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// changes rises after any region of the process has lost its key, its rights or direct access to its pages.
var changes atomic.Uint64

// A Finder is Resolve and Span.Direct in one, for one User. It remembers the last region. The zero value is ready.
type Finder struct {
	changes      uint64
	key          uint32
	want         verbs.Access
	iova, length uint64
	addr         uintptr
}

// Find returns the memory, or 0.
func (f *Finder) Find(u *User, addr uint64, length, key uint32, want verbs.Access) Place {
	if at := addr - f.iova; key == f.key && want == f.want && at < f.length && uint64(length) <= f.length-at && f.changes == changes.Load() {
		return Place(f.addr + uintptr(at))
	}
	return f.look(u, addr, length, key, want)
}

func (f *Finder) look(u *User, addr uint64, length, key uint32, want verbs.Access) Place {
	before := changes.Load()
	g := u.Domain.table.lookup(key)
	if g == nil || g.domain != u.Domain || g.access&want != want || !g.covers(addr, uint64(length)) || !g.direct() {
		return 0
	}
	*f = Finder{before, key, want, g.IOVA, g.Length, g.Addr}
	return Place(g.Addr + uintptr(addr-g.IOVA))
}
