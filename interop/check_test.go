package interop

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/watchpoint"
)

const misuseStatus = 66

type verdict struct {
	Seed           string
	Status, Errors int
	Reports        []struct {
		report.Report
		Count int
	}
}

// checked runs a command under check --json, and returns its result, its exit status and what else was printed.
func checked(t *testing.T, h *testenv.Host, args ...string) (v verdict, status int, text string) {
	var out bytes.Buffer
	cmd := h.Command(slices.Concat([]string{testenv.Built(t, "bin/tcpverbs"), "check", "--json"}, args)...)
	cmd.Stdout = &out
	p := h.Start(cmd)
	status = p.Wait()
	require.NoError(t, json.Unmarshal(out.Bytes(), &v), out.String())
	return v, status, p.Output()
}

func misuseCases(t *testing.T, prefix string) (names []string) {
	for _, m := range regexp.MustCompile(`CASE\((`+prefix+`\w*)\)`).FindAllStringSubmatch(read(t, "testdata/misuse.c"), -1) {
		names = append(names, m[1])
	}
	require.NotEmpty(t, names)
	return names
}

// onWires gives the cases in turn to each way of carrying them.
func onWires(t *testing.T, i int) *testenv.Host {
	h := oneHost(t)
	h.Env = append(h.Env, []string{"TCPVERBS_LOCAL=shm", "TCPVERBS_LOCAL=tcp", "TCPVERBS_WIRE=roce"}[i%3])
	return h
}

func TestCheckNamesTheRuleAndTheLine(t *testing.T) {
	programs := []string{compile(t, "misuse.c", "-g", "-O2", "-fno-optimize-sibling-calls"), compile(t, "misuse.c", "-g", "-O0")}
	marked := map[string]bool{}
	for i, line := range strings.Split(read(t, "testdata/misuse.c"), "\n") {
		m := regexp.MustCompile(`; /\* ([a-z-]+) (\w+) \*/$`).FindStringSubmatch(line)
		if m == nil {
			continue
		}
		marked[m[1]], marked[m[2]] = true, true
		t.Run(m[2], func(t *testing.T) {
			t.Parallel()
			v, status, text := checked(t, onWires(t, i), "--ignore", "leak", programs[i%2], m[2])
			if strings.HasPrefix(m[2], "watched_") && !watchpoint.Available() {
				assert.Zero(t, status, "only a watchpoint finds it")
				return
			}
			assert.Equal(t, misuseStatus, status)
			require.NotEmpty(t, v.Reports)
			var places []string
			for _, p := range v.Reports[0].Places {
				places = append(places, fmt.Sprint(p.Frames[0].Line, " ", p.Frames[0].Function))
			}
			assert.EqualValues(t, m[1], v.Reports[0].Rule)
			assert.Contains(t, places, fmt.Sprint(i+1, " ", m[2]))
			assert.Regexp(t, fmt.Sprintf(`(?s)error \[%s\].* at \S*misuse.c:%d .*--seed %s `, m[1], i+1, v.Seed), text)
		})
	}
	for _, name := range misuseCases(t, "") {
		assert.True(t, marked[name] || strings.HasPrefix(name, "right_") || strings.HasPrefix(name, "assumes_"), name)
	}
	for _, rule := range report.Rules {
		assert.True(t, marked[string(rule)] || rule == report.Leak, rule)
	}
}

func TestCheckTakesACardsLiberties(t *testing.T) {
	program := compile(t, "misuse.c")
	for i, name := range misuseCases(t, "assumes_") {
		v, status, text := checked(t, onWires(t, i), "--seed", "1", program, name)
		assert.Equal(t, []int{1, 1, 0}, []int{status, v.Status, v.Errors}, name)
		assert.Regexp(t, `(?s)not so: .*--seed 1 makes`, text, name)
	}
}

func TestCheckPassesWhatIsRight(t *testing.T) {
	program := compile(t, "misuse.c")
	for _, name := range misuseCases(t, "right_") {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for wire := range 3 {
				v, status, _ := checked(t, onWires(t, wire), program, name)
				assert.Zero(t, status)
				require.Len(t, v.Reports, 1)
				assert.Equal(t, []any{report.Leak, true}, []any{v.Reports[0].Rule, v.Reports[0].Warning})
			}
		})
	}
}

func TestCheckGathersItsProcesses(t *testing.T) {
	h, program := testenv.Loopback(t), compile(t, "misuse.c", "-O0", "-g0")
	script := `"$0" changed_send; "$0" changed_send & unshare -Urn sh -c "ip link set lo up; $0 changed_result; $0 changed_send"; wait; echo out; exit 3`
	testenv.NeedNamespaces(t)
	v, status, text := checked(t, h, "--ignore=leak", "sh", "-c", script, program)
	assert.Equal(t, []int{misuseStatus, 3, 2}, []int{status, v.Status, v.Errors})
	require.Len(t, v.Reports, 2)
	assert.Equal(t, []int{3, 1}, []int{v.Reports[0].Count, v.Reports[1].Count})
	assert.Equal(t, 1, strings.Count(text, "[send-buffer]"))
	assert.Regexp(t, `posted at changed_send\+0x\w+ \(`, text, "with no debug information")

	_, status, text = checked(t, h, "--ignore", "Send_Buffer, leak", "--ignore", "read-buffer", "sh", "-c", script, program)
	assert.Equal(t, 3, status)
	assert.NotContains(t, text, "[")

	assert.Equal(t, "out\ntcpverbs: check: no process on this host moved data on the device\n", command(t, h, "tcpverbs", "check", "echo", "out").Finish())
	assert.Equal(t, 1, command(t, h, "tcpverbs", "check", "--require", "true").Wait())
	assert.Equal(t, 127, command(t, h, "tcpverbs", "check", "no-such-program").Wait())
	assert.Equal(t, 2, command(t, h, "tcpverbs", "check", "--ignore", "nothing", "true").Wait())
	assert.Regexp(t, `(?s)\[send-buffer\].*with seed 5`, command(t, h, "tcpverbs", "run", "--check", "--seed=5", program, "changed_send").Finish())
	assert.NotContains(t, command(t, h, "tcpverbs", "run", "--strict", program, "changed_send").Finish(), "check:")
}

func TestStockProgramsPassTheCheck(t *testing.T) {
	for _, d := range []duo{
		{server: "rping -s -C 50 -V", client: "rping -c -C 50 -V -a PEER"}, {server: "ucmatose", client: "ucmatose -s PEER"},
		{server: "ibv_rc_pingpong -g 0 -c", port: perftestPort}, {server: "ibv_rc_pingpong -g 0 -e -r 1 -s 64 -n 100", port: perftestPort},
		{server: "ibv_uc_pingpong -g 0", port: perftestPort}, {server: "ibv_ud_pingpong -g 0 -c -s 512", port: perftestPort},
		{server: "ibv_srq_pingpong -g 0 -c", port: perftestPort}, {server: "ib_write_lat -n 200", port: perftestPort},
		{server: "ib_send_bw -b -s 64", port: perftestPort}, {server: "ib_read_bw -q 2 -n 200", port: perftestPort},
		{server: "ucx_perftest", client: "ucx_perftest PEER -t tag_bw -s 100000 -n 200 -w 5", port: ucxPort},
	} {
		onLinks(t, d.server, func(t *testing.T, a, b *testenv.Host) string {
			d.env = []string{"TCPVERBS_CHECK=1", "UCX_TLS=rc_verbs,ud_verbs"}
			server, client := d.run(t, a, b)
			assert.NotContains(t, server+client, "check: error")
			return server + client
		})
	}
}
