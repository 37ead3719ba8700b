package interop

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// job is traffic between two hosts.
type job struct {
	t    *testing.T
	a, b *testenv.Host
	ends [2]*testenv.Process
}

func newJob(t *testing.T) *job {
	testenv.Need(t, "nft", "ss")
	j := &job{t: t}
	j.a, j.b = testenv.TwoHosts(t)
	return j
}

func (j *job) start(largest int, env ...string) *job {
	j.ends[0] = j.a.Start(j.a.Role(env, trafficRole, strconv.Itoa(largest)))
	j.ends[0].WaitOutput("rdma_cm: listening")
	j.ends[1] = j.b.Start(j.b.Role(env, trafficRole, strconv.Itoa(largest), j.a.Addr.String()))
	j.progress()
	return j
}

// progress waits until every QP of both ends has done rounds that started after the call.
func (j *job) progress() {
	j.t.Helper()
	var seen [2]int
	for i, p := range j.ends {
		seen[i] = strings.Count(p.Output(), "progress")
	}
	for i, p := range j.ends {
		testenv.Eventually(j.t, "progress", func() bool {
			require.False(j.t, p.Exited(), "an end has failed")
			return strings.Count(p.Output(), "progress") >= seen[i]+2
		})
	}
}

// finish stops both ends, requires them to succeed, and returns their counters.
func (j *job) finish() testenv.Summary {
	j.t.Helper()
	for _, p := range j.ends {
		p.Signal(syscall.SIGTERM)
	}
	for _, p := range j.ends {
		p.WaitOutput("finished")
	}
	for _, p := range j.ends {
		p.Signal(syscall.SIGINT)
	}
	j.ends[1].Finish()
	return testenv.Total(j.ends[0].Finish())
}

// drop has a host drop what arrives and matches, until it is called with no match.
func drop(h *testenv.Host, match string) {
	rules := "flush ruleset\n"
	if match != "" {
		rules += "table inet faults { chain in { type filter hook prerouting priority 0; " + match + " drop; }; }\n"
	}
	h.RunInput(rules, "nft", "-f", "-")
}

const (
	everything = "meta l4proto tcp"
	lossy      = everything + " numgen random mod 100 < 30"
)

// reset resets every connection of a host.
func reset(h *testenv.Host) { h.Run("ss", "-K", "-t", "state", "established") }

func onEngines(t *testing.T, test func(t *testing.T, j *job, io string)) {
	testenv.Engines(t, func(t *testing.T, io string) { test(t, newJob(t), "TCPVERBS_IO="+io) })
}

func TestLoss(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		j.start(64<<10, io)
		for _, percent := range []int{1, 5} {
			for _, h := range []*testenv.Host{j.a, j.b} {
				drop(h, fmt.Sprintf("numgen random mod 100 < %d", percent))
			}
			j.progress()
		}
		drop(j.a, "")
		drop(j.b, "")
		j.finish()
		assert.Regexp(t, `TcpRetransSegs +[1-9]`, j.a.Run("nstat", "-asz", "TcpRetransSegs"))
	})
}

func TestResets(t *testing.T) {
	run := func(t *testing.T, j *job, env ...string) {
		j.start(2<<20, env...)
		for i := range 12 {
			reset([]*testenv.Host{j.a, j.b}[i%2])
			if i%3 == 0 {
				j.progress()
			}
		}
		assert.GreaterOrEqual(t, j.finish().Reconnects, uint64(4*trafficQPs))
	}
	onEngines(t, func(t *testing.T, j *job, io string) { run(t, j, io) })
	t.Run("with a key", func(t *testing.T) { run(t, newJob(t), "TCPVERBS_KEY_FILE="+keygen(t)) })
}

func keygen(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "key")
	testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "keygen", path)
	return path
}

// The reset never reaches a, whose old sockets still look open when b dials again.
func TestResetThatOneSideMisses(t *testing.T) {
	j := newJob(t).start(64 << 10)
	drop(j.a, "tcp flags & rst == rst")
	reset(j.b)
	j.progress()
	assert.NotZero(t, j.finish().Reconnects)
}

func TestPartitions(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		t.Parallel()
		const limit = 6 * time.Second
		j.start(64<<10, io, "TCPVERBS_TIMEOUT="+limit.String())
		drop(j.a, everything)
		time.Sleep(limit / 2)
		drop(j.a, "")
		j.progress()

		// Both ways, or the end that gives up first would tell the other.
		start := time.Now()
		drop(j.a, everything)
		drop(j.b, everything)
		for _, p := range j.ends {
			assert.Equal(t, 1, p.Wait())
			assert.NotContains(t, p.Output(), "WRONG DATA")
		}
		assert.Contains(t, j.ends[1].Output(), "RETRY_EXC_ERR")
		assert.Contains(t, j.ends[1].Output(), j.a.Addr.String()+":24000 did not answer")
		assert.Greater(t, time.Since(start), limit-time.Second)
	})
}

func TestStoppedPeerIsAliveAndKilledPeerIsNot(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		t.Parallel()
		j.start(8<<20, io, "TCPVERBS_TIMEOUT=1500ms")
		j.ends[0].Signal(syscall.SIGSTOP)
		time.Sleep(4 * time.Second)
		j.ends[0].Signal(syscall.SIGCONT)
		j.progress()

		j.ends[0].Kill()
		assert.Equal(t, 1, j.ends[1].Wait())
		assert.Regexp(t, "RETRY_EXC_ERR|WR_FLUSH_ERR", j.ends[1].Output())
		assert.NotContains(t, j.ends[1].Output(), "no answer for", "it must not take the time limit")
	})
}

func TestTinySocketBuffers(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		for _, h := range []*testenv.Host{j.a, j.b} {
			h.Sysctl("net.ipv4.tcp_rmem", "4096 4096 4096")
			h.Sysctl("net.ipv4.tcp_wmem", "4096 4096 4096")
		}
		j.start(64<<10, io)
		reset(j.a)
		j.progress()
		j.finish()
	})
}

func TestRunningOutOfDescriptorsOrPorts(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		j.start(64<<10, io)
		var old unix.Rlimit
		pid := j.ends[0].Pid()
		require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &old))
		require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Max: old.Max}, nil))
		reset(j.a)
		j.ends[0].WaitOutput("raise ulimit -n")
		require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &old, nil))
		j.progress()

		for _, reserved := range []string{"1024-65535", "1024"} {
			j.a.Sysctl("net.ipv4.ip_local_reserved_ports", reserved)
			j.b.Sysctl("net.ipv4.ip_local_reserved_ports", reserved)
			reset(j.a)
			time.Sleep(200 * time.Millisecond)
		}
		j.progress()
		j.finish()
	})
}
