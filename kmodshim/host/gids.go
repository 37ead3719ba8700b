package host

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the port's table of GIDs.

// gidTable is the length of that, unless a card has another.
const gidTable = 32

// An Entry is one of the table's. It is zero where that is empty.
type Entry struct {
	Addr  netip.Addr // which its traffic uses
	V1    bool       // programs are told that it is of RoCE v1
	Alias bool       // programs see like.Alias of the address
}

// GID returns what programs see.
func (e Entry) GID() verbs.GID {
	if e.Alias {
		return like.Alias(e.Addr)
	}
	return verbs.GIDOf(e.Addr)
}

// indexes gives an address the same GID index in all of a process's openings of a device.
var indexes struct {
	sync.Mutex
	of map[deviceKey][]Entry
}

type deviceKey struct {
	first         netip.Addr
	whole, chosen bool
	card          *like.Card
}

// entries returns the addresses that have been given indexes. The caller holds their lock.
func (h *Host) entries() []Entry {
	key := deviceKey{h.Iface.Addr, h.Iface.Whole, h.Roams(), h.Card}
	if indexes.of[key] == nil {
		if indexes.of == nil {
			indexes.of = map[deviceKey][]Entry{}
		}
		indexes.of[key] = h.layOut()
	}
	return indexes.of[key]
}

// layOut returns a new table: the card's entries, and the device's first address after them unless one has it.
func (h *Host) layOut() []Entry {
	var entries []Entry
	for _, gid := range h.cardGIDs() {
		entries = append(entries, h.entryFor(gid))
	}
	if !slices.ContainsFunc(entries, func(e Entry) bool { return e.Addr == h.Iface.Addr && !e.Alias }) {
		entries = append(entries[:min(len(entries), like.MaxGIDs-1)], Entry{Addr: h.Iface.Addr})
	}
	length := gidTable
	if h.Card != nil && h.Card.Values[like.GIDTable] != 0 {
		length = int(h.Card.Bound(like.GIDTable, like.MaxGIDs))
	}
	return append(entries, make([]Entry, max(0, length-len(entries)))...)
}

func (h *Host) cardGIDs() []like.GID {
	if h.Card == nil {
		return nil
	}
	return h.Card.GIDs
}

// entryFor gives a card's entry the nearest address that the device has.
func (h *Host) entryFor(gid like.GID) Entry {
	if gid.Scope == like.Empty {
		return Entry{}
	}
	addrs := append([]netip.Addr{h.Iface.Addr}, h.view.table.Load().AddrsOf(h.Iface.Index)...)
	for _, fits := range []func(netip.Addr) bool{
		func(a netip.Addr) bool { return like.ScopeOf(a) == gid.Scope },
		func(a netip.Addr) bool { return a.Is6() && gid.Scope != like.IPv4 },
	} {
		if i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return fits(a) && (a == h.Iface.Addr || h.Owns(a)) }); i >= 0 {
			return Entry{Addr: addrs[i], V1: gid.V1}
		}
	}
	return Entry{Addr: h.Iface.Addr, V1: gid.V1, Alias: h.Iface.Addr.Is4()}
}

// Roams reports whether the device is the default one, which takes on any of the host's
// addresses that rdma_cm comes to use.
func (h *Host) Roams() bool { return h.Settings.Addr == "" && !h.Iface.Addr.IsLoopback() }

// Owns reports whether an address can be one of the device's GIDs now.
func (h *Host) Owns(addr netip.Addr) bool {
	index := h.view.table.Load().IndexOf(addr)
	if addr != h.Iface.Addr && h.Roams() {
		return index != 0 && addr.IsGlobalUnicast() || h.Card != nil && index == h.Iface.Index
	}
	return index == h.Iface.Index && (addr == h.Iface.Addr || h.Iface.Whole)
}

// find returns the index of an address, or -1. As in Linux's rdma_cm, RoCE v2 comes first.
func find(entries []Entry, addr netip.Addr) int {
	if index := slices.Index(entries, Entry{Addr: addr}); index >= 0 {
		return index
	}
	return slices.Index(entries, Entry{Addr: addr, V1: true})
}

// GIDIndex returns the index of an address that the device owns, and gives it one if there is room.
func (h *Host) GIDIndex(addr netip.Addr) (index int, ok bool) {
	if !h.Owns(addr) {
		return 0, false
	}
	indexes.Lock()
	defer indexes.Unlock()
	entries := h.entries()
	if index = find(entries, addr); index >= 0 {
		return index, true
	}
	kept := len(h.cardGIDs())
	for _, fits := range []func(Entry) bool{
		func(e Entry) bool { return !e.Addr.IsValid() },
		func(e Entry) bool { return e.Addr != h.Iface.Addr && !h.Owns(e.Addr) },
	} {
		if index = slices.IndexFunc(entries[kept:], fits); index >= 0 {
			entries[kept+index] = Entry{Addr: addr}
			return kept + index, true
		}
	}
	return 0, false
}

// IndexOf returns the index that an address has, or else FirstIndex.
func (h *Host) IndexOf(addr netip.Addr) uint8 {
	indexes.Lock()
	defer indexes.Unlock()
	index := find(h.entries(), addr)
	if index < 0 {
		index = find(h.entries(), h.Iface.Addr)
	}
	return uint8(index)
}

// FirstIndex returns the index of the device's first address.
func (h *Host) FirstIndex() uint8 { return h.IndexOf(h.Iface.Addr) }

// GIDTable returns the table's length.
func (h *Host) GIDTable() int {
	indexes.Lock()
	defer indexes.Unlock()
	return len(h.entries())
}

// GID returns the entry at an index, even if the interface has since lost its address.
func (h *Host) GID(index int) (e Entry) {
	indexes.Lock()
	defer indexes.Unlock()
	if entries := h.entries(); index < len(entries) {
		e = entries[index]
	}
	return e
}
