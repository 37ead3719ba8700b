package tcpbind

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// overBuffers is more than a loopback connection holds.
const overBuffers = 32 << 20

func awaitLinger(t *testing.T, delivered <-chan struct{}) {
	t.Helper()
	select {
	case <-delivered:
	case <-time.After(testenv.Patience):
		require.FailNow(t, "Linger did not finish")
	}
}

func TestAbortResets(t *testing.T) {
	dialled, accepted := connectedPair(t, loopback4, Options{})
	Abort(detach(t, dialled))
	_, err := accepted.Read(make([]byte, 1))
	require.ErrorIs(t, err, unix.ECONNRESET)
}

func TestLingerDeliversDespiteUnreadInput(t *testing.T) {
	for _, multipath := range []bool{false, true} {
		dialled, accepted := connectedPair(t, loopback4, Options{Multipath: multipath})
		delivered := Linger(detach(t, dialled), make([]byte, overBuffers), time.Hour)
		require.NoError(t, accepted.SetDeadline(time.Now().Add(testenv.Patience)))
		_, err := accepted.Write(make([]byte, overBuffers))
		require.NoError(t, err, "multipath: %t", multipath)
		select {
		case <-delivered:
			require.FailNow(t, "delivered before the peer could have had it")
		default:
		}
		n, err := io.Copy(io.Discard, accepted)
		require.NoError(t, err)
		assert.EqualValues(t, overBuffers, n)
		awaitLinger(t, delivered)
	}
}

func TestLingerNeedsOnlyThePeersKernel(t *testing.T) {
	dialled, _ := connectedPair(t, loopback4, Options{})
	awaitLinger(t, Linger(detach(t, dialled), []byte("goodbye"), time.Hour))
}

func TestLingerEnds(t *testing.T) {
	t.Run("at the limit", func(t *testing.T) {
		dialled, _ := connectedPair(t, loopback4, Options{})
		awaitLinger(t, Linger(detach(t, dialled), make([]byte, overBuffers), 20*time.Millisecond))
	})
	t.Run("on a reset with bytes unacknowledged", func(t *testing.T) {
		dialled, accepted := connectedPair(t, loopback4, Options{})
		fd := detach(t, dialled)
		for err := error(nil); err == nil; {
			_, err = unix.Write(fd, make([]byte, 1<<20))
		}
		delivered := Linger(fd, nil, time.Hour)
		Abort(detach(t, accepted))
		awaitLinger(t, delivered)
	})
}
