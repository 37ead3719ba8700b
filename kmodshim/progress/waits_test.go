package progress_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func socketPair(t *testing.T) (a, b *tcpbind.Link) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	return tcpbind.NewLink(fds[0]), tcpbind.NewLink(fds[1])
}

// stalling has no room until a time, though its descriptor is writable.
type stalling struct {
	*tcpbind.Link
	until time.Time
	tries atomic.Int32
}

func (s *stalling) Send(p []byte) (int, unix.Errno) {
	if time.Now().Before(s.until) {
		s.tries.Add(1)
		return 0, unix.ENOBUFS
	}
	return sockio.Send(s.FD(), p)
}

func (s *stalling) Gather(parts [][]byte) (int, unix.Errno) { return s.Send(parts[0]) }

func TestALinkThatCannotSayWhenItHasRoomIsNotSpunOn(t *testing.T) {
	near, far := socketPair(t)
	link := &stalling{Link: near, until: time.Now().Add(200 * time.Millisecond)}
	a, b := newEnd(t, newEngine(), make([]byte, depth*slot), link), newEnd(t, newEngine(), make([]byte, depth*slot), far)
	a.post(verbs.OpWrite, b, 0, 8)
	a.await(0)
	require.Less(t, link.tries.Load(), int32(20))
}

func TestAPollerRunsTimersInOrder(t *testing.T) {
	a, _ := connect(t, 0)
	var order []int
	var timers [4]progress.Timer
	g, now := a.Lock(), progress.Now()
	for i := range timers {
		timers[i].Func = func(*progress.Group) { order = append(order, i) }
		g.SetTimer(&timers[i], now+time.Hour)
	}
	g.SetTimer(&timers[0], now-1)
	g.SetTimer(&timers[1], now-3)
	g.SetTimer(&timers[2], now-2)
	g.StopTimer(&timers[2])
	g.Sync()
	require.Equal(t, []int{1, 0}, order)
	g.StopTimer(&timers[3])
	g.Unlock()
}

func TestFailedCompletionsWaitForMemoryAndTheLockDoesNot(t *testing.T) {
	a, _ := connect(t, 0)
	released, unlocked := make(chan struct{}), make(chan struct{})
	g := a.Lock()
	g.Await(func() { <-released })
	e := a.cq.Queue().Reserve()
	e.Status = uint32(verbs.WRFlushErr)
	a.cq.Queue().Commit(e, false)
	go func() {
		g.UnlockAndWait()
		close(unlocked)
	}()
	var wc [1]verbs.WC
	require.Zero(t, a.cq.Poll(wc[:]))
	close(released)
	<-unlocked
	require.Equal(t, 1, a.cq.Poll(wc[:]))
}
