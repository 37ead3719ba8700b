package mem

import (
	"errors"
	"fmt"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Window is a key that a QP can bind to part of a region, and take back.
type Window struct {
	domain *Domain
	kind   verbs.MWType

	// mu makes a change of binding wait for the copies under way. A QP changes
	// bindings while it holds its own lock, so it cannot wait for the others'.
	mu    sync.RWMutex
	grant *grant // nil once closed; written under both mu and Table.mu
}

// NewWindow returns an unbound window.
func (d *Domain) NewWindow(kind verbs.MWType) (*Window, error) {
	if kind != verbs.MWType1 && kind != verbs.MWType2 {
		return nil, fault.Invalid("there is no window of type %d", kind)
	}
	w := &Window{domain: d, kind: kind}
	w.grant = &grant{domain: d, window: w}
	d.table.mu.Lock()
	defer d.table.mu.Unlock()
	return w, d.table.insert(w.grant)
}

// Key returns the window's present key, or 0 once it is closed.
func (w *Window) Key() uint32 {
	w.mu.RLock()
	defer w.mu.RUnlock()
	if w.grant == nil {
		return 0
	}
	return w.grant.key
}

// Close unbinds the window and removes its key.
func (w *Window) Close() error {
	t := w.domain.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if w.grant == nil {
		return fault.ErrClosed
	}
	t.remove(w.grant.key)
	w.replace(nil)
	return nil
}

// replace makes g the window's grant. The caller holds Table.mu.
func (w *Window) replace(g *grant) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if old := w.grant.region; old != nil {
		old.windows--
	}
	w.grant = g
	if g == nil {
		return
	}
	if g.region != nil {
		g.region.windows++
	}
	w.domain.table.slot(g.key).Store(g)
}

// Bind carries out a binding for u's QP.
func (u *User) Bind(b *verbs.Bind) error {
	t := u.Domain.table
	t.mu.Lock()
	defer t.mu.Unlock()
	// The tag is not compared: earlier bindings in the queue may have changed it.
	old := t.slotted(b.WindowKey)
	switch {
	case old == nil || old.window == nil || old.domain != u.Domain:
		return fmt.Errorf("key %#x is no window of this protection domain", b.WindowKey)
	case b.NewKey>>tagBits != old.key>>tagBits:
		return fmt.Errorf("the new key %#x differs from key %#x in more than its low 8 bits", b.NewKey, old.key)
	case old.window.kind == verbs.MWType2 && old.region != nil:
		return errors.New("a window of type 2 must be invalidated before it is bound again")
	case old.window.kind == verbs.MWType2 && b.Length == 0:
		return errors.New("a window of type 2 cannot be bound to no bytes")
	case old.window.kind == verbs.MWType1 && b.Access&verbs.AccessZeroBased != 0:
		return errors.New("a window of type 1 cannot be zero-based")
	}
	g := &grant{key: b.NewKey, domain: u.Domain, window: old.window}
	if b.Length > 0 {
		if err := u.aim(g, b); err != nil {
			return err
		}
	}
	old.window.replace(g)
	return nil
}

// slotted is lookup that disregards the tag.
func (t *Table) slotted(key uint32) *grant {
	if t.slots.Load() != nil {
		if g := t.slot(key).Load(); g != nil && g.key>>tagBits == key>>tagBits {
			return g
		}
	}
	return nil
}

// aim points g at the part of a region that b names.
func (u *User) aim(g *grant, b *verbs.Bind) error {
	r := u.Domain.table.lookup(b.RegionKey)
	switch {
	case r == nil || r.window != nil || r.domain != u.Domain:
		return fmt.Errorf("key %#x is no region of this protection domain", b.RegionKey)
	case r.access&verbs.AccessMWBind == 0:
		return errors.New("the region lacks IBV_ACCESS_MW_BIND")
	case b.Access&remoteChange != 0 && r.access&verbs.AccessLocalWrite == 0:
		return errors.New("a window that peers may change needs IBV_ACCESS_LOCAL_WRITE on its region")
	case !r.covers(b.Addr, b.Length):
		return fmt.Errorf("%d bytes at %#x are outside the region's %d at %#x", b.Length, b.Addr, r.Length, r.IOVA)
	}
	offset := b.Addr - r.IOVA
	g.region, g.access = r.region, b.Access&remoteRights|r.access&verbs.AccessOnDemand
	g.Range = Range{Addr: r.Addr + uintptr(offset), Length: b.Length, IOVA: b.Addr, Backing: r.Backing}
	g.pages = r.pages
	if b.Access&verbs.AccessZeroBased != 0 {
		g.IOVA = 0
	}
	if g.window.kind == verbs.MWType2 {
		g.user = u
	}
	return nil
}

// Invalidate unbinds the window of type 2 that has the key. A peer may do so
// only through the QP that bound it.
func (u *User) Invalidate(key uint32, byPeer bool) error {
	t := u.Domain.table
	t.mu.Lock()
	defer t.mu.Unlock()
	g := t.lookup(key)
	switch {
	case g == nil || g.domain != u.Domain || g.window == nil || g.window.kind != verbs.MWType2:
		return fmt.Errorf("key %#x is no window of type 2 in this protection domain", key)
	case byPeer && g.user != u:
		return fmt.Errorf("the window of key %#x is not bound through this QP", key)
	}
	g.window.replace(&grant{key: key, domain: g.domain, window: g.window})
	return nil
}

// enter holds the window's binding until leave. It fails if that is no longer g.
func (w *Window) enter(g *grant) bool {
	w.mu.RLock()
	if w.grant != g {
		w.mu.RUnlock()
		return false
	}
	return true
}

func (w *Window) leave() { w.mu.RUnlock() }
