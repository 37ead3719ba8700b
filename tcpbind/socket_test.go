package tcpbind

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var loopback4, loopback6 = netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()

func rawFD(t *testing.T, s *fds.Socket) (fd int) {
	t.Helper()
	require.NoError(t, s.Control(func(n int) error { fd = n; return nil }))
	return fd
}

func listenAt(t *testing.T, addr netip.Addr, o Options) (*fds.Socket, netip.AddrPort) {
	t.Helper()
	l, err := Listen(netip.AddrPortFrom(addr, 0), o)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l, LocalAddr(rawFD(t, l))
}

func connect(t *testing.T, l *fds.Socket, to netip.AddrPort, o Options) (dialled, accepted *fds.Socket) {
	t.Helper()
	dialled, err := Dial(t.Context(), to.Addr(), to, o)
	require.NoError(t, err)
	accepted, peer, err := Accept(l)
	require.NoError(t, err)
	require.Equal(t, LocalAddr(rawFD(t, dialled)), peer)
	t.Cleanup(func() { _, _ = dialled.Close(), accepted.Close() })
	return dialled, accepted
}

func connectedPair(t *testing.T, addr netip.Addr, o Options) (dialled, accepted *fds.Socket) {
	t.Helper()
	l, at := listenAt(t, addr, o)
	return connect(t, l, at, o)
}

func detach(t *testing.T, s *fds.Socket) int {
	t.Helper()
	fd, err := s.Detach()
	require.NoError(t, err)
	return fd
}

func TestPortIsExclusiveYetFreeAtOnce(t *testing.T) {
	l, at := listenAt(t, loopback4, Options{})
	dialled, accepted := connect(t, l, at, Options{})
	_, err := Listen(at, Options{})
	require.ErrorIs(t, err, unix.EADDRINUSE)

	require.NoError(t, accepted.Close()) // first, so that this end is in TIME_WAIT
	_, err = dialled.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	require.NoError(t, dialled.Close())
	require.NoError(t, l.Close())
	l, err = Listen(at, Options{})
	require.NoError(t, err)
	require.NoError(t, l.Close())
}

func TestRacingListenersGetOneWinner(t *testing.T) {
	at := netip.AddrPortFrom(loopback4, testenv.Ports(t).First)
	for range 200 {
		winners := make(chan *fds.Socket, 4)
		var wg sync.WaitGroup
		for range cap(winners) {
			wg.Go(func() {
				if l, err := Listen(at, Options{}); err == nil {
					winners <- l
				} else {
					assert.ErrorIs(t, err, unix.EADDRINUSE)
				}
			})
		}
		wg.Wait()
		require.Len(t, winners, 1)
		require.NoError(t, (<-winners).Close())
	}
}

func TestIPv6WildcardTakesIPv4(t *testing.T) {
	testenv.NeedNamespaces(t)
	l, at := listenAt(t, netip.IPv6Unspecified(), Options{})
	connect(t, l, netip.AddrPortFrom(loopback4, at.Port()), Options{})
	connect(t, l, netip.AddrPortFrom(loopback6, at.Port()), Options{})
}

func TestDialFailures(t *testing.T) {
	_, err := Dial(t.Context(), loopback4, netip.AddrPortFrom(loopback4, testenv.Ports(t).First), Options{})
	require.ErrorIs(t, err, unix.ECONNREFUSED)

	a, b := testenv.TwoHosts(t)
	b.RunInput("table inet f { chain in { type filter hook input priority 0; policy drop; }; }", "nft", "-f", "-")
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	err = a.Do(func() error {
		_, err := Dial(ctx, a.Addr, netip.AddrPortFrom(b.Addr, 24000), Options{})
		return err
	})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

// With two ports to dial from, only a port chosen by connect can serve several
// destinations, and a closed port in that range is sure to be dialled from itself.
func TestSourcePortIsChosenByConnect(t *testing.T) {
	h := testenv.NewNetwork(t, 1, testenv.Options{}).Hosts[0]
	h.Sysctl("net.ipv4.ip_local_port_range", "40000 40001")
	dial := func(port uint16) error {
		return h.Do(func() error {
			s, err := Dial(t.Context(), h.Addr, netip.AddrPortFrom(h.Addr, port), Options{})
			if err == nil {
				t.Cleanup(func() { _ = s.Close() })
			}
			return err
		})
	}
	require.ErrorIs(t, dial(40000), unix.ECONNREFUSED)
	for port := uint16(24000); port < 24008; port++ {
		require.NoError(t, h.Do(func() error {
			l, err := net.Listen("tcp", netip.AddrPortFrom(h.Addr, port).String())
			if err == nil {
				t.Cleanup(func() { _ = l.Close() })
			}
			return err
		}))
		require.NoError(t, dial(port))
	}
}

func TestSelfConnectEchoes(t *testing.T) {
	for _, addr := range []netip.Addr{loopback4, loopback6} {
		fd, err := SelfConnect(addr, Options{Multipath: true})
		require.NoError(t, err)
		s := fds.NewSocket(fd)
		const size = 8 << 20
		go func() { _, _ = s.Write(make([]byte, size)) }()
		_, err = io.CopyN(io.Discard, s, size)
		require.NoError(t, err)
		require.NoError(t, s.Close())
	}
}
