package provider_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func requireRefused(t *testing.T, err, want error, index int) {
	t.Helper()
	require.ErrorIs(t, err, want)
	post, ok := errors.AsType[*provider.PostError](err)
	require.True(t, ok)
	require.Equal(t, index, post.Index)
}

func TestWhatEachStateAccepts(t *testing.T) {
	a := pair.Open(t, pair.Config{})
	b := pair.Open(t, a.Config)
	requireRefused(t, b.QP.PostRecv(verbs.RecvWR{ID: 100}), provider.ErrInvalid, 0)
	for _, state := range []verbs.QPState{verbs.StateReset, verbs.StateInit, verbs.StateRTR} {
		climb(t, b, towards(a), state)
		requireRefused(t, b.QP.PostSend(b.Request(verbs.OpWrite, a, 8)), provider.ErrInvalid, 0)
		if state != verbs.StateReset {
			b.PostRecv(uint64(state), 0, 8)
		}
	}
	climb(t, a, towards(b), verbs.StateRTS)
	for _, id := range []verbs.QPState{verbs.StateInit, verbs.StateRTR} {
		a.Do(a.Request(verbs.OpSend, b, 8))
		assert.EqualValues(t, id, b.Received(verbs.Success).ID)
	}
	assert.Same(t, b.QP, b.Event(verbs.EventCommEst).QP)
	assertNoEvent(t, b.Device)
	assertNoEvent(t, a.Device)
}

func TestRefusedTransitionChangesNothing(t *testing.T) {
	a := pair.Open(t, pair.Config{})
	refused := func(attr verbs.QPAttr, mask verbs.QPAttrMask) error {
		t.Helper()
		before := a.QP.Query()
		err := a.QP.Modify(attr, mask)
		require.ErrorIs(t, err, provider.ErrInvalid, "to %v with %v: %+v", attr.State, mask, attr)
		require.Equal(t, before, a.QP.Query())
		return err
	}
	badValues := map[verbs.QPState][]func(*verbs.QPAttr){
		verbs.StateInit: {
			func(x *verbs.QPAttr) { x.Port = 2 },
			func(x *verbs.QPAttr) { x.PKeyIndex = 1 },
		},
		verbs.StateRTR: {
			func(x *verbs.QPAttr) { x.PathMTU = 0 },
			func(x *verbs.QPAttr) { x.PathMTU = verbs.MTU4096 + 1 },
			func(x *verbs.QPAttr) { x.DestQPN = 1 << 24 },
			func(x *verbs.QPAttr) { x.AH = verbs.AHAttr{Port: 1} },
			func(x *verbs.QPAttr) { x.AH.SGIDIndex = 1 },
			func(x *verbs.QPAttr) { x.MaxDestRdAtomic = uint8(a.Device.Attr().MaxRdAtomic + 1) },
			func(x *verbs.QPAttr) { x.MinRNRTimer = 32 },
		},
		verbs.StateRTS: {
			func(x *verbs.QPAttr) { x.MaxRdAtomic = uint8(a.Device.Attr().MaxRdAtomic + 1) },
			func(x *verbs.QPAttr) { x.Timeout = 32 },
			func(x *verbs.QPAttr) { x.RetryCount = 8 },
			func(x *verbs.QPAttr) { x.RNRRetry = 8 },
		},
	}
	attr := towards(a)
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		mask := steps[attr.State]
		for bit := verbs.AttrCurState; bit <= verbs.AttrDestQPN; bit <<= 1 {
			if mask&bit != 0 {
				assert.ErrorContains(t, refused(attr, mask&^bit), bit.String())
			}
		}
		assert.ErrorContains(t, refused(attr, mask|verbs.AttrQKey), "IBV_QP_QKEY")
		for _, spoil := range badValues[attr.State] {
			bad := attr
			spoil(&bad)
			_ = refused(bad, mask)
		}
		skipping := attr
		skipping.State++
		_ = refused(skipping, steps[skipping.State]|verbs.AttrState)
		_ = refused(verbs.QPAttr{State: 99}, verbs.AttrState)
		require.NoError(t, a.QP.Modify(attr, mask))
	}
	got := a.QP.Query()
	attr.State, attr.CurState, attr.Cap = verbs.StateRTS, got.CurState, a.QP.Cap()
	assert.Equal(t, attr, got)
}

func TestErrorStateFlushesInOrder(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		a.Post(verbs.SendWR{ID: 1, Opcode: verbs.OpWrite})
		for id := uint64(2); id <= 5; id++ {
			a.Post(verbs.SendWR{ID: id, Opcode: verbs.OpSend})
			a.PostRecv(200+id, 0, 8)
		}
		testenv.Eventually(t, "a refusal", func() bool { return a.QP.Stats().RNRWaits > 0 })
		moveTo(t, a, verbs.StateErr)
		a.Post(verbs.SendWR{ID: 6, Opcode: verbs.OpSend})
		a.PostRecv(206, 0, 8)
		for id := uint64(2); id <= 6; id++ {
			assert.Equal(t, id, a.Sent(verbs.WRFlushErr).ID)
			assert.Equal(t, 200+id, a.Received(verbs.WRFlushErr).ID)
		}
		moveTo(t, a, verbs.StateErr)
		assertNoCompletion(t, a.SendCQ)
		assertNoEvent(t, a.Device)
		assert.Equal(t, verbs.StateRTS, b.QP.State())
	})
}

