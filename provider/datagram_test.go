package provider_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

var ud, uc = pair.Config{Type: verbs.UD}, pair.Config{Type: verbs.UC, Size: 4 << 20}

func awaitDropped(t *testing.T, e *pair.End, n uint64) {
	t.Helper()
	testenv.Eventually(t, "a drop", func() bool { return e.QP.Stats().Dropped >= n })
}

func TestDatagramCarriesItsSender(t *testing.T) {
	onPairs(t, ud, func(t *testing.T, a, b *pair.End) {
		for _, size := range []int{0, 1, 4096} {
			b.PostRecv(1, 0, verbs.GRHSize+size)
			wr := a.Request(verbs.OpSendImm, b, size)
			wr.Imm, wr.Dest.TrafficClass = 5, 0x68
			pair.Fill(a.Buf, byte(size))
			a.Do(wr)
			assert.Equal(t, verbs.WC{
				ID: 1, Opcode: verbs.WCRecv, Flags: verbs.WCGRH | verbs.WCWithImm, ByteLen: uint32(verbs.GRHSize + size),
				QPN: b.QP.Num(), SrcQPN: a.QP.Num(), SLID: 1, Imm: 5,
			}, b.Received(verbs.Success))
			assert.Equal(t, verbs.GRH{Source: a.Device.GID(), Destination: b.Device.GID(), TrafficClass: 0x68}, verbs.ParseGRH(b.Buf))
			requireSame(t, a.Buf[:size], b.Buf[verbs.GRHSize:][:size])
		}
		exchange(t, b, a, 1)
		assert.Equal(t, 1, a.QP.Stats().Connections, "the reply uses the same connection")
		exchange(t, a, a, 2)
	})
}

func TestDatagramsThatAreDropped(t *testing.T) {
	onPairs(t, ud, func(t *testing.T, a, b *pair.End) {
		a.Do(a.Request(verbs.OpSend, b, 8)) // no receive
		awaitDropped(t, b, 1)
		b.PostRecv(1, 0, verbs.GRHSize+8)
		wr := a.Request(verbs.OpSend, b, 8)
		wr.Dest.QKey++
		a.Do(wr)
		awaitDropped(t, b, 2)
		wr.Dest.QKey, wr.SGList = 1<<31, a.Range(0, 9) // the QP's own key, and a byte too many
		a.Do(wr)
		awaitDropped(t, b, 3)
		a.Do(a.Request(verbs.OpSend, b, 8))
		assert.EqualValues(t, 1, b.Received(verbs.Success).ID)
	})
}

func TestFailedDatagramStopsOnlyTheSendQueue(t *testing.T) {
	a, b := pair.New(t, ud)
	a.Post(a.Request(verbs.OpSend, b, 4097), a.Request(verbs.OpSend, b, 8))
	a.Sent(verbs.LocLenErr)
	a.Sent(verbs.WRFlushErr)
	require.Equal(t, verbs.StateSQE, a.QP.State())
	exchange(t, b, a, 1)
	moveTo(t, a, verbs.StateRTS)
	exchange(t, a, b, 2)
}

func TestDatagramSurvivesItsSendersClose(t *testing.T) {
	onPairs(t, ud, func(t *testing.T, a, b *pair.End) {
		b.PostRecv(1, 0, 100)
		a.Do(a.Request(verbs.OpSend, b, 8))
		require.NoError(t, a.Device.Close())
		b.Received(verbs.Success)
	})
}

func TestMulticastReachesEachMember(t *testing.T) {
	testenv.NeedNamespaces(t)
	for _, group := range []verbs.GID{verbs.GIDOf(netip.MustParseAddr("239.9.9.9")), {0xFF, 0x12, 0x40, 0x1B, 15: 1}} {
		a, b := pair.New(t, ud)
		c := b.Sibling(provider.QPInitAttr{})
		require.NoError(t, c.QP.Ready(pair.QKey))
		for i, e := range []*pair.End{b, c} {
			require.NoError(t, e.QP.AttachMcast(group))
			require.NoError(t, e.QP.AttachMcast(group))
			e.PostRecv(1, 100*i, 100)
			e.PostRecv(2, 100*i, 100)
		}
		wr := a.Request(verbs.OpSend, b, 8)
		wr.Dest = must(a.PD.CreateAH(verbs.AHAttr{Global: true, GID: group})).Dest(verbs.MulticastQPN, pair.QKey)
		a.Do(wr)
		assert.Equal(t, a.QP.Num(), b.Received(verbs.Success).SrcQPN)
		c.Received(verbs.Success)
		assert.Equal(t, group, verbs.ParseGRH(b.Buf).Destination)

		require.ErrorIs(t, c.QP.Close(), provider.ErrBusy)
		require.NoError(t, c.QP.DetachMcast(group))
		require.ErrorIs(t, c.QP.DetachMcast(group), provider.ErrInvalid)
		a.Do(wr)
		b.Received(verbs.Success)
		assertNoCompletion(t, c.RecvCQ)
	}
}

func TestUnreliableConnection(t *testing.T) {
	onPairs(t, uc, func(t *testing.T, a, b *pair.End) {
		pair.Fill(a.Buf, 1)
		a.Do(a.Request(verbs.OpSend, b, 3<<20)) // no receive
		bad := a.Request(verbs.OpWrite, b, 8)
		bad.RKey++
		a.Do(bad)
		awaitDropped(t, b, 2)
		requireZero(t, b.Buf)

		b.PostRecv(1, 0, 0)
		a.Do(a.Request(verbs.OpWriteImm, b, len(a.Buf)))
		b.Received(verbs.Success)
		requireSame(t, a.Buf, b.Buf)
		assert.ErrorIs(t, a.QP.PostSend(a.Request(verbs.OpRead, b, 8)), provider.ErrInvalid)

		wr := a.Request(verbs.OpWrite, b, 8)
		require.NoError(t, b.Device.Close())
		for range 3 {
			a.Do(wr) // nobody fails a UC request
		}
	})
}

func TestUnreliableMessagesDoNotWaitForEver(t *testing.T) {
	const burst = 100
	for _, c := range []pair.Config{ud, uc} {
		a, b := pair.New(t, c)
		chain := make([]verbs.SendWR, burst)
		for i := range chain {
			chain[i] = a.Request(verbs.OpSend, b, 8)
		}
		for range burst {
			b.PostRecv(0, 0, 100)
		}
		a.Post(chain...)
		for range burst {
			a.Sent(verbs.Success)
		}
		a.Post(chain...) // these find no receive, and completions that are never polled
		awaitDropped(t, b, burst)
		assert.EqualValues(t, burst, b.QP.Stats().ReceivedMessages)
	}
}
