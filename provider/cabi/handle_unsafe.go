package main

// #include "held.h"
import "C"

import (
	"fmt"
	"io"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// device is the Go side of an ibv_context.
type device struct {
	*provider.Device
	log    *diag.Logger
	limits verbs.DeviceAttr
	node   fds.Loan // the context's cmd_fd

	inheritedPDs uint32 // front/inherit.c makes these first

	mu     sync.Mutex
	newest *link  // of the list of handles, which starts with the device's own
	last   uint32 // the last handle number given

	lastRefusal atomic.Pointer[C.char]

	xrcMu sync.Mutex
	xrcds map[fileID]*sharedXRCD
}

// devices is the root of every handle. The collector does not see C's pointers,
// and a Pinner that it finds unreachable ends the process.
var devices sync.Map // of *device

// link puts a handle on its device's list. It starts with a struct tv_held,
// through which the child of a fork finds the objects that it has inherited.
type link struct {
	next     atomic.Pointer[link]
	context  **C.struct_ibv_context
	isDomain bool
	previous *link
	pin      runtime.Pinner
}

// handle is what the `go` field of a C object points to. It stays pinned until
// the object is destroyed or its context closed.
type handle[T io.Closer] struct {
	link
	obj T
	dev *device
}

// hold makes a handle for obj, stores it in field and returns the number for
// the C struct's own handle field. Context is that struct's field too.
func hold[T io.Closer](d *device, obj T, context **C.struct_ibv_context, field *unsafe.Pointer) C.uint32_t {
	_, isDomain := any(obj).(*provider.PD)
	h := &handle[T]{link: link{context: context, isDomain: isDomain}, obj: obj, dev: d}
	h.pin.Pin(h)
	*field = unsafe.Pointer(h)
	d.mu.Lock()
	defer d.mu.Unlock()
	h.previous = d.newest
	if d.newest == nil {
		devices.Store(d, nil)
	} else {
		d.newest.next.Store(&h.link)
	}
	d.newest = &h.link
	d.last++
	return C.uint32_t(d.last)
}

// countDomains counts the protection domains on the list that an inherited context came with. A new one has no list.
func countDomains(list unsafe.Pointer) (n uint32) {
	for held := (*C.struct_tv_held)(list); held != nil; held = held.next {
		if held.is_domain {
			n++
		}
	}
	return n
}

// destroy closes the object and, if it lets itself be closed, releases its handle.
func (h *handle[T]) destroy(verb string) C.int {
	if err := h.obj.Close(); err != nil {
		return h.dev.errno(verb, err)
	}
	h.dev.mu.Lock()
	defer h.dev.mu.Unlock()
	next := h.next.Load()
	h.previous.next.Store(next)
	if next == nil {
		h.dev.newest = h.previous
	} else {
		next.previous = h.previous
	}
	h.pin.Unpin()
	return 0
}

// releaseAll releases every handle of a closed device.
func (d *device) releaseAll() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; d.newest != nil; d.newest = d.newest.previous {
		d.newest.pin.Unpin()
	}
	devices.Delete(d)
}

func deviceOf(c *C.struct_tv_context) *device         { return (*handle[*provider.Device])(c._go).dev }
func pdOf(c *C.struct_tv_pd) *handle[*provider.PD]    { return (*handle[*provider.PD])(c._go) }
func mrOf(c *C.struct_tv_mr) *handle[*provider.MR]    { return (*handle[*provider.MR])(c._go) }
func mwOf(c *C.struct_tv_mw) *handle[*provider.MW]    { return (*handle[*provider.MW])(c._go) }
func ahOf(c *C.struct_tv_ah) *handle[*provider.AH]    { return (*handle[*provider.AH])(c._go) }
func cqOf(c *C.struct_tv_cq) *handle[*provider.CQ]    { return (*handle[*provider.CQ])(c._go) }
func qpOf(c *C.struct_tv_qp) *handle[*provider.QP]    { return (*handle[*provider.QP])(c._go) }
func srqOf(c *C.struct_tv_srq) *handle[*provider.SRQ] { return (*handle[*provider.SRQ])(c._go) }
func channelOf(c *C.struct_tv_channel) *handle[*provider.CompChannel] {
	return (*handle[*provider.CompChannel])(c._go)
}

// cast turns a pointer to the program's struct into one to ours, which starts
// with it, or reads a member of a C union.
func cast[To, From any](p *From) *To { return (*To)(unsafe.Pointer(p)) }

// narrow fits a C enum into one of ours. A value too large for it becomes 255,
// which none of them has, rather than wrapping round to a valid one.
func narrow[T ~uint8](v uint32) T { return T(min(v, math.MaxUint8)) }

// errno is where every error becomes an errno and a line in the log.
func errno(log *diag.Logger, verb string, err error) C.int {
	if !fault.Quiet(err) {
		log.Warnf("%s: %v", verb, err)
	} else if log.Enabled(diag.Info) {
		log.Infof("%s: %v", verb, err)
	}
	return C.int(fault.Errno(err))
}

func (d *device) errno(verb string, err error) C.int {
	if err == nil {
		return 0
	}
	d.checkRefusal(verb, err)
	return errno(d.log, verb, err)
}

// traced is errno for a call that package provider does not see, or has no need to record.
func (d *device) traced(verb string, err error, format string, args ...any) C.int {
	if t := bridge.Device(d.Device).Host().Trace; t != nil && err == nil {
		t.Notef("%s(%s)", verb, fmt.Sprintf(format, args...))
	} else if t != nil {
		t.Notef("%s(%s) = %v", verb, fmt.Sprintf(format, args...), err)
	}
	return d.errno(verb, err)
}

// absent is the error for a feature that the device does not advertise.
func absent(format string, args ...any) error {
	return fault.Limit(syscall.EOPNOTSUPP, format+" is not supported", args...)
}

//export tv_go_refuse
func tv_go_refuse(context *C.struct_tv_context, verb *C.char, code C.int, reason *C.char) C.int {
	newError := fault.New
	if code == C.EOPNOTSUPP || code == C.ENOMEM {
		newError = fault.Limit
	}
	d, name, err := deviceOf(context), C.GoString(verb), newError(syscall.Errno(code), "%s", C.GoString(reason))
	// The log's own lines are traced anyway. A program may spin on a full queue.
	if t := bridge.Device(d.Device).Host().Trace; t != nil && fault.Quiet(err) && d.lastRefusal.Swap(reason) != reason {
		t.Notef("%s: %v", name, err)
	}
	return d.errno(name, err)
}