func TestResetAndUseAgain(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		for round := range 20 {
			exchange(t, a, b, byte(round))
			exchange(t, b, a, byte(round))
			a.Post(verbs.SendWR{ID: 1000, Opcode: verbs.OpSend}) // this must never reach a later session
			a.PostRecv(1000, 0, 8)
			if round%2 == 0 {
				moveTo(t, a, verbs.StateErr)
			}
			moveTo(t, a, verbs.StateReset)
			moveTo(t, b, verbs.StateReset)
			require.NoError(t, a.QP.Err())
			pair.Connect(a, b)
		}
		assertNoCompletion(t, a.SendCQ)
		assertNoCompletion(t, a.RecvCQ)
	})
}

func TestSendQueueDrains(t *testing.T) {
	const size = 4 << 20
	onPairs(t, pair.Config{Size: size}, func(t *testing.T, a, b *pair.End) {
		exchange(t, a, b, 1)
		a.Post(a.Request(verbs.OpSend, b, size))
		testenv.Eventually(t, "a refusal", func() bool { return a.QP.Stats().RNRWaits > 0 })
		require.NoError(t, a.QP.Modify(verbs.QPAttr{State: verbs.StateSQD, NotifySQDrained: true}, verbs.AttrState|verbs.AttrNotifySQDrained))
		a.Post(verbs.SendWR{ID: 2, Opcode: verbs.OpWrite, Flags: verbs.SendSignaled})
		assert.True(t, a.QP.Query().SQDraining)
		assertNoEvent(t, a.Device)

		b.PostRecv(0, 0, size)
		a.Sent(verbs.Success)
		assert.Same(t, a.QP, a.Event(verbs.EventSQDrained).QP)
		assert.False(t, a.QP.Query().SQDraining)
		exchange(t, b, a, 2) // it still receives
		assertNoCompletion(t, a.SendCQ)

		moveTo(t, a, verbs.StateRTS)
		assert.EqualValues(t, 2, a.Sent(verbs.Success).ID)
	})
}

func TestQueuesFillAtTheGrantedSize(t *testing.T) {
	c := pair.Config{Cap: verbs.QPCap{MaxSendWR: 13, MaxRecvWR: 5, MaxSendSGE: 2, MaxRecvSGE: 2}}
	onPairs(t, c, func(t *testing.T, a, b *pair.End) {
		depth := int(a.QP.Cap().MaxSendWR)
		chain := make([]verbs.SendWR, depth+1)
		for i := range chain {
			chain[i] = a.Request(verbs.OpWrite, b, 1)
			chain[i].Flags, chain[i].RemoteAddr = 0, b.MR.Addr()+uint64(i)
		}
		chain[depth-2].Flags = verbs.SendSignaled
		a.Buf[0] = 1
		requireRefused(t, a.QP.PostSend(chain...), provider.ErrFull, depth)
		a.Sent(verbs.Success)
		testenv.Eventually(t, "the last write", func() bool { return b.Buf[depth-1] == 1 })
		assertNoCompletion(t, a.SendCQ)
		assert.Zero(t, b.Buf[depth])
		// The unsignalled request behind that completion is done, but keeps its slot.
		requireRefused(t, a.QP.PostSend(chain...), provider.ErrFull, depth-1)

		depth = int(b.QP.Cap().MaxRecvWR)
		requireRefused(t, b.QP.PostRecv(make([]verbs.RecvWR, depth+1)...), provider.ErrFull, depth)
	})
}

func TestMalformedRequestsAreRefusedAtThePost(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	tooMany := make([]verbs.SGE, a.QP.Cap().MaxSendSGE+1)
	for name, wr := range map[string]verbs.SendWR{
		"too many elements": {Opcode: verbs.OpWrite, SGList: tooMany},
		"inline read":       {Opcode: verbs.OpRead, Inline: []byte{1}},
		"bind of nothing":   {Opcode: verbs.OpBindMW},
		"unknown opcode":    {Opcode: 200},
	} {
		t.Run(name, func(t *testing.T) {
			err := a.QP.PostSend(a.Request(verbs.OpWrite, b, 8), wr, a.Request(verbs.OpWrite, b, 8))
			requireRefused(t, err, provider.ErrInvalid, 1)
			a.Sent(verbs.Success)
			assertNoCompletion(t, a.SendCQ)
		})
	}
	requireRefused(t, a.QP.PostRecv(verbs.RecvWR{SGList: tooMany}), provider.ErrInvalid, 0)
	exchange(t, a, b, 1)
}
