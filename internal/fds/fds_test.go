package fds

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func recorded(fd int) bool { return table.entries[fd].Load() == hidden }

func socketPair(t *testing.T) (a, b int) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	return pair[0], pair[1]
}

func limitDescriptors(t *testing.T, n uint64) {
	t.Helper()
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	if n > old.Max {
		testenv.Skip(t, "the hard descriptor limit is below %d", n)
	}
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: n, Max: old.Max}))
	t.Cleanup(func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) })
}

func TestAdopt(t *testing.T) {
	for name, limit := range map[string]uint64{"room above": 2048, "no room above": 1024} {
		t.Run(name, func(t *testing.T) {
			limitDescriptors(t, limit)
			low, other := socketPair(t)
			defer unix.Close(other)

			fd := Adopt(low)
			assert.Equal(t, limit > selectable, fd >= selectable)
			assert.GreaterOrEqual(t, fd, selectable/2)
			assert.True(t, recorded(fd))
			flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
			require.NoError(t, err)
			assert.Equal(t, unix.FD_CLOEXEC, flags)

			require.NoError(t, Close(fd))
			assert.False(t, recorded(fd))
			n, err := unix.Read(other, make([]byte, 1))
			require.NoError(t, err, "a copy is still open")
			assert.Zero(t, n)
		})
	}
}

func TestSocketWaitsAndDetaches(t *testing.T) {
	a, b := socketPair(t)
	first := Adopt(a)
	left, right := NewSocket(first), NewSocket(Adopt(b))
	defer right.Close()

	require.NoError(t, left.SetReadDeadline(time.Now().Add(time.Millisecond)))
	_, err := left.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	const size = 4 << 20 // far more than the socket holds
	go func() {
		_, err := left.Write(make([]byte, size))
		assert.NoError(t, err)
	}()
	_, err = io.CopyN(io.Discard, right, size)
	require.NoError(t, err)

	fd, err := left.Detach()
	require.NoError(t, err)
	assert.True(t, recorded(fd))
	assert.False(t, recorded(first))
	_, err = left.Write([]byte("x"))
	require.ErrorIs(t, err, net.ErrClosed)

	_, err = unix.Write(fd, []byte("still open"))
	require.NoError(t, err)
	require.NoError(t, Close(fd))
	rest, err := io.ReadAll(right)
	require.NoError(t, err)
	assert.Equal(t, "still open", string(rest))
}

func TestCloseWakesAReader(t *testing.T) {
	a, b := socketPair(t)
	defer unix.Close(b)
	s := NewSocket(Adopt(a))
	time.AfterFunc(10*time.Millisecond, func() { _ = s.Close() })
	_, err := s.Read(make([]byte, 1))
	require.ErrorIs(t, err, net.ErrClosed)
}
