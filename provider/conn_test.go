package provider_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func meet(t *testing.T, l *provider.Listener, from *provider.PD, accept, dial provider.ConnAttr) (server, client *provider.Conn) {
	t.Helper()
	together(t, 2, func(i int) (err error) {
		if i == 0 {
			server, err = l.Accept(t.Context(), accept)
		} else {
			client, err = from.Dial(t.Context(), l.Addr().String(), dial)
		}
		return err
	})
	require.True(t, server != nil && client != nil)
	return server, client
}

func listening(t *testing.T, c pair.Config) (l *provider.Listener, a, b *pair.End) {
	a = pair.Open(t, c)
	return must(a.PD.Listen(t.Context(), "127.0.0.1:0")), a, pair.Open(t, a.Config)
}

func TestDialAndAccept(t *testing.T) {
	l, a, b := listening(t, pair.Config{})
	ask, reply := pair.Fill(make([]byte, 56), 1), pair.Fill(make([]byte, 196), 2)
	server, client := meet(t, l, b.PD, provider.ConnAttr{PrivateData: reply, Prepare: func(qp *provider.QP) error {
		return qp.PostRecv(make([]verbs.RecvWR, 65)...)
	}}, provider.ConnAttr{PrivateData: ask})
	assert.Equal(t, []any{ask, reply, client.LocalAddr()}, []any{server.PeerData(), client.PeerData(), server.RemoteAddr()})
	require.NoError(t, l.Close())

	pair.Fill(a.Buf, 3)
	require.NoError(t, client.PostSend(b.Request(verbs.OpRead, a, 1000), verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled}))
	must(client.SendCQ().Next(t.Context()))
	must(client.SendCQ().Next(t.Context()))
	requireSame(t, a.Buf[:1000], b.Buf[:1000])
	require.NoError(t, client.Close())
	<-server.Done()
	must(server.RecvCQ().Next(t.Context()))
	for range 64 {
		require.ErrorIs(t, second(server.RecvCQ().Next(t.Context())), verbs.WRFlushErr)
	}
	assert.NoError(t, server.Close())
	assert.ErrorIs(t, server.Close(), provider.ErrClosed)
}

// The acknowledgement is stuck behind a paced write, and the disconnect has a stream of its own.
func TestDisconnectDoesNotOvertakeAnAcknowledgement(t *testing.T) {
	const size = 2 << 20
	l, a, b := listening(t, pair.Config{Size: size})
	server, client := meet(t, l, b.PD, provider.ConnAttr{}, provider.ConnAttr{})
	require.NoError(t, client.PostSend(b.Request(verbs.OpWrite, a, 0)))
	must(client.SendCQ().Next(t.Context()))

	require.NoError(t, client.SetRate(160e6))
	require.NoError(t, client.PostRecv(verbs.RecvWR{}))
	require.NoError(t, client.PostSend(b.Request(verbs.OpWrite, a, size)))
	require.NoError(t, server.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled}))
	must(client.RecvCQ().Next(t.Context()))
	require.NoError(t, client.Close())
	assert.NoError(t, second(server.SendCQ().Next(t.Context())))
}

func TestDialsThatFail(t *testing.T) {
	l, a, b := listening(t, pair.Config{})
	dial := func(ctx context.Context, address string, data []byte) error {
		return second(b.PD.Dial(ctx, address, provider.ConnAttr{PrivateData: data}))
	}
	assert.ErrorIs(t, dial(t.Context(), "127.0.0.1", nil), provider.ErrInvalid)
	assert.ErrorIs(t, dial(t.Context(), l.Addr().String(), make([]byte, 57)), provider.ErrInvalid)
	assert.ErrorIs(t, second(a.PD.Listen(t.Context(), l.Addr().String())), syscall.EADDRINUSE)

	why := pair.Fill(make([]byte, 148), 1)
	go func() { _ = must(l.Next(t.Context())).Reject(why) }()
	rejected, _ := errors.AsType[*provider.RejectError](dial(t.Context(), l.Addr().String(), nil))
	assert.Equal(t, &provider.RejectError{Reason: 28, PrivateData: why}, rejected)

	// A dialler that gave up is passed over.
	assert.ErrorIs(t, dial(pair.Within(t, moment), l.Addr().String(), nil), context.DeadlineExceeded)
	meet(t, l, b.PD, provider.ConnAttr{}, provider.ConnAttr{})

	err := dial(t.Context(), "127.0.0.1:9", nil)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorContains(t, err, "dial 127.0.0.1:9: nobody listens there")
}

