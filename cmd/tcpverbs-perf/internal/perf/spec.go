// Package perf measures latency and bandwidth between two processes, on the Go API
// and on bare TCP. The client drives: it sends a Spec, and then asks for batches of
// iterations until it has enough.
package perf

import (
	"fmt"
	"slices"
	"strings"
)

// The limits of a Spec.
const (
	MaxSize   = 1 << 31
	MaxQPs    = 8192
	MaxDepth  = 8192
	MaxMemory = 8 << 30
)

// Tests lists the names that Spec.Test can have.
var Tests = []string{"send_lat", "send_bw", "write_lat", "write_bw", "read_lat", "read_bw", "atomic_lat", "atomic_bw"}

// Spec is one measurement, as both ends need to know it.
type Spec struct {
	Test     string
	Size     int
	QPs      int
	Depth    int  // requests in flight on each QP of a stream
	Events   bool // sleep, rather than spin, while waiting
	Verify   bool
	Both     bool // stream in both directions at once
	Baseline bool // on bare TCP in place of verbs
}

func (s *Spec) verb() string {
	verb, _, _ := strings.Cut(s.Test, "_")
	return verb
}

// Streams reports whether the test is of bandwidth.
func (s *Spec) Streams() bool { return strings.HasSuffix(s.Test, "_bw") }

// pingPong reports whether an iteration is one message each way, and so two latencies.
func (s *Spec) pingPong() bool { return s.Test == "send_lat" || s.Test == "write_lat" }

// slots returns how many buffers each QP has for each direction. Unless they are
// checked, messages share one.
func (s *Spec) slots() int {
	if s.Verify && s.Streams() {
		return s.Depth
	}
	return 1
}

// stride keeps buffers on separate cache lines.
func (s *Spec) stride() int { return (s.Size + 63) &^ 63 }

func (s *Spec) memory() int { return 2 * s.QPs * s.slots() * s.stride() }

// Check says what is wrong with the Spec, in terms of the command's flags.
func (s *Spec) Check() error {
	switch {
	case !slices.Contains(Tests, s.Test):
		return fmt.Errorf("there is no test %.40q", s.Test)
	case s.Size < 1 || s.Size > MaxSize:
		return fmt.Errorf("--size must be from 1 to %d bytes, not %d", MaxSize, s.Size)
	case s.verb() == "atomic" && s.Size != 8:
		return fmt.Errorf("an atomic is 8 bytes, so %s takes no --size or --all", s.Test)
	case s.QPs < 1 || s.QPs > MaxQPs:
		return fmt.Errorf("--qp must be from 1 to %d, not %d", MaxQPs, s.QPs)
	case s.Depth < 1 || s.Depth > MaxDepth:
		return fmt.Errorf("--tx-depth must be from 1 to %d, not %d", MaxDepth, s.Depth)
	case !s.Streams() && (s.QPs > 1 || s.Both):
		return fmt.Errorf("--qp and --bidirectional are for the bandwidth tests, not %s", s.Test)
	case s.Test == "write_lat" && s.Events:
		return fmt.Errorf("a write raises no event at its target, so %s takes no --events", s.Test)
	case s.QPs*s.Depth > 1<<20:
		return fmt.Errorf("--qp times --tx-depth must be at most %d", 1<<20)
	case s.memory() > MaxMemory:
		return fmt.Errorf("the buffers would take %d GiB, and the limit is %d; lower --size, --qp or --tx-depth", s.memory()>>30, MaxMemory>>30)
	}
	return nil
}
