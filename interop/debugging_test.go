package interop

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/trace"
)

const atWarn, strictly = "TCPVERBS_LOG=warn", "TCPVERBS_STRICT=1"

func TestHangsExplainThemselves(t *testing.T) {
	program := compile(t, "mistakes.c")
	for name, wants := range map[string][]string{
		"unsignalled": {"none of its 1024 requests is signalled"},
		"no_receive":  {"has waited a second for the peer to post a receive", "none is posted to this QP"},
		"unarmed":     {"is not armed"},
		"overrun":     {"a CQ of 1 entries overran"},
		"wrong_peer":  {"is not its peer; check dest_qp_num", "RETRY_EXC_ERR"},
		"in_use":      {"ibv_destroy_cq: the CQ is still used by"},
		"bad_key":     {"the peer has no such key"},
		"bad_range":   {"the key is good, and the range is outside"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := testenv.Loopback(t)
			p := h.Start(h.Verbs([]string{atWarn, "TCPVERBS_TIMEOUT=1s"}, program, name))
			for _, want := range wants {
				assert.Equal(t, 1, strings.Count(p.WaitOutput(want), want))
			}
			if shown := map[string]string{"unsignalled": " 1024/1024 ", "no_receive": ` 0/[1-9]\d* `}[name]; shown != "" {
				assert.Regexp(t, shown, command(t, h, "tcpverbs", "stat", strconv.Itoa(p.Pid())).Finish())
			}
		})
	}
}

func TestStrictModeReportsLuck(t *testing.T) {
	program := compile(t, "mistakes.c")
	h, _ := testenv.TwoHosts(t)
	run := func(name string, env ...string) string {
		return h.Start(h.Verbs(append(env, atWarn), testenv.Unprivileged(program, name)...)).Finish()
	}
	for name, want := range map[string]string{
		"changed_buffer": "changed, or was deregistered, before its completion", "unfenced": "can overtake the RDMA_READ",
		"memlock": "the memlock limit is 32768", "long_mtu": "active_mtu 1024", "in_use": "exits with objects left open: 2 QPs, 1 CQ",
	} {
		assert.Contains(t, run(name, strictly), want)
		assert.NotContains(t, run(name), want)
	}
	assert.Contains(t, run("remapped", strictly), "a request used the region of key")

	d := duo{server: "ibv_rc_pingpong -g 0 -m 2048", port: perftestPort, env: []string{strictly}}
	server := d.serve(t, h)
	d.dial(h, h)
	server.WaitOutput("strict: path_mtu is 2048 bytes, and the port's active_mtu")
}

func TestStockProgramsAreCleanInStrictMode(t *testing.T) {
	for _, d := range []duo{
		{server: "ib_send_lat -n 200", port: perftestPort}, {server: "ib_write_lat -n 200", port: perftestPort},
		{server: "ib_send_bw -n 200", port: perftestPort}, {server: "ib_write_bw -n 200", port: perftestPort},
		{server: "ib_read_bw -n 200", port: perftestPort}, {server: "ib_atomic_bw -n 200", port: perftestPort},
		{server: "ib_send_bw -c UD -n 200", port: perftestPort}, {server: "ib_read_lat -R -n 200"},
		{server: "ucx_perftest", client: "ucx_perftest PEER -t tag_lat -n 200 -w 5", port: ucxPort},
	} {
		onLinks(t, d.server, func(t *testing.T, a, b *testenv.Host) string {
			d.env = []string{strictly, "UCX_TLS=rc_verbs,ud_verbs"}
			server, client := d.run(t, a, b)
			// perftest does leave these: a sending client's receive CQ, and with -R an id, for which librdmacm holds a domain.
			assert.NotContains(t, regexp.MustCompile(`strict: .*left open: 1 (CQ|protection domain)\n`).ReplaceAllString(server+client, ""), "strict: ")
			return server + client
		})
	}
	out := mpirunOn(t, testenv.NewNetwork(t, 2, testenv.Options{}).Hosts, "-x "+strictly, "short").Finish()
	assert.Equal(t, 2, strings.Count(out, "all data is right"), out)
	assert.NotContains(t, out, "strict: ")
}

func TestRdmaCMAgreesOnThePathMTU(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	server := duo{server: "rping -s -C 3 -S 3000 -V", env: []string{strictly}}.serve(t, a)
	duo{client: "rping -c -C 3 -S 3000 -V -a PEER"}.dial(b, a).Finish()
	assert.NotContains(t, server.Finish(), "path_mtu")
}

