package interop

import (
	"net"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has tcpverbs at both ends of the RoCE wire.

var onRoCE = []string{"TCPVERBS_WIRE=roce"}

func runOnRoCE(t *testing.T, line string, a, b *testenv.Host) {
	t.Helper()
	d := duo{server: line, port: perftestPort, env: onRoCE, moved: 400}
	if strings.Contains(line, " -R") {
		d.port = overCM
	}
	server, client := d.run(t, a, b)
	assert.NotContains(t, server, "invalid data")
	assert.NotContains(t, server, "Did not get Message")
	for _, out := range []string{server, client} {
		assert.Contains(t, out, "tcp_links=0 shm_links=0")
	}
}

func TestStockProgramsOnRoCE(t *testing.T) {
	lines := []string{
		"ibv_rc_pingpong -c -s 100000 -n 50", "ibv_rc_pingpong -e", "ibv_uc_pingpong -c", "ibv_ud_pingpong -c -s 1024", "ibv_srq_pingpong -c -q 100 -r 200",
		"ib_send_lat -F -R -n 200", "ib_send_bw -F -b -n 200", "ib_write_bw -F -l 16 -s 8 -n 1600",
	}
	for _, verb := range []string{"send", "write", "read", "atomic"} {
		lines = append(lines, "ib_"+verb+"_lat -F -n 200", "ib_"+verb+"_bw -F -n 200")
	}
	for _, line := range lines {
		t.Run(line, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			runOnRoCE(t, line, a, b)
		})
	}
	t.Run("IPv6", func(t *testing.T) {
		hosts := testenv.NewNetwork(t, 2, testenv.Options{IPv6: true}).Hosts
		duo{server: "rping -s -V -C 10 -S 5000 -a ::", client: "rping -c -V -C 10 -S 5000 -a PEER", env: onRoCE}.run(t, hosts[0], hosts[1])
		duo{server: "udaddy -b PEER", client: "udaddy -s PEER", env: onRoCE}.run(t, hosts[0], hosts[1])
	})
	t.Run("one host", func(t *testing.T) {
		h := oneHost(t)
		runOnRoCE(t, "ibv_rc_pingpong -c -n 100", h, h)
	})
}

// awaitCounter waits until stat shows that a counter of some QP of a host is not zero.
func awaitCounter(t *testing.T, h *testenv.Host, name string) {
	t.Helper()
	testenv.Eventually(t, name, func() bool {
		return regexp.MustCompile(`"` + name + `": *[1-9]`).MatchString(command(t, h, "tcpverbs", "stat", "--json").Finish())
	})
}

func TestCheckedTrafficOnRoCE(t *testing.T) {
	j := newJob(t).start(100_000, onRoCE...)
	j.a.RunInput("table inet marks { chain in { type filter hook prerouting priority 0; udp dport 4791 ip ecn ect0 ip ecn set ce; }; }\n", "nft", "-f", "-")
	awaitCounter(t, j.b, "cnps_received")
	j.progress()
	for _, h := range []*testenv.Host{j.a, j.b} {
		drop(h, "udp dport 4791 numgen random mod 100 < 2")
	}
	awaitCounter(t, j.a, "resent")
	j.progress()
	drop(j.a, "udp dport 4791")
	awaitCounter(t, j.b, "timeouts")
	drop(j.a, "")
	j.progress()
	j.finish()
}

func TestRoCEHearsOnlyWhomItShould(t *testing.T) {
	hosts := testenv.NewNetwork(t, 3, testenv.Options{}).Hosts
	home, friend, stranger := hosts[0], hosts[1], hosts[2]
	var rc, ud *pair.End
	require.NoError(t, home.Do(func() error {
		rc = pair.Open(t, pair.OnRoCE(pair.Config{Options: []provider.Option{provider.WithAddr(home.Addr.String()), provider.WithAllow(friend.Addr.String())}}))
		return nil
	}))
	ud = rc.Sibling(provider.QPInitAttr{Type: verbs.UD})
	require.NoError(t, ud.QP.Ready(pair.QKey))
	require.NoError(t, rc.QP.Connect(verbs.Endpoint{GID: verbs.GIDOf(friend.Addr), QPN: 9}))
	send := func(from *testenv.Host, h ibpacket.Header, damage byte) {
		require.NoError(t, from.Do(func() error {
			conn, err := net.ListenUDP("udp4", nil)
			if err != nil {
				return err
			}
			defer conn.Close()
			var flow ibpacket.Flow
			packet := ibpacket.End(h.Append(nil, 0), 0)
			flow.Set(new(from.Addr.As16()), new(home.Addr.As16()), uint16(conn.LocalAddr().(*net.UDPAddr).Port))
			flow.Seal(packet, 0)
			packet[len(packet)-1] ^= damage
			_, err = conn.WriteToUDPAddrPort(packet, netip.AddrPortFrom(home.Addr, ibpacket.Port))
			return err
		}))
	}
	for end, op := range map[*pair.End]ibpacket.Opcode{rc: ibpacket.SendOnlyImm, ud: ibpacket.UD | ibpacket.SendOnlyImm} {
		end.PostRecv(0, 0, 100)
		h := ibpacket.Header{Opcode: op, DestQPN: end.QP.Num(), QKey: pair.QKey}
		send(stranger, h, 0)
		testenv.Eventually(t, "the stranger's packet", func() bool { return end.QP.Stats().RoCE.BadPackets == 1 })
		send(friend, h, 1)
		h.Imm = 7
		send(friend, h, 0)
		assert.EqualValues(t, 7, end.Received(verbs.Success).Imm)
	}
}

func TestRoCEExplainsItself(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	out := command(t, a, "tcpverbs", "doctor", "--wire=roce").Finish()
	assert.Contains(t, out, "UDP 4791 is free")
	assert.Contains(t, out, "active_mtu is 1024")

	keyed := command(t, a, "tcpverbs", "doctor", "--wire=roce", "--key-file="+keygen(t))
	assert.Equal(t, 1, keyed.Wait())
	assert.Contains(t, keyed.Output(), "RoCE has no encryption")

	var other *net.UDPConn
	require.NoError(t, a.Do(func() (err error) {
		other, err = net.ListenUDP("udp", &net.UDPAddr{Port: ibpacket.Port})
		return err
	}))
	taken := command(t, a, "tcpverbs", "doctor", "--wire=roce")
	assert.Equal(t, 1, taken.Wait())
	assert.Contains(t, taken.Output(), "namespace")
	require.NoError(t, other.Close())

	duo{server: "ibv_rc_pingpong", port: perftestPort}.serve(t, a)
	client := duo{server: "ibv_rc_pingpong", env: append(onRoCE, "TCPVERBS_TIMEOUT=1ms")}.dial(b, a)
	client.WaitOutput("--wire roce")
}
