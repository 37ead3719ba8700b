package provider_test

import (
	"context"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// withChannel returns a pair in which b's receives complete on a channel.
func withChannel(t *testing.T, c pair.Config) (a, b *pair.End, ch *provider.CompChannel) {
	a = pair.Open(t, c)
	b = pair.Open(t, a.Config)
	ch = must(b.Device.CreateCompChannel())
	b = b.Sibling(provider.QPInitAttr{RecvCQ: must(b.Device.CreateCQEx(provider.CQInitAttr{Size: 1024, Channel: ch, Timestamps: true}))})
	pair.Connect(a, b)
	return a, b, ch
}

func assertQuiet(t *testing.T, ch *provider.CompChannel) {
	t.Helper()
	assert.ErrorIs(t, second(ch.Wait(pair.Within(t, moment))), context.DeadlineExceeded)
}

func deliver(a, b *pair.End, n int, flags verbs.SendFlags) {
	for range n {
		b.PostRecv(0, 0, 0)
		a.Do(verbs.SendWR{Opcode: verbs.OpSend, Flags: flags})
	}
}

func TestArmingGivesOneEvent(t *testing.T) {
	onEngines(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		a, b, ch := withChannel(t, c)
		before := b.Device.Clock()
		require.NoError(t, b.RecvCQ.ReqNotify(false))
		deliver(a, b, 64, 0)
		assert.Same(t, b.RecvCQ, must(ch.Wait(pair.Context(t))))
		assertQuiet(t, ch)
		stamp := b.Received(verbs.Success).Timestamp
		assert.True(t, before < stamp && stamp < b.Device.Clock())

		require.NoError(t, b.RecvCQ.ReqNotify(true))
		deliver(a, b, 1, 0)
		assertQuiet(t, ch)
		deliver(a, b, 1, verbs.SendSolicited)
		assert.Same(t, b.RecvCQ, must(ch.Wait(pair.Context(t))))
	})
}

func TestModeration(t *testing.T) {
	a, b, ch := withChannel(t, pair.Config{})
	require.NoError(t, errors.Join(b.RecvCQ.Moderate(3, time.Hour), b.RecvCQ.ReqNotify(false)))
	deliver(a, b, 2, 0)
	assertQuiet(t, ch)
	deliver(a, b, 1, 0)
	must(ch.Wait(pair.Context(t)))

	require.NoError(t, errors.Join(b.RecvCQ.Moderate(100, moment), b.RecvCQ.ReqNotify(false)))
	start := time.Now()
	deliver(a, b, 1, 0)
	must(ch.Wait(pair.Context(t)))
	assert.GreaterOrEqual(t, time.Since(start), moment)
}

func TestArmDrainWaitNeverStalls(t *testing.T) {
	const messages, window = 1_000_000, 128
	a, b, ch := withChannel(t, pair.Config{})
	ctx := pair.Within(t, 3*testenv.Patience)
	together(t, 2, func(i int) (err error) {
		var wcs [window]verbs.WC
		var recvs [window]verbs.RecvWR
		for sent, burst := 0, 1; i == 0 && sent < messages && err == nil; sent, burst = sent+burst, min(burst*7%window, messages-sent-burst) {
			chain := make([]verbs.SendWR, burst)
			for j := range chain {
				chain[j].Opcode = verbs.OpSend
			}
			chain[burst-1].Flags = verbs.SendSignaled
			err = errors.Join(a.QP.PostSend(chain...), second(a.SendCQ.Next(ctx)))
		}
		for got, n := 0, window; i == 1 && err == nil; {
			for err = b.RecvCQ.ReqNotify(false); err == nil; {
				err = b.QP.PostRecv(recvs[:n]...)
				if n = b.RecvCQ.Poll(wcs[:]); n == 0 {
					break
				}
				got += n
			}
			if got == messages {
				break
			}
			err = errors.Join(err, second(ch.Wait(ctx)))
		}
		return err
	})
}

func TestOverrunAndResize(t *testing.T) {
	a, b, _ := withChannel(t, pair.Config{})
	deliver(a, b, 2, 0)
	require.ErrorIs(t, b.RecvCQ.Resize(1), provider.ErrInvalid)
	require.NoError(t, b.RecvCQ.Resize(3))
	deliver(a, b, 2, 0)
	assert.Same(t, b.RecvCQ, b.Event(verbs.EventCQErr).CQ)
	assertNoEvent(t, b.Device)
	assert.ErrorIs(t, b.QP.Err(), provider.ErrOverrun)
	assert.Equal(t, 3, b.RecvCQ.Poll(make([]verbs.WC, 9)))
	assert.ErrorIs(t, second(b.RecvCQ.Next(pair.Context(t))), provider.ErrOverrun)
}

