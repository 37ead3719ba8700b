package provider

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/report"
)

// kind is a class of object. A device closes what is left in this order.
type kind uint8

const (
	kindListener kind = iota
	kindConn
	kindFlow
	kindCounters
	kindQP
	kindTable
	kindWQ
	kindSRQ
	kindCQ
	kindChannel
	kindMW
	kindMR
	kindDM
	kindAH
	kindXRCD
	kindPD
	kindCount
)

var kindNames = [kindCount]string{
	"listener", "connection", "flow", "counter set", "QP", "indirection table", "work queue", "SRQ", "CQ", "completion channel", "memory window", "memory region", "device memory block", "address handle",
	"XRC domain", "protection domain",
}

// object is the place of a verbs object among those of its device. Device.mu
// guards it, and is held while any object is made or closed.
type object struct {
	dev         *Device
	kind        kind
	serial, qpn uint32
	describe    func() string // if set, gives a trace the arguments of its making that are no objects
	uses        []*object
	users       [kindCount]int32
	closed      atomic.Bool
	release     func() error // on an error the object stays open
}

// create runs build, which returns the object's release, if the device has room
// and all that the object uses is open.
func (d *Device) create(o *object, k kind, uses []*object, build func() (release func() error, err error)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	o.dev, o.kind = d, k
	err := d.admit(o, uses, build)
	d.check.Refused(err)
	return d.traceCreation(o, uses, err)
}

func (d *Device) admit(o *object, uses []*object, build func() (release func() error, err error)) error {
	k := o.kind
	if d.closed {
		return ErrClosed
	}
	if err := d.checkUsable(uses...); err != nil {
		return err
	}
	if len(d.objects[k]) >= d.limits[k] {
		return fault.Limit(syscall.ENOMEM, "the device has its limit of %d of each %s", d.limits[k], kindNames[k])
	}
	err := d.injected(kindVerbs[k][0], syscall.ENOMEM)
	if err != nil {
		return err
	}
	if o.release, err = build(); err != nil {
		return err
	}
	o.use(uses...)
	d.made[k]++
	o.serial, d.objects[k][o] = d.made[k], struct{}{}
	return nil
}

func (d *Device) checkUsable(objects ...*object) error {
	for _, o := range objects {
		switch {
		case o.dev != d:
			return fault.Invalid("the %s is of another device", kindNames[o.kind])
		case o.closed.Load():
			return ErrClosed
		}
	}
	return nil
}

// use replaces what o uses.
func (o *object) use(uses ...*object) {
	for _, used := range o.uses {
		used.users[o.kind]--
	}
	for _, used := range uses {
		used.users[o.kind]++
	}
	o.uses = uses
}

func (o *object) close() error {
	o.dev.mu.Lock()
	defer o.dev.mu.Unlock()
	err := o.closeLocked()
	if verb := kindVerbs[o.kind][1]; verb != "" {
		if errors.Is(err, syscall.EBUSY) {
			o.dev.check.Called(report.DestroyOrder, "ibv_%s: %v", verb, err)
		}
		return o.dev.traced(err, "ibv_%s(%v)", verb, o.name())
	}
	return err
}

func (o *object) closeLocked() error {
	if o.closed.Load() {
		return ErrClosed
	}
	if k := slices.IndexFunc(o.users[:], func(n int32) bool { return n > 0 }); k >= 0 {
		return fault.New(syscall.EBUSY, "the %s is still used by %s%s; destroy what uses it first", kindNames[o.kind], countOf(int(o.users[k]), kind(k)), o.example(kind(k)))
	}
	if err := o.release(); err != nil {
		return err
	}
	o.closed.Store(true)
	o.use()
	delete(o.dev.objects[o.kind], o)
	return nil
}

// example names a QP that uses o, if QPs are the kind that does.
func (o *object) example(k kind) string {
	for user := range o.dev.objects[k] {
		if user.qpn != 0 && slices.Contains(user.uses, o) {
			return fmt.Sprintf(" (%s)", user.name())
		} else if k != kindQP {
			break
		}
	}
	return ""
}

// always makes a release of what cannot fail.
func always(f func()) func() error {
	return func() error {
		f()
		return nil
	}
}

func nothing() error { return nil }

// tag holds the program's own value for a CQ, QP or SRQ.
type tag struct{ value atomic.Pointer[any] }

// SetValue attaches a value of the program's, for when an event names the object.
func (t *tag) SetValue(v any) { t.value.Store(&v) }

// Value returns what SetValue attached, or nil.
func (t *tag) Value() any {
	if v := t.value.Load(); v != nil {
		return *v
	}
	return nil
}
