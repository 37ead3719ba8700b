package packetbind_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/packetbind"
)

func TestSocketIsReadableUntilAFrameIsWhollyRead(t *testing.T) {
	testenv.Loopback(t)
	lo, err := net.InterfaceByName("lo")
	require.NoError(t, err)
	l, err := packetbind.Open(lo.Index)
	require.NoError(t, err)
	defer l.Abort()
	require.NoError(t, l.Filter(ethernet.Cover{}.With(ethernet.Match{}), false))
	record := ethernet.EndRecord(append(ethernet.BeginRecord(nil), make([]byte, 5000)...), 0)
	n, _ := l.Send(record)
	require.Equal(t, len(record), n)
	testenv.Eventually(t, "the frame", l.Pending)
	for got := 0; ; got += n {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(l.FD()), Events: unix.POLLIN}}, 0)
		require.Equal(t, got < len(record), ready == 1, got)
		if n, _ = l.Receive(make([]byte, 1000)); n == 0 {
			return
		}
	}
}
