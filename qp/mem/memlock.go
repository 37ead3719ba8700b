package mem

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// pinned counts the bytes that a card would have pinned for the process's strict domains. As in
// Linux, a page counts once for each region that has it.
var pinned atomic.Int64

var inFirstUserNamespace = sync.OnceValue(func() bool {
	text, err := fds.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(text)), []string{"0", "0", "4294967295"})
})

func mayPinAny() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && inFirstUserNamespace()
}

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
	if total := pinned.Add(change); change > 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && uint64(total) > limit.Cur && !mayPinAny() {
		pinned.Add(-change)
		return fault.New(syscall.ENOMEM, "strict: a card would pin %d bytes in all, and the memlock limit is %d; raise ulimit -l", total, limit.Cur)
	}
	return nil
}
