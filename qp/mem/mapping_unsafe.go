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
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

var pageSize = uintptr(os.Getpagesize())

// extent is the addresses from start up to end.
type extent struct{ start, end uintptr }

func pagesOf(addr uintptr, length uint64) extent {
	return extent{addr &^ (pageSize - 1), (addr + uintptr(length) + pageSize - 1) &^ (pageSize - 1)}
}

func (e extent) empty() bool { return e.start >= e.end }

func (e extent) has(addr uintptr) bool { return e.start <= addr && addr < e.end }

func (e extent) clip(to extent) extent { return extent{max(e.start, to.start), min(e.end, to.end)} }

// mapping is one line of /proc/self/maps.
type mapping struct {
	extent
	readable, writable, shared bool
	inode, offset              uint64
	pageSize                   uintptr // or 0, if the kernel does not say
}

func (m mapping) file() bool { return m.inode != 0 }

// addressSpace finds the process's mappings, in rising order.
type addressSpace struct {
	maps  *os.File
	lines *bufio.Scanner
}

// procSelf is not /proc/self, which is empty once the main thread has exited.
const procSelf = "/proc/thread-self/"

// withProcFile calls use, which must not block, with one of the process's own files. The
// program cannot take the descriptor's number meanwhile. It reports whether the file opened.
func withProcFile(name string, flag int, use func(*os.File)) (opened bool) {
	fds.Briefly(func() {
		f, err := os.OpenFile(procSelf+name, flag, 0)
		if opened = err == nil; opened {
			defer f.Close()
			use(f)
		}
	})
	return opened
}

// mappingsOf returns the mappings that have addresses in e.
func mappingsOf(e extent) (found []mapping, known bool) {
	known = withProcFile("maps", os.O_RDONLY, func(maps *os.File) {
		for space := (addressSpace{maps: maps}); !e.empty(); {
			m := space.find(e.start)
			if m.clip(e).empty() {
				return
			}
			found, e.start = append(found, m), m.end
		}
	})
	return found, known
}

// mappingAt returns the mapping that has addr, or an empty one.
func mappingAt(addr uintptr) (m mapping, known bool) {
	found, known := mappingsOf(extent{addr, addr + 1})
	if len(found) > 0 {
		m = found[0]
	}
	return m, known
}

// find returns the first mapping that ends after addr, or an empty one.
func (a *addressSpace) find(addr uintptr) mapping {
	if a.lines == nil {
		if m, supported := queryMapping(a.maps, addr); supported {
			return m
		}
		a.lines = bufio.NewScanner(a.maps)
	}
	return scanMapping(a.lines, addr)
}

// checkMapped refuses a range that the kernel would not pin, and returns its mappings.
// It faults in only the pages of files, which may lie past the end or find no room.
func checkMapped(addr uintptr, length uint64, write bool) ([]mapping, error) {
	at, end := addr, addr+uintptr(length)
	found, known := mappingsOf(extent{at, end})
	if !known { // no /proc, or no descriptor
		if populate(addr, length, write) {
			return nil, nil
		}
		return nil, fault.New(syscall.EFAULT, "%d bytes at %#x are not all mapped with that access", length, addr)
	}
	for _, m := range found {
		if !m.has(at) {
			break
		}
		switch n := uint64(min(m.end, end) - at); {
		case !m.readable && !m.writable:
			return nil, fault.New(syscall.EFAULT, "the CPU may not touch the memory at %#x; if it is a GPU's, it is not CUDA's, or has been freed, or this is a forked child or a Go program", at)
		case write && !m.writable:
			return nil, fault.New(syscall.EFAULT, "the memory at %#x is not writable, as IBV_ACCESS_LOCAL_WRITE and IBV_ACCESS_MW_BIND need", at)
		case !write && !m.readable:
			return nil, fault.New(syscall.EFAULT, "the memory at %#x is not readable", at)
		case m.file() && !populate(at, n, !m.readable):
			return nil, fault.New(syscall.EFAULT, "the %d bytes at %#x pass the end of their file, find no room in its file system, or are a device's", n, at)
		}
		at = m.end
	}
	if at < end {
		return nil, fault.New(syscall.EFAULT, "nothing is mapped at %#x", at)
	}
	return found, nil
}

// procmapQuery is struct procmap_query of <linux/fs.h>, from Linux 6.11.
type procmapQuery struct {
	size, flags, addr  uint64
	start, end, rights uint64
	pageSize, offset   uint64
	inode              uint64
	_                  [4]uint64
}

// queryMapping is find, without reading about all the other mappings.
func queryMapping(maps *os.File, addr uintptr) (m mapping, supported bool) {
	const request, readable, writable, shared, orNext = 0xC0686611, 1, 2, 8, 16 // PROCMAP_QUERY and its flags
	q := procmapQuery{size: uint64(unsafe.Sizeof(procmapQuery{})), flags: orNext, addr: uint64(addr)}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), request, uintptr(unsafe.Pointer(&q)))
	m = mapping{extent{uintptr(q.start), uintptr(q.end)}, q.rights&readable != 0, q.rights&writable != 0, q.rights&shared != 0, q.inode, q.offset, uintptr(q.pageSize)}
	return m, errno == 0 || errno == unix.ENOENT
}

// scanMapping reads on to the first mapping that ends after addr.
func scanMapping(lines *bufio.Scanner, addr uintptr) mapping {
	for lines.Scan() {
		fields := strings.Fields(lines.Text())
		first, last, _ := strings.Cut(fields[0], "-")
		start, _ := strconv.ParseUint(first, 16, 64)
		if end, _ := strconv.ParseUint(last, 16, 64); uintptr(end) > addr {
			r := fields[1]
			offset, _ := strconv.ParseUint(fields[2], 16, 64)
			inode, _ := strconv.ParseUint(fields[4], 10, 64)
			return mapping{extent{uintptr(start), uintptr(end)}, r[0] == 'r', r[1] == 'w', r[3] == 's', inode, offset, 0}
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
	start, end := addr&^(pageSize-1), addr+uintptr(length)
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, start, end-start, advice); errno != unix.EINVAL {
		return errno == 0
	}
	// Either the access is not allowed, or the kernel is older than 5.14.
	for at := start; at < end; at += pageSize {
		if !touch(at, write) {
			return false
		}
	}
	return start <= end
}

// touch has the kernel read the word at addr, or atomically add nothing to it.
func touch(addr uintptr, write bool) bool {
	const compare, wakeOp, addZero = 4 | 128, 5 | 128, 1 << 28 // FUTEX_CMP_REQUEUE_PRIVATE, FUTEX_WAKE_OP_PRIVATE and FUTEX_OP_ADD
	var nobody uint32
	if !write {
		_, _, errno := unix.Syscall6(unix.SYS_FUTEX, addr, compare, 0, 0, uintptr(unsafe.Pointer(&nobody)), 0)
		return errno == 0 || errno == unix.EAGAIN
	}
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&nobody)), wakeOp, 0, 0, addr, addZero)
	return errno == 0
}

// force copies as a debugger does, whatever the protection of a private page.
func force(addr uintptr, p []byte, store bool) bool {
	var err error
	opened := withProcFile("mem", os.O_RDWR, func(memory *os.File) {
		if store {
			_, err = memory.WriteAt(p, int64(addr))
		} else {
			_, err = memory.ReadAt(p, int64(addr))
		}
	})
	return opened && err == nil
}
