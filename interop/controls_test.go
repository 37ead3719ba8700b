package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const perfPort = 18516

// count has a host count the packets that it sends and that match.
func count(h *testenv.Host, match string) {
	h.RunInput("table inet count { chain out { type filter hook postrouting priority 0; "+match+" counter; }; }\n", "nft", "-f", "-")
}

func counted(t *testing.T, h *testenv.Host) int {
	return number(t, `packets (\d+)`, h.Run("nft", "list", "table", "inet", "count"))
}

func number(t *testing.T, pattern, text string) int {
	t.Helper()
	m := regexp.MustCompile(pattern).FindStringSubmatch(text)
	require.NotNil(t, m, "no %s in:\n%s", pattern, text)
	return must(strconv.Atoi(m[1]))
}

// startPerf runs tcpverbs-perf between two hosts, as a user with no privileges, after prefix.
func startPerf(t *testing.T, a, b *testenv.Host, prefix []string, settings, line string) (server, client *testenv.Process) {
	program := testenv.Built(t, "bin/tcpverbs-perf")
	start := func(h *testenv.Host, line string) *testenv.Process {
		return h.Start(h.Command(slices.Concat(prefix, testenv.Unprivileged(append([]string{program}, words(line+" "+settings, a)...)...))...))
	}
	server = start(a, "serve --once")
	a.WaitListening(perfPort)
	return server, start(b, line+" PEER")
}

func TestRateAndCongestionControlSettings(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	_, client := startPerf(t, a, b, nil, "--rate 160mbit --cc reno", "write_bw -s 1M -t 4 -n 40 --json")
	testenv.Eventually(t, "a paced socket", func() bool {
		return regexp.MustCompile(` reno .*pacing_rate \S+/(160Mbps|160000000bps)`).MatchString(b.Run("ss", "-tin", "dport", "24000"))
	})
	var out struct{ Results []perfResult }
	require.NoError(t, json.Unmarshal([]byte(client.Finish()), &out))
	assert.Less(t, 8*out.Results[0].BytesPerSecond, 1.1*160e6) // "make bench" shows how near it comes

	unknown := a.Start(a.Verbs([]string{"TCPVERBS_CC=warp"}, "ibv_devinfo"))
	assert.NotZero(t, unknown.Wait())
	assert.Regexp(t, `unknown congestion control "warp"; this kernel has: .*reno`, unknown.Output())
}

func TestRateLimitVerb(t *testing.T) {
	a, _ := testenv.TwoHosts(t)
	a.Start(a.Verbs(nil, compile(t, "guest.c"), "paced")).WaitOutput("copied")
	assert.Len(t, regexp.MustCompile(`pacing_rate \S+/(80Mbps|80000000bps)`).FindAllString(a.Run("ss", "-tin"), -1), 1)
}

func TestTrafficClassAndServiceLevel(t *testing.T) {
	testenv.Need(t, "nft")
	for _, transport := range []string{"RC", "UD"} {
		a, b := testenv.TwoHosts(t)
		for _, h := range []*testenv.Host{a, b} {
			count(h, "ip dscp af31 meta priority 0:5")
		}
		duo{server: "ib_send_lat -F -n 300 --tclass 104 -S 5 -c " + transport, port: perftestPort}.run(t, a, b)
		assert.GreaterOrEqual(t, min(counted(t, a), counted(t, b)), 299, transport)
	}
}

func TestControlsOfOneQP(t *testing.T) {
	testenv.Need(t, "ss")
	a, b := pair.New(t, pair.Config{})
	a.Do(verbs.SendWR{Opcode: verbs.OpWrite})
	require.NoError(t, a.QP.SetCongestionControl("reno"))
	require.NoError(t, a.QP.SetRate(24e6))
	require.NoError(t, a.QP.SetTrafficClass(0x28))
	assert.ErrorIs(t, a.QP.SetCongestionControl("warp"), provider.ErrInvalid)
	a.Do(verbs.SendWR{Opcode: verbs.OpWrite})
	port := func(e *pair.End) string { return strconv.Itoa(int(e.Config.Ports.First) + int(e.QP.Num()>>14)) }
	// The QP has left shared memory, and either end may have dialled again.
	sockets := testenv.Loopback(t).Run("ss", "-tin", "--tos", "dport", port(b), "or", "sport", port(a))
	assert.Regexp(t, `(?s)tos:0x28.* reno .*pacing_rate \S+/(24Mbps|24000000bps)`, sockets)
}

