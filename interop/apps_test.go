package interop

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
)

// guestMachine is a paused QEMU, and its monitor.
type guestMachine struct {
	*testenv.Process
	ask func(command, arguments string) string
}

func startQEMU(t *testing.T, h *testenv.Host, args ...string) guestMachine {
	socket := filepath.Join(t.TempDir(), "qmp")
	const itsBug = "TCPVERBS_IGNORE=receive-buffer" // it posts a control message's buffer again, and then decodes it in place
	p := h.Start(h.Verbs([]string{itsBug}, append(strings.Fields("qemu-system-x86_64 -accel tcg -m 64 -nic none -display none -S -qmp unix:"+socket+",server,nowait"), args...)...))
	var conn net.Conn
	testenv.Eventually(t, "QEMU's monitor", func() bool {
		conn, _ = net.Dial("unix", socket)
		return conn != nil
	})
	t.Cleanup(func() { _ = conn.Close() })
	answers := json.NewDecoder(bufio.NewReader(conn))
	m := guestMachine{p, func(command, arguments string) string {
		fmt.Fprintf(conn, `{"execute": %q, "arguments": {%s}}`+"\n", command, arguments)
		for {
			var answer struct{ Return, Error json.RawMessage }
			require.NoError(t, answers.Decode(&answer))
			require.Empty(t, string(answer.Error))
			if answer.Return != nil {
				return string(answer.Return)
			}
		}
	}}
	m.ask("qmp_capabilities", "")
	return m
}

func TestQEMUMigration(t *testing.T) {
	testenv.Need(t, "qemu-system-x86_64")
	a, b := testenv.TwoHosts(t)
	contents, uri := string(pair.Fill(make([]byte, 24<<20), 1)), "rdma:"+b.Addr.String()+":4444"
	to := startQEMU(t, b, "-incoming", uri)
	from := startQEMU(t, a, "-device", "loader,force-raw=on,addr=0x1000000,file="+write(t, "ram", contents))
	from.ask("migrate", `"uri": "`+uri+`"`)
	testenv.Eventually(t, "the migration", func() bool {
		status := from.ask("query-migrate", "")
		require.NotContains(t, status, "failed")
		return strings.Contains(status, "completed") && !strings.Contains(to.ask("query-status", ""), "inmigrate")
	})
	var images []string
	for _, m := range []guestMachine{from, to} {
		path := filepath.Join(t.TempDir(), "image")
		m.ask("pmemsave", fmt.Sprintf(`"val": 0, "size": %d, "filename": %q`, 64<<20, path))
		m.ask("quit", "")
		requireMoved(t, m.Finish(), uint64(len(contents)))
		images = append(images, read(t, path))
	}
	assert.True(t, images[0] == images[1] && strings.HasPrefix(images[1][16<<20:], contents))
}

func TestISER(t *testing.T) {
	testenv.Need(t, "qemu-io")
	tools := filepath.Join(testenv.Root(t), "build/tools/tgt/usr/sbin")
	if _, err := os.Stat(tools); err != nil {
		testenv.Skip(t, `tgt is not unpacked; "make test" does that`)
	}
	a, b := testenv.TwoHosts(t)
	disk := write(t, "disk", string(make([]byte, 32<<20)))
	a.Env = append(a.Env, "TGT_IPC_SOCKET="+filepath.Join(t.TempDir(), "socket"))
	target := a.Start(a.Verbs(nil, tools+"/tgtd", "-f", "--iser", "pool_sz_mb=128"))
	target.WaitOutput("rdma_cm: listening")
	admin := func(line string) int {
		return a.Start(a.Command(append([]string{tools + "/tgtadm", "--lld", "iser"}, strings.Fields(line)...)...)).Wait()
	}
	testenv.Eventually(t, "tgtd", func() bool { return admin("--mode target --op new --tid 1 -T iqn.2026-01.test:disk") == 0 })
	require.Zero(t, admin("--mode logicalunit --op new --tid 1 --lun 1 -b "+disk))
	require.Zero(t, admin("--mode target --op bind --tid 1 -I ALL"))
	require.Zero(t, admin("--mode target --op bind --tid 1 -Q iqn.2008-11.org.linux-kvm")) // over iSER it wants both

	args := []string{"qemu-io", "-f", "raw", "iser://" + a.Addr.String() + "/iqn.2026-01.test:disk/1"}
	for _, verb := range []string{"write", "read"} {
		for i := range 32 { // tgt's buffers take 512 KiB at most
			args = append(args, "-c", fmt.Sprintf("%s -P %d %dk 256k", verb, 0xA5, 256*i))
		}
	}
	out := b.Start(b.Verbs(nil, args...)).Finish()
	assert.NotContains(t, out, "failed")
	requireMoved(t, out, 16<<20)
	assert.Equal(t, 8<<20, strings.Count(read(t, disk), "\xA5"))
	assert.Zero(t, admin("--mode target --op show"), "tgtd must outlive its client")
}

func TestGloo(t *testing.T) {
	testenv.Need(t, "g++")
	hosts := testenv.NewNetwork(t, 3, testenv.Options{}).Hosts
	program, store := filepath.Join(t.TempDir(), "gloo"), t.TempDir()
	hosts[0].Run("g++", "-Wall", "-Wextra", "-Werror", "-o", program, filepath.Join(testenv.Root(t), "interop/testdata/gloo.cc"), "-lgloo", "-libverbs")
	var ranks []*testenv.Process
	for i, h := range hosts {
		ranks = append(ranks, h.Start(h.Verbs(nil, program, strconv.Itoa(i), strconv.Itoa(len(hosts)), store)))
	}
	for _, p := range ranks {
		assert.Contains(t, p.Finish(), "all data is right")
		requireMoved(t, p.Output(), 5<<20)
	}
}

