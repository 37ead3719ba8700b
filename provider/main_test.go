package provider_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestMain(m *testing.M) { testenv.MainOnLinks(m) }

// moment is how long a test watches for something that must not happen. A slow machine can make
// such a check miss a fault, but never fail.
const moment = 30 * time.Millisecond

// onEngines runs test on both I/O engines.
func onEngines(t *testing.T, c pair.Config, test func(t *testing.T, c pair.Config)) {
	t.Helper()
	testenv.Engines(t, func(t *testing.T, io string) {
		c.IO, c.Ports = io, testenv.Ports(t)
		test(t, c)
	})
}

// onPairs runs test on a connected pair, on both I/O engines.
func onPairs(t *testing.T, c pair.Config, test func(t *testing.T, a, b *pair.End)) {
	t.Helper()
	onEngines(t, c, func(t *testing.T, c pair.Config) {
		a, b := pair.New(t, c)
		test(t, a, b)
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// requireSame compares buffers that may be far too long to print.
func requireSame(t *testing.T, want, got []byte) {
	t.Helper()
	require.Equal(t, len(want), len(got), "lengths")
	if bytes.Equal(want, got) {
		return
	}
	for i := range want {
		if want[i] != got[i] {
			t.Fatalf("byte %d of %d is %#02x, not %#02x", i, len(want), got[i], want[i])
		}
	}
}

func requireZero(t *testing.T, p []byte) {
	t.Helper()
	requireSame(t, make([]byte, len(p)), p)
}

func assertNoCompletion(t *testing.T, cq *provider.CQ) {
	t.Helper()
	wc, err := cq.Next(pair.Within(t, moment))
	assert.ErrorIs(t, err, context.DeadlineExceeded, "%+v", wc)
}

func assertNoEvent(t *testing.T, d *provider.Device) {
	t.Helper()
	event, err := d.NextEvent(pair.Within(t, moment))
	assert.ErrorIs(t, err, context.DeadlineExceeded, "%+v", event)
}

func moveTo(t *testing.T, e *pair.End, state verbs.QPState) {
	t.Helper()
	require.NoError(t, e.QP.Modify(verbs.QPAttr{State: state}, verbs.AttrState))
}

// steps holds the attributes that ibv_modify_qp(3) requires of an RC queue pair, by target state.
var steps = map[verbs.QPState]verbs.QPAttrMask{
	verbs.StateInit: verbs.AttrState | verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrAccess,
	verbs.StateRTR: verbs.AttrState | verbs.AttrAH | verbs.AttrPathMTU | verbs.AttrDestQPN | verbs.AttrRQPSN |
		verbs.AttrMaxDestRdAtomic | verbs.AttrMinRNRTimer,
	verbs.StateRTS: verbs.AttrState | verbs.AttrSQPSN | verbs.AttrMaxRdAtomic | verbs.AttrRetryCount |
		verbs.AttrRNRRetry | verbs.AttrTimeout,
}

// towards returns every attribute that aims an RC queue pair at peer.
func towards(peer *pair.End) verbs.QPAttr {
	return verbs.QPAttr{
		Port: 1, Access: verbs.AccessRemote, AH: verbs.AHAttr{Global: true, GID: peer.Device.GID(), Port: 1},
		PathMTU: verbs.MTU1024, DestQPN: peer.QP.Num(), RQPSN: 1000, SQPSN: 1000,
		MaxRdAtomic: 4, MaxDestRdAtomic: 4, Timeout: 10, RetryCount: 2, RNRRetry: 7, MinRNRTimer: 12,
	}
}

// climb takes e from its present state up to state, one transition at a time, as C programs do.
func climb(t *testing.T, e *pair.End, attr verbs.QPAttr, state verbs.QPState) {
	t.Helper()
	for attr.State = e.QP.State() + 1; attr.State <= state; attr.State++ {
		require.NoError(t, e.QP.Modify(attr, steps[attr.State]))
	}
}

// tuned returns an RC pair whose attributes, a's and then b's, tune has changed.
func tuned(t *testing.T, c pair.Config, tune func(a, b *verbs.QPAttr)) (a, b *pair.End) {
	t.Helper()
	a = pair.Open(t, c)
	b = pair.Open(t, a.Config)
	attrA, attrB := towards(b), towards(a)
	tune(&attrA, &attrB)
	climb(t, a, attrA, verbs.StateRTS)
	climb(t, b, attrB, verbs.StateRTS)
	return a, b
}

// impatient gives up on a silent peer quickly. Use it only where the peer never answers.
var impatient = pair.Config{Options: []provider.Option{provider.WithTimeout(100 * time.Millisecond)}}

// exchange sends one message from a to b and checks it.
func exchange(t *testing.T, a, b *pair.End, seed byte) {
	t.Helper()
	const size, inbox = 100, 1000
	b.PostRecv(uint64(seed), inbox, size+verbs.GRHSize)
	pair.Fill(a.Buf[:size], seed)
	a.Do(a.Request(verbs.OpSend, b, size))
	wc := b.Received(verbs.Success)
	require.EqualValues(t, seed, wc.ID)
	requireSame(t, a.Buf[:size], b.Buf[inbox+wc.ByteLen-size:][:size])
}

// together runs work on n goroutines, and fails the test with their errors.
func together(t *testing.T, n int, work func(i int) error) {
	t.Helper()
	errs := make(chan error, n)
	for i := range n {
		go func() {
			err := work(i)
			if err != nil {
				err = fmt.Errorf("worker %d: %w", i, err)
			}
			errs <- err
		}()
	}
	for range n {
		select {
		case err := <-errs:
			assert.NoError(t, err)
		case <-time.After(2 * testenv.Patience):
			t.Fatal("a worker hangs")
		}
	}
}
