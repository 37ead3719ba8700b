package mem

import (
	"runtime/debug"
	"sync/atomic"
	"unsafe"
)

const wordSize = 8

// pointer is for an address that was mapped when it was last checked.
func pointer(addr uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&addr)) }

// Guard calls f, which may touch registered memory, and reports whether it ended with no fault.
func Guard(f func()) (ok bool) {
	defer EndGuard(BeginGuard(), &ok)
	f()
	return true
}

// BeginGuard and EndGuard are Guard for a function's own body, with no closure:
//
//	defer mem.EndGuard(mem.BeginGuard(), &ok)
//
// where the body sets ok last.
func BeginGuard() bool { return debug.SetPanicOnFault(true) }

// EndGuard recovers from a fault, unless *ok is set.
func EndGuard(before bool, ok *bool) {
	debug.SetPanicOnFault(before)
	if *ok {
		return
	}
	if why := recover(); why != nil {
		if _, isFault := why.(interface{ Addr() uintptr }); !isFault {
			panic(why)
		}
	}
}

// move is moveWords that reports whether it met no fault.
func move(addr uintptr, p []byte, store bool) (ok bool) {
	defer EndGuard(BeginGuard(), &ok)
	moveWords(addr, p, store)
	return true
}

// Place is the address of plain registered memory, or 0. Its methods are for a caller inside Guard.
type Place uintptr

// Store is Span.Store, of at least one byte.
func (at Place) Store(p []byte) {
	n, src := uintptr(len(p))-wordSize, unsafe.Pointer(unsafe.SliceData(p))
	if (uintptr(at)|n)%wordSize != 0 {
		moveWords(uintptr(at), p, true)
		return
	}
	memmove(pointer(uintptr(at)), src, n)
	orderStores()
	*(*uint64)(pointer(uintptr(at) + n)) = *(*uint64)(unsafe.Add(src, n))
}

// Update is Span.Update.
func (at Place) Update(change func(old uint64) uint64) (old uint64) {
	for word := (*atomic.Uint64)(pointer(uintptr(at))); ; {
		old = word.Load()
		if value := change(old); value == old || word.CompareAndSwap(old, value) {
			return old
		}
	}
}

// Load is Span.Load.
func (at Place) Load(p []byte) {
	if (uintptr(at)|uintptr(len(p)))%wordSize != 0 {
		moveWords(uintptr(at), p, false)
		return
	}
	memmove(unsafe.Pointer(unsafe.SliceData(p)), pointer(uintptr(at)), uintptr(len(p)))
}

// The runtime keeps this name for such use (go.dev/issue/67401).
//
//go:linkname memmove runtime.memmove
//go:noescape
func memmove(to, from unsafe.Pointer, n uintptr)

// moveWords copies between p and the memory at addr, as Span.Load and Span.Store promise.
//
// The runtime's copy overlaps its moves, in any order. So it gets only whole words, where
// every move starts and ends between two of them, and none that holds one of the last eight bytes.
func moveWords(addr uintptr, p []byte, store bool) {
	dst, src := unsafe.Pointer(unsafe.SliceData(p)), pointer(addr)
	if store {
		dst, src = src, dst
	}
	n := uintptr(len(p))
	for at := uintptr(0); at < n; {
		to, from, left := unsafe.Add(dst, at), unsafe.Add(src, at), n-at
		size := uintptr(wordSize)
		if odd := (addr + at) % wordSize; odd != 0 || left < wordSize {
			for size = wordSize / 2; size > left || odd&(size-1) != 0; size /= 2 {
			}
		} else if left >= 2*wordSize {
			size = (left - wordSize) &^ (wordSize - 1)
			memmove(to, from, size)
			at += size
			continue
		}
		orderStores()
		switch size {
		case 8:
			*(*uint64)(to) = *(*uint64)(from)
		case 4:
			*(*uint32)(to) = *(*uint32)(from)
		case 2:
			*(*uint16)(to) = *(*uint16)(from)
		default:
			*(*uint8)(to) = *(*uint8)(from)
		}
		at += size
	}
}