func TestInjectedConnectionFailures(t *testing.T) {
	for rule, want := range map[string]string{
		"cm_addr_error": "ADDR_ERROR", "cm_route_error": "ROUTE_ERROR", "cm_reject": "REJECTED", "cm_unreachable": "UNREACHABLE",
		"cm_connect_error": "CONNECT_ERROR", "cm_disconnect": "DISCONNECT", "cm_addr_change": "ADDR_CHANGE", "cm_device_removal": "DEVICE_REMOVAL",
	} {
		t.Run(rule, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			duo{server: "rping -s"}.serve(t, a)
			client := duo{client: "stdbuf -oL rping -c -d -a PEER", env: []string{"TCPVERBS_FAULTS=" + rule}}.dial(b, a)
			assert.Contains(t, client.WaitOutput("RDMA_CM_EVENT_"+want), "injected "+rule)
		})
	}
	a, b := testenv.TwoHosts(t)
	aimed := duo{server: "rping -s -C 1", client: "rping -c -C 1 -a PEER", env: []string{"TCPVERBS_FAULTS=cm_reject:peer=10.9.9.9"}}
	aimed.run(t, a, b)
	aimed.serve(t, a)
	aimed.env = []string{"TCPVERBS_FAULTS=cm_reject:dev=tcpverbs0,peer=" + a.Addr.String()}
	aimed.dial(b, a).WaitOutput("RDMA_CM_EVENT_REJECTED")
	a.Start(a.Verbs([]string{"TCPVERBS_FAULTS=cm_multicast_error"}, words("stdbuf -oL mckey -m 239.1.2.3 -b PEER", a)...)).WaitOutput("MULTICAST_ERROR")
}

func TestInjectIntoARunningProcess(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	d := duo{server: "ibv_rc_pingpong -n 100000000", port: perftestPort}
	d.serve(t, a)
	client := d.dial(b, a)
	pid := strconv.Itoa(client.Pid())
	testenv.Eventually(t, "a connection", func() bool { return strings.Contains(b.Run("ss", "-tn"), ":24000") })
	bad := command(t, b, "tcpverbs", "inject", pid, "rem_acces")
	assert.NotZero(t, bad.Wait())
	assert.Contains(t, bad.Output(), "at character 1")
	command(t, b, "tcpverbs", "inject", pid, "rem_access:after=10").Finish()
	assert.NotZero(t, client.Wait())
	assert.Regexp(t, `(?s)injected rem_access:after=10.*remote access error`, client.Output())
}

func TestTracesOfTwoHostsMerge(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	name := filepath.Join(t.TempDir(), "job")
	server, client := duo{server: "rping -s -C 5", client: "rping -c -C 5 -a PEER", env: []string{"TCPVERBS_TRACE=" + name}}.run(t, a, b)
	text := command(t, a, "tcpverbs", "trace", name).Finish()
	for _, want := range []string{
		`host1/rping\[\d+\] ibv_reg_mr\(protection domain \d, addr=0x\w+ length=64 .*\) = memory region`, `ibv_modify_qp\(QP \w+, qp_state=RTR .*dest_qp_num=`,
		`state RTR -> RTS`, `ESTABLISHED`, `ibv_query_device`,
		`(?s)host1\S+ QP \w+ post SEND .*host1\S+ QP \w+ sent msn=0 .*host0\S+ QP \w+ post RDMA_READ .*host0\S+ QP \w+ completed RDMA_READ wr_id=0x0 length=64 SUCCESS`,
	} {
		assert.Regexp(t, want, text)
	}

	var sources, targets []any
	for line := range strings.Lines(command(t, a, "tcpverbs", "trace", "--json", name).Finish()) {
		var e map[string]any
		require.NoError(t, json.Unmarshal([]byte(line), &e))
		if e["kind"] == "post_send" && e["opcode"] == "RDMA_READ" {
			assert.Equal(t, []any{"host0", "rping", 64.0, []any{"signaled"}}, []any{e["host"], e["command"], e["length"], e["flags"]})
			sources, targets = append(sources, e["remote_addr"]), append(targets, e["addr"])
		}
	}
	require.Len(t, targets, 5)
	assert.Regexp(t, fmt.Sprintf(`host0\S+ ibv_reg_mr\(.*addr=%s length=64 `, targets[0]), text)
	assert.Regexp(t, fmt.Sprintf(`host1\S+ ibv_reg_mr\(.*addr=%s length=64 `, sources[0]), text)

	var timeline struct {
		TraceEvents []struct {
			Ph      string
			ID, PID int
		}
	}
	require.NoError(t, json.Unmarshal([]byte(command(t, a, "tcpverbs", "trace", "--perfetto", name).Finish()), &timeline))
	arrows := map[int][]int{}
	for _, e := range timeline.TraceEvents {
		if e.Ph == "s" || e.Ph == "f" {
			arrows[e.ID] = append(arrows[e.ID], e.PID)
		}
	}
	assert.Len(t, arrows, 5*6, server+client) // a round is four sends, a read and a write
	for _, ends := range arrows {
		assert.ElementsMatch(t, []int{1, 2}, ends)
	}
}

