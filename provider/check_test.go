package provider_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// victim is a test that is meant to fail.
type victim struct {
	testing.TB
	mu     sync.Mutex
	errors []string
}

func (v *victim) Errorf(format string, args ...any) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.errors = append(v.errors, fmt.Sprintf(format, args...))
}

func underCheck(t provider.Test, more ...provider.Option) pair.Config {
	return pair.Config{Size: 4 << 20, Options: append(more, provider.WithCheck(t))}
}

func TestCheckFailsTheTestAtThePost(t *testing.T) {
	for ignored, reports := range map[string]int{"": 1, "send-buffer": 0} {
		v := &victim{TB: t}
		a, b := pair.New(t, underCheck(v, provider.WithIgnore(ignored)))
		var line int
		for range 3 {
			_, _, line, _ = runtime.Caller(0)
			require.NoError(t, a.QP.PostSend(a.Request(verbs.OpWrite, b, 64)))
			a.Buf[10]++
			a.Sent(verbs.Success)
		}
		require.Len(t, v.errors, reports)
		for _, text := range v.errors {
			assert.Regexp(t, fmt.Sprintf(`(?s)error \[send-buffer\].*posted at \S*/check_test.go:%d `, line+1), text)
		}
	}
}

func TestASeedFixesTheChoices(t *testing.T) {
	polls := func(seed uint64) (counts []int) {
		a, b := pair.New(t, underCheck(t, provider.WithSeed(seed)))
		for i := range 100 {
			b.PostRecv(0, i, 1)
			a.Do(a.Request(verbs.OpSend, b, 1))
		}
		for left := 100; left > 0; left -= counts[len(counts)-1] {
			counts = append(counts, b.RecvCQ.Poll(make([]verbs.WC, 8)))
		}
		return counts
	}
	assert.Equal(t, polls(1), polls(1))
	assert.NotEqual(t, polls(1), polls(2))
}

func TestGoroutinesMayRaceForThePeersMemory(t *testing.T) {
	a, _ := callers(t, underCheck(t), provider.ConnAttr{})
	c, d := pair.New(t, underCheck(t))
	ctx, other := pair.Context(t), c.Sibling(provider.QPInitAttr{})
	pair.Connect(other, d.Sibling(provider.QPInitAttr{}))
	var all sync.WaitGroup
	for i, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
		all.Go(func() {
			end, wr := []*pair.End{c, other}[i], c.Request(op, d, 64)
			wr.SGList = c.Range(i*64, 64)
			for range 200 {
				assert.NoError(t, end.QP.PostSend(wr))
				assert.NoError(t, second(end.SendCQ.Next(ctx)))
			}
		})
		all.Go(func() {
			for range 200 {
				assert.NoError(t, a.Read(ctx, make([]byte, 8), a.there))
				assert.NoError(t, second(a.FetchAdd(ctx, a.there, 1)))
			}
		})
	}
	all.Wait()
}

// Whatever liberties the device takes, a program that keeps the rules gets the right bytes and no report.
func TestRightTrafficPassesTheCheck(t *testing.T) {
	const slots, slotSize = 16, 256 << 10
	for name, tune := range map[string]func(pair.Config) pair.Config{
		"default": func(c pair.Config) pair.Config { return c },
		"roce":    func(c pair.Config) pair.Config { return roceConfig(t, c) },
		"lanes": func(c pair.Config) pair.Config {
			c.Options = append(c.Options, provider.WithLocal("tcp"), provider.WithLanes(3), provider.WithFaults("reset:every=97"))
			return c
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair.New(t, tune(underCheck(t, provider.WithSeed(7))))
			random := rand.New(rand.NewPCG(1, 2))
			for round := range 25 {
				var checks []func()
				for slot := range slots {
					at := slot*slotSize + random.IntN(9)
					n := 1 + random.IntN([]int{16, 2000, slotSize - 16}[random.IntN(3)])
					cut := random.IntN(n + 1)
					op := []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead}[random.IntN(4)]
					from, to := a.Buf[at:][:n+1], b.Buf[at:][:n+1]
					if op == verbs.OpRead {
						from, to = to, from
					}
					want := append(bytes.Clone(pair.Fill(from, byte(round+slot))[:n]), to[n])
					receives := op == verbs.OpSend || op == verbs.OpWriteImm
					if receives {
						require.NoError(t, b.QP.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{b.MR.SGE(at, n-cut), b.MR.SGE(at+n-cut, cut+1)}}))
					}
					a.Post(verbs.SendWR{
						Opcode: op, Flags: verbs.SendSignaled, SGList: []verbs.SGE{a.MR.SGE(at, cut), a.MR.SGE(at+cut, n-cut)},
						RemoteAddr: b.MR.Addr() + uint64(at), RKey: b.MR.RKey(),
					})
					checks = append(checks, func() {
						a.Sent(verbs.Success)
						if receives {
							require.EqualValues(t, n, b.Received(verbs.Success).ByteLen)
						}
						require.True(t, bytes.Equal(want, to), "round %d: %v of %d bytes", round, op, n)
					})
				}
				for _, check := range checks {
					check()
				}
			}
		})
	}
}
