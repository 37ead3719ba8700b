package cq

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestEachCompletionGoesToOnePoller(t *testing.T) {
	const count = 200000
	var turn, shown atomic.Uint64
	q, err := New(Config{Size: count}, nil)
	require.NoError(t, err)
	q.SetShelf(Shelf{Turn: &turn, Put: func(wc *verbs.WC) { shown.Store(wc.ID) }})

	var fromShelf, fromQueue []uint64
	var done atomic.Bool
	var poller sync.WaitGroup
	poller.Go(func() {
		for !done.Load() {
			if seen := turn.Load(); seen%2 == 0 {
				runtime.Gosched()
			} else if id := shown.Load(); turn.CompareAndSwap(seen, seen+1) {
				fromShelf = append(fromShelf, id)
			}
		}
	})
	var wcs [2]verbs.WC
	for id := range uint64(count) {
		q.Push(&verbs.WC{ID: id}, false, nil, 0)
		for q.Offer(); id%1000 == 0 && q.Len() > 0; {
			runtime.Gosched()
		}
		if id%2 == 1 {
			for _, wc := range wcs[:q.Poll(wcs[:])] {
				fromQueue = append(fromQueue, wc.ID)
			}
		}
	}
	done.Store(true)
	poller.Wait()

	all := slices.Sorted(slices.Values(slices.Concat(fromShelf, fromQueue)))
	require.Equal(t, count, len(all))
	require.Equal(t, count, len(slices.Compact(all)))
}
