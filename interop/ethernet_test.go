package interop

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestRawPacketQPsInC(t *testing.T) {
	testenv.Need(t, "tcpdump", "ethtool")
	a, b := testenv.TwoHosts(t)
	a.Run("ethtool", "-K", a.Iface, "tx", "off", "tso", "off") // so that the kernel does the offloads before the witness sees them
	witness := b.Start(b.Command("tcpdump", "-Z", "root", "-lenvv", "-c", "6", "-i", b.Iface, "vlan"))
	witness.WaitOutput("listening on")
	program := compile(t, "ethernet.c")
	p := a.Start(a.Verbs(nil, program))
	p.WaitOutput("done")
	out := witness.Finish()
	for text, times := range map[string]int{"vlan 5": 6, "(correct)": 6, "seq 1000:2000": 2, "seq 2000:2100": 2, "bad cksum": 0} {
		assert.Equal(t, times, strings.Count(out, text), "%s in %s", text, out)
	}
	assert.Regexp(t, `(?s)RAW_PACKET +RTS.* flow priority=0 vlan=0x5/0xfff ipv4 dst=10.1.1.0/255.255.255.0 ttl=64 tcp dst_port=80 tag=1234: 6 frames`,
		command(t, a, "tcpverbs", "stat", strconv.Itoa(p.Pid())).Finish())

	p = a.Start(a.Verbs(nil, testenv.Unprivileged(program)...))
	assert.Equal(t, 1, p.Wait())
	assert.Regexp(t, `needs CAP_NET_RAW; .*\n.*\(errno 1\)`, p.Output())
}

func TestPerftestOnRawEthernet(t *testing.T) {
	testenv.Need(t, "raw_ethernet_bw", "stdbuf")
	a, b := testenv.TwoHosts(t)
	start := func(h, peer *testenv.Host, line string) *testenv.Process {
		mac := func(h *testenv.Host) string { return h.Run("cat", "/sys/class/net/eth0/address") }
		return h.Start(h.Verbs(nil, strings.Fields(line+" -F -B "+mac(h)+" -E "+mac(peer))...))
	}
	for _, line := range []string{
		"raw_ethernet_bw -s 1000 -n 400", "raw_ethernet_lat -n 200",
		// With its defaults, Debian's build refuses its own rate limiter, and signals no send.
		"raw_ethernet_burst_lat -n 256 -Q 1 --burst_size=16 --rate_limit_type=PP --rate_limit=10 --rate_units=M",
	} {
		server := start(a, b, line+" --server")
		testenv.Eventually(t, "the server's receives", func() bool {
			out := command(t, a, "tcpverbs", "stat").Finish()
			return strings.Contains(out, " flow ") && regexp.MustCompile(` (200/200|256/256|400/400|512/512) `).MatchString(out)
		})
		requireMoved(t, start(b, a, line+" --client").Finish(), 200)
		requireMoved(t, server.Finish(), 200)
	}
	assert.Regexp(t, `fps.*\n1000 `, start(a, b, "raw_ethernet_fs_rate --server -J 10.1.1.1 -j 10.1.1.2 -K 1000 -k 2000").Finish())
}

func TestMemcachedExample(t *testing.T) {
	testenv.Need(t, "memcaslap")
	a, b := testenv.TwoHosts(t)
	a.Start(a.Command(buildGo(t, "../examples/memcached"))).WaitOutput("serving")
	out := b.Start(b.Command("memcaslap", "-s", a.Addr.String()+":11211", "--udp", "-T", "1", "-c", "1", "-x", "2000", "-X", "100", "-v", "1")).Finish()
	assert.Regexp(t, `(?s)cmd_get: 1[78]\d\d\n.*get_misses: 0\nverify_misses: 0\nverify_failed: 0\n`, out)
}
