package qp

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the responder's rules for messages that arrive whole, and for all that are unreliable: error
// classes D and E of the InfiniBand specification, in which a peer's mistake never ends the QP.

// Datagram is a message for a UD queue pair.
type Datagram struct {
	From, To     verbs.GID
	SrcQPN, QKey uint32
	TrafficClass uint8
	Payload      []byte
	Ending
}

// Deliver gives a datagram to the QP, which drops it if it has no use for it.
func (r *Responder) Deliver(d *Datagram) {
	if !r.findReceive(d.QKey, verbs.GRHSize, len(d.Payload)) {
		return
	}
	r.q.probe.traceMessages(trace.Arrived, d.SrcQPN, d.MSN, 1)
	grh := d.routeHeader()
	e := queue.CQE{SrcQPN: d.SrcQPN, Flags: uint32(verbs.WCGRH), SLID: d.From.LID(), SL: packetType(&grh)}
	if d.HasImm {
		e.SetImm(d.Imm)
	}
	r.placeWhole(grh[:], d.Payload, &e, d.Solicited, len(d.Payload))
}

// DeliverFrame is Deliver for a raw packet QP's frame, in two parts. Its completion has the rest of e.
func (r *Responder) DeliverFrame(first, second []byte, e *queue.CQE) {
	if length := len(first) + len(second); r.findReceive(r.q.attr.QKey, 0, length) {
		r.placeWhole(first, second, e, false, length)
	}
}

// findReceive reports whether a message has found a receive that it fits, and otherwise drops it.
func (r *Responder) findReceive(qkey uint32, grh, size int) bool {
	q, held := r.q, &r.held
	q.TracePosts()
	switch {
	case q.attr.State == verbs.StateErr:
		q.stats.Dropped++
	case !q.Receiving():
		q.drop(tooEarly, func() error { return fmt.Errorf("the QP is in %v, and receives from RTR on", q.attr.State) })
	case qkey != q.attr.QKey:
		q.drop(wrongQKey, func() error { return fmt.Errorf("its Q_Key is %#x, and the QP's Q_Key is %#x", qkey, q.attr.QKey) })
	case !r.takeReceive():
		q.drop(noReceive, func() error { return errNoReceive })
	case uint64(grh+size) <= held.room:
		return true
	case grh == 0:
		q.Counts[hw.RespLength]++
		r.turnAway(verbs.LocLenErr, fmt.Errorf("its %d bytes do not fit the %d of the receive with wr_id %#x", size, held.room, held.id), true)
	default:
		q.Counts[hw.RespLength]++
		r.turnAway(verbs.LocLenErr, fmt.Errorf("its %d bytes and the GRH's %d do not fit the %d of the receive with wr_id %#x", size, grh, held.room, held.id), true)
	}
	return false
}

// placeWhole completes the receive that a message of two parts has found. If it cannot, the QP ends.
func (r *Responder) placeWhole(first, second []byte, e *queue.CQE, solicited bool, counted int) {
	r.op, r.takesReceive = verbs.OpSend, true
	e.Opcode, e.ByteLen = uint32(verbs.WCRecv), uint32(len(first)+len(second))
	if p := r.q.probe; p != nil && p.judgeArrival(verbs.OpSend) != nil {
		r.misplaced(ErrInjected)
		return
	}
	r.sink.begin(&r.rq.user, r.held.list(), e.ByteLen, verbs.AccessLocalWrite)
	r.sink.claimFor(r.held.claim, r.q.config.RecvCQ)
	if !r.sink.Put(first) || !r.sink.Put(second) {
		return
	}
	r.carriedOut(uint32(counted))
	if r.sink.steps.idle() {
		r.complete(e, solicited)
	} else {
		r.land(new(step), e, solicited)
	}
}

var errNoReceive = errors.New("no receive was posted")

// drop counts an arriving message that is discarded. Only the first of each
// cause is explained, so a flood costs little.
func (q *QP) drop(cause warning, why func() error) {
	q.stats.Dropped++
	if cause == noReceive {
		q.Counts[hw.OutOfBuffer]++
	}
	if q.first(cause) {
		q.owner.Warn(fmt.Errorf("dropped a message: %w; more such are only counted", why()))
	}
}

// turnAway drops a message that is too long, or lacks a right. A receive that it took serves
// the next message, unless it is a shared queue's: that one completes with the status.
func (r *Responder) turnAway(status verbs.Status, why error, tookReceive bool) {
	cause := wrongAccess
	if status == verbs.LocLenErr {
		cause = wrongLength
	}
	r.q.drop(cause, func() error { return why })
	r.q.stats.LastError = why.Error()
	if tookReceive && r.rq.shared {
		r.failReceive(status)
	}
}
