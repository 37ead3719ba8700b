package netif

import (
	"net/netip"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// withoutNetlink calls f on a thread of h's that may not make netlink sockets.
func withoutNetlink(t *testing.T, h *testenv.Host, f func()) {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the filter ends with the goroutine
		done <- h.Do(func() error {
			err := testenv.RefuseOnThread(unix.EAFNOSUPPORT, unix.SYS_SOCKET, [2]uint32{0, unix.AF_NETLINK})
			if err == nil {
				f()
			}
			return err
		})
	}()
	require.NoError(t, <-done)
}

func TestRoutesWithoutNetlink(t *testing.T) {
	h := testenv.NewNetwork(t, 1, testenv.Options{Links: 2}).Hosts[0]
	h.Run("ip", "addr", "add", "198.51.100.1/25", "dev", "eth1")
	withoutNetlink(t, h, func() {
		for to, from := range map[string]string{"10.77.1.9": "10.77.1.1", "10.77.0.1": "10.77.0.1", "198.51.100.9": "198.51.100.1"} {
			hop, err := RouteTo(netip.Addr{}, netip.MustParseAddr(to))
			assert.Equal(t, []any{nil, from, Present}, []any{err, hop.Source.String(), hop.Neighbour()})
		}
		_, err := RouteTo(netip.Addr{}, netip.MustParseAddr("10.1.1.1"))
		assert.ErrorIs(t, err, syscall.ENETUNREACH)
		networks, err := OnLink()
		assert.NoError(t, err)
		assert.Contains(t, networks, netip.MustParsePrefix("198.51.100.0/25"))
	})

	h = testenv.NewNetwork(t, 1, testenv.Options{IPv6: true, Links: 2}).Hosts[0]
	h.RunInput("addr flush eth1 scope link\naddr add fe80::7/64 dev eth1 nodad\n", "ip", "-batch", "-")
	var looked atomic.Bool
	withoutNetlink(t, h, func() {
		hop, err := RouteTo(netip.Addr{}, netip.MustParseAddr("fe80::9%eth1"))
		assert.Equal(t, []any{nil, "fe80::7"}, []any{err, hop.Source.String()})
		if stop, err := Watch(1, func() { looked.Store(true) }); assert.NoError(t, err) {
			t.Cleanup(stop)
		}
	})
	testenv.Eventually(t, "a look at the interface", looked.Load)
}

func TestSelect(t *testing.T) {
	// eth0 is 10.77.0.1 and eth1 is 10.77.1.1, or their IPv6 forms.
	for _, c := range []struct {
		name       string
		ipv6       bool
		setup      []string // arguments of ip
		ask        string
		addr, link string
		refusal    string
	}{
		{name: "first interface", addr: "10.77.0.1", link: "eth0"},
		{name: "first interface, IPv6", ipv6: true, addr: "fd77::1", link: "eth0"},
		{name: "default route", setup: []string{"route add default via 10.77.1.9"}, addr: "10.77.1.1", link: "eth1"},
		{name: "default route, IPv6", ipv6: true, setup: []string{"-6 route add default via fe80::9 dev eth1"}, addr: "fd77:0:0:1::1", link: "eth1"},
		{name: "lowest metric", setup: []string{"route add default via 10.77.0.9 metric 9", "route add default via 10.77.1.9 metric 2"}, addr: "10.77.1.1", link: "eth1"},
		{name: "the gateway's subnet", setup: []string{"addr add 10.9.0.1/24 dev eth1", "route add default via 10.9.0.9"}, addr: "10.9.0.1", link: "eth1"},
		{name: "stated source", setup: []string{"addr add 10.9.0.1/32 dev lo", "route add default via 10.77.1.9 src 10.9.0.1"}, addr: "10.9.0.1", link: "lo"},
		{name: "several next hops", setup: []string{"route add default nexthop via 10.77.1.8 nexthop via 10.77.1.9"}, addr: "10.77.1.1", link: "eth1"},
		{name: "a label", setup: []string{"addr add 10.9.0.1/24 dev eth1 label eth1:x"}, ask: "10.9.0.1", addr: "10.9.0.1", link: "eth1"},
		{name: "loopback last", setup: []string{"link set eth0 down", "link set eth1 down"}, addr: "127.0.0.1", link: "lo"},
		{name: "nothing up", setup: []string{"link set eth0 down", "link set eth1 down", "link set lo down"}, addr: "10.77.0.1", link: "eth0"},
		{name: "no address", setup: []string{"addr flush eth0", "addr flush eth1", "link set lo down"}, refusal: "no network interface is up"},
		{name: "by name", ask: "ETH1", addr: "10.77.1.1", link: "eth1"},
		{name: "mapped address", ask: "::ffff:10.77.1.1", addr: "10.77.1.1", link: "eth1"},
		{name: "any of 127/8", ask: "127.0.0.7", addr: "127.0.0.7", link: "lo"},
		{name: "IPv6 loopback", ipv6: true, ask: "[::1]", addr: "::1", link: "lo"},
		{name: "a neighbour's address", ask: "10.77.0.2", refusal: "10.77.0.1 (eth0)"},
		{name: "unknown name", ask: "eth7\n", refusal: `"eth7\n" is neither`},
		{name: "interface down", setup: []string{"link set eth1 down"}, ask: "eth1", addr: "10.77.1.1", link: "eth1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := testenv.NewNetwork(t, 1, testenv.Options{IPv6: c.ipv6, Links: 2, MTU: 4000}).Hosts[0]
			for _, line := range c.setup {
				h.Run(strings.Fields("ip " + line)...)
			}
			var (
				table, sandboxed *Table
				iface            Interface
			)
			err := h.Do(func() (err error) {
				if table, err = Read(); err == nil {
					iface, err = table.Select(c.ask)
				}
				return err
			})
			withoutNetlink(t, h, func() {
				var same Interface
				var failure error
				if sandboxed, failure = Read(); assert.NoError(t, failure) {
					same, failure = sandboxed.Select(c.ask)
					assert.Equal(t, []any{iface, err}, []any{same, failure})
					assert.ElementsMatch(t, table.Addrs(), sandboxed.Addrs())
				}
			})
			if c.refusal != "" {
				require.ErrorContains(t, err, c.refusal)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.addr, iface.Addr.String())
			assert.Equal(t, c.link, iface.Name)
			assert.True(t, table.Contains(iface.Addr))
			assert.False(t, table.Contains(h.Addr.Next()))
			if c.link != "lo" {
				assert.Equal(t, 4000, iface.MTU)
				assert.Equal(t, 10000, iface.SpeedMbps, "what veth reports")
				assert.NotZero(t, iface.MAC)
			}
		})
	}
}
