package tcpbind

import (
	"io"
	"math"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func intOption(t *testing.T, fd, level, name int) int {
	t.Helper()
	value, err := unix.GetsockoptInt(fd, level, name)
	require.NoError(t, err)
	return value
}

func TestOptionsReachBothEnds(t *testing.T) {
	for addr, class := range map[netip.Addr][2]int{
		loopback4: {unix.IPPROTO_IP, unix.IP_TOS},
		loopback6: {unix.IPPROTO_IPV6, unix.IPV6_TCLASS},
	} {
		dialled, accepted := connectedPair(t, addr, Options{CC: "reno", Rate: 400e9})
		for _, s := range []*fds.Socket{dialled, accepted} {
			fd := rawFD(t, s)
			rate := func() uint64 {
				bytes, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE)
				require.NoError(t, err)
				return bytes
			}
			assert.Equal(t, uint64(50e9), rate())
			assert.Equal(t, 1, intOption(t, fd, unix.IPPROTO_TCP, unix.TCP_NODELAY))

			require.NoError(t, Tune(fd, Options{TrafficClass: 46<<2 | 3, Priority: 5}))
			assert.Equal(t, uint64(math.MaxUint64), rate())
			assert.Equal(t, 46<<2, intOption(t, fd, class[0], class[1]))
			assert.Equal(t, 5, intOption(t, fd, unix.SOL_SOCKET, unix.SO_PRIORITY))
			info, err := ReadInfo(fd)
			require.NoError(t, err)
			assert.Equal(t, "reno", info.CC)
		}
	}
}

func TestCheckCC(t *testing.T) {
	require.NoError(t, CheckCC("reno"))
	for _, name := range []string{"nosuch", "reno\x00x", "a-name-longer-than-the-kernel-takes"} {
		require.ErrorContains(t, CheckCC(name), "this kernel has: reno")
	}
}

func TestKeepalive(t *testing.T) {
	for _, multipath := range []bool{false, true} {
		dialled, _ := connectedPair(t, loopback4, Options{Multipath: multipath})
		fd := rawFD(t, dialled)
		require.NoError(t, SetKeepalive(fd, 1500*time.Millisecond))
		assert.Equal(t, 2, intOption(t, fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE))
		assert.Equal(t, 1, intOption(t, fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE))
		require.NoError(t, SetKeepalive(fd, math.MaxInt64))
		require.NoError(t, SetKeepalive(fd, 0))
		assert.Zero(t, intOption(t, fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE))
	}
}

func TestInfo(t *testing.T) {
	if err := CheckMultipath(); err != nil {
		testenv.Skip(t, "no Multipath TCP: %v", err)
	}
	for _, c := range []struct{ dialler, listener bool }{{false, false}, {true, false}, {false, true}, {true, true}} {
		for _, addr := range []netip.Addr{loopback4, loopback6} {
			l, at := listenAt(t, addr, Options{Multipath: c.listener})
			dialled, accepted := connect(t, l, at, Options{Multipath: c.dialler, TrafficClass: 8, Priority: 2, CC: "reno"})
			require.NoError(t, dialled.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
			for err := error(nil); err == nil; {
				_, err = dialled.Write(make([]byte, 1<<20))
			}
			start := time.Now()
			_, err := accepted.Write([]byte("x"))
			require.NoError(t, err)
			_, err = io.ReadFull(dialled, make([]byte, 1))
			require.NoError(t, err)

			info, err := ReadInfo(rawFD(t, dialled))
			require.NoError(t, err)
			assert.Equal(t, c.dialler && c.listener, info.Multipath, c)
			assert.Equal(t, "reno", info.CC, c)
			assert.Positive(t, info.RTT, c)
			assert.InDelta(t, 30, info.Window, 29, "segments, not bytes: %+v", c)
			assert.LessOrEqual(t, info.SinceHeard, time.Since(start)+20*time.Millisecond, c)
			if info.Multipath {
				require.ErrorIs(t, Tune(rawFD(t, dialled), Options{Rate: 1e6}), unix.EOPNOTSUPP)
			}
		}
	}
}

func TestMultipathFallsBack(t *testing.T) {
	h := testenv.NewNetwork(t, 1, testenv.Options{}).Hosts[0]
	h.Sysctl("net.mptcp.enabled", "0")
	require.ErrorContains(t, h.Do(CheckMultipath), "net.mptcp.enabled")
	require.NoError(t, h.Do(func() error {
		l, err := Listen(netip.AddrPortFrom(h.Addr, 0), Options{Multipath: true})
		if err != nil {
			return err
		}
		return l.Close()
	}))
}

// Linux 4.18 takes any rate, and keeps its low 32 bits. Here too a rate is taken and does not read back.
func TestAHighRateThatIsNotKeptBecomesNoLimit(t *testing.T) {
	dialled, _ := connectedPair(t, loopback4, Options{})
	fd := rawFD(t, dialled)
	runtime.LockOSThread() // for good, so that the filter ends with the test
	require.NoError(t, testenv.RefuseOnThread(0, unix.SYS_GETSOCKOPT, [2]uint32{1, unix.SOL_SOCKET}, [2]uint32{2, unix.SO_MAX_PACING_RATE}))
	for bits, want := range map[uint64]uint64{8 << 31: 1 << 31, 8<<32 + 8: math.MaxUint64} {
		require.NoError(t, Tune(fd, Options{Rate: bits}))
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		require.NoError(t, err)
		assert.Equal(t, want, info.Max_pacing_rate)
	}
}
