package provider_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// spin polls cq, with no sleep and no arming, until it has a completion.
func spin(t *testing.T, cq *provider.CQ) {
	t.Helper()
	var wc [1]verbs.WC
	for start := time.Now(); cq.Poll(wc[:]) == 0; {
		if time.Since(start) > testenv.Patience {
			t.Fatal("no completion came")
		}
	}
	require.Equal(t, verbs.Success, wc[0].Status)
}

// A socket that brings all of a spinning poller's input is no longer watched by epoll.
func TestWhatFollowsALongRunFromOnePeer(t *testing.T) {
	const size = 16 << 20
	onPairs(t, pair.Config{Size: size}, func(t *testing.T, a, b *pair.End) {
		send := func(from, to *pair.End) {
			to.PostRecv(0, 0, 64)
			for range 8 {
				require.Zero(t, to.RecvCQ.Poll(make([]verbs.WC, 1)))
			}
			from.Post(from.Request(verbs.OpSend, to, 64))
			spin(t, to.RecvCQ)
		}
		run := func() {
			for range 200 {
				send(a, b)
				send(b, a)
				spin(t, a.SendCQ)
				spin(t, b.SendCQ)
			}
		}

		// The target stops polling, and its background thread must hear the socket again.
		run()
		pair.Fill(b.Buf[:4096], 1)
		a.Do(a.Request(verbs.OpRead, b, 4096))
		requireSame(t, b.Buf[:4096], a.Buf[:4096])

		// The socket fills, and its sender must hear of room while it goes on spinning.
		pair.Fill(a.Buf, 2)
		run()
		a.Post(a.Request(verbs.OpWrite, b, size))
		spin(t, a.SendCQ)
		requireSame(t, a.Buf, b.Buf)

		// Another QP of the same CQ speaks, and then the first again.
		c, d := a.Sibling(provider.QPInitAttr{}), b.Sibling(provider.QPInitAttr{SendCQ: b.SendCQ, RecvCQ: b.RecvCQ})
		pair.Connect(c, d)
		for range 3 {
			run()
			send(c, d)
			spin(t, c.SendCQ)
		}
	})
}
