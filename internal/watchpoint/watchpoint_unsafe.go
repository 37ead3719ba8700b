// Package watchpoint tells whether a thread has touched a word of memory. It uses the processor's debug
// registers through perf events, so it needs no signal, and changes nothing that the program can see.
package watchpoint

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/process"
)

// PerThread is how many a thread can have at once.
const PerThread = 4

// Point is a watchpoint.
type Point struct {
	fd   int
	ring []byte
}

// Hit is one access. It is the kernel's record of a sample.
type Hit struct {
	Type  uint32
	_     uint32
	PC    uint64    // of the next instruction
	Time  uint64    // by a clock that all points share
	_     uint64    // the registers' ABI
	Args  [2]uint64 // the registers that carry a function's second and first arguments, or a copy's source and target
	_     uint64    // the size of the next field
	Stack uint64    // the word on top: the return address, in a function that calls no other
	_     uint64    // how much of that was there
}

func open(attr unix.PerfEventAttr, thread int) (int, error) {
	attr.Size = uint32(unsafe.Sizeof(attr))
	attr.Bits |= unix.PerfBitExcludeKernel | unix.PerfBitExcludeHv
	return fds.Open(func() (int, error) { return unix.PerfEventOpen(&attr, thread, -1, -1, unix.PERF_FLAG_FD_CLOEXEC) })
}

// Available reports whether Set may work. The first call takes some milliseconds, as every first event of a
// machine does. It keeps one open, so that no later one is the first.
var Available = sync.OnceValue(func() bool {
	if process.UnderSeccomp() || runtime.GOARCH != "amd64" {
		return false
	}
	_, err := open(unix.PerfEventAttr{Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_DUMMY, Bits: unix.PerfBitDisabled}, os.Getpid())
	return err == nil
})

// Set watches 1, 2, 4 or 8 aligned bytes for reads and writes by a thread of this process. It returns nil if it cannot.
func Set(thread int, addr uintptr, size int) *Point {
	const readOrWrite, si, di = 3, 1 << 4, 1 << 5
	if !Available() || unix.Tgkill(os.Getpid(), thread, 0) != nil { // the number may be another process's by now
		return nil
	}
	fd, err := open(unix.PerfEventAttr{
		Type: unix.PERF_TYPE_BREAKPOINT, Bp_type: readOrWrite, Ext1: uint64(addr), Ext2: uint64(size), Sample: 1,
		Sample_type:      unix.PERF_SAMPLE_IP | unix.PERF_SAMPLE_TIME | unix.PERF_SAMPLE_REGS_USER | unix.PERF_SAMPLE_STACK_USER,
		Sample_regs_user: si | di, Sample_stack_user: uint32(unsafe.Sizeof(Hit{}.Stack)),
	}, thread)
	if err != nil {
		return nil
	}
	ring, err := unix.Mmap(fd, 0, 2*os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		_ = fds.Close(fd)
		return nil
	}
	return &Point{fd, ring}
}

// Hits returns the first few dozen accesses. They are good until Close.
func (p *Point) Hits() []Hit {
	written := atomic.LoadUint64(&(*unix.PerfEventMmapPage)(unsafe.Pointer(&p.ring[0])).Data_head)
	data := p.ring[os.Getpagesize():]
	hits := unsafe.Slice((*Hit)(unsafe.Pointer(&data[0])), min(written, uint64(len(data)))/uint64(unsafe.Sizeof(Hit{})))
	for i := range hits {
		if hits[i].Type != unix.PERF_RECORD_SAMPLE { // the kernel has begun to throttle
			return hits[:i]
		}
	}
	return hits
}

// Close ends the watch.
func (p *Point) Close() {
	_ = unix.Munmap(p.ring) // it is whole, and ours
	_ = fds.Close(p.fd)
}
