package shmbind

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// maxLinks leaves the program three quarters of the kernel's usual limit on mappings.
const maxLinks = 1 << 14

var links atomic.Int32

// seals keep the other end from making our pages fault, by shrinking the file.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// newMemory returns a link's memory, and a descriptor for it that the caller closes.
func newMemory() (memory []byte, fd int, err error) {
	fd, err = fds.Open(func() (int, error) { return unix.MemfdCreate("tcpverbs", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING) })
	if err != nil {
		return nil, -1, os.NewSyscallError("memfd_create", err)
	}
	if err = fds.CheckFileSize(memorySize); err == nil {
		err = unix.Ftruncate(fd, memorySize)
	}
	// The first header of each ring is read with no guard.
	for _, part := range [][2]int64{{0, controlSize + headerSize}, {controlSize + ringSize, headerSize}} {
		if err == nil {
			err = unix.Fallocate(fd, 0, part[0], part[1])
		}
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err == nil {
		memory, err = mapMemory(fd)
	}
	if err != nil {
		_ = fds.Close(fd)
		return nil, -1, fmt.Errorf("making shared memory: %w", err)
	}
	return memory, fd, nil
}

// mapMemory maps a file that newMemory could have made.
func mapMemory(fd int) ([]byte, error) {
	var file unix.Stat_t
	var system unix.Statfs_t
	has, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if errors.Join(err, unix.Fstat(fd, &file), unix.Fstatfs(fd, &system)) != nil ||
		has&seals != seals || file.Size != memorySize || system.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the memory is not a sealed memfd of the right size")
	}
	if links.Add(1) > maxLinks {
		links.Add(-1)
		return nil, fmt.Errorf("the process has its limit of %d links in shared memory", maxLinks)
	}
	memory, err := unix.Mmap(fd, 0, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		links.Add(-1)
		return nil, os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // a child could only keep it alive
	return memory, nil
}

func unmapMemory(memory []byte) {
	_ = unix.Munmap(memory) // it is whole, and ours
	links.Add(-1)
}
