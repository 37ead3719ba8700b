package interop

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

const perftestPort = 18515 // the pingpongs' too

func TestDevinfo(t *testing.T) {
	testenv.Need(t, "ibv_devinfo")
	a, _ := testenv.TwoHosts(t)
	out := a.Start(a.Command(testenv.Unprivileged(testenv.Built(t, "bin/tcpverbs"), "run", "--", "ibv_devinfo", "-v")...)).Finish()
	for _, want := range []string{"tcpverbs0", "PORT_ACTIVE", "Ethernet", "::ffff:" + a.Addr.String(), "RoCE v2"} {
		assert.Contains(t, out, want)
	}
	assert.NotContains(t, out, "tcpverbs:")
}

func TestReliablePrograms(t *testing.T) {
	lines := []string{"ibv_rc_pingpong", "ibv_rc_pingpong -c -s 100000 -n 50", "ibv_rc_pingpong -e"}
	for _, verb := range []string{"send", "write", "read", "atomic"} {
		lines = append(lines, "ib_"+verb+"_lat -F -n 200", "ib_"+verb+"_bw -F -n 200")
	}
	testenv.Engines(t, func(t *testing.T, io string) {
		for _, line := range lines {
			onLinks(t, line, func(t *testing.T, a, b *testenv.Host) string {
				server, client := duo{server: line, port: perftestPort, env: []string{"TCPVERBS_IO=" + io}, moved: 400}.run(t, a, b)
				assert.Equal(t, io, testenv.Total(client).IO)
				assert.NotContains(t, server, "invalid data")
				return server + client
			})
		}
	})
}

func TestOtherTransportsAndVerbs(t *testing.T) {
	for _, line := range []string{
		"ibv_uc_pingpong -c", "ibv_ud_pingpong -c", "ibv_ud_pingpong -e", "ibv_srq_pingpong -c", "ibv_rc_pingpong -N", "ibv_rc_pingpong -t",
		"ibv_rc_pingpong -o -P -c", "ibv_rc_pingpong -O -c",
		"ib_send_lat -F -c UC", "ib_send_bw -F -c UC -s 64 -n 50000", "ib_write_bw -F -c UC -n 200",
		"ib_send_lat -F -c UD", "ib_send_bw -F -c UD -s 64 -n 50000",
		"ib_send_bw -F --use-srq -q 4 -n 200", "ib_send_bw -F -b -n 200", "ib_send_lat -F -e", "ib_write_bw -F -l 16 -s 8 -n 1600",
		"ib_send_lat -F -R", "ib_write_bw -F -R -q 4 -n 100", "ib_read_lat -F -R",
	} {
		onLinks(t, line, func(t *testing.T, a, b *testenv.Host) string {
			d := duo{server: line, port: perftestPort, moved: 1000}
			if strings.Contains(line, " -R") {
				d.port = overCM
			}
			server, _ := d.run(t, a, b)
			assert.NotContains(t, server, "invalid data")
			assert.NotContains(t, server, "Did not get Message")
			return server
		})
	}
}

func TestConnectionManagerPrograms(t *testing.T) {
	for _, d := range []duo{
		{server: "rping -s -V -C 100 -S 5000", client: "rping -c -V -C 100 -S 5000 -a PEER", moved: 1e6},
		{server: "rping -s -V -C 10 -q", client: "rping -c -V -C 10 -q -a PEER"},
		{server: "ucmatose -c 8 -C 20 -S 1000", client: "ucmatose -c 8 -C 20 -S 1000 -s PEER", moved: 320_000},
		{server: "ucmatose -m -t 32 -a 16", client: "ucmatose -m -t 32 -a 16 -s PEER"},
		{server: "udaddy -c 3", client: "udaddy -c 3 -s PEER", moved: 6000},
		{server: "rdma_server", client: "rdma_client -s PEER", moved: 32},
		{server: "rstream -T v -S 65536 -C 20 -I 2", client: "rstream -T v -S 65536 -C 20 -I 2 -s PEER", moved: 5e6},
		{server: "rstream -T v -T b -S 100 -C 50 -I 5", client: "rstream -T v -T b -S 100 -C 50 -I 5 -s PEER", moved: 50_000},
	} {
		onLinks(t, d.server, func(t *testing.T, a, b *testenv.Host) string {
			server, client := d.run(t, a, b)
			assert.NotContains(t, server+client, "mismatch")
			assert.NotContains(t, server+client, "verification failed")
			return server + client
		})
	}
}

// mckeysBug is that its sender destroys the address handle and the QP, and never waits for a completion.
const mckeysBug = "TCPVERBS_IGNORE=destroy-order"

func TestMulticast(t *testing.T) {
	testenv.Need(t, "mckey")
	hosts := testenv.NewNetwork(t, 3, testenv.Options{}).Hosts
	var members []*testenv.Process
	for _, h := range hosts {
		args := words("stdbuf -oL mckey -m 239.1.2.3 -b PEER -C 20", h)
		if h == hosts[2] {
			args = append(args, "-s") // it waits three seconds for the others
		}
		members = append(members, h.Start(h.Verbs([]string{mckeysBug}, args...)))
	}
	for _, p := range members[:2] {
		assert.EqualValues(t, 20, testenv.Total(p.Finish()).ReceivedMessages)
	}
	members[2].Finish()
}

func TestAddressFamilies(t *testing.T) {
	t.Run("IPv6 only", func(t *testing.T) {
		hosts := testenv.NewNetwork(t, 2, testenv.Options{IPv6: true}).Hosts
		duo{server: "rping -s -V -C 10 -a ::", client: "rping -c -V -C 10 -a PEER"}.run(t, hosts[0], hosts[1])
		duo{server: "udaddy -b PEER", client: "udaddy -s PEER"}.run(t, hosts[0], hosts[1])
	})
	for _, addr := range []string{"127.0.0.1", "::1"} {
		t.Run(addr, func(t *testing.T) {
			a := testenv.NewNetwork(t, 1, testenv.Options{IPv6: addr == "::1"}).Hosts[0]
			duo{server: "rping -s -V -C 10 -a " + addr, client: "rping -c -V -C 10 -a " + addr, env: []string{"TCPVERBS_ADDR=" + addr}}.run(t, a, a)
		})
	}
	t.Run("127.0.0.1 from a device elsewhere", func(t *testing.T) {
		a, _ := testenv.TwoHosts(t)
		duo{server: "rping -s -V -C 10", client: "rping -c -V -C 10 -a 127.0.0.1"}.run(t, a, a)
	})
}

func TestDiscovery(t *testing.T) {
	a, _ := testenv.TwoHosts(t)
	const script = `set -e
		cd /sys/class/infiniband; ls
		ls /sys/class/infiniband/tcpverbs0/device/net/ /dev/infiniband
		cat /sys/class/infiniband/*/ports/1/state
		test -c /dev/infiniband/uverbs0 && test -w /dev/infiniband/rdma_cm
		test ! -e /sys/class/infiniband/mlx5_0`
	out := a.Start(a.Verbs(nil, "bash", "-c", script)).Finish()
	for _, want := range []string{"tcpverbs0\n", a.Iface + "\n", "uverbs0\n", "4: ACTIVE\n"} {
		assert.Contains(t, out, want)
	}
}
