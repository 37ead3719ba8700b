package provider_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A caller is one end of a connection, with the memory that its peer can reach.
type caller struct {
	*provider.Conn
	end   *pair.End
	there provider.Remote // the peer's
}

// narrow has far fewer slots than the tests have goroutines.
var narrow = provider.ConnAttr{QP: provider.QPInitAttr{Cap: verbs.QPCap{MaxSendWR: 4, MaxRecvWR: 4}}}

func callers(t *testing.T, c pair.Config, attr provider.ConnAttr) (a, b caller) {
	l, endA, endB := listening(t, c)
	server, client := meet(t, l, endB.PD, attr, attr)
	return caller{server, endA, endB.MR.Remote()}, caller{client, endB, endA.MR.Remote()}
}

func onWires(t *testing.T, c pair.Config, test func(t *testing.T, c pair.Config)) {
	t.Run("tcp", func(t *testing.T) { test(t, c) })
	t.Run("roce", func(t *testing.T) { test(t, roceConfig(t, c)) })
}

func opError(t *testing.T, err error) *provider.OpError {
	t.Helper()
	e, ok := errors.AsType[*provider.OpError](err)
	require.True(t, ok, "%#v", err)
	return e
}

// inBackground starts n calls, and returns what waits for their errors.
func inBackground(n int, call func() error) (wait func() []error) {
	var wg sync.WaitGroup
	errs := make([]error, n)
	for i := range errs {
		wg.Go(func() { errs[i] = call() })
	}
	return func() []error {
		wg.Wait()
		return errs
	}
}

func awaitQueued(t *testing.T, qp *provider.QP, n int) {
	testenv.Eventually(t, "the sends to be posted", func() bool { return qp.Stats().SendQueued == n })
}

func TestBlockingCallsOfEverySize(t *testing.T) {
	onWires(t, pair.Config{Size: 17 << 20}, func(t *testing.T, c pair.Config) {
		ctx := pair.Context(t)
		a, b := callers(t, c, provider.ConnAttr{Blocking: provider.BlockingAttr{MaxMessage: 1 << 20, Receives: 2}})
		for i, size := range []int{0, 1, 64, 65, 1024, 1025, 100 << 10, 1 << 20, 17 << 20, 3, 0} {
			want, got := pair.Fill(make([]byte, size), byte(i)), make([]byte, size)
			require.NoError(t, a.WriteImm(ctx, want, a.there, 7))
			assert.Equal(t, provider.Message{Len: size, Imm: 7, HasImm: true, Written: true}, must(b.RecvMsg(ctx, nil)))
			requireSame(t, want, b.end.Buf[:size])
			require.NoError(t, a.Read(ctx, got, a.there))
			requireSame(t, want, got)
			if size <= 1<<20 {
				clear(got)
				require.NoError(t, b.SendImm(ctx, want, 0))
				assert.Equal(t, provider.Message{Len: size, HasImm: true}, must(a.RecvMsg(ctx, got)))
				requireSame(t, want, got)
			}
		}
		word := a.there.Add(64)
		require.NoError(t, a.Write(ctx, binary.NativeEndian.AppendUint64(nil, 40), word))
		assert.Equal(t, []uint64{40, 42, 42, 9}, []uint64{
			must(a.FetchAdd(ctx, word, 2)), must(a.CompareSwap(ctx, word, 41, 8)), must(a.CompareSwap(ctx, word, 42, 9)), must(a.FetchAdd(ctx, word, 0)),
		})
		read := a.end.Request(verbs.OpRead, b.end, 5000)
		read.ID, read.Flags = 99, 0
		assert.EqualValues(t, 99, must(a.Do(ctx, read)).ID)
		requireSame(t, b.end.Buf[:5000], a.end.Buf[:5000])
	})
}

// sometimesBrief returns ctx, or one that ends within about a round trip.
func sometimesBrief(ctx context.Context, r *rand.Rand) (context.Context, context.CancelFunc) {
	if r.IntN(2) == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, time.Duration(r.IntN(1<<r.IntN(21))))
}

// happens reports whether a call's request has reached the peer or will.
func happens(err error) (bool, error) {
	if e, ok := errors.AsType[*provider.OpError](err); ok && errors.Is(e, context.DeadlineExceeded) {
		return e.InFlight, nil
	}
	return err == nil, err
}

