package provider_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// faulty returns a pair that has exchanged a message, and whose first end has then been given rules.
func faulty(t *testing.T, typ verbs.QPType, rules string) (a, b *pair.End) {
	a, b = pair.New(t, pair.Config{Type: typ, Options: []provider.Option{provider.WithLog("error")}})
	exchange(t, a, b, 1)
	require.NoError(t, a.Device.Inject(rules))
	return a, b
}

func TestInjectedCompletionErrors(t *testing.T) {
	for _, status := range []verbs.Status{
		verbs.LocLenErr, verbs.LocQPOpErr, verbs.LocProtErr, verbs.MWBindErr, verbs.BadRespErr, verbs.RemInvReqErr, verbs.RemAccessErr,
		verbs.RemOpErr, verbs.RetryExcErr, verbs.RNRRetryExcErr, verbs.RemAbortErr, verbs.FatalErr, verbs.RespTimeoutErr, verbs.GeneralErr,
	} {
		t.Run(status.String(), func(t *testing.T) {
			a, b := faulty(t, verbs.RC, "IBV_WC_"+status.String()+":after=1,op=write")
			write := a.Request(verbs.OpWrite, b, 8)
			spared := write
			spared.RemoteAddr += 8
			a.Post(a.Request(verbs.OpRead, b, 0), write, spared, write)
			for _, want := range []verbs.Status{verbs.Success, verbs.Success, status, verbs.WRFlushErr} {
				a.Sent(want)
			}
			requireZero(t, b.Buf[8:16])
			assert.ErrorContains(t, a.QP.Err(), "injected")
		})
	}
	for rule, want := range map[string][2]verbs.Status{
		"recv_len": {verbs.LocLenErr, verbs.RemInvReqErr}, "recv_prot": {verbs.LocProtErr, verbs.RemOpErr}, "recv_access": {verbs.LocAccessErr, verbs.RemAccessErr},
	} {
		t.Run(rule, func(t *testing.T) {
			a, b := faulty(t, verbs.RC, rule)
			a.PostRecv(1, 0, 8)
			b.Post(b.Request(verbs.OpSend, a, 8))
			a.Received(want[0])
			b.Sent(want[1])
		})
	}
}

func TestInjectedTroubleThatRCSurvives(t *testing.T) {
	a, b := faulty(t, verbs.RC, "rnr:every=5 reset:every=7 delay:20ms,nth=3")
	start := time.Now()
	for i := range byte(30) {
		exchange(t, a, b, i)
		exchange(t, b, a, i)
	}
	assert.GreaterOrEqual(t, time.Since(start), 20*time.Millisecond)
	assert.GreaterOrEqual(t, b.QP.Stats().RNRWaits, uint64(5))
	assert.NotZero(t, a.QP.Stats().Reconnects)
}

func TestInjectedDrops(t *testing.T) {
	for _, typ := range []verbs.QPType{verbs.UC, verbs.UD} {
		a, b := faulty(t, typ, "drop:every=2")
		for i := range uint32(9) {
			b.PostRecv(0, 0, 100)
			wr := a.Request(verbs.OpSendImm, b, 8)
			wr.Imm = i
			a.Post(wr)
		}
		for range 9 {
			a.Sent(verbs.Success)
		}
		for i := uint32(0); i < 9; i += 2 {
			assert.Equal(t, i, b.Received(verbs.Success).Imm)
		}
		require.NoError(t, a.Device.Inject("none"))
		b.PostRecv(0, 0, 100)
		a.Do(a.Request(verbs.OpSend, b, 8))
		b.Received(verbs.Success)
	}
}

func TestInjectedEvents(t *testing.T) {
	for event, fatal := range map[verbs.EventType]bool{
		verbs.EventQPFatal: true, verbs.EventQPReqErr: true, verbs.EventQPAccessErr: true, verbs.EventCQErr: true, verbs.EventDeviceFatal: true,
		verbs.EventPathMig: false, verbs.EventPathMigErr: false, verbs.EventLIDChange: false, verbs.EventPKeyChange: false,
		verbs.EventGIDChange: false, verbs.EventSMChange: false, verbs.EventClientReregister: false,
	} {
		a, _ := faulty(t, verbs.RC, event.String())
		a.Event(event)
		assert.Equal(t, fatal, a.QP.State() == verbs.StateErr, event)
	}

	a, b := faulty(t, verbs.RC, "port_down:for=200ms")
	a.Event(verbs.EventPortErr)
	exchange(t, a, b, 2)
	a.Event(verbs.EventPortActive)
	assert.True(t, a.Device.Port().Active)

	srq := must(a.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 1}))
	shared := a.Sibling(provider.QPInitAttr{SRQ: srq})
	pair.Connect(shared, b.Sibling(provider.QPInitAttr{}))
	require.NoError(t, a.Device.Inject("srq_err"))
	assert.Equal(t, srq, a.Event(verbs.EventSRQErr).SRQ)
	assert.Equal(t, shared.QP, a.Event(verbs.EventQPFatal).QP)
	assert.Equal(t, verbs.StateRTS, a.QP.State())
}

func TestInjectedCallFailures(t *testing.T) {
	a, b := faulty(t, verbs.RC, "")
	for rule, call := range map[string]func() error{
		"alloc_pd":   func() error { return second(a.Device.AllocPD()) },
		"reg_mr":     func() error { return second(a.PD.RegMR(a.Buf, 0)) },
		"alloc_mw":   func() error { return second(a.PD.AllocMW(verbs.MWType1)) },
		"create_cq":  func() error { return second(a.Device.CreateCQ(1)) },
		"create_qp":  func() error { return second(a.PD.CreateQP(provider.QPInitAttr{SendCQ: a.SendCQ, RecvCQ: a.RecvCQ})) },
		"create_srq": func() error { return second(a.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 1})) },
		"create_ah":  func() error { return second(a.PD.CreateAH(towards(b).AH)) },
	} {
		require.NoError(t, a.Device.Inject(rule+":nth=2"))
		assert.NoError(t, call(), rule)
		assert.ErrorIs(t, call(), syscall.ENOMEM, rule)
		assert.NoError(t, call(), rule)
	}
	require.NoError(t, a.Device.Inject("modify_qp"))
	assert.ErrorIs(t, a.QP.Modify(verbs.QPAttr{State: verbs.StateErr}, verbs.AttrState), syscall.EINVAL)
	assert.ErrorContains(t, a.Device.Inject("drop:often"), "at character 6")
}

func TestAnEventWaitsForAQPThatOnlyReceives(t *testing.T) {
	a := pair.Open(t, pair.Config{})
	b := pair.Open(t, a.Config)
	require.NoError(t, b.Device.Inject("path_mig"))
	pair.Connect(a, b)
	exchange(t, a, b, 1)
	b.Event(verbs.EventPathMig)
}

func TestNoneEndsAnOutage(t *testing.T) {
	a, b := faulty(t, verbs.RC, "port_down")
	a.Event(verbs.EventPortErr)
	require.NoError(t, a.Device.Inject("none"))
	a.Event(verbs.EventPortActive)
	exchange(t, a, b, 2)
}
