package provider

import (
	"cmp"
	"fmt"
	"math"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// PD is a protection domain: its keys work for its own QPs alone.
type PD struct {
	object
	domain *mem.Domain
}

// AllocPD returns a protection domain.
func (d *Device) AllocPD() (*PD, error) { return d.newPD(d.keys.NewDomain(d.shim.Host().Log)) }

func (d *Device) newPD(domain *mem.Domain, uses ...*object) (*PD, error) {
	pd := &PD{domain: domain}
	return made(pd, d.create(&pd.object, kindPD, uses, func() (func() error, error) { return nothing, nil }))
}

// Close closes a domain that has nothing left in it.
func (pd *PD) Close() error { return pd.close() }

// MR is a registered memory region.
type MR struct {
	object
	region *mem.Region
	span   atomic.Pointer[mem.Range]
	domain *mem.Domain // guarded by Device.mu
}

// RegMR registers buf, which may be any Go or mapped memory. It pins nothing, and
// keeps buf alive until Close. Requests name its bytes by their addresses.
func (pd *PD) RegMR(buf []byte, access verbs.Access) (*MR, error) {
	return pd.register(mem.RangeOf(buf), access)
}

// RegMRIOVA is RegMR for a region whose first byte requests name as iova.
func (pd *PD) RegMRIOVA(buf []byte, iova uint64, access verbs.Access) (*MR, error) {
	span := mem.RangeOf(buf)
	span.IOVA = iova
	return pd.register(span, access)
}

// AllocNullMR returns a region at any address. It reads as zeros, and discards what is written, by a peer too.
// As on mlx5, it does not keep the domain from closing.
func (pd *PD) AllocNullMR() (*MR, error) {
	mr, err := pd.newMR(mem.Range{}, 0, pd.domain.RegisterNull)
	if err == nil {
		pd.dev.mu.Lock()
		defer pd.dev.mu.Unlock()
		mr.use()
	}
	return mr, err
}

func (pd *PD) register(span mem.Range, access verbs.Access) (*MR, error) {
	return pd.newMR(span, access, func() (*mem.Region, error) { return pd.domain.Register(span, access) })
}

func (pd *PD) newMR(span mem.Range, access verbs.Access, register func() (*mem.Region, error), uses ...*object) (*MR, error) {
	mr := &MR{domain: pd.domain}
	mr.object.describe = func() string {
		text := fmt.Sprintf("addr=%#x length=%d iova=%#x access=%#x", span.Addr, span.Length, span.IOVA, uint32(access))
		if mr.region != nil {
			text += fmt.Sprintf(" key=%#x", mr.RKey())
		}
		return text
	}
	return made(mr, pd.dev.create(&mr.object, kindMR, append(uses, &pd.object), func() (_ func() error, err error) {
		if err := pd.dev.checkRegion(&span, access); err != nil {
			return nil, err
		}
		if mr.region, err = register(); err == nil {
			mr.describe()
		}
		return func() error {
			pd.dev.check.Deregistering(mr.LKey(), mr.span.Load(), true)
			err := mr.settled(mr.region.Close())
			if err == nil && span.Backing != nil {
				span.Backing.Close()
			}
			return err
		}, err
	}))
}

// checkRegion refuses what the device's card could not register. An implicit region has no size.
func (d *Device) checkRegion(span *mem.Range, access verbs.Access) error {
	if onDemand := access&verbs.AccessOnDemand != 0; onDemand && (d.card().Lacks(like.OnDemand) || span.Length == math.MaxUint64) {
		return d.card().Need(like.OnDemand)
	}
	return d.card().Check(like.MaxMRSize, "the length", span.Length)
}

func (mr *MR) describe() {
	span, _ := mr.region.Describe()
	mr.span.Store(&span)
}

// settled waits, after a change that succeeded, until the old memory is left alone.
func (mr *MR) settled(err error) error {
	if err == nil {
		mr.dev.shim.Quiesce(mr.span.Load())
	}
	return err
}

// LKey returns the key for local requests.
func (mr *MR) LKey() uint32 { return mr.region.Key() }

// RKey returns the key for the peer's requests.
func (mr *MR) RKey() uint32 { return mr.region.Key() }

// Addr returns the address by which requests name the region's first byte.
func (mr *MR) Addr() uint64 { return mr.span.Load().IOVA }

// Bytes returns the memory that was registered, if it is the program's own.
func (mr *MR) Bytes() []byte {
	if span := mr.span.Load(); span.Backing == nil {
		return span.Bytes
	}
	return nil
}

// SGE returns the element for length bytes at offset. A range that is not all in
// the region fails the request that uses it.
func (mr *MR) SGE(offset, length int) verbs.SGE {
	return verbs.SGE{Addr: mr.Addr() + uint64(offset), Length: uint32(min(uint64(length), math.MaxUint32)), LKey: mr.LKey()}
}

// Rereg gives the region new rights, and a new domain and memory where those are
// not nil. Its keys stay. On an error nothing changes.
func (mr *MR) Rereg(pd *PD, buf []byte, access verbs.Access) error {
	if buf == nil {
		return mr.change(pd, nil, &access)
	}
	return mr.change(pd, new(mem.RangeOf(buf)), &access)
}

func (mr *MR) change(pd *PD, span *mem.Range, access *verbs.Access) error {
	d := mr.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	domain, uses := mr.domain, mr.uses
	if pd != nil {
		domain, uses = pd.domain, []*object{&pd.object}
	}
	if err := cmp.Or(d.checkUsable(&mr.object), d.checkUsable(uses...)); err != nil {
		return err
	}
	oldSpan, oldAccess := mr.region.Describe()
	if oldSpan.Backing != nil {
		return fault.Limit(syscall.EOPNOTSUPP, "a region of a dma-buf, of a GPU's memory or of device memory cannot be changed")
	}
	span, access = cmp.Or(span, &oldSpan), cmp.Or(access, &oldAccess)
	err := d.checkRegion(span, *access)
	if err == nil {
		d.check.Deregistering(mr.LKey(), &oldSpan, false)
		err = mr.settled(mr.region.Change(domain, *span, *access))
	}
	if d.traced(err, "ibv_rereg_mr(%v, addr=%#x length=%d access=%#x)", mr.name(), span.Addr, span.Length, uint32(*access)) != nil {
		return err
	}
	mr.domain = domain
	mr.use(uses...)
	mr.describe()
	return nil
}

// Close deregisters a region that has no window bound to it. Requests that use it
// fail, and once Close returns its memory is never touched again.
func (mr *MR) Close() error { return mr.close() }

// Prefetch faults in parts of on-demand regions, for reading or for writing too.
func (pd *PD) Prefetch(write bool, list ...verbs.SGE) error {
	for _, sge := range list {
		if err := pd.domain.Prefetch(sge, write); err != nil {
			return err
		}
	}
	return nil
}

// MW is a memory window: a key that a request can bind to part of a region.
type MW struct {
	object
	window *mem.Window
	typ    verbs.MWType
}

// AllocMW returns an unbound window.
func (pd *PD) AllocMW(t verbs.MWType) (*MW, error) {
	if err := pd.dev.card().Need(like.Windows); err != nil {
		return nil, pd.dev.traced(err, "ibv_alloc_mw(%v)", pd.name())
	}
	mw := &MW{typ: t}
	return made(mw, pd.dev.create(&mw.object, kindMW, []*object{&pd.object}, func() (_ func() error, err error) {
		mw.window, err = pd.domain.NewWindow(t)
		return func() error { return mw.window.Close() }, err
	}))
}

// Type returns the window's type.
func (mw *MW) Type() verbs.MWType { return mw.typ }

// RKey returns the window's key as of the last binding that was carried out.
func (mw *MW) RKey() uint32 { return mw.window.Key() }

// Binding describes a binding to length bytes at offset in mr, for a request of
// verbs.OpBindMW. Its NewKey is the one to give the peer.
func (mw *MW) Binding(mr *MR, offset, length int, access verbs.Access) *verbs.Bind {
	key := mw.RKey()
	return &verbs.Bind{
		WindowKey: key, NewKey: key&^0xFF | (key+1)&0xFF, RegionKey: mr.LKey(),
		Addr: mr.Addr() + uint64(offset), Length: uint64(length), Access: access,
	}
}

// Close unbinds the window and frees its key.
func (mw *MW) Close() error { return mw.close() }