// numbered returns a message whose length and bytes follow from its number.
func numbered(id uint32) []byte {
	size := 4 + int(id*7919%(1<<(4+id%12)))
	return append(binary.BigEndian.AppendUint32(nil, id), pair.Fill(make([]byte, size-4), byte(id))...)
}

func TestRandomCancellationLosesAndRepeatsNoMessage(t *testing.T) {
	const senders, receivers, each = 12, 4, 150
	onWires(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		ctx := pair.Context(t)
		a, b := callers(t, c, narrow)
		var sent [senders][]uint32
		var received [receivers][]uint32
		sending := inBackground(1, func() error {
			together(t, senders, func(i int) error {
				r := rand.New(rand.NewPCG(1, uint64(i)))
				for id := uint32(i * each); id < uint32((i+1)*each); id++ {
					brief, cancel := sometimesBrief(ctx, r)
					p := numbered(id)
					did, err := happens(a.Send(brief, p))
					cancel()
					clear(p) // it is ours again
					if err != nil {
						return err
					} else if did {
						sent[i] = append(sent[i], id)
					}
				}
				return nil
			})
			return errors.Join(a.Write(ctx, nil, a.there), a.Close()) // that write is behind all that are in flight
		})
		together(t, receivers, func(i int) error {
			r, buf := rand.New(rand.NewPCG(2, uint64(i))), make([]byte, 64<<10)
			for {
				brief, cancel := sometimesBrief(ctx, r)
				n, err := b.Recv(brief, buf)
				cancel()
				switch id := binary.BigEndian.Uint32(buf); {
				case errors.Is(err, io.EOF):
					return nil
				case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
				case err != nil || !bytes.Equal(buf[:n], numbered(id)):
					return errors.Join(fmt.Errorf("message %d of %d bytes", id, n), err)
				default:
					received[i] = append(received[i], id)
				}
			}
		})
		require.NoError(t, sending()[0])
		all := slices.Concat(sent[:]...)
		assert.Less(t, len(all), senders*each, "no send was cancelled")
		assert.Equal(t, all, slices.Sorted(slices.Values(slices.Concat(received[:]...))))
	})
}

func TestRandomCancellationGivesEachCallerItsOwnResult(t *testing.T) {
	const workers, rounds, room = 16, 100, 32 << 10
	onWires(t, pair.Config{Size: (workers + 1) * room}, func(t *testing.T, c pair.Config) {
		ctx := pair.Context(t)
		a, _ := callers(t, c, narrow)
		var added [workers]uint64
		together(t, workers, func(i int) error {
			r, mine, model := rand.New(rand.NewPCG(3, uint64(i))), a.there.Add((i+1)*room), make([]byte, room)
			step := func(brief context.Context) error {
				p := pair.Fill(make([]byte, 1+r.IntN(room>>r.IntN(12))), byte(r.Uint32()))
				want := bytes.Clone(p)
				switch r.IntN(3) {
				case 0:
					did, err := happens(a.Write(brief, p, mine))
					if clear(p); did {
						copy(model, want)
					}
					return err
				case 1:
					did, err := happens(second(a.FetchAdd(brief, a.there, 1)))
					if did {
						added[i]++
					}
					return err
				}
				err := a.Read(brief, p, mine)
				if err == nil {
					want = model[:len(p)]
				}
				// By the end of a later request, a cancelled read has had its result.
				if err := errors.Join(second(happens(err)), a.Read(ctx, nil, mine)); err != nil || !bytes.Equal(want, p) {
					return errors.Join(fmt.Errorf("a read of %d bytes", len(p)), err)
				}
				return nil
			}
			for range rounds {
				brief, cancel := sometimesBrief(ctx, r)
				err := step(brief)
				if cancel(); err != nil {
					return err
				}
			}
			return nil
		})
		var total uint64
		for _, n := range added {
			total += n
		}
		assert.Equal(t, total, must(a.FetchAdd(ctx, a.there, 0)))
	})
}

