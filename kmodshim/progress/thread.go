package progress

import (
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
)

// ForeignCallers says that calls come from threads that C started, each of which
// has a P of its own. It is set before any device opens.
var ForeignCallers bool

var (
	yielding    pace.Yielding
	lastGosched atomic.Int64
)

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// offerCore lets others run in place of a caller that has polled in vain for a while.
// It reports whether the caller was then away for long.
func offerCore(at pace.Instant) bool {
	// Gosched wakes an idle P if there is one, which costs more than a message does.
	if !ForeignCallers && at-pace.Instant(lastGosched.Load()) > pace.T {
		lastGosched.Store(int64(at))
		runtime.Gosched()
	}
	if !yielding.Allowed(at) {
		return false
	}
	yield()
	back := Now()
	yielding.Yielded(at, back)
	return back-at > pace.T
}
