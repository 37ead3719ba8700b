package provider

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// XRCD is an XRC domain: SRQs, and the queue pairs through which peers reach them. It belongs to one Device.
type XRCD struct {
	object
	shim *kmodshim.XRCD
}

// OpenXRCD returns a new XRC domain.
func (d *Device) OpenXRCD() (*XRCD, error) {
	x := new(XRCD)
	return made(x, d.create(&x.object, kindXRCD, nil, func() (_ func() error, err error) {
		if err := d.card().Need(like.XRC); err != nil {
			return nil, err
		}
		x.shim, err = d.shim.NewXRCD()
		return always(func() { x.shim.Anchor.Close() }), err
	}))
}

// Close closes a domain that has nothing left in it.
func (x *XRCD) Close() error { return x.close() }

// CreateSRQ returns an SRQ of the domain, whose receives complete on cq. A request that names its
// Num also uses the keys of pd.
func (x *XRCD) CreateSRQ(pd *PD, cq *CQ, attr verbs.SRQAttr) (*SRQ, error) {
	s := new(SRQ)
	return made(s, x.dev.create(&s.object, kindSRQ, []*object{&x.object, &pd.object, &cq.object}, func() (_ func() error, err error) {
		if err = s.init(pd, attr); err != nil {
			return nil, err
		}
		if s.num, err = x.shim.AddSRQ(s.queue, cq.shim); err != nil {
			s.destroy()
		}
		return always(func() {
			x.shim.RemoveSRQ(s.num)
			s.destroy()
		}), err
	}))
}

// Num returns the number by which requests name an SRQ of an XRC domain, or 0 for any other.
func (s *SRQ) Num() uint32 { return s.num }

// CreateQP returns a queue pair of type verbs.XRCRecv, in RESET. It has no queues or CQs.
func (x *XRCD) CreateQP() (*QP, error) {
	q := &QP{typ: verbs.XRCRecv}
	return made(q, x.dev.create(&q.object, kindQP, []*object{&x.object}, func() (_ func() error, err error) {
		config := qp.Config{Type: verbs.XRCRecv, XRCD: x.shim.XRCDomain}
		q.shim, err = x.dev.shim.NewQP(config, x.shim.Anchor, x.shim.Anchor, q)
		return func() error { return q.destroy(nil) }, err
	}))
}

// OpenQP returns another handle to one of the domain's queue pairs, which lasts until all its handles are closed.
func (x *XRCD) OpenQP(qpn uint32) (*QP, error) {
	q := &QP{typ: verbs.XRCRecv}
	return made(q, x.dev.create(&q.object, kindQP, []*object{&x.object}, func() (func() error, error) {
		first, _ := x.dev.shim.OwnerOf(qpn).(*QP)
		if first == nil || first.uses[0] != &x.object {
			return nil, fault.New(syscall.EINVAL, "this context has no QP %#x in the XRC domain, which does not reach into other processes or contexts", qpn)
		}
		q.shim = first.shim
		q.shim.AddOwner(q)
		return func() error { return q.destroy(nil) }, nil
	}))
}
