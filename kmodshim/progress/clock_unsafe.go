package progress

import (
	_ "unsafe" // for go:linkname

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
)

// nanotime is the monotonic clock, at half the cost of time.Since. The runtime keeps
// the name for such use (go.dev/issue/67401).
//
//go:linkname nanotime runtime.nanotime
func nanotime() int64

var epoch = nanotime()

// Now reads the clock of every pace.Instant in the process.
func Now() pace.Instant { return pace.Instant(nanotime() - epoch) }
