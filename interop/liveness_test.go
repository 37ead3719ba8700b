package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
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

const shortLimit = 1500 * time.Millisecond

var impatient = []string{"TCPVERBS_TIMEOUT=" + shortLimit.String()}

// awaitSends waits for n send completions, and returns how many of them failed.
func awaitSends(t *testing.T, p *testenv.Process, n int) (failed int) {
	t.Helper()
	testenv.Eventually(t, "the completions", func() bool {
		out := p.Output()
		failed = len(regexp.MustCompile(`(?m)^failed:.*RETRY_EXC_ERR`).FindAllString(out, -1))
		return strings.Count(out, "sent\n")+failed >= n
	})
	return failed
}

func (j *job) partition(match string) {
	drop(j.a, match)
	drop(j.b, match)
}

// Most of the QPs wait for a turn to dial, and most of the rest for room in the backlog.
func TestCrowdWaitsForAStoppedPeer(t *testing.T) {
	t.Parallel()
	const qps = 300
	j := newJob(t)
	j.b.Sysctl("net.core.somaxconn", "16")
	sender, receiver := j.bundles(t, "RC", qps, impatient)
	receiver.Signal(syscall.SIGSTOP)
	sender.Signal(syscall.SIGUSR1)
	time.Sleep(4 * shortLimit)
	receiver.Signal(syscall.SIGCONT)
	assert.Zero(t, awaitSends(t, sender, qps))
}

// In turns, of a time limit each, this would outlast the test's patience.
func TestCrowdFailsTogetherWhenThePeerVanishes(t *testing.T) {
	t.Parallel()
	const qps = 5000
	j := newJob(t)
	sender, _ := j.bundles(t, "RC", qps, impatient)
	j.partition(everything)
	sender.Signal(syscall.SIGUSR1)
	assert.Equal(t, qps, awaitSends(t, sender, qps))
}

// Some of the connections hear nothing for longer than the time limit, while the rest get through.
func TestCongestedPeerIsAliveUntilItVanishes(t *testing.T) {
	t.Parallel()
	const qps = 100
	j := newJob(t)
	sender, _ := j.bundles(t, "RC", qps, impatient, "beat")
	j.partition(lossy)
	sender.Signal(syscall.SIGUSR1)
	time.Sleep(4 * shortLimit)
	require.Contains(t, sender.Output(), "sent")
	require.Zero(t, strings.Count(sender.Output(), "failed"))

	j.partition(everything)
	start := time.Now()
	testenv.Eventually(t, "every QP to fail", func() bool {
		return len(regexp.MustCompile(`(?m)^failed:.*RETRY_EXC_ERR`).FindAllString(sender.Output(), -1)) == qps
	})
	assert.Less(t, time.Since(start), 5*shortLimit, "it must not be given the time of a congested peer")
}

func TestOwnShortageIsNotThePeersFault(t *testing.T) {
	for cure, starve := range map[string]func(t *testing.T, j *job, pid int) (relieve func()){
		"ulimit -n": func(t *testing.T, _ *job, pid int) func() {
			var old unix.Rlimit
			require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &old))
			require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Max: old.Max}, nil))
			return func() { require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &old, nil)) }
		},
		"ip_local_port_range": func(_ *testing.T, j *job, _ int) func() {
			j.a.Sysctl("net.ipv4.ip_local_reserved_ports", "1024-65535")
			return func() { j.a.Sysctl("net.ipv4.ip_local_reserved_ports", "1024") }
		},
	} {
		t.Run(cure, func(t *testing.T) {
			t.Parallel()
			j := newJob(t)
			sender, _ := j.bundles(t, "RC", 3, impatient)
			relieve := starve(t, j, sender.Pid())
			sender.Signal(syscall.SIGUSR1)
			sender.WaitOutput(cure)
			time.Sleep(2 * shortLimit)
			relieve()
			assert.Zero(t, awaitSends(t, sender, 3))
		})
	}
}

// One free descriptor is enough to accept a connection, and too few to keep it.
func TestPeerWithItsLastDescriptorIsAlive(t *testing.T) {
	t.Parallel()
	sender, receiver := newJob(t).bundles(t, "RC", 1, impatient)
	var old unix.Rlimit
	require.NoError(t, unix.Prlimit(receiver.Pid(), unix.RLIMIT_NOFILE, nil, &old))
	free := uint64(0)
	for second(os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", receiver.Pid(), free))) == nil {
		free++
	}
	require.NoError(t, unix.Prlimit(receiver.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: free + 1, Max: old.Max}, nil))
	sender.Signal(syscall.SIGUSR1)
	receiver.WaitOutput("cannot take a connection")
	time.Sleep(2 * shortLimit)
	require.NoError(t, unix.Prlimit(receiver.Pid(), unix.RLIMIT_NOFILE, &old, nil))
	assert.Zero(t, awaitSends(t, sender, 1))
}

