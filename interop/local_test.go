package interop

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func oneHost(t *testing.T) *testenv.Host { return testenv.NewNetwork(t, 1, testenv.Options{}).Hosts[0] }

// newLocalJob is newJob with both ends on one host.
func newLocalJob(t *testing.T) *job {
	h := oneHost(t)
	return &job{t: t, a: h, b: h}
}

// requireLink requires every connection in a program's output to have been of one kind.
func requireLink(t *testing.T, link, output string) {
	t.Helper()
	total := testenv.Total(output)
	require.Equal(t, []bool{link == "tcp", link == "shm"}, []bool{total.TCPLinks > 0, total.SharedLinks > 0}, output)
}

// cutLinks shuts the sockets of a process's links in shared memory.
func cutLinks(t *testing.T, p *testenv.Process) {
	process, err := unix.PidfdOpen(p.Pid(), 0)
	require.NoError(t, err)
	defer unix.Close(process)
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Pid()))
	require.NoError(t, err)
	for _, entry := range open {
		number, _ := strconv.Atoi(entry.Name())
		if fd, err := unix.PidfdGetfd(process, number, 0); err == nil {
			theirs, err := unix.Getpeername(fd)
			ours, _ := unix.Getsockname(fd)
			if err == nil && strings.Contains(fmt.Sprint(ours, theirs), "@tcpverbs/link/") {
				_ = unix.Shutdown(fd, unix.SHUT_RDWR)
			}
			_ = unix.Close(fd)
		}
	}
}

// withoutRole is "CALL COMMAND...". It runs the command with a system call forbidden.
var withoutRole = testenv.NewRole("without", func(args []string) error {
	call, _ := strconv.Atoi(args[0])
	if err := testenv.Refuse(unix.EPERM, uint32(call)); err != nil {
		return err
	}
	return syscall.Exec("/usr/bin/env", append([]string{"env"}, args[1:]...), os.Environ())
})

func TestWhichLinkAHostUses(t *testing.T) {
	without := func(call int) string { return strings.Join(withoutRole.Args(strconv.Itoa(call)), " ") }
	key := "env TCPVERBS_KEY_FILE=" + keygen(t)
	for name, c := range map[string]struct{ server, client, link string }{
		"default":            {"", "", "shm"},
		"with a key":         {key, key, "shm"},
		"server wants tcp":   {"env TCPVERBS_LOCAL=tcp", "", "tcp"},
		"client wants tcp":   {"", "env TCPVERBS_LOCAL=tcp", "tcp"},
		"congestion control": {"", "env TCPVERBS_CC=reno", "tcp"},
		"a rate":             {"env TCPVERBS_RATE=100G", "", "tcp"},
		"multipath":          {"", "env TCPVERBS_MULTIPATH=on", "tcp"},
		"shm despite a rate": {"", "env TCPVERBS_RATE=1k TCPVERBS_LOCAL=shm", "shm"},
		"PID namespaces":     {"unshare -pf", "unshare -pf", "shm"},
		"no memory":          {without(unix.SYS_MEMFD_CREATE), without(unix.SYS_MEMFD_CREATE), "tcp"},
		"small files":        {"prlimit --fsize=100000", "prlimit --fsize=100000", "tcp"},
	} {
		t.Run(name, func(t *testing.T) {
			h, line := oneHost(t), " ibv_rc_pingpong -c -s 300000 -n 20"
			server, client := duo{server: c.server + line, client: c.client + line + " PEER", port: perftestPort, moved: 12e6}.run(t, h, h)
			requireLink(t, c.link, server+client)
			assert.NotContains(t, server, "invalid data")
		})
	}
	t.Run("two namespaces", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		_, client := duo{server: "ibv_rc_pingpong", port: perftestPort, env: []string{"TCPVERBS_LOCAL=shm"}}.run(t, a, b)
		requireLink(t, "tcp", client)
	})
	t.Run("two users", func(t *testing.T) {
		h := oneHost(t)
		if h.Start(h.Command("setpriv", "--reuid=65534", "true")).Wait() != 0 {
			testenv.Skip(t, "only real root has a second user")
		}
		h.Run("cp", "-r", testenv.Built(t, "bin"), testenv.Built(t, "lib"), "/dev/shm")
		server := duo{server: "ibv_rc_pingpong", port: perftestPort}.serve(t, h)
		out := h.Run("setpriv", "--reuid=65534", "/dev/shm/bin/tcpverbs", "run", "--log", "info", "--", "ibv_rc_pingpong", h.Addr.String())
		requireLink(t, "tcp", out+server.Finish())
	})
}

