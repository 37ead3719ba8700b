package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
)

// ForeignCallers says that calls come from threads that C started, each of which
// has a P of its own. It is set before any device opens.
var ForeignCallers bool

var (
	yielding    pace.Yielding
	naps        pace.Naps
	lastGosched atomic.Int64
)

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func realTime() bool {
	policy, _, _ := unix.RawSyscall(unix.SYS_SCHED_GETSCHEDULER, 0, 0, 0)
	policy &^= unix.SCHED_RESET_ON_FORK
	return policy == unix.SCHED_FIFO || policy == unix.SCHED_RR
}

// shortenSlice lets this thread in at once on a core where the program spins (from Linux 6.12).
func shortenSlice() {
	if process.UnderSeccomp() { // systemd's may kill for that call
		return
	}
	if attr, err := unix.SchedGetAttr(0, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
		attr.Runtime = uint64(pace.T)
		_ = unix.SchedSetAttr(0, attr, 0)
	}
}

// offerCore lets others run in place of a caller that has polled in vain for a while.
// It reports whether the caller was then away for long.
func offerCore(at pace.Instant, idle time.Duration) bool {
	// Gosched wakes an idle P if there is one, which costs more than a message does.
	if !ForeignCallers && at-pace.Instant(lastGosched.Load()) > pace.T {
		lastGosched.Store(int64(at))
		runtime.Gosched()
	}
	if naps.Due(at, idle) && realTime() {
		nap()
		return true
	}
	if !yielding.Allowed(at) {
		return false
	}
	yield()
	back := Now()
	yielding.Yielded(at, back)
	return back-at > pace.T
}
