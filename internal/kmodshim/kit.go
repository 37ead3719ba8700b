package kmodshim

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

const readSize = 64 << 10

// kit is what a thread needs to do I/O. There are as many as threads have ever
// done so at once, whatever the number of QPs.
type kit struct {
	busy  atomic.Bool
	batch *tcpbind.Batch

	buffers [tcpbind.BatchSize][]byte
	reads   [tcpbind.BatchSize]read
	plain   []byte // what TLS has opened
	cipher  []byte // a spare buffer for it to seal into
	parts   [][]byte
	events  [64]tcpbind.Event
	ready   []*link
	spare   []*qp.Output
}

// kits is a pool that never shrinks, since a ring cannot be closed.
type kits struct {
	uring bool
	mu    sync.Mutex
	all   atomic.Pointer[[]*kit]
}

var uringKits, plainKits = &kits{uring: true}, &kits{}

// take returns a free kit and its index, trying hint first. It fails only for want of a ring.
func (p *kits) take(hint int) (*kit, int, error) {
	var all []*kit
	if list := p.all.Load(); list != nil {
		all = *list
	}
	if hint < len(all) && all[hint].busy.CompareAndSwap(false, true) {
		return all[hint], hint, nil
	}
	for i, k := range all {
		if k.busy.CompareAndSwap(false, true) {
			return k, i, nil
		}
	}
	batch, err := tcpbind.NewBatch(p.uring)
	if err != nil {
		return nil, 0, err
	}
	k := &kit{batch: batch}
	k.busy.Store(true)
	p.mu.Lock()
	defer p.mu.Unlock()
	if list := p.all.Load(); list != nil {
		all = *list
	}
	grown := append(slices.Clip(all), k)
	p.all.Store(&grown)
	return k, len(all), nil
}

// tools returns the kit that g has until it is unlocked.
func (g *group) tools() *kit {
	if g.kit == nil {
		g.borrowKit()
	}
	return g.kit
}

func (g *group) borrowKit() {
	var err error
	if g.kit, g.lastKit, err = g.dev.kits.Load().take(g.lastKit); err != nil {
		g.dev.fallBack(err)
		g.borrowKit()
	}
}

// keepsKit reports whether g keeps its kit from call to call, as a few may during a lease.
func (g *group) keepsKit() bool {
	const most = 8
	return g.rules.Leased() && g.lastKit < most && g.kit.batch.Lost() == nil
}

// returnKit gives back g's kit. One that has lost its ring is never lent again.
func (g *group) returnKit() {
	if err := g.kit.batch.Lost(); err != nil {
		g.dev.fallBack(err)
	} else {
		g.kit.busy.Store(false)
	}
	g.kit = nil
}

// fallBack moves the whole device to epoll, so that one name stays true of all its I/O.
func (d *Device) fallBack(why error) {
	if d.kits.Swap(plainKits).uring {
		d.log.Warnf("using epoll from now on, since io_uring has failed: %v", why)
	}
}

func (k *kit) buffer(i int) []byte {
	if k.buffers[i] == nil {
		k.buffers[i] = make([]byte, readSize)
	}
	return k.buffers[i]
}

// next returns the empty batch that output will give out.
func (k *kit) next() *qp.Output {
	if len(k.spare) == 0 {
		k.spare = append(k.spare, new(qp.Output))
	}
	return k.spare[len(k.spare)-1]
}

func (k *kit) output(limit int) *qp.Output {
	out := k.next()
	k.spare = k.spare[:len(k.spare)-1]
	out.SetLimit(limit)
	return out
}

// recycle empties out now, while no message waits for it.
func (k *kit) recycle(out *qp.Output) {
	const keep = 4 * tcpbind.BatchSize
	if len(k.spare) < keep {
		out.Reset(0)
		k.spare = append(k.spare, out)
	}
}
