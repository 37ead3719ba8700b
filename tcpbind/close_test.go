package tcpbind

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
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

// writeUnheeding writes all of p while the other end's write stays blocked, and
// returns how much it had to read meanwhile.
//
// Linux's MPTCP can overrun the window of an end that does not read. That end then
// drops the other's acknowledgements as beyond the window, and its own data moves
// only when a retransmission timer fires. Reading a little opens the window again.
func writeUnheeding(t *testing.T, s *fds.Socket, p []byte) (read int64) {
	t.Helper()
	const sip, stalled = 256 << 10, 500 * time.Millisecond
	require.NoError(t, s.SetReadDeadline(time.Now().Add(testenv.Patience)))
	for {
		require.NoError(t, s.SetWriteDeadline(time.Now().Add(stalled)))
		n, err := s.Write(p)
		if p = p[n:]; err == nil {
			return read
		}
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		if n < sip {
			read += sip
			require.Less(t, read, int64(overBuffers/2), "the other end reads nothing while it has more to write")
			_, err = io.CopyN(io.Discard, s, sip)
			require.NoError(t, err)
		}
	}
}

func TestLingerDeliversDespiteUnreadInput(t *testing.T) {
	for _, multipath := range []bool{false, true} {
		dialled, accepted := connectedPair(t, loopback4, Options{Multipath: multipath})
		delivered := Linger(detach(t, dialled), make([]byte, overBuffers), time.Hour)
		early := writeUnheeding(t, accepted, make([]byte, overBuffers))
		select {
		case <-delivered:
			require.FailNow(t, "delivered before the peer could have had it")
		default:
		}
		n, err := io.Copy(io.Discard, accepted)
		require.NoError(t, err)
		assert.EqualValues(t, overBuffers, early+n)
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