func TestShortConnectionsKeepNoPorts(t *testing.T) {
	const count = 200
	for _, line := range []string{"RC", "UC", "UD", "RC looped"} {
		t.Run(line, func(t *testing.T) {
			h, words := newJob(t).a, strings.Fields(line)
			h.Start(h.Role(nil, churnRole, append([]string{words[0], strconv.Itoa(count)}, words[1:]...)...)).Finish()
			kept := h.Run("ss", "-Htn", "state", "time-wait", "sport", "gt", ":30000")
			assert.Less(t, strings.Count(kept, "\n"), count/10)
		})
	}
}

// The peer's kernel has taken the request, and then forgets the connection without a word.
func TestWaitingSideFindsAResetWithoutKeepalives(t *testing.T) {
	t.Parallel()
	j := newJob(t)
	sender, receiver := j.waitingOnAStoppedPeer(t)
	time.Sleep(shortLimit) // for the receiver to count the connection as idle
	drop(j.a, "tcp flags & rst == rst")
	reset(j.b)
	drop(j.a, "")
	receiver.Signal(syscall.SIGCONT)
	assert.Zero(t, awaitSends(t, sender, 2))
}

// waitingOnAStoppedPeer returns a sender without keepalives, whose second send awaits its acknowledgement.
func (j *job) waitingOnAStoppedPeer(t *testing.T) (sender, receiver *testenv.Process) {
	dir := t.TempDir()
	a, b := filepath.Join(dir, "a"), filepath.Join(dir, "b")
	sender = j.a.Start(j.a.Role(impatient, noKeepaliveRole, bundleRole.Args("RC", "1", a, b)...))
	receiver = j.b.Start(j.b.Role(impatient, bundleRole, "RC", "1", b, a))
	sender.WaitOutput("ready")
	receiver.WaitOutput("ready")
	sender.Signal(syscall.SIGUSR1)
	require.Zero(t, awaitSends(t, sender, 1))
	receiver.Signal(syscall.SIGSTOP)
	testenv.Eventually(t, "the stop", func() bool {
		return strings.Contains(read(t, "/proc/"+strconv.Itoa(receiver.Pid())+"/status"), "(stopped)")
	})
	sender.Signal(syscall.SIGUSR1)
	return sender, receiver
}

func TestVanishedPeerIsFoundWithoutKeepalives(t *testing.T) {
	for name, redial := range map[string]bool{"connected": false, "greeting": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t)
			sender, _ := j.waitingOnAStoppedPeer(t)
			if redial {
				reset(j.a)
			}
			time.Sleep(2 * shortLimit)
			require.NotContains(t, sender.Output(), "failed", "a stopped peer is alive")
			j.partition(everything)
			assert.Equal(t, 1, awaitSends(t, sender, 2))
		})
	}
}

// Left to itself, TCP would retry after 6.2 s and 12.6 s, and then deliver everything.
func TestPartitionLosesUnreliableMessages(t *testing.T) {
	const partition, stale = 7 * time.Second, 3500 // milliseconds
	for _, transport := range []string{"UC", "UD"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			j := newJob(t)
			sender, receiver := j.bundles(t, transport, 1, nil, "beat")
			sender.Signal(syscall.SIGUSR1)
			receiver.WaitOutput("received")
			j.partition(everything)
			cut := stamp()
			time.Sleep(partition)
			healed := stamp() - cut
			j.partition("")
			testenv.Eventually(t, "a fresh message", func() (fresh bool) {
				for _, m := range regexp.MustCompile(`received (\d+)\n`).FindAllStringSubmatch(receiver.Output(), -1) {
					sent := int32(uint32(must(strconv.ParseUint(m[1], 10, 32))) - cut)
					require.False(t, sent > 0 && sent < int32(healed)-stale, "a message of %d ms into the partition has arrived", sent)
					fresh = fresh || sent > int32(healed)
				}
				return fresh
			})
		})
	}
}

func TestFallBackFromIOUringIsReported(t *testing.T) {
	testenv.Engines(t, func(t *testing.T, io string) {
		for _, call := range []string{"setup", "enter"} {
			h := testenv.Loopback(t)
			out := h.Start(h.Role([]string{"TCPVERBS_IO=" + io, "TCPVERBS_LOCAL=tcp"}, ringlessRole, call)).Finish()
			assert.Contains(t, out, "from "+io+" to epoll")
			assert.Equal(t, "epoll", testenv.Total(out).IO)
			assert.Equal(t, io == "uring", strings.Contains(out, "using epoll from now on, since io_uring has failed: io_uring_"+call))
		}
	})
}
