package trace

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/process"
)

type file struct {
	Header
	_       [HeaderSize - unsafe.Sizeof(Header{})]byte
	notes   [Notes]Note
	records [Records]Record
}

var _ [FileSize]byte = [unsafe.Sizeof(file{})]byte{}

// Writer adds to this process's file. It is safe for concurrent use. A nil Writer takes notes, and drops them.
type Writer struct {
	file           *file
	path           string
	abandon        sync.Once
	notes, records atomic.Uint64
	now            atomic.Int64
}

var writers = struct {
	sync.Mutex
	of map[string]*Writer
}{of: map[string]*Writer{}}

// Open returns the writer of the file NAME.HOST.PID, which it makes at the first call and keeps for good.
// No file is ever replaced.
func Open(name string) (w *Writer, err error) {
	writers.Lock()
	defer writers.Unlock()
	if writers.of[name] == nil {
		command := process.Command()
		fds.Briefly(func() { w, err = create(name, command) })
		if err != nil {
			return nil, err
		}
		writers.of[name] = w
	}
	return writers.of[name], nil
}

func create(name, command string) (*Writer, error) {
	host, _ := os.Hostname()
	first := fmt.Sprintf("%s.%s.%d", name, strings.ReplaceAll(host, "/", "_"), os.Getpid())
	if err := fds.CheckFileSize(FileSize); err != nil {
		return nil, &os.PathError{Op: "create", Path: first, Err: err}
	}
	fd, path, err := -1, first, error(unix.EEXIST)
	for i := 1; errors.Is(err, unix.EEXIST); i++ {
		if i > 1 {
			path = fmt.Sprint(first, ".", i)
		}
		fd, err = unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	}
	if err != nil {
		return nil, &os.PathError{Op: "create", Path: path, Err: err}
	}
	defer unix.Close(fd)
	// A store to a hole would fault once the disk is full.
	var mapped []byte
	zeros := make([]byte, 64<<10)
	for done, n := 0, 0; done < FileSize && err == nil; done += n {
		n, err = unix.Write(fd, zeros[:min(len(zeros), FileSize-done)])
	}
	if err == nil {
		mapped, err = unix.Mmap(fd, 0, FileSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	}
	if err != nil {
		_ = unix.Unlink(path) // it is ours, and of no use
		return nil, &os.PathError{Op: "fill", Path: path, Err: err}
	}
	_ = unix.Madvise(mapped, unix.MADV_POPULATE_WRITE) // or else each page faults once
	f := (*file)(unsafe.Pointer(&mapped[0]))
	w := &Writer{file: f, path: path}
	w.Guard(func() {
		f.PID = uint64(os.Getpid())
		copy(f.Host[:], host)
		copy(f.Command[:], command)
		copy(f.Magic[:], Magic)
	})
	return w, nil
}

// Guard calls store, which writes entries and takes no lock. Should the file have been cut short, or its disk
// have failed, store is left at that point. The trace then ends, and the program goes on.
func (w *Writer) Guard(store func()) {
	stored := false
	defer w.endGuard(debug.SetPanicOnFault(true), &stored)
	store()
	stored = true
}

func (w *Writer) endGuard(before bool, stored *bool) {
	debug.SetPanicOnFault(before)
	if *stored {
		return
	}
	why := recover()
	if _, isFault := why.(interface{ Addr() uintptr }); !isFault {
		panic(why)
	}
	w.abandon.Do(func() {
		// If this fails, each later store faults in its turn.
		_, _ = unix.MmapPtr(-1, 0, unsafe.Pointer(w.file), FileSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
		diag.New(diag.Error).Errorf("the trace ends here: %s was cut short, or its disk is full or failing", w.path)
	})
}

var clockStart = time.Now()

// Tick reads the clock for the records that follow. One reading serves a whole batch.
func (w *Writer) Tick() { w.now.Store(clockStart.UnixNano() + int64(time.Since(clockStart))) }

// Now returns that reading.
func (w *Writer) Now() int64 { return w.now.Load() }

// keys finds memory keys and Q_Keys, which let their holder in.
var keys = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)(key(?: is)?[ =]0x)[0-9a-f]*([0-9a-f]{4})\b`) })

// Notef adds a line of text.
func (w *Writer) Notef(format string, args ...any) {
	if w == nil {
		return
	}
	text := keys().ReplaceAllString(fmt.Sprintf(format, args...), "$1..$2")
	w.Tick()
	serial := w.notes.Add(1)
	w.Guard(func() {
		n := &w.file.notes[serial%Notes]
		n.Stamp = Stamp{Time: w.now.Load()}
		clear(n.Text[copy(n.Text[:], text):])
		n.Serial = serial
	})
}

// Reserve returns the first of the serial numbers for n records.
func (w *Writer) Reserve(n uint64) uint64 { return w.records.Add(n) - n + 1 }

// Stock is serial numbers in hand, for one caller at a time that makes records singly. Reserving
// each would cost more than writing it.
type Stock struct{ next, end uint64 }

// Take returns one, and has w reserve more if they have run out or grown old.
func (s *Stock) Take(w *Writer) uint64 {
	const size = 32
	if s.next == s.end || w.records.Load()-s.next > Records/16 {
		s.next = w.Reserve(size)
		s.end = s.next + size
	}
	s.next++
	return s.next - 1
}

// Begin returns the empty record of a serial number. The caller, inside Guard, fills it in and then sets its Serial.
func (w *Writer) Begin(serial uint64, kind Kind, qpn, peer uint32) *Record {
	r := &w.file.records[serial%Records]
	*r = Record{}
	r.Time, r.Kind, r.QPN, r.Peer = w.now.Load(), kind, qpn, peer
	return r
}
