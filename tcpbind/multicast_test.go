package tcpbind

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func openGroup(t *testing.T, h *testenv.Host, group netip.AddrPort, join bool) (m *Multicast) {
	t.Helper()
	require.NoError(t, h.Do(func() error {
		table, err := netif.Read()
		if err != nil {
			return err
		}
		iface, err := table.Select(h.Addr.String())
		if err == nil {
			m, err = OpenMulticast(iface, group, join)
		}
		return err
	}))
	t.Cleanup(func() { _ = m.Close() })
	require.NoError(t, m.socket.SetDeadline(time.Now().Add(testenv.Patience)))
	return m
}

func TestMulticast(t *testing.T) {
	for _, name := range []string{"239.1.2.3:24000", "[ff0e::123]:24000", "[ff12::123]:24000"} {
		t.Run(name, func(t *testing.T) {
			group := netip.MustParseAddrPort(name)
			hosts := testenv.NewNetwork(t, 2, testenv.Options{IPv6: group.Addr().Is6()}).Hosts
			a, b := hosts[0], hosts[1]
			members := []*Multicast{openGroup(t, a, group, true), openGroup(t, b, group, true), openGroup(t, b, group, true)}
			otherGroup := openGroup(t, a, netip.AddrPortFrom(group.Addr().Next(), group.Port()), true)
			sender := openGroup(t, a, group, false)

			require.NoError(t, otherGroup.Send([]byte("other")))
			require.NoError(t, sender.Send(make([]byte, 5000)))
			require.NoError(t, sender.Send(make([]byte, 4096)))
			buf := make([]byte, 4096)
			for _, m := range members {
				n, from, err := m.Receive(buf)
				require.NoError(t, err)
				assert.Equal(t, 4096, n)
				assert.Equal(t, a.Addr, from.Addr())
			}
			require.NoError(t, members[0].Close())
			_, _, err := members[0].Receive(buf)
			require.ErrorIs(t, err, net.ErrClosed)
		})
	}
}
