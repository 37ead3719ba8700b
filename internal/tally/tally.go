// Package tally adds up the traffic of the processes under "tcpverbs run --require".
//
// A tally is a segment of System V shared memory, named in the environment. So it needs no writable folder
// and no inherited descriptor, and is reached from other network, mount, PID and user namespaces.
package tally

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Variable is no setting. It lists the tallies of all the commands that a process is under.
const Variable = "_TCPVERBS_REQUIRE"

const entryFormat = "%d:%x"

// Tally is the layout of a segment.
type Tally struct {
	token          uint64 // on another host, or after the command has ended, the id may be a stranger's
	least          uint64
	used           atomic.Bool
	sent, received atomic.Uint64
}

// New makes a tally that wants at least so many bytes, and returns the value of Variable
// under which processes add to it too. It lasts as long as any of them.
func New(least uint64) (t *Tally, value string, err error) {
	id, err := unix.SysvShmGet(unix.IPC_PRIVATE, size, 0o600)
	if err != nil {
		return nil, "", os.NewSyscallError("shmget", err)
	}
	segment, err := unix.SysvShmAttach(id, 0, 0)
	_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil) // Linux still lets others attach
	if err != nil {
		return nil, "", os.NewSyscallError("shmat", err)
	}
	t = overlay(segment)
	t.token, t.least = rand.Uint64(), least
	return t, strings.TrimSpace(os.Getenv(Variable) + " " + fmt.Sprintf(entryFormat, id, t.token)), nil
}

// Used reports whether any process has called MarkUsed.
func (t *Tally) Used() bool { return t.used.Load() }

// Bytes returns those sent or those received, whichever are more. Their sum would count twice what stays within the host.
func (t *Tally) Bytes() uint64 { return max(t.sent.Load(), t.received.Load()) }

// enclosing returns those in Variable that this process can reach.
var enclosing = sync.OnceValue(func() (all []*Tally) {
	for entry := range strings.FieldsSeq(os.Getenv(Variable)) {
		var id int
		var token uint64
		if _, err := fmt.Sscanf(entry, entryFormat, &id, &token); err != nil {
			continue
		}
		switch segment, err := unix.SysvShmAttach(id, 0, 0); {
		case err != nil:
		case len(segment) == size && overlay(segment).token == token:
			all = append(all, overlay(segment))
		default:
			_ = unix.SysvShmDetach(segment) // it has just been attached
		}
	}
	return all
})

// MarkUsed says that this process has used a device.
func MarkUsed() {
	for _, t := range enclosing() {
		t.used.Store(true)
	}
}

// Wanting reports whether any of this process's tallies is short of bytes.
func Wanting() bool {
	for _, t := range enclosing() {
		if t.Bytes() < t.least {
			return true
		}
	}
	return false
}

// Share is what one device has added to this process's tallies. It is safe for concurrent use.
type Share struct {
	mu             sync.Mutex
	sent, received uint64
}

// Report takes the device's running totals, and adds what is new in them.
func (s *Share) Report(sent, received uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sent, received = max(sent, s.sent), max(received, s.received) // a later reading may have overtaken this one
	for _, t := range enclosing() {
		t.sent.Add(sent - s.sent)
		t.received.Add(received - s.received)
	}
	s.sent, s.received = sent, received
}
