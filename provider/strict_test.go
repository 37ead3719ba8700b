package provider_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func inMode(strict bool) pair.Config {
	return pair.Config{Options: []provider.Option{provider.WithStrict(strict)}}
}

func TestStrictModeFailsWhatACardWould(t *testing.T) {
	for rule, c := range map[string]struct {
		tune        func(a, b *verbs.QPAttr)
		op          verbs.Opcode
		size, count int
	}{
		"path_mtu is 1024 bytes here and 512": {func(_, b *verbs.QPAttr) { b.PathMTU = verbs.MTU512 }, verbs.OpWrite, 513, 1},
		"max_dest_rd_atomic is 0":             {func(_, b *verbs.QPAttr) { b.MaxDestRdAtomic = 0 }, verbs.OpRead, 8, 1},
		"max_dest_rd_atomic is 2":             {func(_, b *verbs.QPAttr) { b.MaxDestRdAtomic = 2 }, verbs.OpFetchAdd, 8, 3},
	} {
		for strict, last := range map[bool]verbs.Status{false: verbs.Success, true: verbs.RemInvReqErr} {
			a, b := tuned(t, inMode(strict), c.tune)
			a.Do(a.Request(verbs.OpWrite, b, 512))
			wrs := make([]verbs.SendWR, c.count)
			for i := range wrs {
				wrs[i] = a.Request(c.op, b, c.size)
			}
			a.Post(wrs...)
			for range c.count - 1 {
				a.Sent(verbs.Success)
			}
			a.Sent(last)
			if strict {
				assert.ErrorContains(t, a.QP.Err(), rule)
			}
		}
	}
}

func TestStrictModeHasNoPatience(t *testing.T) {
	a, b := tuned(t, inMode(true), func(a, _ *verbs.QPAttr) { a.RNRRetry = 0 })
	a.Post(a.Request(verbs.OpSend, b, 8))
	a.Sent(verbs.RNRRetryExcErr)
	assert.EqualValues(t, 1, a.QP.Stats().RNRWaits)

	a, b = a.Sibling(provider.QPInitAttr{}), b.Sibling(provider.QPInitAttr{})
	climb(t, b, towards(a), verbs.StateInit)
	climb(t, a, towards(b), verbs.StateRTS)
	a.Post(a.Request(verbs.OpWrite, b, 8))
	a.Sent(verbs.RetryExcErr)
	assert.ErrorContains(t, a.QP.Err(), "strict: timeout and retry_cnt allow")
}

func TestStrictModeNeedsAGRH(t *testing.T) {
	for strict, want := range map[bool]error{false: nil, true: syscall.EINVAL} {
		a := pair.Open(t, inMode(strict))
		attr := towards(a)
		climb(t, a, attr, verbs.StateInit)
		attr.State, attr.AH = verbs.StateRTR, verbs.AHAttr{LID: a.Device.GID().LID(), Port: 1}
		assert.ErrorIs(t, a.QP.Modify(attr, steps[attr.State]), want)
		assert.ErrorIs(t, second(a.PD.CreateAH(attr.AH)), want)
	}
}
