package fds

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// tableBits is the kernel's default for fs.nr_open. Higher descriptors work but
// are not recorded.
const tableBits = 1 << 20

type bitmap [tableBits / 64]atomic.Uint64

// table is mapped rather than allocated, because C keeps its address.
var table = mapTable()

func mapTable() *bitmap {
	mem, err := unix.Mmap(-1, 0, tableBits/8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	}
	return (*bitmap)(unsafe.Pointer(unsafe.SliceData(mem)))
}

// Table returns the bitmap of recorded descriptors and its length in bits.
// Descriptor fd is bit fd%64 of the 64-bit word fd/64. The address never changes.
func Table() (bits unsafe.Pointer, n int) {
	if table == nil {
		return nil, 0
	}
	return unsafe.Pointer(table), tableBits
}

// locate returns a nil word for a descriptor that the table cannot hold.
func locate(fd int) (word *atomic.Uint64, bit uint64) {
	if table == nil || fd < 0 || fd >= tableBits {
		return nil, 0
	}
	return &table[fd/64], 1 << (fd % 64)
}
