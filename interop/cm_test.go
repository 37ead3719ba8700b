package interop

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/provider"
)

// A dialler's private data says how its connection goes.
const (
	diallerCloses  = "dialler-closes"
	listenerCloses = "listener-closes"
	bothClose      = "both-close"
	refused        = "refused"
	onCue          = "on-cue" // the listener accepts at one SIGUSR1, and closes at the next
)

var cmListener = testenv.NewRole("cm-listener", func([]string) error {
	ctx, cue := context.Background(), make(chan os.Signal, 2)
	signal.Notify(cue, syscall.SIGUSR1)
	l := must(must(must(provider.Open()).AllocPD()).Listen(ctx, ":4000"))
	for {
		r := must(l.Next(ctx))
		plan := string(r.PrivateData())
		switch plan {
		case refused:
			_ = r.Reject(nil) // the dialler checks
			continue
		case onCue:
			fmt.Println("asked")
			<-cue
		}
		conn := must(r.Accept(ctx, provider.ConnAttr{}))
		switch plan {
		case diallerCloses:
			<-conn.Done()
		case onCue:
			fmt.Println("accepted")
			select {
			case <-cue:
			case <-conn.Done():
				return errors.New("the connection ended by itself")
			}
		}
		_ = conn.Close()
	}
})

// cmDialler ADDRESS PLAN COUNT makes connections, one after another.
var cmDialler = testenv.NewRole("cm-dialler", func(args []string) error {
	pd, plan := must(must(provider.Open()).AllocPD()), args[1]
	for range must(strconv.Atoi(args[2])) {
		conn, err := pd.Dial(context.Background(), args[0]+":4000", provider.ConnAttr{PrivateData: []byte(plan)})
		if rejected, ok := errors.AsType[*provider.RejectError](err); ok && plan == refused && rejected.Reason == 28 {
			continue
		} else if err != nil {
			return err
		}
		if plan == listenerCloses || plan == onCue {
			<-conn.Done()
		}
		_ = conn.Close()
	}
	return nil
})

// cmCrowd ADDRESS starts to dial every few milliseconds, for ever, and prints how each ends. The listener refuses them.
var cmCrowd = testenv.NewRole("cm-crowd", func(args []string) error {
	pd := must(must(provider.Open()).AllocPD())
	for ; ; time.Sleep(20 * time.Millisecond) {
		go func() {
			fmt.Println(second(pd.Dial(context.Background(), args[0]+":4000", provider.ConnAttr{PrivateData: []byte(refused)})))
		}()
	}
})

type cmHosts struct {
	t        *testing.T
	a, b     *testenv.Host
	env      []string
	listener *testenv.Process // on a
}

func newCMHosts(t *testing.T, env ...string) *cmHosts {
	testenv.Need(t, "nft", "ss")
	c := &cmHosts{t: t, env: env}
	c.a, c.b = testenv.TwoHosts(t)
	c.listener = c.a.Start(c.a.Role(env, cmListener))
	c.listener.WaitOutput("rdma_cm: listening")
	return c
}

func (c *cmHosts) dial(plan string, count int) *testenv.Process {
	return c.b.Start(c.b.Role(c.env, cmDialler, c.a.Addr.String(), plan, strconv.Itoa(count)))
}

func (c *cmHosts) awaitStream() {
	testenv.Eventually(c.t, "a stream", func() bool { return c.b.Run("ss", "-Ht", "state", "established") != "" })
}

// resetUnheard resets the listener's streams, and the dialler is not told.
func (c *cmHosts) resetUnheard() {
	drop(c.b, "tcp flags & rst == rst")
	reset(c.a)
	drop(c.b, "")
}

func TestCMWaitsForAStoppedListener(t *testing.T) {
	t.Parallel()
	c := newCMHosts(t, "TCPVERBS_TIMEOUT=1s")
	c.listener.Signal(syscall.SIGSTOP)
	dialler := c.dial(diallerCloses, 1)
	c.awaitStream()
	time.Sleep(4 * time.Second)
	c.listener.Signal(syscall.SIGCONT)
	dialler.Finish()

	// But not once its host has fallen silent.
	c.listener.Signal(syscall.SIGSTOP)
	dialler = c.dial(diallerCloses, 1)
	c.awaitStream()
	drop(c.a, everything)
	assert.Equal(t, 1, dialler.Wait())
	assert.Contains(t, dialler.Output(), "did not answer in time")
}

func TestCMWaitsOutCongestion(t *testing.T) {
	t.Parallel()
	const silent = "did not answer in time"
	c := newCMHosts(t, "TCPVERBS_TIMEOUT=2s")
	drop(c.a, lossy)
	drop(c.b, lossy)
	crowd := c.b.Start(c.b.Role(c.env, cmCrowd, c.a.Addr.String()))
	time.Sleep(8 * time.Second)
	require.Contains(t, crowd.Output(), "with reason 28")
	require.NotContains(t, crowd.Output(), silent)
	drop(c.a, everything)
	crowd.WaitOutput(silent)
}

// Both listeners' first choice is one TCP port, and the one that has it is stopped.
func TestCMPassesAStoppedProcess(t *testing.T) {
	t.Parallel()
	testenv.Need(t, "rping")
	a, b := testenv.TwoHosts(t)
	duo{server: "rping -s -p 5024"}.serve(t, a).Signal(syscall.SIGSTOP)
	assert.NotContains(t, a.Start(a.Role(nil, cmListener)).WaitOutput("rdma_cm: listening"), "25958")
	require.Contains(t, a.Listening(), 25958)
	b.Start(b.Role(nil, cmDialler, a.Addr.String(), diallerCloses, "1")).Finish()
}

func TestCMChurnLeavesNoPortTaken(t *testing.T) {
	c := newCMHosts(t)
	c.b.Sysctl("net.ipv4.ip_local_port_range", "40000 40031")
	c.b.Sysctl("net.ipv4.tcp_tw_reuse", "0")
	for _, plan := range []string{diallerCloses, listenerCloses, bothClose, refused} {
		c.dial(plan, 200).Finish()
		// The last may close in step with its peer, as its process exits.
		waiting := c.b.Run("sh", "-c", "ss -Ht state time-wait | wc -l")
		assert.LessOrEqual(t, number(t, `(\d+)`, waiting), 4, plan)
	}
}

func TestCMResetThatTheDiallerMisses(t *testing.T) {
	t.Run("before the reply", func(t *testing.T) {
		t.Parallel()
		c := newCMHosts(t, "TCPVERBS_TIMEOUT=1h") // so that the probes of an idle stream are no help
		c.dial(onCue, 1)
		c.listener.WaitOutput("asked")
		c.resetUnheard()
		c.listener.Signal(syscall.SIGUSR1)
		c.listener.WaitOutput("accepted")
	})
	t.Run("while idle", func(t *testing.T) {
		t.Parallel()
		c := newCMHosts(t, "TCPVERBS_TIMEOUT=2s")
		dialler := c.dial(onCue, 1)
		c.listener.WaitOutput("asked")
		c.listener.Signal(syscall.SIGUSR1)
		c.listener.WaitOutput("accepted")
		c.resetUnheard()
		time.Sleep(4 * time.Second)
		require.False(t, c.listener.Exited() || dialler.Exited())
		c.listener.Signal(syscall.SIGUSR1)
		dialler.Finish()
	})
}
