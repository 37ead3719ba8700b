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
		if s := &q.resp; q.rq == gone.SRQ {
			if s.holding = false; s.message.takesReceive {
				if s.message.takesReceive = false; s.message.open {
					q.refuse(framing.NakInvalidRequest, 0, fmt.Errorf("SRQ %#x was destroyed while a message was arriving", number))
				}
			}
			q.turnTo(d.nowhere)
		}
	}
}

func (q *QP) turnTo(to XRCQueue) {
	if q.resp.holding && q.rq != to.SRQ {
		q.rq.leave(q)
		q.resp.holding = false
	}
	q.rq, q.config.RecvCQ, q.user = to.SRQ, to.CQ, to.SRQ.user
}

// choose acts on the frame that names the next request's SRQ.
func (q *QP) choose(number uint32) error {
	d := q.config.XRCD
	switch {
	case d == nil || q.resp.message.open:
		return violation("its %v is out of place", framing.OpSelect)
	case q.resp.refusal == nil:
		to, ok := d.queues[number]
		if q.resp.chosen = number; !ok || to.CQ.Overrun() {
			to = d.nowhere
		}
		q.turnTo(to)
	}
	return nil
}

// lacksSRQ refuses a request that has named no SRQ of the domain, and reports whether it did.
func (q *QP) lacksSRQ() bool {
	if q.config.XRCD == nil || q.rq != q.config.XRCD.nowhere.SRQ {
		return false
	}
	why := "is not in its XRC domain"
	if _, known := q.config.XRCD.queues[q.resp.chosen]; known {
		why = "has a CQ that overran"
	} else if framing.Slot(q.resp.chosen) != framing.Slot(q.config.Num) {
		why = "is none of this context's, and an XRC domain does not reach into other processes or contexts"
	}
	q.refuse(framing.NakInvalidRequest, 0, fmt.Errorf("refused the peer's request: SRQ %#x %s", q.resp.chosen, why))
	return true
}
