package check

import (
	"math/bits"
	"slices"
)

// This file finds the requests that use a range of memory.

// An extent is addresses of this process, or with a space those under one key of one peer.
type extent struct{ space, start, end uint64 }

func (e extent) overlaps(o extent) bool {
	return e.space == o.space && e.start < o.end && o.start < e.end
}

// A role is what a request does with an extent.
type role uint8

const (
	source  role = iota // the device reads it: a send's buffer, or what a READ fetches
	target              // the device writes it: a receive's buffer, or where a WRITE goes
	result              // of a READ or an atomic; at the peer, an atomic's word
	roleEnd             // follows them
)

// An area is all the uses of exactly one extent. Benchmarks post one many times at once, so
// the rules look only at the newest use in each role.
type area struct {
	extent
	newest  [roleEnd]*use
	stores  uint64 // how often the device has written to it
	scratch bool   // several messages may land in it at once, so nobody can care what it holds
}

// incoming returns a use by which the device will write to local memory, or nil.
func (a *area) incoming() *use {
	if u := a.newest[target]; u != nil {
		return u
	}
	return a.newest[result]
}

func (a *area) all() (uses []*use) {
	for _, u := range a.newest {
		for ; u != nil; u = u.older {
			uses = append(uses, u)
		}
	}
	return uses
}

// areas files each by its size, rounded up to a power of four, and by where it starts in units of that size.
type areas struct {
	bySize [17]map[[2]uint64][]*area
	found  []*area
}

func (e extent) file() (size int, key [2]uint64) {
	size = (bits.Len64((e.end-e.start-1)|0xFF) + 1) / 2
	return size, [2]uint64{e.space, e.start >> (2 * size)}
}

func (x *areas) add(u *use, e extent) {
	size, key := e.file()
	filed := x.bySize[size][key]
	if i := slices.IndexFunc(filed, func(a *area) bool { return a.extent == e }); i >= 0 {
		u.area = filed[i]
	} else {
		if x.bySize[size] == nil {
			x.bySize[size] = map[[2]uint64][]*area{}
		}
		u.area = &area{extent: e}
		x.bySize[size][key] = append(filed, u.area)
	}
	if u.older = u.area.newest[u.role]; u.older != nil {
		u.older.newer = u
	}
	u.area.newest[u.role] = u
}

func (x *areas) remove(u *use) {
	a := u.area
	if a == nil {
		return
	}
	if u.older != nil {
		u.older.newer = u.newer
	}
	if u.newer != nil {
		u.newer.older = u.older
	} else {
		a.newest[u.role] = u.older
	}
	u.area, u.older, u.newer = nil, nil, nil
	if a.newest != [roleEnd]*use{} {
		return
	}
	size, key := a.file()
	if filed := x.bySize[size][key]; len(filed) > 1 {
		x.bySize[size][key] = slices.DeleteFunc(filed, func(other *area) bool { return other == a })
	} else {
		delete(x.bySize[size], key)
	}
}

// overlapping returns the areas that share an address with e. They are good until the next call.
func (x *areas) overlapping(e extent) []*area {
	x.found = x.found[:0]
	visit := func(filed []*area) {
		for _, a := range filed {
			if a.overlaps(e) {
				x.found = append(x.found, a)
			}
		}
	}
	for size, files := range x.bySize {
		if len(files) == 0 || e.start >= e.end {
			continue
		}
		first, last := max(e.start>>(2*size), 1)-1, (e.end-1)>>(2*size)
		if last-first > uint64(len(files))+2 {
			for _, filed := range files {
				visit(filed)
			}
			continue
		}
		for at := first; at <= last; at++ {
			visit(files[[2]uint64{e.space, at}])
		}
	}
	return x.found
}
