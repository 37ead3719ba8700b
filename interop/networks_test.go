package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func twoNetworks(t *testing.T) (a, b *testenv.Host) {
	hosts := testenv.NewNetwork(t, 2, testenv.Options{Links: 2}).Hosts
	return hosts[0], hosts[1]
}

func bytesSent(t *testing.T, h *testenv.Host, iface string) int {
	return number(t, `(\d+)`, h.Run("cat", "/sys/class/net/"+iface+"/statistics/tx_bytes"))
}

func TestDataFollowsTheNamedAddress(t *testing.T) {
	for _, addr := range []string{"", "all"} {
		t.Run("addr="+addr, func(t *testing.T) {
			a, b := twoNetworks(t)
			duo{
				server: "rping -s -V -C 20 -S 60000", client: "rping -c -V -C 20 -S 60000 -a " + a.Addrs[1].String(),
				env: []string{"TCPVERBS_ADDR=" + addr}, moved: 2e6,
			}.run(t, a, b)
			assert.Greater(t, bytesSent(t, b, "eth1"), 1000000)
			assert.Less(t, bytesSent(t, b, "eth0"), 1000)
		})
	}
}

func TestSeveralDevices(t *testing.T) {
	a, b := twoNetworks(t)
	a.Run("ip", "addr", "add", "10.99.0.1/24", "dev", "eth1")
	out := a.Start(a.Verbs([]string{"TCPVERBS_ADDR=eth1, eth0"}, "ibv_devinfo", "-v")).Finish()
	assert.Regexp(t, `(?s)tcpverbs0.*GID\[  0\]:\s+::ffff:10.77.1.1.*GID\[  1\]:\s+::ffff:10.99.0.1.*tcpverbs1.*::ffff:10.77.0.1`, out)
	for addr, want := range map[string]string{"eth0,eth7": "eth7", "eth0,10.77.0.1": "10.77.0.1", "eth0 10.1.2.3": "10.1.2.3"} {
		p := a.Start(a.Verbs([]string{"TCPVERBS_ADDR=" + addr}, "ibv_devinfo"))
		assert.NotZero(t, p.Wait())
		assert.Regexp(t, "TCPVERBS_ADDR: .*"+want, p.Output())
	}
	duo{
		server: "ucx_perftest", client: "ucx_perftest PEER -t tag_bw -s 4000000 -n 10 -w 2", port: ucxPort, moved: 4e7,
		env: []string{"TCPVERBS_ADDR=all", "UCX_TLS=rc_verbs,ud_verbs"},
	}.run(t, a, b)
	for _, rail := range []string{"eth0", "eth1"} {
		assert.Greater(t, bytesSent(t, b, rail), 10000000, rail)
	}
}

func TestAFaultDownsOneRail(t *testing.T) {
	run := func(t *testing.T, rule string) (b *testenv.Host, log string) {
		a, b := twoNetworks(t)
		d := duo{server: "ucx_perftest", client: "ucx_perftest PEER -t tag_bw -s 4000000 -n 10 -w 2", port: ucxPort}
		d.env = []string{"TCPVERBS_ADDR=all", "UCX_TLS=rc_verbs,ud_verbs", "TCPVERBS_FAULTS=" + rule}
		server := d.serve(t, a)
		return b, d.dial(b, a).Finish() + server.Finish()
	}
	t.Run("from the start", func(t *testing.T) {
		b, _ := run(t, "port_down:dev=tcpverbs1")
		assert.Greater(t, bytesSent(t, b, "eth0"), 40000000)
		assert.Less(t, bytesSent(t, b, "eth1"), 100000)
	})
	t.Run("for a while", func(t *testing.T) {
		b, log := run(t, "port_down:peer=10.77.1.2,after=3,for=300ms") // the receiver reads
		assert.Equal(t, 1, strings.Count(log, "injected port_down"), log)
		assert.Regexp(t, `to 10\.77\.1\.2 .*resumed`, log)
		assert.NotRegexp(t, `to 10\.77\.0\.\d .*resumed`, log)
		assert.Greater(t, bytesSent(t, b, "eth1"), 10000000)
	})
	t.Run("with no such device", func(t *testing.T) {
		a, _ := twoNetworks(t)
		p := a.Start(a.Verbs([]string{"TCPVERBS_ADDR=all", "TCPVERBS_FAULTS=port_down:dev=mlx5_0"}, "ibv_devinfo"))
		assert.NotZero(t, p.Wait())
		assert.Contains(t, p.Output(), "names no device; there are: tcpverbs0, tcpverbs1")
	})
}

func TestPortFollowsItsInterface(t *testing.T) {
	testenv.Need(t, "ibv_asyncwatch", "stdbuf")
	a, _ := testenv.TwoHosts(t)
	env := []string{"TCPVERBS_ADDR=eth0"}
	watch := a.Start(a.Verbs(env, "stdbuf", "-oL", "ibv_asyncwatch"))
	watch.WaitOutput("async event FD")
	a.Run("ip", "link", "set", "eth0", "down")
	watch.WaitOutput("IBV_EVENT_PORT_ERR (10), port 1")
	assert.Contains(t, a.Start(a.Verbs(env, "ibv_devinfo")).Finish(), "PORT_DOWN")
	a.Run("ip", "link", "set", "eth0", "up")
	watch.WaitOutput("IBV_EVENT_PORT_ACTIVE")
	a.Run("ip", "addr", "add", "10.99.0.1/24", "dev", "eth0")
	watch.WaitOutput("IBV_EVENT_GID_CHANGE")

	server := duo{server: "rping -s -a 10.99.0.1"}.serve(t, a)
	a.Run("ip", "addr", "del", "10.99.0.1/24", "dev", "eth0")
	server.WaitOutput("RDMA_CM_EVENT_ADDR_CHANGE")
}

