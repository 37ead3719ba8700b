package mem

import (
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/internal/report"
)

// pinned counts the bytes that a card would have pinned for the process's strict domains. As in
// Linux, a page counts once for each region that has it.
var pinned atomic.Int64

func (g *grant) pins() int64 {
	if g == nil || g.pages == nil || !g.domain.table.Strict {
		return 0
	}
	return int64(g.pages.end - g.pages.start)
}

// repin accounts for a grant that takes the place of another. Either may be nil.
func repin(old, g *grant) error {
	change := g.pins() - old.pins()
	if change == 0 {
		return nil
	}
	var limit unix.Rlimit
	if total := pinned.Add(change); change > 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && uint64(total) > limit.Cur && !process.Capable(unix.CAP_IPC_LOCK) {
		pinned.Add(-change)
		return report.Strictly(fault.New(syscall.ENOMEM, "a card would pin %d bytes in all, and the memlock limit is %d; raise ulimit -l", total, limit.Cur))
	}
	return nil
}
