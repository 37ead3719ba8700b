package mem

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// grant is what a key allows. It never changes; it is replaced.
type grant struct {
	key    uint32
	access verbs.Access
	domain *Domain
	Range
	pages *pages // nil on demand, or with a Backing
	null  bool   // there is no memory behind it

	region *Region // nil for an unbound window
	window *Window
	user   *User // the one QP that a window of type 2 serves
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
	verbs.AccessFlushGlobal: "FLUSH_GLOBAL", verbs.AccessFlushPersistent: "FLUSH_PERSISTENT", flushRights: "FLUSH_GLOBAL or _PERSISTENT",
}

// RightName returns the C name of one right.
func RightName(right verbs.Access) string { return "IBV_ACCESS_" + rightNames[right] }

// UnknownKey is Explain's error for a key that is not registered.
type UnknownKey struct {
	error
	Key uint32
}

func (e UnknownKey) Unwrap() error { return e.error }

// Explain says why Resolve, or a copy through its Span, failed.
func (u *User) Explain(sge verbs.SGE, want verbs.Access) error {
	key := sge.LKey
	switch g := u.Domain.table.lookup(key); {
	case g == nil:
		return UnknownKey{framing.CauseKey.Errorf("key %#x is not registered", key), key}
	case g.domain != u.Domain:
		return framing.CauseDomain.Errorf("key %#x is of another protection domain", key)
	case g.window != nil && want&remoteRights == 0:
		return fmt.Errorf("key %#x is a window's, which is no lkey", key)
	case g.region == nil:
		return framing.CauseKey.Errorf("the window of key %#x is not bound", key)
	case g.user != nil && g.user != u:
		return framing.CauseDomain.Errorf("the window of key %#x is bound through another QP", key)
	case g.access&want != want:
		return framing.CauseRight.Errorf("key %#x lacks %s", key, RightName(want))
	case !g.covers(sge.Addr, uint64(sge.Length)):
		return framing.CauseRange.Errorf("key %#x covers %d bytes at %#x, not %d at %#x", key, g.Length, g.IOVA, sge.Length, sge.Addr)
	}
	return framing.CauseUnmapped.Errorf("the %d bytes at %#x under key %#x are no longer all mapped with that access", sge.Length, sge.Addr, key)
}
