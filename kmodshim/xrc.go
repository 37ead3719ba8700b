package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
)

// XRCD is an XRC domain. Its target QPs and the CQs of its SRQs are all in the group of one empty CQ.
type XRCD struct {
	*qp.XRCDomain
	Anchor *progress.CQ
	dev    *Device
}

// NewXRCD returns an empty domain.
func (d *Device) NewXRCD() (x *XRCD, err error) {
	if d.roce != nil {
		return nil, errNotOnRoCE("XRC")
	}
	x = &XRCD{dev: d}
	if x.Anchor, err = d.NewCQ(queue.CQConfig{Size: 1}, nil, nil); err == nil {
		x.XRCDomain, err = qp.NewXRCDomain(x.Anchor.Queue())
	}
	return x, err
}

// AddSRQ returns the number of a new SRQ of the domain. Like a QP's, it is the only one on the host.
func (x *XRCD) AddSRQ(srq *qp.RecvQueue, cq *progress.CQ) (uint32, error) {
	d := x.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	number, err := d.nextQPN()
	if err != nil {
		return 0, err
	}
	d.reserved[number] = true
	d.Join(x.Anchor, cq)
	defer x.Anchor.Lock().Unlock()
	x.Add(number, qp.XRCQueue{SRQ: srq, CQ: cq.Queue()})
	return number, nil
}

// RemoveSRQ undoes AddSRQ.
func (x *XRCD) RemoveSRQ(number uint32) {
	x.dev.mu.Lock()
	defer x.dev.mu.Unlock()
	delete(x.dev.reserved, number)
	defer x.Anchor.Lock().Unlock()
	x.Remove(number)
}
