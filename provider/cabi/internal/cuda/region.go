package cuda

import (
	"fmt"
	"sort"
	"sync"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// region is a registered range of a GPU's memory, as a mem.Offloaded.
type region struct {
	engine      *engine
	allocations []allocation // that it spans, in order
	copies      sync.WaitGroup
	broken      error // why no more are made: none may land after one that has failed. It is the engine's.
}

// allocation is one as it was at registration.
type allocation struct {
	end uintptr
	attributes
}

func (a *attributes) onGPU() bool { return a.memoryType == memoryTypeDevice || a.managed != 0 }

// Find returns a backing for a range of CUDA's device or managed memory, or nil if it starts in any other.
// Staging is how much host memory to pin, if none has been.
func Find(addr uintptr, length, staging uint64) (mem.Backing, error) {
	if length == 0 || !loaded() {
		return nil, nil
	}
	// Until the program has started CUDA, and after a fork, the driver knows no memory.
	first, err := describe(addr)
	if err != nil || !first.onGPU() {
		return nil, nil
	}
	r := new(region)
	if r.engine, err = engineOf(&first, staging); err != nil {
		return nil, err
	}
	err = within(r.engine.context, func() error {
		for at := addr; uint64(at-addr) < length; {
			a, err := describe(at)
			if err != nil {
				return err
			}
			end, err := allocationEnd(at)
			if err != nil || end <= at || !a.onGPU() || a.context != first.context || a.ordinal != first.ordinal {
				return fault.New(syscall.EFAULT, "the memory at %#x is a GPU's, but nothing of that GPU and context is allocated at %#x", addr, at)
			}
			if err := syncMemops(at); err != nil {
				return err
			}
			r.allocations, at = append(r.allocations, allocation{end, a}), end
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (r *region) Begin(bool) bool { return false }

func (r *region) End(bool) {}

func (r *region) Close() { r.copies.Wait() }

func (r *region) Engine() any { return r.engine }

func (r *region) Start(c *mem.Copy) {
	r.copies.Add(1)
	r.engine.submit(job{r, c})
}

// parts calls f for each allocation's part of some bytes, up to an error.
func (r *region) parts(addr uintptr, p []byte, f func(a *allocation, addr uintptr, p []byte) error) (err error) {
	i := sort.Search(len(r.allocations), func(i int) bool { return r.allocations[i].end > addr })
	for ; len(p) > 0 && err == nil; i++ {
		a := &r.allocations[i]
		n := min(uintptr(len(p)), a.end-addr)
		err = f(a, addr, p[:n])
		addr, p = addr+n, p[n:]
	}
	return err
}

// check finds out whether an allocation is still the one that was registered. No later one has its buffer ID.
func (a *allocation) check(addr uintptr, _ []byte) error {
	now, err := describe(addr)
	if err != nil {
		return fmt.Errorf("the GPU memory at %#x cannot be reached: %w", addr, err)
	} else if now.bufferID != a.bufferID || now.mapped != a.mapped || !now.onGPU() {
		return framing.CauseUnmapped.Errorf("the GPU memory at %#x was freed, or its CUDA context destroyed, while it was registered", addr)
	}
	return nil
}
