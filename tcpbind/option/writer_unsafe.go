// Package option puts each frame's header on its TCP segments, as the option of docs/wire.md.
//
// A sockops program writes it. The program can see a segment's sequence number and not its
// payload, so a Link lists its frames in a table that the two share.
package option

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// The option is an experimental one, by RFC 6994.
const Kind, Size, ExID = 253, 16, 0x7476

const (
	maxLinks = 1024
	// The program searches the last window entries of a table, while the others may be changing.
	entries, window = 512, 384
	entryBits       = 4
)

// table is what one connection shares with the program. A position counts bytes as tcpi_bytes_acked does.
type table struct {
	cookie atomic.Uint64
	tail   atomic.Uint32 // how many frames have been listed

	// Of the data segments before the first of these, so many had no room; and those since had room, or not.
	counted, noRoom, hadRoom atomic.Uint32

	frames [entries]entry
}

type entry struct {
	start, length uint32
	fields        [8]byte // bytes 4 to 11 of the option
}

const (
	tableCookie, tableTail    = int16(unsafe.Offsetof(table{}.cookie)), int16(unsafe.Offsetof(table{}.tail))
	tableCounted, tableNoRoom = int16(unsafe.Offsetof(table{}.counted)), int16(unsafe.Offsetof(table{}.noRoom))
	tableHadRoom, tableFrames = int16(unsafe.Offsetof(table{}.hadRoom)), int16(unsafe.Offsetof(table{}.frames))
	entryStart, entryLength   = int16(unsafe.Offsetof(entry{}.start)), int16(unsafe.Offsetof(entry{}.length))
	entryFields               = int16(unsafe.Offsetof(entry{}.fields))
	_                         = uint(unsafe.Sizeof(entry{}) - 1<<entryBits)
)

// Writer is the program, attached to the process's cgroup for as long as the process lives.
type Writer struct {
	marks  int
	tables *[maxLinks]table

	mu   sync.Mutex
	used [maxLinks]bool
}

// Load returns the process's Writer.
var Load = sync.OnceValues(func() (w *Writer, err error) {
	if err = Check(); err == nil {
		fds.Briefly(func() { w, err = load() })
	}
	return w, err
})

func load() (*Writer, error) {
	cgroup, err := ownCgroup()
	if err != nil {
		return nil, err
	}
	word := &btf.Int{Name: "u32", Size: 4}
	marks, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "tcpverbs_marks", Type: ebpf.SkStorage, KeySize: 4, ValueSize: 4, Key: word, Value: word, Flags: unix.BPF_F_NO_PREALLOC | unix.BPF_F_CLONE,
	})
	if err != nil {
		return nil, fmt.Errorf("it needs Linux 5.10, and leave to call bpf: %w", err)
	}
	defer marks.Close()
	tables, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "tcpverbs_frames", Type: ebpf.Array, KeySize: 4, ValueSize: uint32(unsafe.Sizeof(table{})), MaxEntries: maxLinks, Flags: unix.BPF_F_MMAPABLE,
	})
	if err != nil {
		return nil, fmt.Errorf("before Linux 5.11 it needs 9 MiB under ulimit -l: %w", err)
	}
	defer tables.Close()
	prog, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "tcpverbs", Type: ebpf.SockOps, License: "Dual MIT/GPL", Instructions: program(marks, tables)})
	if err != nil {
		return nil, err
	}
	defer prog.Close()
	attached, err := attach(cgroup, prog)
	if err != nil {
		return nil, fmt.Errorf("attaching to %s: %w", cgroup, err)
	}
	defer attached.Close()
	return keep(marks.FD(), tables.FD(), attached.FD())
}

// attach makes a link, which the kernel removes with its last descriptor.
func attach(cgroup string, prog *ebpf.Program) (*link.RawLink, error) {
	dir, err := os.Open(cgroup)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return link.AttachRawLink(link.RawLinkOptions{Target: int(dir.Fd()), Program: prog, Attach: ebpf.AttachCGroupSockOps})
}

// keep takes what lasts out of the library's hands, whose descriptors the host program could close.
func keep(marks, tables, attached int) (w *Writer, err error) {
	memory, err := unix.Mmap(tables, 0, int(unsafe.Sizeof(*w.tables)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	w = &Writer{tables: (*[maxLinks]table)(unsafe.Pointer(&memory[0]))}
	if w.marks, err = fds.Duplicate(marks); err == nil {
		_, err = fds.Duplicate(attached)
	}
	return w, err
}

// Mark makes a socket that is about to connect or listen one that can become a Link, with those that it accepts.
func (w *Writer) Mark(fd int) error { return w.setMark(fd, 0) }

func (w *Writer) setMark(fd int, value uint32) error {
	key := int32(fd)
	attr := struct {
		mapFD uint64
		key   *int32
		value *uint32
		flags uint64
	}{mapFD: uint64(w.marks), key: &key, value: &value}
	if _, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_MAP_UPDATE_ELEM, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr)); errno != 0 {
		return os.NewSyscallError("marking a socket for the TCP option", errno)
	}
	return nil
}

func (w *Writer) claim() (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.Index(w.used[:], false)
	if i < 0 {
		return 0, errors.New("1,024 connections of the process have it already")
	}
	w.used[i] = true
	return i, nil
}

func (w *Writer) release(i int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tables[i].cookie.Store(0)
	w.used[i] = false
}
