package interop

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// distantHosts returns two hosts whose devices have public addresses, each behind a gateway for the other.
func distantHosts(t *testing.T) (a, b *testenv.Host) {
	a, b = testenv.TwoHosts(t)
	a.Addr, b.Addr = netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("198.51.100.1")
	for h, other := range map[*testenv.Host]*testenv.Host{a: b, b: a} {
		h.Run("ip", "addr", "add", h.Addr.String(), "dev", h.Iface)
		h.Run("ip", "route", "add", other.Addr.String(), "via", other.Addrs[0].String(), "src", h.Addr.String())
		h.Env = append(h.Env, "TCPVERBS_ADDR="+h.Addr.String())
	}
	return a, b
}

var onePing = duo{server: "rping -s -C 1", client: "rping -c -C 1 -a PEER"}

func TestListenerRefusesAStrangerUntilItIsOnLink(t *testing.T) {
	a, b := distantHosts(t)
	a.Run("ip", "route", "add", "128.0.0.0/1", "dev", a.Iface) // as a tunnel would
	server := onePing.serve(t, a)
	for range 2 {
		assert.NotZero(t, onePing.dial(b, a).Wait())
	}
	assert.Equal(t, 1, strings.Count(server.Output(), "refused 198.51.100.1"))
	assert.Contains(t, server.Output(), "TCPVERBS_ALLOW")

	a.Run("ip", "addr", "add", "198.51.100.2/24", "dev", a.Iface)
	time.Sleep(time.Second) // for which a listener trusts its list of networks
	onePing.dial(b, a).Finish()
	server.Finish()
}

func TestAKeyOrAListLetsAStrangerIn(t *testing.T) {
	a, b := distantHosts(t)
	for _, setting := range []string{"TCPVERBS_ALLOW=192.0.2.0/24,198.51.100.0/24", "TCPVERBS_KEY_FILE=" + keygen(t)} {
		d := onePing
		d.env = []string{setting}
		d.run(t, a, b)
	}
}

func TestAllowReplacesTheDefault(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	d := onePing
	d.env = []string{"TCPVERBS_ALLOW=192.0.2.0/24"}
	server := d.serve(t, a)
	assert.NotZero(t, d.dial(b, a).Wait())
	server.WaitOutput("not in TCPVERBS_ALLOW")
	d.dial(a, a).Finish()

	assert.Contains(t, command(t, a, "tcpverbs", "env", "--allow", "10.0.0.0/8", "--allow", "::1").Finish(), "TCPVERBS_ALLOW=10.0.0.0/8,::1/128\n")
}

func TestPeersConnectedByHandNeedNoSetting(t *testing.T) {
	a, b := distantHosts(t)
	for _, program := range []string{"ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"} {
		server, client := duo{server: program + " -g 0 -n 5 -e", port: perftestPort}.run(t, a, b)
		assert.NotContains(t, server+client, "refused")
	}
}

func TestPerfRefusesAStranger(t *testing.T) {
	a, b := distantHosts(t)
	server, stranger := startPerf(t, a, b, nil, "", "send_lat -n 5")
	assert.Equal(t, 1, stranger.Wait())
	assert.Contains(t, stranger.Output(), "198.51.100.1 is not let in")
	server.WaitOutput("refused 198.51.100.1")
	command(t, a, "tcpverbs-perf", "send_lat", "-n", "5", a.Addr.String()).Finish()
	server.Finish()

	_, friend := startPerf(t, a, b, nil, "--allow 198.51.100.1", "send_lat -n 5")
	friend.Finish()
}
