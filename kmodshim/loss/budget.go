package loss

import (
	"hash/maphash"
	"net/netip"
	"sync/atomic"
)

const (
	// A probe, its answer and TCP's acknowledgements of them are six packets at most, and a request and its answer are two. So where
	// nothing is lost, and once firstProbes have been spent, probing adds under 1%.
	sendsPerProbe, firstProbes = 512, 32
	// A loss shows that probes are worth sending.
	probesPerLoss = 64
	// maxSaved bounds the probes that a slow or stopped process can draw, however many connections wait for it.
	maxSaved = 256
)

// A Budget is the probes that some connections may send between them. The zero value is
// ready, and it is safe for concurrent use.
type Budget struct {
	saved atomic.Int64 // in sends, beyond firstProbes
}

func (b *Budget) earn(sends int) {
	const most = (maxSaved - firstProbes) * sendsPerProbe
	for old := b.saved.Load(); old < most && !b.saved.CompareAndSwap(old, min(old+int64(sends), most)); old = b.saved.Load() {
	}
}

func (b *Budget) spent() bool { return b.saved.Load()-sendsPerProbe < -firstProbes*sendsPerProbe }

func (b *Budget) spend() bool {
	for old := b.saved.Load(); old-sendsPerProbe >= -firstProbes*sendsPerProbe; old = b.saved.Load() {
		if b.saved.CompareAndSwap(old, old-sendsPerProbe) {
			return true
		}
	}
	return false
}

// Budgets has one for each host, in fixed space: now and then two hosts share.
type Budgets [256]Budget

var seed = maphash.MakeSeed()

// Of returns a host's.
func (b *Budgets) Of(host netip.Addr) *Budget {
	return &b[maphash.Comparable(seed, host.As16())%uint64(len(b))]
}