func TestTraceOutlivesACrashAndKeepsNoSecret(t *testing.T) {
	h, name := testenv.Loopback(t), filepath.Join(t.TempDir(), "job")
	p := h.Start(h.Verbs([]string{"TCPVERBS_TRACE=" + name}, compile(t, "mistakes.c"), "crash"))
	require.Equal(t, 137, p.Wait())
	assert.Contains(t, command(t, h, "tcpverbs", "trace", name).Finish(), "completed RDMA_WRITE")

	files, _ := filepath.Glob(name + ".*")
	require.Len(t, files, 1)
	info, err := os.Stat(files[0])
	require.NoError(t, err)
	assert.Equal(t, []any{os.FileMode(0o600), int64(trace.FileSize)}, []any{info.Mode(), info.Size()})
	var key uint32
	_, err = fmt.Sscanf(p.Output(), "key %x", &key)
	require.NoError(t, err)
	contents := read(t, files[0])
	for _, secret := range []string{"ZZZZZZZZ", fmt.Sprintf("%#x", key), string(binary.LittleEndian.AppendUint32(nil, key))} {
		assert.False(t, strings.Contains(contents, secret), "%q", secret)
	}
	for want, text := range map[string]string{"is not a trace": "hello", "cut short": contents[:100000]} {
		p := command(t, h, "tcpverbs", "trace", write(t, "file", text))
		assert.Equal(t, 1, p.Wait())
		assert.Contains(t, p.Output(), want)
	}
}

func TestProgramOutlivesItsTrace(t *testing.T) {
	const ended = "the trace ends here"
	// Cut at 0 a note meets the end first, or a record; cut behind the notes, only a record does.
	for _, size := range []int64{0, trace.HeaderSize + trace.Notes*trace.NoteSize} {
		for _, line := range []string{"ibv_rc_pingpong -c", "ibv_ud_pingpong -c -s 64", "ibv_srq_pingpong -c -q 2"} {
			h, name := oneHost(t), filepath.Join(t.TempDir(), "job")
			server := duo{server: line, port: perftestPort, env: []string{"TCPVERBS_TRACE=" + name}}.serve(t, h)
			files, _ := filepath.Glob(name + ".*")
			require.Len(t, files, 1)
			require.NoError(t, os.Truncate(files[0], size))
			duo{server: line}.dial(h, h).Finish()
			assert.Equal(t, 1, strings.Count(server.Finish(), ended), line)
			assert.NotContains(t, server.Output(), "invalid data")
		}
	}
}

func TestTraceThatDoesNotFit(t *testing.T) {
	testenv.NeedNamespaces(t)
	for limit, complaint := range map[string]string{
		"ulimit -f 1000":                     `"ulimit -f" allows 512000`,
		"mount -t tmpfs -o size=1m small $0": "no space left on device",
	} {
		h, dir := testenv.Loopback(t), t.TempDir()
		script := limit + `; "$1" run --trace $0/job -- ibv_rc_pingpong; echo "status $?, files:" $(ls $0)`
		out := h.Run("unshare", "-m", "sh", "-c", script, dir, testenv.Built(t, "bin/tcpverbs"))
		assert.Contains(t, out, complaint)
		assert.Contains(t, out, "status 1, files:\n")
	}
}

// TestTheManualsBuggyExample follows docs/testing.md.
func TestTheManualsBuggyExample(t *testing.T) {
	h, sum, name := testenv.Loopback(t), testenv.CompileC(t, "../examples/buggy/sum.c", "-libverbs"), filepath.Join(t.TempDir(), "job")
	run := func(line string) *testenv.Process {
		return command(t, h, "tcpverbs", strings.Fields(strings.NewReplacer("./sum", sum, "job", name).Replace(line))...)
	}
	assert.Equal(t, "6\n", run("run -- ./sum 1 2 3").Finish())
	run("run -- ./sum 1 2 3 4 5").WaitOutput("none is posted to this QP")
	run("run --strict -- ./sum 1 2 3").WaitOutput("an address needs a GRH")
	assert.Regexp(t, `(?s)injected recv_prot.*\n2\n`, run("run --faults recv_prot:nth=2 -- ./sum 1 5").Finish())
	assert.Equal(t, "705032704\n", run("run --trace job -- ./sum 5000000000").Finish())
	assert.Regexp(t, `(?s)post RECV wr_id=0x0 length=8.*post SEND wr_id=0x1 length=4`, run("trace job").Finish())
}