func TestMultipath(t *testing.T) {
	testenv.Need(t, "nft", "ss")
	hosts := testenv.NewNetwork(t, 2, testenv.Options{Links: 2}).Hosts
	j := &job{t: t, a: hosts[0], b: hosts[1]}
	for _, h := range hosts {
		if h.Start(h.Command("ip", "mptcp", "limits", "set", "subflows", "2", "add_addr_accepted", "2")).Wait() != 0 {
			testenv.Skip(t, "this kernel has no Multipath TCP")
		}
		h.Run("ip", "mptcp", "endpoint", "add", h.Addrs[1].String(), "dev", "eth1", "signal")
		for _, link := range []string{"eth0", "eth1"} { // so that neither is enough
			h.Run("tc", "qdisc", "add", "dev", link, "root", "tbf", "rate", "200mbit", "burst", "64kb", "latency", "10ms")
		}
	}
	j.start(1<<20, "TCPVERBS_MULTIPATH=on")
	sent := func(link string) int {
		return number(t, `(\d+)`, j.a.Run("cat", "/sys/class/net/"+link+"/statistics/tx_bytes"))
	}
	testenv.Eventually(t, "traffic on both links", func() bool { return sent("eth0") > 4<<20 && sent("eth1") > 4<<20 })
	for _, h := range hosts {
		drop(h, "iifname eth0")
	}
	j.progress()
	j.progress()
	drop(j.a, "")
	drop(j.b, "")
	assert.Zero(t, j.finish().Reconnects)
}

func TestMultipathWhereItIsOff(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	a.Sysctl("net.mptcp.enabled", "0")
	server, _ := duo{server: "ibv_rc_pingpong -c", port: perftestPort, env: []string{"TCPVERBS_MULTIPATH=1"}}.run(t, a, b)
	assert.Contains(t, server, "Multipath TCP is not available (net.mptcp.enabled is 0); using plain TCP")
}

func TestZeroCopy(t *testing.T) {
	testenv.Engines(t, func(t *testing.T, io string) {
		for memlock, used := range map[string]bool{"8388608": true, "0": false} {
			a, b := testenv.TwoHosts(t)
			if memlock == "0" && io == "uring" { // a ring counts against the limit too
				io = "auto"
			}
			server, client := startPerf(t, a, b, []string{"prlimit", "--memlock=" + memlock}, "--log info --io "+io, "send_bw -s 1M -t 8 -n 50 --verify")
			out := client.Finish()
			server.Finish()
			assert.Contains(t, out, "Every byte over verbs was checked")
			assert.Equal(t, used, testenv.Total(out).ZerocopySends > 0, out)
		}
	})
}

// stalledWriter prints each step of a zero-copy write whose packets cannot get through.
var stalledWriter = testenv.NewRole("stalled writer", func(args []string) error {
	ctx := context.Background()
	dev := must(provider.Open())
	defer dev.Close()
	pd := must(dev.AllocPD())
	mr := must(pd.RegMRIOVA(make([]byte, 1<<20), 0, verbs.AccessRemote))
	if len(args) == 0 {
		conn := must(must(pd.Listen(ctx, ":7")).Accept(ctx, provider.ConnAttr{PrivateData: binary.BigEndian.AppendUint32(nil, mr.RKey())}))
		<-conn.Done()
		_ = mr.Close()
		fmt.Println("reused bytes:", bytes.Count(mr.Bytes(), []byte{2}))
		return nil
	}
	conn := must(pd.Dial(ctx, args[0]+":7", provider.ConnAttr{}))
	defer conn.Close()
	write := verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled, RKey: binary.BigEndian.Uint32(conn.PeerData())}
	must(0, conn.PostSend(write))
	must(conn.SendCQ().Next(ctx))
	write.SGList = []verbs.SGE{mr.SGE(0, 1<<20)}
	must(0, conn.PostSend(write))
	must(0, must(pd.RegMR(make([]byte, 8), 0)).Close())
	fmt.Println("after closing another region:", conn.Stats().ZeroCopySends, conn.Stats().Connections)
	must(0, mr.Close())
	copy(mr.Bytes(), bytes.Repeat([]byte{2}, 1<<20))
	fmt.Println("closed")
	fmt.Println("the write ended with", second(conn.SendCQ().Next(ctx)))
	return nil
})

func TestDeregistrationTakesMemoryBackFromTheKernel(t *testing.T) {
	testenv.Need(t, "nft")
	a, b := testenv.TwoHosts(t)
	// Dropped before they leave, so that the kernel has had no cause to copy them.
	b.RunInput("table inet t { chain out { type filter hook output priority 0; meta length > 1000 drop; }; }\n", "nft", "-f", "-")
	server := a.Start(a.Role(nil, stalledWriter))
	server.WaitOutput("rdma_cm: listening")
	client := b.Start(b.Role(nil, stalledWriter, a.Addr.String()))
	assert.Contains(t, client.WaitOutput("closed"), "after closing another region: 1 1\n")
	drop(b, "")
	assert.Contains(t, client.Finish(), "the write ended with LOC_PROT_ERR")
	assert.Contains(t, server.Finish(), "reused bytes: 0\n")
}
