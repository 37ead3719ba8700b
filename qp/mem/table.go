// Package mem holds registered memory: regions, windows, their keys, and the
// checks that stand between a key and a byte.
//
// Nothing is pinned, so the memory can go while it is registered. Every copy
// survives a fault, and a Call keeps a region out of memory that is mapped in its place.
//
// Looking a key up takes no lock. So removing one does not stop an access that
// is under way: whoever closes a region waits for those itself.
package mem

import (
	"crypto/rand"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fault"
)

const (
	// MaxKeys bounds the regions and windows of one table, together.
	MaxKeys = 1 << 21

	// The low bits of a key are its tag, which binding a window may change.
	tagBits  = 8
	minSlots = 64
)

// Table maps keys to what they grant. A key is 32 random bits, drawn until its
// upper 24 fall on a free slot, so a lookup never probes. The zero value is empty.
type Table struct {
	Strict bool // regions count against the memlock limit

	slots atomic.Pointer[[]atomic.Pointer[grant]] // a power of two long, and under half full

	mu   sync.Mutex // guards changes to slots, and to every Region and Window
	used int
}

// A Domain is a protection domain: a key works only for the QPs of its own.
type Domain struct {
	table *Table
	log   *diag.Logger
}

// NewDomain returns a domain whose keys are in t. It tells log, which may be nil,
// of regions that are used after their memory has gone.
func (t *Table) NewDomain(log *diag.Logger) *Domain { return &Domain{table: t, log: log} }

func (t *Table) slot(key uint32) *atomic.Pointer[grant] {
	slots := *t.slots.Load()
	return &slots[int(key>>tagBits)&(len(slots)-1)]
}

func (t *Table) lookup(key uint32) *grant {
	if p := t.slots.Load(); p != nil {
		if g := (*p)[int(key>>tagBits)&(len(*p)-1)].Load(); g != nil && g.key == key {
			return g
		}
	}
	return nil
}

// insert gives g a new key. The caller holds t.mu.
func (t *Table) insert(g *grant) error {
	if t.used == MaxKeys {
		return fault.Limit(syscall.ENOMEM, "the device has its limit of %d regions and windows", MaxKeys)
	}
	t.used++
	t.makeRoom()
	for g.key>>tagBits == 0 || t.slot(g.key).Load() != nil {
		var b [4]byte
		_, _ = rand.Read(b[:]) // never fails
		g.key = binary.NativeEndian.Uint32(b[:])
	}
	t.slot(g.key).Store(g)
	return nil
}

// makeRoom doubles the table when it is half full. Keys that differed in the
// old slot bits still differ in the new.
func (t *Table) makeRoom() {
	var old []atomic.Pointer[grant]
	if p := t.slots.Load(); p != nil {
		old = *p
	}
	if 2*t.used <= len(old) {
		return
	}
	slots := make([]atomic.Pointer[grant], max(minSlots, 2*len(old)))
	for i := range old {
		if g := old[i].Load(); g != nil {
			slots[int(g.key>>tagBits)&(len(slots)-1)].Store(g)
		}
	}
	t.slots.Store(&slots)
}

// remove frees a key. The caller holds t.mu.
func (t *Table) remove(key uint32) {
	t.slot(key).Store(nil)
	changes.Add(1)
	t.used--
}
