package provider_test

import (
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Bursts that are polled for at once teach the engine to hold posts, so the fault is found during Modify.
func TestModifyRevivesNoQP(t *testing.T) {
	for _, next := range []verbs.QPState{verbs.StateRTS, verbs.StateSQD} {
		for range 5 {
			a, b := pair.New(t, pair.Config{})
			wr := a.Request(verbs.OpWrite, b, 8)
			var wcs [8]verbs.WC
			for range 200 {
				for range wcs {
					_ = a.QP.PostSend(wr)
				}
				for done := 0; done < len(wcs); {
					done += a.SendCQ.Poll(wcs[:])
				}
			}
			for range 20 {
				a.SendCQ.Poll(wcs[:])
			}
			wr.SGList[0].LKey ^= 0x5500
			_ = a.QP.PostSend(wr)
			assert.Error(t, a.QP.Modify(verbs.QPAttr{State: next}, verbs.AttrState))
			a.Sent(verbs.LocProtErr)
			assert.Equal(t, verbs.StateErr, a.QP.State())
		}
	}
}

func liveHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestNothingIsKeptForAbsentDestinations(t *testing.T) {
	const destinations = 10000
	a, b := pair.New(t, ud)
	exchange(t, a, b, 1)
	before := liveHeap()
	wr := a.Request(verbs.OpSend, b, 4096)
	for i := range uint32(destinations) {
		wr.Dest.QPN = 1000<<14 + i // beyond the ports
		if i%50 == 0 {
			wr.Dest.QPN = b.QP.Num() ^ (1 + i)
		}
		a.Do(wr)
	}
	awaitDropped(t, a, destinations)
	testenv.Eventually(t, "the memory to be freed", func() bool { return liveHeap()-before < destinations*4096/3 })
	exchange(t, a, b, 2)
}

func TestBuffersGoWithTheirDroppedDatagrams(t *testing.T) {
	const destinations, burst = 50, 64
	a, b := pair.New(t, ud)
	exchange(t, a, b, 1)
	before, wr := liveHeap(), a.Request(verbs.OpSend, b, 4096)
	for i := range uint32(destinations) {
		wr.Dest.QPN = b.QP.Num() ^ (1 + i)
		a.Post(slices.Repeat([]verbs.SendWR{wr}, burst)...)
		for range burst {
			a.Sent(verbs.Success)
		}
	}
	awaitDropped(t, a, destinations*burst)
	assert.Less(t, liveHeap()-before, int64(destinations*burst*4096/3))
}

func TestNoSocketIsKeptForAGroupThatWasOnlySentTo(t *testing.T) {
	testenv.NeedNamespaces(t)
	const groups = 100
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	a, b := pair.New(t, ud)
	before, wr := descriptors(), a.Request(verbs.OpSend, b, 8)
	for i := range byte(groups) {
		wr.Dest.GID, wr.Dest.QPN = verbs.GIDOf(netip.AddrFrom4([4]byte{239, 1, 1, i})), verbs.MulticastQPN
		a.Do(wr)
	}
	assert.Zero(t, a.QP.Stats().Dropped)
	testenv.Eventually(t, "the sockets to close", func() bool { return descriptors() < before+groups/10 })
}
