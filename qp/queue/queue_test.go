package queue

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/verbs"
)

type owner struct{ overruns, withheld int }

func (o *owner) Notify()                  {}
func (o *owner) Arrived()                 {}
func (o *owner) Overrun()                 { o.overruns++ }
func (o *owner) Withheld()                { o.withheld++ }
func (o *owner) StartTimer(time.Duration) {}

func push(q *CQ, wc verbs.WC) {
	e := q.Reserve()
	e.ID, e.QPN, e.Status = wc.ID, wc.QPN, uint32(wc.Status)
	q.Commit(e, false)
}

func TestCQAgainstAList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size, lossy, o := rapid.IntRange(1, 70).Draw(t, "size"), rapid.Bool().Draw(t, "lossy"), new(owner)
		q, err := NewCQ(CQConfig{Size: size, IgnoreOverrun: lossy}, o)
		require.NoError(t, err)
		model, overrun, next := []verbs.WC{}, false, uint64(0)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				for range rapid.IntRange(1, 20).Draw(t, "n") {
					next++
					wc := verbs.WC{ID: next, QPN: uint32(next % 3)}
					push(q, wc)
					if len(model) == size && lossy {
						model = model[1:]
					}
					if overrun = overrun || len(model) == size; !overrun {
						model = append(model, wc)
					}
				}
			},
			"poll": func(t *rapid.T) {
				wcs := make([]verbs.WC, rapid.IntRange(0, 20).Draw(t, "room"))
				n := min(len(wcs), len(model))
				require.Equal(t, model[:n], wcs[:q.Poll(wcs)])
				model = model[n:]
			},
			"purge": func(t *rapid.T) {
				qpn := rapid.Uint32Range(0, 2).Draw(t, "qpn")
				q.Purge(qpn)
				model = slices.DeleteFunc(model, func(wc verbs.WC) bool { return wc.QPN == qpn })
			},
			"resize": func(t *rapid.T) {
				to := rapid.IntRange(1, 200).Draw(t, "to")
				if require.Equal(t, to < len(model), q.Resize(to) != nil); to >= len(model) {
					size = to
				}
			},
			"": func(t *rapid.T) {
				require.Equal(t, []any{len(model), overrun, overrun}, []any{q.Len(), q.Overrun(), o.overruns == 1})
			},
		})
	})
}

func TestFailedCompletionsWaitForRelease(t *testing.T) {
	o, wcs := new(owner), make([]verbs.WC, 4)
	q, _ := NewCQ(CQConfig{Size: 4}, o)
	for _, status := range []verbs.Status{verbs.Success, verbs.WRFlushErr, verbs.Success} {
		push(q, verbs.WC{Status: status})
	}
	assert.Equal(t, []int{1, 1}, []int{q.Poll(wcs), o.withheld})
	q.Release()
	assert.Equal(t, 2, q.Poll(wcs))
}

// Pollers take no lock, while the ring grows and loses another QP's entries under them.
func TestEachCompletionIsPolledOnce(t *testing.T) {
	const total, ours, theirs = 200_000, 1, 2
	q, _ := NewCQ(CQConfig{Size: MaxCQE}, new(owner))
	seen, left := make([]atomic.Int32, total), new(atomic.Int64)
	left.Store(total)
	var pollers sync.WaitGroup
	for range 3 {
		pollers.Go(func() {
			for wcs, last := make([]verbs.WC, 5), -1; left.Load() > 0; runtime.Gosched() {
				for _, wc := range wcs[:q.Poll(wcs)] {
					if wc.QPN == ours {
						assert.Greater(t, int(wc.ID), last)
						last = int(wc.ID)
						seen[wc.ID].Add(1)
						left.Add(-1)
					}
				}
			}
		})
	}
	for id := range uint64(total) {
		push(q, verbs.WC{ID: id, QPN: ours})
		push(q, verbs.WC{ID: id, QPN: theirs})
		if id%1000 == 0 {
			q.Purge(theirs)
		}
	}
	pollers.Wait()
	for id := range seen {
		require.EqualValues(t, 1, seen[id].Load(), "completion %d", id)
	}
}

func TestSendSlotsAreFreedByPolling(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		depth := rapid.SampledFrom([]uint32{0, 1, 3, 4, 300}).Draw(t, "depth")
		cq, _ := NewCQ(CQConfig{Size: 1000}, new(owner))
		var s Send
		require.NoError(t, s.Init(verbs.QPCap{MaxSendWR: depth, MaxSendSGE: 1}, 0, cq))
		defer s.Close()
		var freed uint64
		t.Repeat(map[string]func(*rapid.T){
			"post": func(t *rapid.T) {
				w := s.Claim(s.Posted())
				if require.Equal(t, s.Posted()-freed < uint64(depth), w != nil); w != nil {
					w.ID = s.Posted()
					require.True(t, s.Post(1))
				}
			},
			"finish": func(t *rapid.T) {
				s.Take()
				if s.Len() > 0 {
					require.Equal(t, s.Head(), s.Front().ID)
					s.Pop()
					if rapid.Bool().Draw(t, "signalled") {
						e := cq.Reserve()
						e.ID = s.Head()
						s.Report()
						cq.Commit(e, false)
					}
				}
			},
			"poll": func(*rapid.T) {
				if wc := make([]verbs.WC, 1); cq.Poll(wc) == 1 {
					freed = wc[0].ID
				}
			},
			"reset": func(*rapid.T) {
				cq.Purge(0)
				s.Reset()
				freed = s.Posted()
			},
		})
	})
}

func TestDoorbells(t *testing.T) {
	var r Recv
	require.NoError(t, r.Init(8, 1))
	assert.False(t, r.Post(1))
	r.Listen()
	assert.True(t, r.Post(1))
	r.Defer(2)
	assert.Equal(t, []bool{false, false, true}, []bool{r.Post(1), r.Post(1), r.Post(1)})
}