func TestAbsentNeighbour(t *testing.T) {
	a, _ := testenv.TwoHosts(t)
	p := a.Start(a.Verbs(nil, "rping", "-c", "-a", "10.77.0.99"))
	assert.NotZero(t, p.Wait())
	assert.Contains(t, p.Output(), "RDMA_CM_EVENT_ADDR_ERROR")
}

func TestToolsShowTheDevice(t *testing.T) {
	testenv.Need(t, "ibstat", "lstopo-no-graphics")
	a, b := testenv.TwoHosts(t)
	show := func(args ...string) string { return a.Start(a.Verbs(nil, args...)).Finish() }
	assert.Regexp(t, `(?s)CA 'tcpverbs0'.*State: Active.*Link layer: Ethernet`, show("ibstat"))
	assert.Contains(t, show("lstopo-no-graphics"), `OpenFabrics "tcpverbs0"`)
	assert.NotRegexp(t, "(?i)unknown", show("ibv_devinfo", "-v"))
	const port = "/sys/class/infiniband/tcpverbs0/ports/1/"
	assert.Equal(t, "RoCE v2\neth0\ntcpverbs0\n", show("sh", "-c", "cd "+port+"gid_attrs && cat types/0 ndevs/0 && ls /sys/class/net/eth0/device/infiniband"))
	a.Start(a.Verbs(nil, compile(t, "paths.c", "-O2", "-D_FORTIFY_SOURCE=2"))).Finish()

	words := func() int { return number(t, `(\d+)`, show("cat", port+"counters/port_xmit_data")) }
	before := words()
	d := duo{server: "ibv_rc_pingpong -n 100000000", port: perftestPort}
	d.serve(t, a)
	d.dial(b, a)
	testenv.Eventually(t, "the counters of another process's traffic", func() bool { return words() > before+100000 })
}

// behindNAT returns a container at 172.17.0.2, its host at 10.77.1.2, and a machine at 10.77.1.3 with no route to the container.
func behindNAT(t *testing.T, published string) (inside, outside *testenv.Host) {
	testenv.Need(t, "nft")
	hosts := testenv.NewNetwork(t, 3, testenv.Options{Links: 2}).Hosts
	inside, router, outside := hosts[0], hosts[1], hosts[2]
	inside.RunInput("link del eth1\naddr flush eth0\naddr add 172.17.0.2/24 dev eth0\nroute add default via 172.17.0.1\n", "ip", "-batch", "-")
	router.Run("ip", "addr", "add", "172.17.0.1/24", "dev", "eth0")
	outside.Run("ip", "link", "del", "eth0")
	router.Sysctl("net.ipv4.ip_forward", "1")
	router.Run("nft", fmt.Sprintf(`table ip nat {
		chain out { type nat hook postrouting priority 100; oifname eth1 masquerade; }
		chain in { type nat hook prerouting priority -100; iifname eth1 tcp dport %s dnat to 172.17.0.2; }
	}`, published))
	inside.Addr, outside.Addr = router.Addrs[1], outside.Addrs[1]
	return inside, outside
}

func TestAddressTranslation(t *testing.T) {
	// The server of rping reads and writes, and that of ucmatose sends first.
	jobs := []duo{
		{server: "rping -s -V -C 50 -S 60000", client: "rping -c -V -C 50 -S 60000 -a PEER", moved: 6e6},
		{server: "ucmatose -c 4", client: "ucmatose -c 4 -s PEER", moved: 8000},
	}
	t.Run("a client behind it", func(t *testing.T) {
		inside, outside := behindNAT(t, "1")
		for _, d := range jobs {
			d.run(t, outside, inside)
		}
		command(t, outside, "tcpverbs", "doctor", "--listen")
		outside.WaitListening(24000)
		assert.Regexp(t, "translat.*"+inside.Addr.String()+"|"+inside.Addr.String()+".*translat", command(t, inside, "tcpverbs", "doctor", outside.Addr.String()).Finish())
	})
	t.Run("a server on published ports", func(t *testing.T) {
		inside, outside := behindNAT(t, "24000-26047")
		for _, d := range jobs {
			d.run(t, inside, outside)
		}
	})
	t.Run("too few published ports", func(t *testing.T) {
		inside, outside := behindNAT(t, "25024-26047")
		jobs[0].serve(t, inside)
		jobs[0].dial(outside, inside).WaitOutput("must publish all of TCPVERBS_PORTS")
	})
	t.Run("reset on the way", func(t *testing.T) {
		inside, outside := behindNAT(t, "1")
		d := duo{server: "rping -s -V -C 1000 -S 4000", client: "rping -c -V -C 1000 -S 4000 -a PEER"}
		server, client := d.serve(t, outside), d.dial(inside, outside)
		for !client.Exited() {
			reset(outside)
		}
		server.Finish()
		assert.NotZero(t, testenv.Total(client.Finish()).Reconnects)
	})
}

func TestXRC(t *testing.T) {
	for _, line := range []string{"ibv_xsrq_pingpong", "ib_write_bw -c XRC -n 100", "ib_send_bw -c XRC -n 100", "ib_read_lat -c XRC -n 100", "ib_atomic_bw -c XRC -n 100"} {
		onLinks(t, line, func(t *testing.T, a, b *testenv.Host) string {
			server, client := duo{server: line, port: perftestPort, moved: 200}.run(t, a, b)
			return server + client
		})
	}
}
