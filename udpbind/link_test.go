package udpbind

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// open returns two links of a socket that has the address.
func open(t *testing.T, addr netip.Addr) (a, b *Link) {
	testenv.NeedNamespaces(t)
	seat, err := port.Take()
	require.NoError(t, err)
	t.Cleanup(seat.Close)
	s, err := Open(Config{FD: seat.FD(), Owns: func(to netip.Addr) bool { return to == addr }, Log: diag.New(diag.Error)})
	require.NoError(t, err)
	t.Cleanup(s.Close)
	links := make([]*Link, 2)
	for i := range links {
		links[i], err = s.NewLink(seat.FirstQPN() + uint32(i))
		require.NoError(t, err)
		t.Cleanup(links[i].Abort)
	}
	return links[0], links[1]
}

// record returns one with a packet for each QP number, whose PSNs count from 0.
func record(to netip.Addr, class uint8, size int, qpns ...uint32) []byte {
	b := (&ibpacket.Head{From: to.As16(), To: to.As16(), TrafficClass: class}).Append(nil, ibpacket.SendOnly.Size(size))
	for i, qpn := range qpns {
		b = (&ibpacket.Header{Opcode: ibpacket.SendOnly, DestQPN: qpn, PSN: ibpacket.PSN(i)}).Append(b, size)
		b = ibpacket.End(append(b, make([]byte, size)...), size)
	}
	ibpacket.Record(b).SetLength()
	return b
}

// gather reads until n packets have come, and returns their PSNs and the traffic class of the last.
func gather(t *testing.T, l *Link, n int) (psns []ibpacket.PSN, class uint8) {
	buffer := make([]byte, ibpacket.MaxRecord)
	testenv.Eventually(t, "packets", func() bool {
		size, _ := l.Receive(buffer)
		for p := buffer[:size]; len(p) > 0; p = p[len(ibpacket.First(p)):] {
			r := ibpacket.First(p)
			for packet, rest := []byte(nil), r.Packets(); len(rest) > 0; {
				var h ibpacket.Header
				packet, rest = ibpacket.Cut(rest, r.Segment())
				_, err := h.Parse(packet)
				require.NoError(t, err)
				psns, class = append(psns, h.PSN), r.TrafficClass()
			}
		}
		return len(psns) >= n
	})
	return psns, class
}

func TestADatagramIsSortedAmongItsLinks(t *testing.T) {
	for _, addr := range []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()} {
		a, b := open(t, addr)
		for i, singly := range []bool{false, true} {
			a.Ignore() // so that it reads for itself
			p := record(addr, 0x63, 100, a.qpn, a.qpn, b.qpn, a.qpn+9, a.qpn)
			n, errno := a.Send(p)
			require.Equal(t, []int{len(p), 0}, []int{n, int(errno)}, "singly: %v", singly)
			psns, class := gather(t, a, 3)
			assert.Equal(t, []ibpacket.PSN{0, 1, 4}, psns)
			assert.EqualValues(t, 0x63, class)
			psns, _ = gather(t, b, 1)
			assert.Equal(t, []ibpacket.PSN{2}, psns)
			assert.EqualValues(t, i+1, a.socket.Bad())
			a.sender.singly.Store(true)
		}
	}
}

func TestASleeperIsWokenAndItsInboxIsBounded(t *testing.T) {
	addr := netip.MustParseAddr("127.0.0.1")
	a, b := open(t, addr)
	b.Ignore()
	require.False(t, b.Listen(true, false))
	a.Send(record(addr, 0, 8, b.qpn))
	testenv.Eventually(t, "the bell", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(b.FD()), Events: unix.POLLIN}}, 10)
		return n == 1
	})
	assert.True(t, b.Listen(true, false))

	flood := record(addr, 0, 4096, b.qpn, b.qpn, b.qpn, b.qpn, b.qpn, b.qpn, b.qpn, b.qpn)
	testenv.Eventually(t, "a full inbox", func() bool {
		for range 20 {
			a.Send(flood)
		}
		return b.Lost() > 0
	})
	assert.LessOrEqual(t, a.socket.queued.Load(), int64(maxInbox))
}

func TestAnotherAddressOfTheHostIsNotHeard(t *testing.T) {
	a, b := open(t, netip.MustParseAddr("127.0.0.1"))
	a.Send(record(netip.MustParseAddr("127.0.0.2"), 0, 8, b.qpn))
	testenv.Eventually(t, "the packet", func() bool { return a.socket.Bad() == 1 })
	assert.False(t, b.filled.Load())
}

func TestALinkThatTakesNothingStillReadsForTheOthers(t *testing.T) {
	addr := netip.MustParseAddr("127.0.0.1")
	a, b := open(t, addr)
	a.Ignore()
	a.Send(record(addr, 0, 8, b.qpn))
	testenv.Eventually(t, "the packet", func() bool {
		a.Pending()
		return b.filled.Load()
	})
}
