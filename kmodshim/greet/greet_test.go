package greet

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// logBuffer collects a Host's messages.
type logBuffer struct{ testenv.Buffer }

func (b *logBuffer) await(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, "the log to say "+text, func() bool { return strings.Contains(b.String(), text) })
}

func newHost(t *testing.T, addr string, key *secure.Key) (*host.Host, *logBuffer) {
	t.Helper()
	s := settings.Default()
	s.Addr = addr
	h, err := host.New(s)
	require.NoError(t, err)
	log := new(logBuffer)
	h.Key, h.Log = key, diag.NewTo(log, diag.Warn)
	return h, log
}

func newKey(t *testing.T) *secure.Key {
	t.Helper()
	k, err := secure.Generate()
	require.NoError(t, err)
	return k
}

// echo answers a greeting with itself, and then every byte.
func echo(c *Conn, g framing.Greeting) {
	defer c.Close()
	if c.WriteGreeting(g) == nil {
		_, _ = io.Copy(c, c)
	}
}

func serve(t *testing.T, h *host.Host, b *pendingSet, greetTime time.Duration) *Listener {
	t.Helper()
	l, err := listen(h, netip.AddrPortFrom(h.Addr, 0), echo, b, greetTime)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestGreetAndDetach(t *testing.T) {
	for name, key := range map[string]*secure.Key{"plain": nil, "keyed": newKey(t)} {
		t.Run(name, func(t *testing.T) {
			server, _ := newHost(t, "127.0.0.1", key)
			client, _ := newHost(t, "127.0.0.9", key)
			want := framing.Greeting{Kind: framing.KindRC, SrcQPN: 5, DstQPN: 6, Session: 7}
			accepted := make(chan *Conn, 1)
			l, err := Listen(server, netip.AddrPortFrom(server.Addr, 0), func(c *Conn, g framing.Greeting) {
				assert.Equal(t, want, g)
				accepted <- c
			})
			require.NoError(t, err)

			ctx, cancel := context.WithCancel(t.Context())
			c, err := Dial(ctx, client, l.Addr(), client.Options())
			require.NoError(t, err)
			defer c.Close()
			cancel()
			_, err = c.Write(append(want.Append(nil), "frame"...))
			require.NoError(t, err)
			s := <-accepted
			require.NoError(t, l.Close())
			assert.Equal(t, client.Addr, s.Peer().Addr())

			fd, stream, err := s.Detach()
			require.NoError(t, err)
			defer func() { _ = fds.Close(fd) }()
			require.Equal(t, key != nil, stream != nil)
			read := func(p []byte) (int, error) { return unix.Read(fd, p) }
			if stream != nil {
				read = stream.Open
			}
			buf := make([]byte, 64)
			n, err := read(buf)
			require.NoError(t, err)
			assert.Equal(t, "frame", string(buf[:n]))
		})
	}
}

func TestKeyMismatchIsNamedAtBothEnds(t *testing.T) {
	for _, c := range []struct {
		client, server         *secure.Key
		clientSays, serverSays string
	}{
		{newKey(t), newKey(t), "key differs", "key differs"},
		{nil, newKey(t), "is not set here", "the peer has no key"},
		{newKey(t), nil, "the peer has no key", "is not set here"},
	} {
		server, log := newHost(t, "127.0.0.1", c.server)
		client, _ := newHost(t, "127.0.0.1", c.client)
		l := serve(t, server, newPendingSet(8), time.Hour)
		err := probe(t.Context(), client, l.Addr())
		require.ErrorIs(t, err, ErrKey)
		require.ErrorContains(t, err, c.clientSays)
		log.await(t, c.serverSays)
		require.NoError(t, probe(t.Context(), server, l.Addr()))
	}
}

func TestDialFailures(t *testing.T) {
	h, _ := newHost(t, "127.0.0.1", nil)
	other, err := net.ListenTCP("tcp", &net.TCPAddr{IP: h.Addr.AsSlice()})
	require.NoError(t, err)
	at := other.Addr().(*net.TCPAddr).AddrPort()

	go func() {
		c, err := other.Accept()
		if assert.NoError(t, err) {
			_, _ = io.WriteString(c, "SSH-2.0-\x1b[2J\r\n")
			_, _ = io.Copy(io.Discard, c)
			_ = c.Close()
		}
	}()
	require.ErrorIs(t, probe(t.Context(), h, at), ErrForeign)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, probe(ctx, h, at), context.DeadlineExceeded, "nobody accepts")

	require.NoError(t, other.Close())
	err = probe(t.Context(), h, at)
	require.ErrorIs(t, err, unix.ECONNREFUSED)
	require.ErrorContains(t, err, h.Addr.String())

	testenv.NeedNamespaces(t)
	require.ErrorIs(t, probe(t.Context(), h, netip.MustParseAddrPort("10.77.0.2:24000")), unix.ENETUNREACH)
}

func probe(ctx context.Context, h *host.Host, to netip.AddrPort) error {
	_, err := Probe(ctx, h, to)
	return err
}
