package interop

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

var guestCases = []string{
	"inert", "handlers", "dispositions", "waits", "faults", "descriptors", "forks", "orphan", "by_exit", "by_quick_exit", "threads", "limits",
}

func TestLivingInAnothersProcess(t *testing.T) {
	guest := compile(t, "guest.c")
	for _, name := range guestCases {
		onLoopback(t, name, func(t *testing.T, h *testenv.Host) {
			out := h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, guest, name)).Finish()
			if name != "faults" && name != "orphan" {
				assert.Empty(t, out)
			}
		})
	}
	t.Run("a Go program with cgo", func(t *testing.T) {
		h := testenv.Loopback(t)
		h.Start(h.Verbs(nil, buildGo(t, "./testdata/cgohost"))).Finish()
	})
	t.Run("Python's multiprocessing", func(t *testing.T) {
		testenv.Need(t, python)
		h := testenv.Loopback(t)
		out := h.Start(h.Verbs(nil, python, "testdata/workers.py", compile(t, "copy.c", "-shared", "-fPIC"))).Finish()
		assert.EqualValues(t, 2000+3*43210, testenv.Total(out).SentBytes)
	})
}

func TestMistakesExplainThemselves(t *testing.T) {
	h := testenv.Loopback(t)
	out := h.Start(h.Verbs([]string{"TCPVERBS_LOG="}, compile(t, "guest.c"), "mistakes")).Finish()
	assert.Contains(t, out, "ibv_modify_qp: moving an RC QP from RESET to INIT needs IBV_QP_ACCESS_FLAGS|IBV_QP_PORT\n")
	assert.Regexp(t, `refused the peer's write: key 0x\w+ covers 64 bytes at 0x\w+, not 8 at 0x\w+\n`, out)
	assert.Equal(t, 3, strings.Count(out, "\n"), out)
}

func TestConnectionManagerCases(t *testing.T) {
	t.Parallel()
	testenv.Need(t, "nft")
	a, _ := testenv.TwoHosts(t)
	count(a, "tcp dport 24000 ip dscp af11")
	out := a.Start(a.Verbs([]string{"TCPVERBS_LOG=warn", "TCPVERBS_TIMEOUT=2s"}, compile(t, "cm.c", "-lrdmacm"), a.Addr.String())).Finish()
	var descriptors, threads, memory [2]int
	_, err := fmt.Sscanf(out, "usage %d %d %d\nusage %d %d %d\n", &descriptors[0], &threads[0], &memory[0], &descriptors[1], &threads[1], &memory[1])
	require.NoError(t, err, out)
	// The runtime keeps the threads, rings and heap of its busiest moment.
	assert.LessOrEqual(t, descriptors[1], descriptors[0]+2)
	assert.LessOrEqual(t, threads[1], threads[0]+6)
	assert.LessOrEqual(t, memory[1], memory[0]+4096)
	assert.Greater(t, counted(t, a), 1000, "RDMA_OPTION_ID_TOS must become the DSCP")
}

// TestFrontUnderSanitizers builds the C half again, with ASan and UBSan.
func TestFrontUnderSanitizers(t *testing.T) {
	t.Parallel()
	build := t.TempDir()
	const sanitize = "-fsanitize=address,undefined"
	testenv.Run(t, exec.Command("make", "-C", testenv.Root(t), "front", "BUILD="+build, "CFLAGS=-O1 -g -fno-sanitize-recover=all "+sanitize))
	libs := filepath.Join(build, "lib/tcpverbs")
	require.NoError(t, os.Symlink(testenv.Built(t, "lib/tcpverbs/libtcpverbs-engine.so"), filepath.Join(libs, "libtcpverbs-engine.so")))
	a, b := testenv.TwoHosts(t)
	asan := strings.TrimSpace(a.Run("cc", "-print-file-name=libasan.so"))
	start := func(h *testenv.Host, args ...string) *testenv.Process {
		return h.Start(h.Command(slices.Concat([]string{
			"env", "LD_PRELOAD=" + asan + ":" + libs + "/libibverbs.so.1", "ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0:handle_segv=0:handle_sigbus=0:handle_sigfpe=0", "TCPVERBS_LOG=info",
		}, args)...))
	}
	guest := compile(t, "guest.c")
	// Not "forks": GCC 12's ASan can leave its allocator locked in the child of a threaded process.
	for _, name := range []string{"waits", "faults", "by_quick_exit", "threads", "limits", "mistakes"} {
		start(a, guest, name).Finish()
	}
	start(a, compile(t, "queues.c"), "destroyed").Finish()
	start(a, "ls", "-lR", "/sys/class/infiniband", "/dev/infiniband/").Finish()
	for line, port := range map[string]int{"ibv_rc_pingpong -N -t": perftestPort, "ibv_srq_pingpong -e": perftestPort, "ibv_ud_pingpong": perftestPort} {
		server := start(a, strings.Fields(line)...)
		a.WaitListening(port)
		start(b, words(line+" PEER", a)...).Finish()
		requireMoved(t, server.Finish(), 1000)
	}
	server := start(a, "ucmatose", "-m")
	server.WaitOutput("rdma_cm: listening")
	start(b, words("ucmatose -m -s PEER", a)...).Finish()
	requireMoved(t, server.Finish(), 1000)
}

func TestContainer(t *testing.T) {
	testenv.Need(t, "rping", "unshare")
	a, b := testenv.TwoHosts(t)
	container, tcpverbs := testenv.CompileC(t, "testdata/container.c"), testenv.Built(t, "bin/tcpverbs")
	start := func(h *testenv.Host, line string) *testenv.Process {
		const readOnly = `for m in $(findmnt -rno TARGET | grep -v ^/proc); do mount -o remount,bind,ro "$m" 2>/dev/null; done
			! touch /tmp/x /dev/shm/x 2>/dev/null && exec "$@"`
		inside := testenv.Unprivileged(container, "sh", "-c", `eval "$("$0" env --log info)" && ibv_devinfo && exec `+line, tcpverbs)
		return h.Start(h.Command(slices.Concat([]string{"unshare", "--mount", "sh", "-c", readOnly, "sh"}, inside)...))
	}
	server := start(a, "rping -s -V -C 50 -S 60000")
	server.WaitOutput("rdma_cm: listening")
	out := start(b, "rping -c -V -C 50 -S 60000 -a "+a.Addr.String()).Finish()
	server.Finish()
	requireMoved(t, out, 6e6)
	assert.Contains(t, out, "PORT_ACTIVE")
	assert.Equal(t, "epoll", testenv.Total(out).IO)

	insist := a.Start(a.Command(container, tcpverbs, "run", "--io", "uring", "--", "ibv_devinfo"))
	assert.NotZero(t, insist.Wait())
	assert.Contains(t, insist.Output(), "TCPVERBS_IO is uring, which cannot be used here")
}
