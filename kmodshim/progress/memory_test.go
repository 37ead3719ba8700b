package progress_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// unread has links whose other ends never read.
var unread = map[string]func(t *testing.T) link.Link{
	"socket": func(t *testing.T) link.Link {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, err)
		t.Cleanup(func() { _ = unix.Close(fds[1]) })
		return tcpbind.NewLink(fds[0])
	},
	"shared memory": func(t *testing.T) link.Link {
		var desk shmbind.Desk
		defer desk.Close()
		offer, err := desk.Offer()
		require.NoError(t, err)
		other, err := shmbind.Claim(&offer.Ticket, patience)
		require.NoError(t, err)
		t.Cleanup(other.Abort)
		ours, err := offer.Take()
		require.NoError(t, err)
		return ours
	},
}

func TestDeregistrationCopiesLittleForEachStalledLink(t *testing.T) {
	const links = 60
	for name, open := range unread {
		t.Run(name, func(t *testing.T) {
			engine, memory := newEngine(), make([]byte, 8<<20)
			for range links {
				e := newEnd(t, engine, memory, open(t))
				e.post(verbs.OpWrite, e, 0, len(memory))
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			engine.Quiesce(new(mem.RangeOf(memory)))
			runtime.ReadMemStats(&after)
			require.Positive(t, after.TotalAlloc-before.TotalAlloc)
			require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(links<<20))
		})
	}
}
