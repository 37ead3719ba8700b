package greet

import (
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func silentCaller(t *testing.T, l *Listener) net.Conn {
	t.Helper()
	c, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func awaitEnd(t *testing.T, c net.Conn) {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	_, err := io.Copy(io.Discard, c)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestTimeToGreetIsLimited(t *testing.T) {
	const greetTime = 500 * time.Millisecond
	h, _ := newHost(t, "127.0.0.1", nil)
	l := serve(t, h, newPendingSet(8), greetTime)

	greeted, err := Dial(t.Context(), h, l.Addr(), h.Options())
	require.NoError(t, err)
	defer greeted.Close()
	require.NoError(t, greeted.WriteGreeting(framing.Greeting{Kind: framing.KindCM}))
	_, err = greeted.ReadGreeting()
	require.NoError(t, err)

	awaitEnd(t, silentCaller(t, l))

	require.NoError(t, greeted.WriteGreeting(framing.Greeting{Kind: framing.KindCM}))
	_, err = greeted.ReadGreeting()
	require.NoError(t, err, "the limit must end with the greeting")
}

func TestFullPendingSetMakesRoom(t *testing.T) {
	h, log := newHost(t, "127.0.0.1", nil)
	l := serve(t, h, newPendingSet(16), time.Hour)
	var callers []net.Conn
	for range 48 {
		callers = append(callers, silentCaller(t, l))
	}
	require.NoError(t, probe(t.Context(), h, l.Addr()))
	for _, c := range callers[:32] {
		awaitEnd(t, c)
	}
	log.await(t, "have not greeted")

	require.NoError(t, l.Close())
	for _, c := range callers[32:] {
		awaitEnd(t, c)
	}
	assert.Zero(t, l.pending.conns.Len())
}

func TestThousandRanksStartAtOnce(t *testing.T) {
	h, _ := newHost(t, "127.0.0.1", newKey(t))
	l := serve(t, h, newPendingSet(maxUngreeted), testenv.Patience)
	var wg sync.WaitGroup
	for range 1000 {
		wg.Go(func() { assert.NoError(t, probe(t.Context(), h, l.Addr())) })
	}
	wg.Wait()
}
