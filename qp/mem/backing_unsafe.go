package mem

import (
	"errors"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Backing is memory that is not the program's own. The engine has it mapped, copies each piece
// itself between Begin and End, and never shows it to the kernel.
type Backing interface {
	// Begin reports whether the CPU may now read the memory, or write it too.
	Begin(write bool) bool
	End(write bool)
	// Close follows the last access.
	Close()
}

// Locked is a Backing on the Go heap, which its Range keeps alive. Others who touch the memory take the lock too.
type Locked struct{ sync.Mutex }

// Begin implements Backing.
func (l *Locked) Begin(bool) bool {
	l.Lock()
	return true
}

// End implements Backing.
func (l *Locked) End(bool) { l.Unlock() }

// Close implements Backing.
func (*Locked) Close() {}

// backed runs access, which touches the memory of a grant that has a Backing.
func (g *grant) backed(write bool, access func()) bool {
	if !g.Backing.Begin(write) {
		return false
	}
	defer g.Backing.End(write)
	return Guard(access)
}

type dmaBuf struct {
	fd     int
	mapped []byte
}

// MapDMABuf returns length bytes at offset in a dma-buf. They do not depend on the caller's descriptor.
func MapDMABuf(fd int, offset, length, iova uint64, write bool) (Range, error) {
	var fs unix.Statfs_t
	var file unix.Stat_t
	switch err := errors.Join(unix.Fstatfs(fd, &fs), unix.Fstat(fd, &file)); {
	case fd == -1: // NCCL asks so, and takes any other errno to mean that a GPU's buffers work
		return Range{}, fault.Limit(syscall.EOPNOTSUPP, "only a dma-buf that the CPU can map is supported")
	case err != nil:
		return Range{}, fault.New(syscall.EBADF, "descriptor %d is not open", fd)
	case fs.Type != unix.DMA_BUF_MAGIC:
		return Range{}, fault.Invalid("descriptor %d is no dma-buf", fd)
	case length == 0 || offset > uint64(file.Size) || length > uint64(file.Size)-offset:
		return Range{}, fault.Invalid("%d bytes at %d are no part of a dma-buf of %d", length, offset, file.Size)
	case (offset-iova)%uint64(pageSize) != 0:
		return Range{}, fault.Invalid("offset and iova must be as far into their pages as each other")
	}
	rights := unix.PROT_READ
	if write {
		rights |= unix.PROT_WRITE
	}
	mapped, err := unix.Mmap(fd, 0, int(file.Size), rights, unix.MAP_SHARED) // some exporters take no offset
	if errors.Is(err, unix.EACCES) {
		return Range{}, fault.New(syscall.EACCES, "the dma-buf is not open with the access that the region needs")
	} else if err != nil {
		return Range{}, fault.New(syscall.EOPNOTSUPP, "the dma-buf's exporter does not let the CPU map it: %v", err)
	}
	_ = unix.Madvise(mapped, unix.MADV_DONTFORK) // a child's copy would keep the buffer
	b := &dmaBuf{mapped: mapped}
	if b.fd, err = fds.Duplicate(fd); err != nil {
		_ = unix.Munmap(mapped) // it is whole, and ours
		return Range{}, err
	}
	return Range{Addr: RangeOf(mapped).Addr + uintptr(offset), Length: length, IOVA: iova, Backing: b}, nil
}

func (b *dmaBuf) sync(flags uint64, write bool) bool {
	const request, reads, writes = 0x40086200, 1, 2 // DMA_BUF_IOCTL_SYNC, and its flags
	flags |= reads
	if write {
		flags |= writes
	}
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(b.fd), request, uintptr(unsafe.Pointer(&flags)))
		if errno != unix.EINTR && errno != unix.EAGAIN {
			return errno == 0
		}
	}
}

func (b *dmaBuf) Begin(write bool) bool { return b.sync(0, write) }

func (b *dmaBuf) End(write bool) {
	const end = 4
	b.sync(end, write)
}

func (b *dmaBuf) Close() {
	_ = unix.Munmap(b.mapped) // it is whole, and ours
	_ = fds.Close(b.fd)
}
