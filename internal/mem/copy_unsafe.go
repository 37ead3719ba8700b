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
	defer endGuard(debug.SetPanicOnFault(true), &ok)
	f()
	return true
}

func endGuard(before bool, ok *bool) {
	if debug.SetPanicOnFault(before); *ok {
		return
	}
	if why := recover(); why != nil {
		if _, isFault := why.(interface{ Addr() uintptr }); !isFault {
			panic(why)
		}
	}
}

// move copies between p and the memory at addr, as Span.Load and Span.Store promise. It
// reports whether it met no fault.
//
// The runtime's copy overlaps its moves, in any order. So it gets only whole words, where
// every move starts and ends between two of them, and none that holds one of the last eight bytes.
func move(addr uintptr, p []byte, store bool) (ok bool) {
	defer endGuard(debug.SetPanicOnFault(true), &ok)
	dst, src := unsafe.Pointer(unsafe.SliceData(p)), pointer(addr)
	if store {
		dst, src = src, dst
	}
	for at, n := uintptr(0), uintptr(len(p)); at < n; {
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
	return true
}