func TestWhatACancelledCallLeaves(t *testing.T) {
	ctx := pair.Context(t)
	a, b := callers(t, pair.Config{}, narrow)
	pair.Fill(b.end.Buf, 1)
	require.NoError(t, a.Write(ctx, nil, a.there))
	cancelled := func(queued int, call func(context.Context) error) *provider.OpError {
		brief, cancel := context.WithCancel(ctx)
		wait := inBackground(1, func() error { return call(brief) })
		awaitQueued(t, a.QP, queued)
		cancel()
		err := wait()[0]
		require.ErrorIs(t, err, context.Canceled)
		return opError(t, err)
	}
	// The peer has no receives yet, so all of these wait.
	want, buf := pair.Fill(make([]byte, 5000), 2), make([]byte, 5000)
	for i := range 3 {
		copy(buf, want)
		assert.True(t, cancelled(i+1, func(ctx context.Context) error { return a.Send(ctx, buf) }).InFlight)
		clear(buf)
	}
	assert.True(t, cancelled(4, func(ctx context.Context) error { return a.Read(ctx, buf, a.there) }).InFlight)
	assert.False(t, opError(t, a.Send(pair.Within(t, moment), []byte("finds the queue full"))).InFlight)

	last := inBackground(1, func() error { return a.Send(ctx, []byte("last")) })
	got := make([]byte, 5000)
	for range 3 {
		requireSame(t, want, got[:must(b.Recv(ctx, got))])
	}
	assert.Equal(t, "last", string(got[:must(b.Recv(ctx, got))]))
	assert.NoError(t, last()[0])
	requireZero(t, buf)
}

func TestACancelledDoEndsTheQP(t *testing.T) {
	ctx := pair.Context(t)
	a, b := callers(t, pair.Config{}, narrow)
	other := inBackground(1, func() error { return a.Send(ctx, nil) })
	awaitQueued(t, a.QP, 1)
	brief, cancel := context.WithCancel(ctx)
	do := inBackground(1, func() error { return second(a.Do(brief, a.end.Request(verbs.OpRead, b.end, 5000))) })
	awaitQueued(t, a.QP, 2)
	cancel()
	assert.Equal(t, &provider.OpError{Op: "RDMA_READ", Status: verbs.WRFlushErr, Err: context.Canceled, InFlight: true}, do()[0])
	assert.Equal(t, verbs.StateErr, a.State())
	assert.ErrorContains(t, other()[0], "Do was cancelled")
	assert.NotErrorIs(t, other()[0], context.Canceled)
}

func TestAMessageOutlastsAShortBuffer(t *testing.T) {
	ctx := pair.Context(t)
	a, b := callers(t, pair.Config{}, provider.ConnAttr{Blocking: provider.BlockingAttr{MaxMessage: 5}})
	require.NoError(t, a.Send(ctx, []byte("hello")))
	m, err := b.RecvMsg(ctx, make([]byte, 4))
	require.ErrorIs(t, err, io.ErrShortBuffer)
	buf := make([]byte, m.Len)
	assert.Equal(t, "hello", string(buf[:must(b.Recv(ctx, buf))]))

	assert.ErrorIs(t, a.Send(ctx, []byte("hello!")), verbs.RemInvReqErr)
	err = second(b.Recv(ctx, make([]byte, 100)))
	assert.Equal(t, verbs.LocLenErr, opError(t, err).Status)
	assert.ErrorContains(t, err, "MaxMessage")
}

// callStates returns the state of each goroutine that is in a blocking call, or stands in for one.
func callStates() (states []string) {
	buf := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(buf[:runtime.Stack(buf, true)]), "\n\n") {
		if strings.Contains(stack, "provider.(*Blocking)") {
			states = append(states, stack[strings.Index(stack, "[")+1:strings.IndexAny(stack, ",]")])
		}
	}
	return states
}

func TestClosingWhileCallsWait(t *testing.T) {
	for name, closer := range map[string]func(caller) error{
		"Conn": caller.Close, "QP": func(c caller) error { return c.QP.Close() }, "Device": func(c caller) error { return c.end.Device.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			ctx := pair.Context(t)
			a, _ := callers(t, pair.Config{}, narrow)
			assert.ErrorIs(t, a.Send(pair.Within(t, moment), nil), context.DeadlineExceeded)
			sends := inBackground(10, func() error { return a.Send(ctx, make([]byte, 2000)) })
			receives := inBackground(3, func() error { return second(a.Recv(ctx, nil)) })
			awaitQueued(t, a.QP, 4)
			testenv.Eventually(t, "all to sleep", func() bool { return slices.Equal(callStates(), slices.Repeat([]string{"select"}, 14)) })
			require.NoError(t, closer(a))
			for _, err := range slices.Concat(sends(), receives(), []error{a.Read(ctx, make([]byte, 1<<20), a.there), second(a.Recv(ctx, nil))}) {
				assert.ErrorIs(t, err, provider.ErrClosed)
			}
			testenv.Eventually(t, "the cancelled send's goroutine to end", func() bool { return len(callStates()) == 0 })
		})
	}
}