// One thread plays both sides, since a side whose peer has lost its core is right to ring for it. What is
// left is a few calls each time that the thread loses its own. With no polling there are three a message.
func TestPollersMakeNoSystemCalls(t *testing.T) {
	testenv.Need(t, "strace")
	const messages = 500000
	h, log := testenv.Loopback(t), filepath.Join(t.TempDir(), "calls")
	requireLink(t, "shm", h.Start(h.Verbs(nil, "strace", "-o", log, compile(t, "polling.c"), strconv.Itoa(messages))).Finish())
	parts := strings.Split(read(t, log), "getppid()")
	require.GreaterOrEqual(t, len(parts), 3)
	assert.Less(t, strings.Count(parts[len(parts)-2], "\n"), messages/5)
}

func TestLocalPeerStoppedOrKilled(t *testing.T) {
	j := newLocalJob(t).start(8<<20, "TCPVERBS_TIMEOUT=500ms")
	assert.Equal(t, trafficQPs, strings.Count(command(t, j.a, "tcpverbs", "stat", strconv.Itoa(j.ends[0].Pid())).Finish(), " shm "))
	j.ends[0].Signal(syscall.SIGSTOP)
	time.Sleep(1500 * time.Millisecond)
	j.ends[0].Signal(syscall.SIGCONT)
	j.progress()

	j.ends[0].Kill()
	assert.Equal(t, 1, j.ends[1].Wait())
	assert.Regexp(t, "RETRY_EXC_ERR|WR_FLUSH_ERR", j.ends[1].Output())
	assert.NotContains(t, j.ends[1].Output(), "no answer for", "it must not take the time limit")
	assert.Empty(t, j.a.Run("ls", "-A", "/dev/shm"))
}

func TestExitDoesNotWaitForAStoppedPeer(t *testing.T) {
	for _, link := range []string{"shm", "tcp"} {
		h := oneHost(t)
		server := h.Start(h.Role([]string{"TCPVERBS_LOCAL=" + link}, abandoningWriter))
		server.WaitOutput("rdma_cm: listening")
		out := h.Start(h.Role(nil, abandoningWriter, h.Addr.String(), strconv.Itoa(server.Pid()))).Finish()
		requireLink(t, link, out)
		assert.Contains(t, out, "waited for the limit: false")
	}
}

// abandoningWriter is a server, or with "ADDRESS PID" a client that stops it and exits in the middle of a write.
var abandoningWriter = testenv.NewRole("abandoning writer", func(args []string) error {
	const size, limit = 64 << 20, time.Second
	ctx := context.Background()
	pd := must(must(provider.Open()).AllocPD())
	mr := must(pd.RegMRIOVA(make([]byte, size), 0, verbs.AccessRemote))
	if len(args) == 0 {
		<-must(must(pd.Listen(ctx, ":7")).Accept(ctx, provider.ConnAttr{PrivateData: binary.BigEndian.AppendUint32(nil, mr.RKey())})).Done()
		return nil
	}
	conn := must(pd.Dial(ctx, args[0]+":7", provider.ConnAttr{}))
	write := verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled, RKey: binary.BigEndian.Uint32(conn.PeerData())}
	must(0, conn.PostSend(write))
	must(conn.SendCQ().Next(ctx))
	must(0, syscall.Kill(must(strconv.Atoi(args[1])), syscall.SIGSTOP))
	write.SGList = []verbs.SGE{mr.SGE(0, size)}
	must(0, conn.PostSend(write))
	time.Sleep(50 * time.Millisecond)
	start := time.Now()
	kmodshim.Exit()
	fmt.Println("waited for the limit:", time.Since(start) >= limit)
	return nil
})

func TestSpinningProgramHearsOfALocalPeersDeath(t *testing.T) {
	h := oneHost(t)
	d := duo{server: "ib_write_bw -F -D 1000", port: perftestPort}
	server := d.serve(t, h)
	client := d.dial(h, h)
	testenv.Eventually(t, "traffic", func() bool { return strings.Contains(command(t, h, "tcpverbs", "stat").Finish(), " shm ") })
	server.Kill()
	assert.NotZero(t, client.Wait())
	assert.Contains(t, client.Output(), "RETRY_EXC_ERR")
}

func TestOpenMPIOnOneHost(t *testing.T) {
	for name, flags := range mpiStacks {
		t.Run(name, func(t *testing.T) {
			out := mpirunOn(t, slices.Repeat([]*testenv.Host{oneHost(t)}, 4), flags+" --oversubscribe", "short").Finish()
			assert.Equal(t, 4, strings.Count(out, "all data is right"), out)
			requireLink(t, "shm", out)
		})
	}
}
