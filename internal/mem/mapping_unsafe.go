package mem

import (
	"bufio"
	"os"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
)

// mapping is one line of /proc/self/maps.
type mapping struct {
	start, end         uint64
	readable, writable bool
}

// checkMapped asks the kernel whether a range is mapped, and touches none of it.
func checkMapped(addr uintptr, length uint64, write bool) error {
	maps, err := os.Open("/proc/self/maps")
	if err != nil { // no /proc, or no descriptor
		if populate(addr, length, write) {
			return nil
		}
		return fault.New(syscall.EFAULT, "%d bytes at %#x are not all mapped with that access", length, addr)
	}
	defer maps.Close()
	var lines *bufio.Scanner
	for at, end := uint64(addr), uint64(addr)+length; at < end; {
		m, supported := queryMapping(maps, at)
		if !supported {
			if lines == nil {
				lines = bufio.NewScanner(maps)
			}
			m = scanMapping(lines, at)
		}
		switch {
		case at < m.start || at >= m.end:
			return fault.New(syscall.EFAULT, "nothing is mapped at %#x", at)
		case !m.readable:
			return fault.New(syscall.EFAULT, "the memory at %#x is not readable", at)
		case write && !m.writable:
			return fault.New(syscall.EFAULT, "the memory at %#x is read-only, and IBV_ACCESS_LOCAL_WRITE is asked for", at)
		}
		at = m.end
	}
	return nil
}

// procmapQuery is struct procmap_query of <linux/fs.h>, from Linux 6.11.
type procmapQuery struct {
	size, flags, addr  uint64
	start, end, rights uint64
	_                  [7]uint64
}

// queryMapping finds the mapping at addr without reading about all the others.
func queryMapping(maps *os.File, addr uint64) (m mapping, supported bool) {
	const request, readable, writable = 0xC0686611, 1, 2 // PROCMAP_QUERY and its flags
	q := procmapQuery{size: uint64(unsafe.Sizeof(procmapQuery{})), addr: addr}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), request, uintptr(unsafe.Pointer(&q)))
	return mapping{q.start, q.end, q.rights&readable != 0, q.rights&writable != 0}, errno == 0 || errno == unix.ENOENT
}

// scanMapping reads on to the first mapping that ends after addr.
func scanMapping(lines *bufio.Scanner, addr uint64) mapping {
	for lines.Scan() {
		first, rest, _ := strings.Cut(lines.Text(), "-")
		last, rights, _ := strings.Cut(rest, " ")
		start, _ := strconv.ParseUint(first, 16, 64)
		if end, _ := strconv.ParseUint(last, 16, 64); end > addr && len(rights) >= 2 {
			return mapping{start, end, rights[0] == 'r', rights[1] == 'w'}
		}
	}
	return mapping{}
}

// populate faults a range in, and reports whether all of it allows the access.
func populate(addr uintptr, length uint64, write bool) bool {
	advice := uintptr(unix.MADV_POPULATE_READ)
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	page := uintptr(os.Getpagesize())
	start, end := addr&^(page-1), addr+uintptr(length)
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, start, end-start, advice); errno != unix.EINVAL {
		return errno == 0
	}
	// Either the access is not allowed, or the kernel is older than 5.14.
	for at := start; at < end; at += page {
		if !touch(at, write) {
			return false
		}
	}
	return true
}

// touch has the kernel read the word at addr, or atomically add nothing to it.
func touch(addr uintptr, write bool) bool {
	if !write {
		var b [1]byte
		return kernelLoad(b[:], addr)
	}
	const wakeOp, addZero = 5 | 128, 1 << 28 // FUTEX_WAKE_OP_PRIVATE and FUTEX_OP_ADD
	var nobody uint32
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&nobody)), wakeOp, 0, 0, addr, addZero)
	return errno == 0
}

func kernelLoad(p []byte, addr uintptr) bool  { return kernelCopy(unix.SYS_PROCESS_VM_READV, p, addr) }
func kernelStore(addr uintptr, p []byte) bool { return kernelCopy(unix.SYS_PROCESS_VM_WRITEV, p, addr) }

// kernelCopy copies within this process, where a bad address is an error and no crash.
func kernelCopy(call uintptr, p []byte, addr uintptr) bool {
	if len(p) == 0 {
		return true
	}
	ours, theirs := unix.Iovec{Base: &p[0]}, unix.RemoteIovec{Base: addr, Len: len(p)}
	ours.SetLen(len(p))
	n, _, errno := unix.RawSyscall6(call, uintptr(unix.Gettid()), uintptr(unsafe.Pointer(&ours)), 1, uintptr(unsafe.Pointer(&theirs)), 1, 0)
	return errno == 0 && int(n) == len(p)
}
