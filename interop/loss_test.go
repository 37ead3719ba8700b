package interop

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// lossHosts returns two whose kernels have only the timeout to repair a last segment with, so that its counter tells.
func lossHosts(t *testing.T) (a, b *testenv.Host) {
	testenv.Need(t, "nft", "nstat")
	a, b = testenv.TwoHosts(t)
	a.Sysctl("net.ipv4.tcp_early_retrans", "0")
	b.Sysctl("net.ipv4.tcp_early_retrans", "0")
	return a, b
}

// dropEvery has a host drop every nth packet of ours that has at least so many bytes of data.
func dropEvery(h *testenv.Host, n, bytes int) {
	const headers = 52
	drop(h, fmt.Sprintf("tcp sport != %d tcp dport != %[1]d tcp flags & syn == 0 meta length >= %d numgen inc mod %d == %d counter",
		perftestPort, headers+bytes, n, n-1))
}

const countProbes = "table inet t { chain in { type filter hook prerouting priority 0; meta length 68 @th,256,8 0xc6 counter; }; }\n"

// matched reads the counter of a host's one rule.
func matched(h *testenv.Host) int {
	return must(strconv.Atoi(regexp.MustCompile(`packets (\d+)`).FindStringSubmatch(h.Run("nft", "list", "ruleset"))[1]))
}

func kernelCount(h *testenv.Host, name string) int {
	return must(strconv.Atoi(strings.Fields(h.Run("nstat", "-asz", name))[2]))
}

func requireRepairedByProbes(t *testing.T, loser, sender *testenv.Host) {
	t.Helper()
	lost, timeouts := matched(loser), kernelCount(sender, "TcpExtTCPTimeouts")
	t.Logf("%d losses, %d timeouts", lost, timeouts)
	require.GreaterOrEqual(t, lost, 10)
	require.LessOrEqual(t, timeouts, lost/4)
}

func TestProbesRepairALoss(t *testing.T) {
	key := []string{"TCPVERBS_KEY_FILE=" + keygen(t)}
	for name, c := range map[string]struct {
		program  string
		atClient bool
		env      []string
	}{
		"a send":                     {"ib_send_lat", false, nil},
		"a long send":                {"ib_send_lat -s 20000", false, nil},
		"a sleeper's send":           {"ib_send_lat -e", false, nil},
		"a read":                     {"ib_read_lat", false, nil},
		"a target's response":        {"ib_read_lat", true, nil},
		"a response to a sleeper":    {"ib_atomic_lat -e", true, nil},
		"a target's acknowledgement": {"ib_write_bw -s 8 -t 1 -Q 1", true, nil},
		"a send, with a key":         {"ib_send_lat", false, key},
		"a response, with a key":     {"ib_read_lat", true, key},
		"a response on XRC":          {"ib_read_lat -c XRC", true, nil},
	} {
		t.Run(name, func(t *testing.T) {
			server, client := lossHosts(t)
			loser, sender := server, client
			if c.atClient {
				loser, sender = client, server
			}
			dropEvery(loser, 20, 1)
			duo{server: c.program + " -F -n 400", port: perftestPort, env: c.env}.run(t, server, client)
			requireRepairedByProbes(t, loser, sender)
		})
	}
}

// connector accepts so many connections, or with an address makes and ends them, one at a time.
var connector = testenv.NewRole("connector", func(args []string) error {
	ctx, count := context.Background(), must(strconv.Atoi(args[0]))
	dev := must(provider.Open())
	defer dev.Close()
	pd := must(dev.AllocPD())
	if len(args) > 1 {
		for range count {
			<-must(pd.Dial(ctx, args[1]+":7", provider.ConnAttr{})).Done()
		}
		return nil
	}
	listener := must(pd.Listen(ctx, ":7"))
	for range count {
		must(0, must(listener.Accept(ctx, provider.ConnAttr{})).Close())
	}
	return nil
})

func connectMany(server, client *testenv.Host, count int) {
	p := server.Start(server.Role(nil, connector, strconv.Itoa(count)))
	p.WaitOutput("rdma_cm: listening")
	client.Start(client.Role(nil, connector, strconv.Itoa(count), server.Addr.String())).Finish()
	p.Finish()
}

func TestProbesRepairALostCMMessage(t *testing.T) {
	const greeting = 56 // shorter packets are preambles and probes
	for _, at := range []string{"listener", "dialler"} {
		t.Run(at, func(t *testing.T) {
			server, client := lossHosts(t)
			loser, sender := server, client
			if at == "dialler" {
				loser, sender = client, server
			}
			dropEvery(loser, 6, greeting)
			connectMany(server, client, 60)
			requireRepairedByProbes(t, loser, sender)
		})
	}
}

// crowd connects so many QPs, and writes once on each. After SIGUSR1 it does so again. Without an address it is their target.
var crowd = testenv.NewRole("crowd", func(args []string) error {
	ctx, count := context.Background(), must(strconv.Atoi(args[0]))
	again := make(chan os.Signal, 1)
	signal.Notify(again, syscall.SIGUSR1)
	pd := must(must(provider.Open()).AllocPD())
	if len(args) == 1 {
		for listener := must(pd.Listen(ctx, ":7")); ; {
			must(listener.Accept(ctx, provider.ConnAttr{}))
		}
	}
	conns := make([]*provider.Conn, count)
	write := verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled}
	for i := range conns {
		conns[i] = must(pd.Dial(ctx, args[1]+":7", provider.ConnAttr{}))
		must(0, conns[i].PostSend(write))
		must(conns[i].SendCQ().Next(ctx))
	}
	fmt.Println("connected")
	<-again
	for _, c := range conns {
		must(0, c.PostSend(write))
	}
	fmt.Println("posted")
	<-again
	return nil
})

func TestAStoppedPeerDrawsNoStormOfProbes(t *testing.T) {
	const qps = "200"
	server, client := lossHosts(t)
	target := server.Start(server.Role(nil, crowd, qps))
	target.WaitOutput("rdma_cm: listening")
	writer := client.Start(client.Role(nil, crowd, qps, server.Addr.String()))
	writer.WaitOutput("connected")
	target.Signal(syscall.SIGSTOP)
	server.RunInput(countProbes, "nft", "-f", "-")
	writer.Signal(syscall.SIGUSR1)
	writer.WaitOutput("posted")
	time.Sleep(300 * time.Millisecond) // by when each would have sent all its probes
	assert.Less(t, matched(server), must(strconv.Atoi(qps))/2)
}

func TestACleanPathGetsFewProbes(t *testing.T) {
	const reads, firstProbes = 5000, 32
	server, client := lossHosts(t)
	server.RunInput(countProbes, "nft", "-f", "-")
	duo{server: fmt.Sprint("ib_read_lat -F -n ", reads), port: perftestPort}.run(t, server, client)
	assert.Less(t, matched(server), firstProbes+reads/400)
}