func TestSharedReceiveQueue(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		srq := must(b.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 3, Limit: 2}))
		var senders, takers []*pair.End
		for i := range 2 {
			senders, takers = append(senders, a.Sibling(provider.QPInitAttr{})), append(takers, b.Sibling(provider.QPInitAttr{SRQ: srq}))
			pair.Connect(senders[i], takers[i])
		}
		require.ErrorIs(t, takers[0].QP.PostRecv(verbs.RecvWR{}), provider.ErrInvalid)
		requireRefused(t, srq.PostRecv([]verbs.RecvWR{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}}...), provider.ErrFull, 3)
		for id := range 3 {
			senders[id%2].Do(verbs.SendWR{Opcode: verbs.OpSend})
			assert.EqualValues(t, id, takers[id%2].Received(verbs.Success).ID)
		}
		assert.Same(t, srq, b.Event(verbs.EventSRQLimit).SRQ)
		assert.Zero(t, srq.Query().Limit)

		senders[1].Post(verbs.SendWR{Opcode: verbs.OpSend})
		testenv.Eventually(t, "a refusal", func() bool { return senders[1].QP.Stats().RNRWaits > 0 })
		require.NoError(t, srq.PostRecv(verbs.RecvWR{ID: 4}, verbs.RecvWR{ID: 5}))
		assert.EqualValues(t, 4, takers[1].Received(verbs.Success).ID)

		moveTo(t, takers[0], verbs.StateErr)
		moveTo(t, takers[0], verbs.StateErr)
		assert.Same(t, takers[0].QP, b.Event(verbs.EventLastWQEReached).QP)
		assertNoEvent(t, b.Device)
		assertNoCompletion(t, takers[0].RecvCQ)
		assert.ErrorIs(t, srq.Close(), provider.ErrBusy)
	})
}

func TestFourQPsAddToOneWord(t *testing.T) {
	const qps, adds = 4, 10000
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		var ends []*pair.End
		for i := range qps {
			ends = append(ends, a.Sibling(provider.QPInitAttr{}))
			pair.Connect(ends[i], b.Sibling(provider.QPInitAttr{}))
		}
		seen := make([]bool, qps*adds)
		together(t, qps, func(i int) (err error) {
			wr := ends[i].Request(verbs.OpFetchAdd, b, 0)
			wr.CompareAdd, wr.SGList = 1, a.Range(8*i, 8)
			for n := 0; n < adds && err == nil; n++ {
				err = errors.Join(ends[i].QP.PostSend(wr), second(ends[i].SendCQ.Next(t.Context())))
				seen[binary.NativeEndian.Uint64(a.Buf[8*i:])] = true
			}
			return err
		})
		assert.EqualValues(t, qps*adds, binary.NativeEndian.Uint64(b.Buf))
		assert.NotContains(t, seen, false)
	})
}

func TestQPAimedAtItselfOrANeighbour(t *testing.T) {
	for _, addr := range []string{"127.0.0.1", "::1"} {
		onEngines(t, pair.Config{Size: 16 << 20, Options: []provider.Option{provider.WithAddr(addr)}}, func(t *testing.T, c pair.Config) {
			a := pair.Open(t, c)
			require.NoError(t, a.QP.Connect(a.QP.Endpoint()))
			exchange(t, a, a, 1)
			pair.Fill(a.Buf[:8<<20], 2)
			wr := a.Request(verbs.OpWrite, a, 8<<20)
			wr.RemoteAddr += 8 << 20
			a.Do(wr)
			requireSame(t, a.Buf[:8<<20], a.Buf[8<<20:])

			// These join the CQs, and so the sockets, of a QP that is in use.
			x, y := a.Sibling(provider.QPInitAttr{}), a.Sibling(provider.QPInitAttr{})
			pair.Connect(x, y)
			exchange(t, x, y, 3)
			a.Sibling(provider.QPInitAttr{SendCQ: a.SendCQ, RecvCQ: x.RecvCQ})
			exchange(t, y, x, 4)
			exchange(t, a, a, 5)
		})
	}
}

func TestBothSidesPostBeforeTheOtherIsReady(t *testing.T) {
	onEngines(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		root, other := pair.Open(t, c), pair.Open(t, c)
		for round := range 100 { // with no pause, their dials cross
			a, b := root.Sibling(provider.QPInitAttr{}), other.Sibling(provider.QPInitAttr{})
			if round%2 == 1 {
				a, b = b, a
			}
			for _, e := range [][2]*pair.End{{a, b}, {b, a}} {
				require.NoError(t, e[0].QP.Connect(e[1].QP.Endpoint()))
				e[0].Post(e[0].Request(verbs.OpWrite, e[1], 0))
				if round < 2 {
					time.Sleep(150 * time.Millisecond)
				}
			}
			a.Sent(verbs.Success)
			b.Sent(verbs.Success)
			require.Zero(t, a.QP.Stats().Reconnects)
		}
	})
}

func TestMessagesAllocateNothing(t *testing.T) {
	onPairs(t, pair.Config{Size: 1 << 20}, func(t *testing.T, a, b *pair.End) {
		var wcs [1]verbs.WC
		await := func(cq *provider.CQ) {
			for cq.Poll(wcs[:]) == 0 {
				b.SendCQ.Poll(wcs[:])
			}
			if wcs[0].Status != verbs.Success {
				t.Fatal(wcs[0].Status)
			}
		}
		for _, size := range []int{8, 100_000} {
			for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd} {
				wr, recv := a.Request(op, b, size), verbs.RecvWR{SGList: b.Range(0, size)}
				if op == verbs.OpFetchAdd {
					wr.SGList = a.Range(0, 8)
				}
				assert.Zero(t, testing.AllocsPerRun(500, func() {
					if op == verbs.OpSend {
						_ = b.QP.PostRecv(recv)
					}
					_ = a.QP.PostSend(wr)
					await(a.SendCQ)
					if op == verbs.OpSend {
						await(b.RecvCQ)
					}
				}), "%v of %d", op, size)
			}
		}
	})
}
