package qp

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the responder's rules for UC and UD: error classes D and E of the
// InfiniBand specification, in which a peer's mistake never ends the QP.

var errNoReceive = errors.New("no receive was posted")

// drop counts an arriving message that is discarded. Only the first of each
// cause is explained, so a flood costs little.
func (q *QP) drop(cause warning, why func() error) {
	if q.stats.Dropped++; q.first(cause) {
		q.owner.Warn(fmt.Errorf("dropped a message: %w; more such are only counted", why()))
	}
}

// turnAway drops a message that is too long, or lacks a right. A receive that it took serves
// the next message, unless it is a shared queue's: that one completes with the status.
func (q *QP) turnAway(status verbs.Status, why error, tookReceive bool) {
	cause := wrongAccess
	if status == verbs.LocLenErr {
		cause = wrongLength
	}
	q.drop(cause, func() error { return why })
	if q.stats.LastError = why.Error(); tookReceive && q.rq.shared {
		q.failReceive(status)
	}
}

// admit reports whether a datagram or a frame has found a receive that it fits, and otherwise drops it.
func (q *QP) admit(qkey uint32, size int) bool {
	switch held := &q.resp.held; {
	case q.attr.State == verbs.StateErr:
		q.stats.Dropped++
	case !q.Receiving():
		q.drop(tooEarly, func() error { return fmt.Errorf("the QP is in %v, and receives from RTR on", q.attr.State) })
	case qkey != q.attr.QKey:
		q.drop(wrongQKey, func() error { return fmt.Errorf("its Q_Key is %#x, and the QP's Q_Key is %#x", qkey, q.attr.QKey) })
	case !q.takeReceive():
		q.drop(noReceive, func() error { return errNoReceive })
	case uint64(size) > held.room && q.typ == verbs.RawPacket:
		q.turnAway(verbs.LocLenErr, fmt.Errorf("its %d bytes do not fit the %d of the receive with wr_id %#x", size, held.room, held.id), true)
	case uint64(size) > held.room:
		q.turnAway(verbs.LocLenErr, fmt.Errorf("its %d bytes and the GRH's %d do not fit the %d of the receive with wr_id %#x",
			size-verbs.GRHSize, verbs.GRHSize, held.room, held.id), true)
	default:
		return true
	}
	return false
}
