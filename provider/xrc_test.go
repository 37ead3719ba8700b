package provider_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestXRCRequestsNameTheirSRQ(t *testing.T) {
	a := pair.Open(t, pair.Config{Type: verbs.XRCSend})
	b := pair.Open(t, a.Config)
	domain := must(b.Device.OpenXRCD())
	target := must(domain.CreateQP())
	require.NoError(t, target.Connect(a.QP.Endpoint()))
	require.NoError(t, a.QP.Connect(target.Endpoint()))
	second := must(domain.OpenQP(target.Num()))
	require.NoError(t, target.Close())

	var srqs [2]*provider.SRQ
	var cqs [2]*provider.CQ
	var regions [2]*provider.MR
	for i := range srqs {
		pd := must(b.Device.AllocPD())
		cqs[i], regions[i] = must(b.Device.CreateCQ(8)), must(pd.RegMR(b.Buf[i*10000:][:10000], verbs.AccessRemote))
		srqs[i] = must(domain.CreateSRQ(pd, cqs[i], verbs.SRQAttr{MaxWR: 4, MaxSGE: 1}))
	}
	request := func(op verbs.Opcode, srq, region int) verbs.SendWR {
		wr := a.Request(op, b, 5000)
		wr.SRQN, wr.RKey, wr.RemoteAddr = srqs[srq].Num(), regions[region].RKey(), regions[region].Addr()
		return wr
	}
	for seed, i := range []int{1, 0, 0, 1} {
		want := append([]byte(nil), pair.Fill(a.Buf[:5000], byte(seed))...)
		a.Post(request(verbs.OpSend, i, i)) // before its receive
		require.NoError(t, srqs[i].PostRecv(verbs.RecvWR{ID: uint64(seed), SGList: []verbs.SGE{regions[i].SGE(0, 5000)}}))
		wc := must(cqs[i].Next(pair.Context(t)))
		assert.Equal(t, []any{uint64(seed), second.Num()}, []any{wc.ID, wc.QPN})
		a.Sent(verbs.Success)
		clear(a.Buf)
		a.Do(request(verbs.OpRead, i, i))
		requireSame(t, want, a.Buf[:5000])
	}
	assert.ErrorIs(t, domain.Close(), provider.ErrBusy)
	a.Post(request(verbs.OpWrite, 0, 1))
	a.Sent(verbs.RemAccessErr)
}

func TestXRCRefusesAnUnknownSRQ(t *testing.T) {
	a := pair.Open(t, pair.Config{Type: verbs.XRCSend})
	b := pair.Open(t, a.Config)
	target := must(must(b.Device.OpenXRCD()).CreateQP())
	require.NoError(t, target.Connect(a.QP.Endpoint()))
	require.NoError(t, a.QP.Connect(target.Endpoint()))
	a.Post(a.Request(verbs.OpSend, b, 8))
	a.Sent(verbs.RemInvReqErr)
}

// xrcTarget connects a sender to a target, whose one SRQ has four receives and a CQ of the given size.
func xrcTarget(t *testing.T, cqSize int) (a, b *pair.End, target *provider.QP, cq *provider.CQ, send verbs.SendWR) {
	a = pair.Open(t, pair.Config{Type: verbs.XRCSend, Options: []provider.Option{provider.WithLog("error")}})
	b = pair.Open(t, a.Config)
	domain := must(b.Device.OpenXRCD())
	target, cq = must(domain.CreateQP()), must(b.Device.CreateCQ(cqSize))
	srq := must(domain.CreateSRQ(b.PD, cq, verbs.SRQAttr{MaxWR: 4, MaxSGE: 1}))
	require.NoError(t, srq.PostRecv(slices.Repeat([]verbs.RecvWR{{SGList: b.Range(0, 8)}}, 4)...))
	require.NoError(t, target.Connect(a.QP.Endpoint()))
	require.NoError(t, a.QP.Connect(target.Endpoint()))
	send = a.Request(verbs.OpSend, b, 8)
	send.SRQN = srq.Num()
	return a, b, target, cq, send
}

func TestXRCCompletionsOutliveTheirTarget(t *testing.T) {
	a, _, target, cq, send := xrcTarget(t, 4)
	a.Do(send)
	require.NoError(t, target.Close())
	assert.Equal(t, 1, cq.Poll(make([]verbs.WC, 2)))
}

func TestXRCTargetFailsWithItsSRQsCQ(t *testing.T) {
	a, b, target, cq, send := xrcTarget(t, 1)
	require.NoError(t, b.Device.Inject("cq_err")) // the target has no CQ for it
	a.Do(send)
	a.Post(send)
	assert.Equal(t, cq, b.Event(verbs.EventCQErr).CQ)
	assert.ErrorContains(t, target.Err(), "overran")
}

func TestNullRegion(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	null := must(a.PD.AllocNullMR())
	pair.Fill(b.Buf, 1)
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
		wr := a.Request(op, b, 0)
		wr.SGList = []verbs.SGE{null.SGE(8, len(b.Buf))}
		a.Do(wr)
	}
	requireZero(t, b.Buf)
}

func TestFlush(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	mr := must(b.PD.RegMR(b.Buf, verbs.AccessRemote|verbs.AccessFlushPersistent))
	wr := verbs.SendWR{
		Opcode: verbs.OpFlush, Flags: verbs.SendSignaled, RKey: mr.RKey(), RemoteAddr: mr.Addr() + 10,
		Flush: verbs.Flush{Length: 5000, Placement: verbs.AccessFlushPersistent},
	}
	assert.Equal(t, verbs.WCFlush, a.Do(wr).Opcode)
	wr.Flush.Placement = verbs.AccessFlushGlobal
	a.Post(wr)
	a.Sent(verbs.RemAccessErr)
}

func TestTheWordThatUCXReadsToFence(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	wr := a.Request(verbs.OpRead, b, 8)
	wr.RemoteAddr, wr.RKey = 0, 0xFF
	pair.Fill(a.Buf[:8], 1)
	a.Do(wr)
	requireZero(t, a.Buf)
	wr.RemoteAddr = b.MR.Addr()
	a.Post(wr)
	a.Sent(verbs.RemAccessErr)
}

func TestDevicesAreListedAndOpened(t *testing.T) {
	list := must(provider.Devices(provider.WithAddr("127.0.0.1")))
	require.Len(t, list, 1)
	d := must(provider.OpenDevice(list[0].Interface, provider.WithAddr("127.0.0.1")))
	assert.Equal(t, []any{"tcpverbs0", true, d.GID()}, []any{d.Name(), d.Port().Active, d.Port().GIDs[0]})
	require.NoError(t, d.Close())
	_, err := provider.OpenDevice("tcpverbs1")
	assert.ErrorContains(t, err, `no device "tcpverbs1"`)
}
