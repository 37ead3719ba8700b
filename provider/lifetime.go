package provider

import (
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
)

// kind is a class of object. A device closes what is left in this order.
type kind uint8

const (
	kindListener kind = iota
	kindConn
	kindQP
	kindSRQ
	kindCQ
	kindChannel
	kindMW
	kindMR
	kindAH
	kindXRCD
	kindPD
	kindCount
)

var kindNames = [kindCount]string{
	"listener", "connection", "QP", "SRQ", "CQ", "completion channel", "memory window", "memory region", "address handle",
	"XRC domain", "protection domain",
}

// object is the place of a verbs object among those of its device. Device.mu
// guards it, and is held while any object is made or closed.
type object struct {
	dev     *Device
	kind    kind
	uses    []*object
	users   [kindCount]int32
	closed  atomic.Bool
	release func() error // on an error the object stays open
}

// create runs build, which returns the object's release, if the device has room
// and all that the object uses is open.
func (d *Device) create(o *object, k kind, uses []*object, build func() (release func() error, err error)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return ErrClosed
	}
	if err := d.checkUsable(uses...); err != nil {
		return err
	}
	if len(d.objects[k]) >= limits[k] {
		return fault.Limit(syscall.ENOMEM, "the device has its limit of %d of each %s", limits[k], kindNames[k])
	}
	o.dev, o.kind = d, k
	var err error
	if o.release, err = build(); err != nil {
		return err
	}
	o.use(uses...)
	d.objects[k][o] = struct{}{}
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
	return o.closeLocked()
}

func (o *object) closeLocked() error {
	if o.closed.Load() {
		return ErrClosed
	}
	if k := slices.IndexFunc(o.users[:], func(n int32) bool { return n > 0 }); k >= 0 {
		// Programs that are shutting down often get the order wrong, to no harm.
		return fault.Limit(syscall.EBUSY, "the %s is still used by a %s", kindNames[o.kind], kindNames[k])
	}
	if err := o.release(); err != nil {
		return err
	}
	o.closed.Store(true)
	o.use()
	delete(o.dev.objects[o.kind], o)
	return nil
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
