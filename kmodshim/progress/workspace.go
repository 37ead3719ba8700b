package progress

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
)

const readSize = 64 << 10

// workspace is what a thread needs to do I/O. There are as many as threads have ever
// done so at once, whatever the number of QPs.
type workspace struct {
	busy  atomic.Bool
	batch *sockio.Batch

	first   *[readSize]byte // is buffers[0]
	buffers [sockio.BatchSize][]byte
	reads   [sockio.BatchSize]read
	plain   []byte // what TLS has opened
	cipher  []byte // a spare buffer for it to seal into
	parts   [][]byte
	events  [64]sockio.Event
	ready   []*Conn
	rung    []*Conn // Peekers whose bells have been answered
	spare   []*link.Output
}

// workspaces is a pool that never shrinks, since a ring cannot be closed.
type workspaces struct {
	uring bool
	mu    sync.Mutex
	all   atomic.Pointer[[]*workspace]
}

var uringWorkspaces, plainWorkspaces = &workspaces{uring: true}, &workspaces{}

// take returns a free workspace and its index, trying hint first. It fails only for want of a ring.
func (p *workspaces) take(hint int) (*workspace, int, error) {
	var all []*workspace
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
	batch, err := sockio.NewBatch(p.uring)
	if err != nil {
		return nil, 0, err
	}
	k := &workspace{batch: batch, first: new([readSize]byte)}
	k.buffers[0] = k.first[:]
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

// work returns the workspace that g has until it is unlocked.
func (g *Group) work() *workspace {
	if g.workspace == nil {
		g.borrowWorkspace()
	}
	return g.workspace
}

func (g *Group) borrowWorkspace() {
	var err error
	g.unfinished = true
	if g.workspace, g.lastWorkspace, err = g.engine.workspaces.Load().take(g.lastWorkspace); err != nil {
		g.engine.fallBack(err)
		g.borrowWorkspace()
	}
}

// keepsWorkspace reports whether g keeps its workspace from call to call, as a few may while they are spun on.
func (g *Group) keepsWorkspace() bool {
	const most = 8
	return g.spin.on && g.lastWorkspace < most && g.workspace.batch.Lost() == nil
}

// run carries out the workspace's batch.
func (g *Group) run() {
	g.workspace.batch.Run()
	if g.workspace.batch.Lost() != nil {
		g.unfinished = true
	}
}

// returnWorkspace gives back g's workspace. One that has lost its ring is never lent again.
func (g *Group) returnWorkspace() {
	if err := g.workspace.batch.Lost(); err != nil {
		g.engine.fallBack(err)
	} else {
		g.workspace.busy.Store(false)
	}
	g.workspace = nil
}

// fallBack moves the whole device to epoll, so that one name stays true of all its I/O.
func (e *Engine) fallBack(why error) {
	if e.workspaces.Swap(plainWorkspaces).uring {
		e.log.Warnf("using epoll from now on, since io_uring has failed: %v", why)
	}
}

func (k *workspace) buffer(i int) []byte {
	if k.buffers[i] == nil {
		k.buffers[i] = make([]byte, readSize)
	}
	return k.buffers[i]
}

// next returns the empty batch that output will give out.
func (k *workspace) next() *link.Output {
	if len(k.spare) == 0 {
		k.spare = append(k.spare, new(link.Output))
	}
	return k.spare[len(k.spare)-1]
}

func (k *workspace) output(limit int) *link.Output {
	out := k.next()
	k.spare = k.spare[:len(k.spare)-1]
	out.SetLimit(limit)
	return out
}

// recycle empties out now, while no message waits for it.
func (k *workspace) recycle(out *link.Output) {
	const keep = 4 * sockio.BatchSize
	out.Reset(0)
	if len(k.spare) < keep {
		k.spare = append(k.spare, out)
	}
}
