package qp

import (
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// TraySize is how many receives a Tray holds.
const TraySize = 16

// A Tray takes receives of one element from a poster that holds no lock of the QP's.
//
// The low half of Counts is how many slots are filled, and the high half how many may
// be. One poster at a time reads Counts, fills the next slot, and has posted if it can
// then swap Counts for one more. Otherwise it calls PostRecv.
//
// The QP allows only what its queue has room for, and nothing while a post calls for
// an error, a flush or a word to the peer. It empties the tray when it needs to.
type Tray struct {
	Counts atomic.Uint32
	Slots  [TraySize]struct {
		ID  uint64
		SGE [1]verbs.SGE
	}
}

const allowedShift = 16

// SetTray gives a new QP a tray, unless it takes its receives from an SRQ.
func (q *QP) SetTray(t *Tray) {
	if !q.rq.shared {
		q.rq.tray = t
	}
}

// OpenTray allows as many receives in the tray as the QP can take unseen.
func (q *QP) OpenTray() {
	r := q.rq
	if r.tray == nil || q.resp.starved || q.impatient || q.attr.State == verbs.StateReset || q.attr.State == verbs.StateErr {
		return
	}
	if room := min(TraySize, int(r.attr.MaxWR)-r.entries.Len()); room > r.allowed {
		r.tray.Counts.Add(uint32(room-r.allowed) << allowedShift)
		r.allowed = room
	}
}

// closeTray moves the tray's receives to the queue, and allows no more.
func (r *RecvQueue) closeTray() {
	if r.allowed == 0 {
		return
	}
	r.allowed = 0
	for i := range uint16(r.tray.Counts.Swap(0)) {
		r.push(r.tray.Slots[i].ID, r.tray.Slots[i].SGE[:])
	}
}
