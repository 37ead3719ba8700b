package mem

import (
	"runtime/debug"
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
	if debug.SetPanicOnFault(before); *ok {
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

// Store is Span.Store to the memory that Direct gave, for a caller inside Guard.
func Store(dst, src []byte) { moveWords(uintptr(unsafe.Pointer(unsafe.SliceData(dst))), src, true) }

// Load is Span.Load from the memory that Direct gave, for a caller inside Guard.
func Load(dst, src []byte) { moveWords(uintptr(unsafe.Pointer(unsafe.SliceData(src))), dst, false) }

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
	if (addr|n)%wordSize == 0 && n > 0 { // the usual case, in a straight line
		n -= wordSize
		copy(unsafe.Slice((*byte)(dst), n), unsafe.Slice((*byte)(src), n))
		orderStores()
		*(*uint64)(unsafe.Add(dst, n)) = *(*uint64)(unsafe.Add(src, n))
		return
	}
	for at := uintptr(0); at < n; {
		to, from, left := unsafe.Add(dst, at), unsafe.Add(src, at), n-at
		size := uintptr(wordSize)
		if odd := (addr + at) % wordSize; odd != 0 || left < wordSize {
			for size = wordSize / 2; size > left || odd&(size-1) != 0; size /= 2 {
			}
		} else if left >= 2*wordSize {
			size = (left - wordSize) &^ (wordSize - 1)
			copy(unsafe.Slice((*byte)(to), size), unsafe.Slice((*byte)(from), size))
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
