package stream

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// engine is a GPU's: it makes its copies only when it is told to.
type engine struct {
	queue []func()
	err   error // of each from now on
	sizes []int // of the stores
}

// farMemory is a region that only its engine touches.
type farMemory struct {
	engine *engine
	bytes  []byte
}

func (m *farMemory) Begin(bool) bool { return false }
func (m *farMemory) End(bool)        {}
func (m *farMemory) Close()          {}
func (m *farMemory) Engine() any     { return m.engine }

func (m *farMemory) Start(c *mem.Copy) {
	e, at := m.engine, m.bytes[c.Addr-mem.RangeOf(m.bytes).Addr:][:len(c.Bytes)]
	e.queue = append(e.queue, func() {
		if e.err == nil && c.Store {
			e.sizes = append(e.sizes, copy(at, c.Bytes))
		} else if e.err == nil {
			copy(c.Bytes, at)
		}
		if e.err == nil && c.Change != nil {
			binary.NativeEndian.PutUint64(at, c.Change(binary.NativeEndian.Uint64(at)))
		}
		c.Finish(e.err)
	})
}

// finishCopies lets each engine make up to so many, and reports whether none is left.
func (n *node) finishCopies(most int) (all bool) {
	all = true
	for _, e := range slices.DeleteFunc(slices.Clone(n.engines), func(e *engine) bool { return e == nil }) {
		for i := 0; i < most && len(e.queue) > 0; i++ {
			e.queue[0]()
			e.queue = e.queue[1:]
		}
		all = all && len(e.queue) == 0
	}
	return all
}

// copy is finishCopies that tells the QP, and reports whether there was anything to tell.
func (n *node) copy(most int) bool {
	jobs := n.jobs
	if !n.finishCopies(most) {
		n.qp.Copied()
		return true
	}
	n.jobs = nil
	for _, job := range jobs {
		job[0]()
		job[1]()
	}
	return len(jobs) > 0
}

func TestWritesToAGPUOverlapAndAreAcknowledgedOnceTheyLand(t *testing.T) {
	a, b := newWorld(t, 0, nil)
	gpu, source, target := new(engine), noise(2*mem.BufferSize+4, 1), make([]byte, 2*mem.BufferSize+4)
	b.engines = []*engine{gpu}
	_, from := a.register(source)
	_, to := b.register(target)
	for range 2 {
		a.post(verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled, SGList: []verbs.SGE{from}, RemoteAddr: to.Addr, RKey: to.LKey})
	}
	exchange := func() {
		for _, n := range []*node{a, b} {
			n.transmit(1<<30, 1<<30)
			n.deliver(1<<30, false)
		}
	}
	exchange()
	require.Len(t, gpu.queue, 6)
	for copies := range 6 {
		require.Equal(t, copies/3, a.sends.Len())
		b.copy(1)
		exchange()
	}
	assert.Equal(t, 2, a.sends.Len())
	assert.Equal(t, []int{mem.BufferSize, mem.BufferSize - 4, 8}, gpu.sizes[:3])
	assert.Equal(t, source, target)
}

func TestACopyThatFailsFailsItsOwnRequest(t *testing.T) {
	broken := errors.New("the GPU fell off the bus")
	for _, op := range append(simulatedOps, verbs.OpAtomicWrite) {
		for _, size := range []int{8, 5000} {
			for side := range 2 {
				if size > 8 && (op == verbs.OpFetchAdd || op == verbs.OpCompareSwap) || op == verbs.OpAtomicWrite && side == 0 {
					continue
				}
				a, b := newWorld(t, 0, nil)
				faulty, gpu := []*node{a, b}[side], new(engine)
				faulty.engines = []*engine{gpu}
				_, local := a.register(make([]byte, size))
				_, remote := b.register(make([]byte, size))
				for id := range uint64(3) {
					b.receive(id, remote)
					a.post(verbs.SendWR{ID: id, Opcode: op, Flags: verbs.SendSignaled, SGList: []verbs.SGE{local}, RemoteAddr: remote.Addr, RKey: remote.LKey})
					if id == 0 {
						a.run(1<<20, 1<<20)
						gpu.err = broken
					}
				}
				a.run(1<<20, 1<<20)
				want := verbs.RemAccessErr
				if side == 0 {
					want = verbs.LocProtErr
				} else if op == verbs.OpSend || op == verbs.OpSendImm {
					want = verbs.RemOpErr
					assert.Equal(t, []verbs.Status{verbs.Success, verbs.LocProtErr, verbs.WRFlushErr}, statuses(drain(b.recvs)))
				}
				assert.Equal(t, []verbs.Status{verbs.Success, want, verbs.WRFlushErr}, statuses(drain(a.sends)), "%v of %d, side %d", op, size, side)
				assert.ErrorIs(t, faulty.qp.Err(), broken)
			}
		}
	}
}

func statuses(wcs []verbs.WC) (all []verbs.Status) {
	for _, wc := range wcs {
		all = append(all, wc.Status)
	}
	return all
}
