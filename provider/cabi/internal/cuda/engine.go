package cuda

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// engine makes the copies of one context, in order, on a stream of its own. That does not wait for the program's
// streams, whose kernels may be spinning until a copy lands.
type engine struct {
	context, id, stream uintptr

	mu      sync.Mutex
	queue   []job
	running bool // a goroutine is at work on the queue
}

type job struct {
	region *region
	*mem.Copy
}

// setUp has all that registration makes, since making it can wait for a kernel too. No copy takes its lock.
var setUp struct {
	sync.Mutex
	engines map[uintptr]*engine // by their contexts' IDs
	staging []byte
}

// engineOf returns the engine for some memory.
func engineOf(memory *attributes, staging uint64) (_ *engine, err error) {
	setUp.Lock()
	defer setUp.Unlock()
	e := &engine{context: memory.context}
	if e.context == 0 { // the virtual memory API's, or a pool's, which the runtime API uses in the primary context
		if e.context, err = primaryContext(memory.ordinal); err != nil {
			return nil, err
		}
	}
	if e.id, err = contextID(e.context); err != nil {
		return nil, err
	} else if known := setUp.engines[e.id]; known != nil {
		return known, nil
	}
	if setUp.staging == nil {
		if setUp.staging, err = mapStaging(int(staging)); err != nil {
			return nil, err
		}
		setUp.engines = map[uintptr]*engine{}
		mem.AddPinned(setUp.staging)
	}
	err = within(e.context, func() (err error) {
		_ = pin(setUp.staging) // another context may have, and without it copies are only slower
		e.stream, err = streamCreate.get(streamNonBlocking)
		return err
	})
	if err == nil {
		setUp.engines[e.id] = e
	}
	return e, err
}

// primaryContext returns a GPU's, which then lasts until the program resets it.
func primaryContext(ordinal uintptr) (uintptr, error) {
	device, err := deviceGet.get(ordinal)
	if err != nil {
		return 0, err
	}
	return primaryCtxRetain.get(device)
}

func (e *engine) submit(j job) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.queue = append(e.queue, j)
	if !e.running {
		e.running = true
		go func() {
			for batch := e.take(); len(batch) > 0; batch = e.take() {
				e.run(batch)
			}
		}()
	}
}

// take returns the jobs to wait for together. They are few, so that the first can be on its way while the next are copied.
func (e *engine) take() []job {
	e.mu.Lock()
	defer e.mu.Unlock()
	n := 0
	for size := 0; n < len(e.queue) && size <= mem.BufferSize; n++ {
		size += len(e.queue[n].Bytes)
	}
	batch := slices.Clone(e.queue[:n])
	clear(e.queue[:n])
	e.queue, e.running = e.queue[n:], n > 0
	return batch
}

var errContext = errors.New("the CUDA context of the GPU memory was destroyed while that was registered")

func (e *engine) run(batch []job) {
	// A destroyed context's handle must not be used, and memory that is still there shows that it is good.
	alive := false
	for _, j := range batch {
		if j.region.broken == nil {
			j.region.broken = j.region.parts(j.Addr, j.Bytes, (*allocation).check)
		}
		alive = alive || j.region.broken == nil
	}
	var err error
	if !alive {
		err = errContext
	} else if id, _ := contextID(e.context); id != e.id { // a primary context has been reset
		err = errContext
	} else {
		err = within(e.context, func() error { return e.copyAll(batch) })
	}
	for _, j := range batch {
		j.region.broken = cmp.Or(j.region.broken, err)
		j.Finish(j.region.broken)
		j.region.copies.Done()
	}
}

func (e *engine) copyAll(batch []job) error {
	for _, j := range batch {
		switch {
		case j.region.broken != nil:
		case j.Change != nil:
			j.region.broken = e.update(j)
		default:
			j.region.broken = e.start(j.region, j.Addr, j.Bytes, j.Store)
		}
	}
	return streamSynchronize.call(e.stream)
}

func (e *engine) start(r *region, addr uintptr, p []byte, store bool) error {
	return r.parts(addr, p, func(_ *allocation, addr uintptr, p []byte) error { return startCopy(e.stream, addr, p, store) })
}

// update carries out an atomic. Nothing else of ours touches the word meanwhile, but a kernel may.
func (e *engine) update(j job) error {
	move := func(store bool) error {
		return cmp.Or(e.start(j.region, j.Addr, j.Bytes, store), streamSynchronize.call(e.stream))
	}
	if err := move(false); err != nil {
		return err
	}
	old := binary.NativeEndian.Uint64(j.Bytes)
	if value := j.Change(old); value != old {
		binary.NativeEndian.PutUint64(j.Bytes, value)
		defer binary.NativeEndian.PutUint64(j.Bytes, old)
		return move(true)
	}
	return nil
}