// fio's rdma engine cannot check its data, so its buffers are files that the test reads. It allows no
// RNR retry, and so asks for a deeper queue at the server: equal depths fail on Linux's rxe.
func TestFio(t *testing.T) {
	const common = "fio --ioengine=rdma --port=8998 --bs=64k --size=16m --iodepth=4 "
	for _, verb := range []string{"write", "read", "send"} {
		if verb == "send" && testenv.Checking() { // even that depth is luck
			continue
		}
		t.Run(verb, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			d := duo{server: common + "--name=server --rw=read --iodepth=16", client: common + "--name=client --rw=write --hostname=PEER --verb=" + verb, moved: 16 << 20}
			d.env = []string{"TCPVERBS_IGNORE=destroy-order"} // it destroys its CQ first, and never looks at the result
			source, target := &d.client, &d.server
			if verb == "read" {
				source, target = target, source
			}
			pattern := pair.Fill(make([]byte, 256), 1)
			block := bytes.Repeat(pattern, 64<<10/len(pattern))
			from, to := write(t, "from", strings.Repeat(string(block), 512)), write(t, "to", string(make([]byte, 512*len(block))))
			*source += fmt.Sprintf(" --iomem=mmapshared:%s --buffer_pattern=%#x", from, pattern)
			*target += " --iomem=mmapshared:" + to + " --zero_buffers"
			_, client := d.run(t, a, b)
			assert.Contains(t, client, "err= 0")
			arrived := read(t, to)
			assert.GreaterOrEqual(t, strings.Count(arrived, string(block)), 4, "a buffer for each of the client's")
			assert.Zero(t, len(strings.Trim(strings.ReplaceAll(arrived, string(block), ""), "\x00")), "bytes that are in no whole block")
		})
	}
}

func TestQperf(t *testing.T) {
	const qperfPort = 19765
	for flags, tests := range map[string]string{
		"-cm 0": "rc_lat rc_bi_bw rc_rdma_read_bw rc_rdma_write_poll_lat uc_lat uc_rdma_write_bw ud_lat ud_bw ver_rc_fetch_add ver_rc_compare_swap",
		"-cm1":  "rc_lat rc_rdma_write_bw ver_rc_fetch_add",
	} {
		if flags == "-cm 0" && testenv.Checking() { // it knows only LIDs, and runs on no RoCE card
			continue
		}
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			a, b := testenv.TwoHosts(t)
			d := duo{server: "qperf", client: "qperf PEER -t 1 " + flags + " " + tests + " quit", port: qperfPort, moved: 1 << 20}
			d.env = []string{"TCPVERBS_IGNORE=destroy-order"} // its id, and so librdmacm's domain, goes before its region
			server := d.serve(t, a)
			client := d.dial(b, a).Finish()
			server.Finish()
			requireMoved(t, client, d.moved)
			assert.Equal(t, len(strings.Fields(tests)), strings.Count(client, "  =  ")-strings.Count(client, "send_bw"), client)
			assert.NotContains(t, client, "mismatch")
		})
	}
}

func TestSocketProgramOverRsocket(t *testing.T) {
	preload, _ := filepath.Glob("/usr/lib/*/rsocket/librspreload.so")
	if len(preload) == 0 {
		testenv.Skip(t, "librspreload.so is not installed")
	}
	a, b := testenv.TwoHosts(t)
	duo{server: testenv.CompileC(t, "testdata/echo.c"), env: []string{"LD_PRELOAD=" + preload[0]}, moved: 6 << 20}.run(t, a, b)
	t.Run("rping", func(t *testing.T) { rpingBehind(t, "LD_PRELOAD="+preload[0]) })
}

// rpingBehind runs rping behind a library that wraps libc too, and finds the front's wrappers with dlsym.
func rpingBehind(t *testing.T, env ...string) {
	a, b := testenv.TwoHosts(t)
	duo{server: "rping -s -V -C 20 -S 5000", client: "rping -c -V -C 20 -S 5000 -a PEER", env: env, moved: 2e5}.run(t, a, b)
}

// runMPICH runs mpi.c on two hosts, with the compiler and the launcher of one MPICH. It returns a host, and the program.
func runMPICH(t *testing.T, mpicc []string, mpiexec string, env ...string) (*testenv.Host, string) {
	hosts := testenv.NewNetwork(t, 2, testenv.Options{}).Hosts
	h, program := hosts[0], filepath.Join(t.TempDir(), "mpi")
	h.Run(append(mpicc, "-O2", "-o", program, "testdata/mpi.c")...)
	out := h.Start(h.Verbs(env, mpiexec, "-launcher", "rsh", "-launcher-exec", agentFor(t, hosts), "-hosts", "host0,host1", program, "short")).Finish()
	assert.Equal(t, 2, strings.Count(out, "all data is right"), out)
	assert.NotContains(t, out, "WARN")
	requireMoved(t, out, 8<<20)
	return h, program
}

func TestMPICH(t *testing.T) {
	testenv.Need(t, "mpicc.mpich", "mpiexec.mpich")
	runMPICH(t, []string{"mpicc.mpich"}, "mpiexec.mpich")
}

func TestLibrpma(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	program := compile(t, "rpma.c", "-lrpma")
	duo{server: program + " PEER", client: program + " PEER client", moved: 2 << 20}.run(t, a, b)
}
