// Package tally adds up the traffic of the processes under "tcpverbs run --require".
package tally

import (
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/segment"
)

// Variable is no setting. It lists the tallies of all the commands that a process is under.
const Variable = "_TCPVERBS_REQUIRE"

// Tally is the layout of a segment.
type Tally struct {
	least          uint64
	used           atomic.Bool
	sent, received atomic.Uint64
}

// New makes a tally that wants at least so many bytes, and returns the value of Variable
// under which processes add to it too. It lasts as long as any of them.
func New(least uint64) (t *Tally, value string, err error) {
	memory, name, err := segment.New(size)
	if err != nil {
		return nil, "", err
	}
	t = overlay(memory)
	t.least = least
	return t, strings.TrimSpace(os.Getenv(Variable) + " " + name), nil
}

// Used reports whether any process has called MarkUsed.
func (t *Tally) Used() bool { return t.used.Load() }

// Bytes returns those sent or those received, whichever are more. Their sum would count twice what stays within the host.
func (t *Tally) Bytes() uint64 { return max(t.sent.Load(), t.received.Load()) }

// enclosing returns those in Variable that this process can reach.
var enclosing = sync.OnceValue(func() (all []*Tally) {
	for entry := range strings.FieldsSeq(os.Getenv(Variable)) {
		if memory := segment.Attach(entry, size); memory != nil {
			all = append(all, overlay(memory))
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