func TestPortsThatWantOneTCPPort(t *testing.T) {
	first := pair.Open(t, pair.Config{})
	from := pair.Open(t, first.Config)
	const cmPorts = 32 // the upper half of a test's range
	var listeners []*provider.Listener
	for i := range 4 {
		listeners = append(listeners, must(pair.Open(t, first.Config).PD.Listen(t.Context(), fmt.Sprint("127.0.0.1:", 5000+i*cmPorts))))
	}
	for _, l := range listeners {
		server, _ := meet(t, l, from.PD, provider.ConnAttr{}, provider.ConnAttr{})
		assert.Equal(t, l.Addr(), server.LocalAddr())
	}
}

func TestConnectionsLeaveNothingBehind(t *testing.T) {
	l, _, b := listening(t, pair.Config{})
	cycle := func(n int) {
		for range n {
			server, client := meet(t, l, b.PD, provider.ConnAttr{}, provider.ConnAttr{})
			require.NoError(t, client.PostSend(verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled}))
			must(client.SendCQ().Next(t.Context()))
			require.NoError(t, errors.Join(client.Close(), server.Close()))
		}
	}
	usage := func() (descriptors, goroutines int, heap uint64) {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return openDescriptors(), runtime.NumGoroutine(), m.HeapAlloc
	}
	cycle(20)
	descriptors, goroutines, heap := usage()
	cycle(1000)
	testenv.Eventually(t, "all to be freed", func() bool {
		d, g, h := usage()
		return d <= descriptors+2 && g <= goroutines && h < heap+512<<10 // a further ring, and its buffers, may have been needed
	})
}

func openDescriptors() int { return len(must(os.ReadDir("/proc/self/fd"))) }

func TestAConnectionTakesTwoDescriptorsAtEachEnd(t *testing.T) {
	const conns = 50
	l, a, b := listening(t, pair.Config{})
	shared := func(e *pair.End) provider.ConnAttr {
		return provider.ConnAttr{QP: provider.QPInitAttr{SendCQ: e.SendCQ, RecvCQ: e.RecvCQ}}
	}
	accept, dial := shared(a), shared(b)
	connect := func() {
		_, client := meet(t, l, b.PD, accept, dial)
		require.NoError(t, client.PostSend(verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled}))
		must(client.SendCQ().Next(t.Context()))
	}
	connect()
	before := openDescriptors()
	for range conns {
		connect()
	}
	assert.LessOrEqual(t, openDescriptors()-before, 2*2*conns+4) // and perhaps further rings
}

func TestADiallersPortIsTakenUntilItCloses(t *testing.T) {
	l, a, b := listening(t, pair.Config{})
	var clients []*provider.Conn
	for range 3 {
		_, client := meet(t, l, b.PD, provider.ConnAttr{}, provider.ConnAttr{})
		clients = append(clients, client)
	}
	for _, i := range []int{1, 0, 2} {
		at := clients[i].LocalAddr()
		for _, pd := range []*provider.PD{a.PD, b.PD} {
			assert.ErrorIs(t, second(pd.Listen(t.Context(), at.String())), syscall.EADDRINUSE)
			assert.ErrorIs(t, second(pd.Listen(t.Context(), fmt.Sprint(":", at.Port()))), syscall.EADDRINUSE)
		}
		require.NoError(t, must(a.PD.Listen(t.Context(), fmt.Sprint("127.0.0.2:", at.Port()))).Close())
		require.NoError(t, clients[i].Close())
		require.NoError(t, must(a.PD.Listen(t.Context(), at.String())).Close())
	}
}

func TestDiallersOutwaitABusyListener(t *testing.T) {
	const diallers = 1100 // more than it holds for one address
	l, _, b := listening(t, pair.Config{Options: []provider.Option{provider.WithTimeout(time.Second)}})
	answers := make(chan error, diallers)
	for range diallers {
		go func() {
			answers <- second(b.PD.Dial(t.Context(), l.Addr().String(), provider.ConnAttr{QP: provider.QPInitAttr{SendCQ: b.SendCQ, RecvCQ: b.RecvCQ}}))
		}()
	}
	time.Sleep(4 * time.Second)
	require.Empty(t, answers)
	for range diallers {
		require.NoError(t, must(l.Next(pair.Context(t))).Reject([]byte("seen")))
	}
	for range diallers {
		rejected, _ := errors.AsType[*provider.RejectError](<-answers)
		require.Equal(t, &provider.RejectError{Reason: 28, PrivateData: []byte("seen")}, rejected)
	}
}
