package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has what XRC adds to RC. Each request names an SRQ of the target's domain, which
// supplies its receive, its CQ and its protection domain.

// XRCDomain is the SRQs that some XRCRecv queue pairs can reach. They, and the SRQs' CQs, have one caller at a time.
type XRCDomain struct {
	nowhere XRCQueue // what a QP has until a request names another
	queues  map[uint32]XRCQueue
	targets map[*QP]struct{}
}

// XRCQueue is an SRQ of a domain, and where its completions go.
type XRCQueue struct {
	SRQ *RecvQueue
	CQ  *queue.CQ
}

// NewXRCDomain returns a domain with no SRQ. Nothing is ever completed on idle.
func NewXRCDomain(idle *queue.CQ) (*XRCDomain, error) {
	empty, err := NewShared(new(mem.Table).NewDomain(nil), verbs.SRQAttr{MaxWR: 1}, nil)
	return &XRCDomain{nowhere: XRCQueue{empty, idle}, queues: map[uint32]XRCQueue{}, targets: map[*QP]struct{}{}}, err
}

// Add gives an SRQ a number in the domain.
func (d *XRCDomain) Add(number uint32, to XRCQueue) { d.queues[number] = to }

// Remove takes it out again, and refuses any message that is on its way into it.
func (d *XRCDomain) Remove(number uint32) {
	gone := d.queues[number]
	delete(d.queues, number)
	for q := range d.targets {
		r := &q.Responder
		if r.rq != gone.SRQ {
			continue
		}
		cut := r.takesReceive && r.sink.open
		r.held.claim.Drop()
		r.holding, r.takesReceive, r.held.claim = false, false, nil
		if cut {
			r.refuse(framing.NakInvalidRequest, 0, fmt.Errorf("SRQ %#x was destroyed while a message was arriving", number))
		}
		r.turnTo(d.nowhere)
	}
}

func (r *Responder) turnTo(to XRCQueue) {
	if r.rq != to.SRQ {
		r.rq.leave(r.q)
	}
	r.rq, r.user, r.q.config.RecvCQ = to.SRQ, &to.SRQ.user, to.CQ
}

// choose turns to the SRQ that a request names, or says why that cannot serve it.
func (r *Responder) choose(number uint32) error {
	d := r.q.config.XRCD
	to, known := d.queues[number]
	why := "is not in its XRC domain"
	switch {
	case known && !to.CQ.Overrun():
		r.turnTo(to)
		return nil
	case known:
		why = "has a CQ that overran"
	case framing.Slot(number) != framing.Slot(r.q.config.Num):
		why = "is none of this context's, and an XRC domain does not reach into other processes or contexts"
	}
	r.turnTo(d.nowhere)
	return fmt.Errorf("refused the peer's request: SRQ %#x %s", number, why)
}