func TestBlockingCallsAndPostsDoNotMix(t *testing.T) {
	ctx := pair.Context(t)
	a, b := callers(t, pair.Config{}, provider.ConnAttr{})
	require.NoError(t, b.PostRecv(verbs.RecvWR{ID: 5}))
	require.NoError(t, a.Send(ctx, nil))
	assert.EqualValues(t, 5, must(b.RecvCQ().Next(ctx)).ID)
	require.NoError(t, b.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled, Inline: []byte("x")}))
	must(b.SendCQ().Next(ctx))
	assert.Zero(t, a.RecvCQ().Poll(make([]verbs.WC, 1)))

	pd := a.end.PD
	adopt := func(attr provider.QPInitAttr, with provider.BlockingAttr) error {
		qp := must(pd.CreateQP(attr))
		require.NoError(t, qp.Connect(qp.Endpoint()))
		return second(provider.NewBlocking(qp, with))
	}
	for i, err := range []error{
		b.Send(ctx, nil), second(b.Recv(ctx, nil)), a.PostSend(verbs.SendWR{}), a.PostRecv(verbs.RecvWR{}), second(a.RecvCQ().Next(ctx)),
		a.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState), second(provider.NewBlocking(a.QP, provider.BlockingAttr{})),
		second(pd.CreateQP(provider.QPInitAttr{SendCQ: a.SendCQ()})), second(a.FetchAdd(ctx, a.there.Add(4), 1)),
		a.Send(ctx, pair.Memory(t, 1<<31+1)), second(a.Do(ctx, verbs.SendWR{Opcode: verbs.OpTSO})),
		second(provider.NewBlocking(must(pd.CreateQP(provider.QPInitAttr{})), provider.BlockingAttr{})),
		adopt(provider.QPInitAttr{Type: verbs.UC}, provider.BlockingAttr{}), adopt(provider.QPInitAttr{RecvCQ: a.end.RecvCQ}, provider.BlockingAttr{}),
		adopt(provider.QPInitAttr{}, provider.BlockingAttr{MaxMessage: -1}), adopt(provider.QPInitAttr{}, provider.BlockingAttr{Receives: 129}),
		adopt(provider.QPInitAttr{}, provider.BlockingAttr{MaxMessage: 1 << 31, Receives: 128}),
	} {
		assert.ErrorIs(t, err, provider.ErrInvalid, i)
	}
	assert.Equal(t, 1, must(a.Recv(ctx, make([]byte, 1))), "none of that has done harm")
}

func TestBlockingCallsAllocateNothing(t *testing.T) {
	ctx, p := t.Context(), make([]byte, 2000)
	e := pair.Open(t, pair.Config{})
	qp := must(e.PD.CreateQP(provider.QPInitAttr{}))
	require.NoError(t, qp.Connect(qp.Endpoint()))
	b := must(provider.NewBlocking(qp, provider.BlockingAttr{}))
	round := func() {
		check(b.Send(ctx, p[:8]))
		must(b.Recv(ctx, p))
		check(b.Read(ctx, p, e.MR.Remote()))
		must(b.FetchAdd(ctx, e.MR.Remote(), 1))
	}
	// A call that sleeps makes a channel, so take the best of many.
	least := testing.AllocsPerRun(1, round)
	for i := 0; i < 5000 && least > 0; i++ {
		least = min(least, testing.AllocsPerRun(1, round))
	}
	assert.Zero(t, least)
}

func TestABlockingKeepsLittleMemory(t *testing.T) {
	const size = 4 << 20
	ctx := pair.Context(t)
	a, b := callers(t, pair.Config{Size: size}, provider.ConnAttr{})
	before := liveHeap()
	first := inBackground(1, func() error { return a.Send(ctx, nil) }) // holds up the rest
	awaitQueued(t, a.QP, 1)
	writes := inBackground(16, func() error { return a.Write(ctx, a.end.Buf, a.there) })
	awaitQueued(t, a.QP, 17)
	must(b.Recv(ctx, nil))
	require.NoError(t, errors.Join(append(writes(), first()...)...))
	assert.Less(t, liveHeap()-before, int64(32<<20))
	require.NoError(t, a.Close())
	testenv.Eventually(t, "the memory to be freed", func() bool { return liveHeap()-before < 8<<20 })
	runtime.KeepAlive(a)
}
