package interop

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

const fourLanes = "TCPVERBS_LANES=4"

var flow = regexp.MustCompile(`(?::(\d+) +\S+:24000|:24000 +\S+:(\d+))\s+[^\n]*bytes_acked:(\d+)`)

// flows returns how many bytes each of a host's connections between QPs has delivered, by its dialler's port.
func flows(h *testenv.Host) map[int]int {
	sent := map[int]int{}
	for _, m := range flow.FindAllStringSubmatch(h.Run("ss", "-tinH", "state", "established"), -1) {
		sent[must(strconv.Atoi(m[1]+m[2]))] = must(strconv.Atoi(m[3]))
	}
	return sent
}

// streamOnLanes starts writes that go on, and returns the lanes' ports once each has carried some.
func streamOnLanes(t *testing.T, a, b *testenv.Host) (client *testenv.Process, ports []int) {
	testenv.Need(t, "nft", "ss")
	d := duo{server: "ib_write_bw -F -s 1048576 -t 16 -D 100", port: perftestPort, env: []string{fourLanes}}
	d.serve(t, a)
	client = d.dial(b, a)
	return client, awaitLanes(t, b, nil)
}

// awaitLanes waits for four busy connections, of which none is among the old.
func awaitLanes(t *testing.T, h *testenv.Host, old []int) (ports []int) {
	testenv.Eventually(t, "four busy lanes", func() bool {
		ports = nil
		for port, sent := range flows(h) {
			if sent > 4<<20 && !slices.Contains(old, port) {
				ports = append(ports, port)
			}
		}
		return len(ports) == 4
	})
	return ports
}

func TestLanesResume(t *testing.T) {
	run := func(t *testing.T, j *job, env string) {
		j.start(2<<20, env, fourLanes)
		for i := range 6 {
			reset([]*testenv.Host{j.a, j.b}[i%2])
			j.progress()
		}
		assert.Greater(t, len(flows(j.a))+len(flows(j.b)), 2*trafficQPs)
		assert.NotZero(t, j.finish().Reconnects)
	}
	onEngines(t, run)
	t.Run("with a key", func(t *testing.T) { run(t, newJob(t), "TCPVERBS_KEY_FILE="+keygen(t)) })
	t.Run("behind NAT", func(t *testing.T) {
		inside, outside := behindNAT(t, "1")
		run(t, &job{t: t, a: outside, b: inside}, "TCPVERBS_IO=auto")
	})
}

func TestOneLaneThatFailsTakesAllWithIt(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	client, ports := streamOnLanes(t, a, b)
	for i := range 4 {
		slices.Sort(ports)
		b.Run("ss", "-K", "-t", fmt.Sprintf("sport = :%d or dport = :%[1]d", ports[i]))
		ports = awaitLanes(t, b, ports)
	}
	drop(a, fmt.Sprintf("tcp sport . tcp dport { %d . 24000, 24000 . %[1]d }", slices.Max(ports)))
	awaitLanes(t, b, ports)
	assert.Regexp(t, ` tcp\*4 `, command(t, b, "tcpverbs", "stat", strconv.Itoa(client.Pid())).Finish())
}

func TestASlowLaneTakesLess(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	_, ports := streamOnLanes(t, a, b)
	slow := ports[0]
	drop(a, fmt.Sprintf("tcp sport %d limit rate over 10 mbytes/second", slow))
	before, after, total := flows(b), map[int]int(nil), 0
	testenv.Eventually(t, "200 MB more", func() bool {
		after, total = flows(b), 0
		for _, port := range ports {
			total += after[port] - before[port]
		}
		return total > 200e6
	})
	assert.Less(t, after[slow]-before[slow], total/6)
}

func TestLanesNeedBothEndsAndNoRateLimit(t *testing.T) {
	for other, want := range map[string]int{"TCPVERBS_LANES=1": 1, "TCPVERBS_LANES=3": 3, "TCPVERBS_LANES=16": 4, "TCPVERBS_RATE=10G": 1} {
		a, b := testenv.TwoHosts(t)
		d := duo{server: "ibv_rc_pingpong -c -s 1000000 -n 100", port: perftestPort, env: []string{fourLanes, other}}
		server := d.serve(t, a)
		d.env = d.env[:1]
		output := d.dial(b, a).Finish() + server.Finish()
		require.NotContains(t, output, "warn")
		assert.Equal(t, want+1, kernelCount(b, "TcpActiveOpens")+kernelCount(a, "TcpActiveOpens"), other) // one is the program's own
	}
}
