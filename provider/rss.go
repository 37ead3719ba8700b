package provider

import (
	"fmt"
	"math/bits"
	"syscall"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/raw"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const maxIndirectionTableSize = 1 << 12

// WQ is a work queue: receives that a hash QP fills.
type WQ struct {
	object
	tag
	shim *kmodshim.QP
	cq   *CQ
}

// WQInitAttr describes a work queue to create.
type WQInitAttr struct {
	CQ            *CQ
	MaxWR, MaxSGE uint32
	StripVLAN     bool // move each frame's tag to WC.VLAN
}

// CreateWQ returns a work queue in verbs.WQReset.
func (pd *PD) CreateWQ(attr WQInitAttr) (*WQ, error) {
	if attr.CQ == nil || attr.MaxWR == 0 {
		return nil, fault.Invalid("a work queue needs a CQ, and room for a receive")
	}
	w := &WQ{cq: attr.CQ}
	w.describe = func() string { return fmt.Sprintf("max_wr=%d max_sge=%d", attr.MaxWR, attr.MaxSGE) }
	return made(w, pd.dev.create(&w.object, kindWQ, []*object{&pd.object, &attr.CQ.object}, func() (_ func() error, err error) {
		config := qp.Config{Type: verbs.RawPacket, Domain: pd.domain, Cap: verbs.QPCap{MaxRecvWR: attr.MaxWR, MaxRecvSGE: attr.MaxSGE}, StripVLAN: attr.StripVLAN}
		w.shim, err = pd.dev.shim.NewQP(config, attr.CQ.shim, attr.CQ.shim, w)
		return always(func() { w.shim.Close(w) }), err
	}))
}

// Num returns the number that the queue's completions have as their QPN.
func (w *WQ) Num() uint32 { return w.shim.Num() }

// State returns the queue's state.
func (w *WQ) State() (state verbs.WQState) {
	w.shim.With(func(m *qp.QP) {
		state = map[verbs.QPState]verbs.WQState{verbs.StateInit: verbs.WQReady, verbs.StateRTR: verbs.WQReady, verbs.StateErr: verbs.WQErr}[m.State()]
	})
	return state
}

// SetState moves the queue to a state. It leaves verbs.WQErr only for verbs.WQReset.
func (w *WQ) SetState(state verbs.WQState) (err error) {
	move := func(to verbs.QPState, mask verbs.QPAttrMask) error {
		return w.shim.Modify(verbs.QPAttr{State: to, Port: 1}, verbs.AttrState|mask)
	}
	switch {
	case state == verbs.WQReset:
		err = move(verbs.StateReset, 0)
	case state == verbs.WQErr:
		err = move(verbs.StateErr, 0)
	case state != verbs.WQReady:
		err = fault.Invalid("a work queue has no state %d", state)
	case w.State() != state:
		if err = move(verbs.StateInit, verbs.AttrPort); err == nil {
			err = move(verbs.StateRTR, 0)
		}
	}
	return w.dev.traced(err, "ibv_modify_wq(%v, wq_state=%d)", w.name(), state)
}

// SetStripVLAN changes WQInitAttr.StripVLAN.
func (w *WQ) SetStripVLAN(on bool) { w.shim.With(func(m *qp.QP) { m.SetStripping(on) }) }

// PostRecv posts receives to a queue that has left verbs.WQReset. An error is a *PostError.
func (w *WQ) PostRecv(wrs ...verbs.RecvWR) error { return posted(w.shim.PostRecv(wrs)) }

// Close closes a queue that is in no table.
func (w *WQ) Close() error { return w.close() }

// IndirectionTable is the work queues among which a hash chooses, by its low bits.
type IndirectionTable struct {
	object
	queues []*qp.QP
	cq     *CQ // of the first
}

// CreateIndirectionTable returns a table of a power of two entries. A queue may be several of them.
func (d *Device) CreateIndirectionTable(queues ...*WQ) (*IndirectionTable, error) {
	if bits.OnesCount(uint(len(queues))) != 1 || len(queues) > maxIndirectionTableSize {
		return nil, fault.Limit(syscall.EINVAL, "a table has a power of two entries, up to %d, and not %d", maxIndirectionTableSize, len(queues))
	}
	t := &IndirectionTable{cq: queues[0].cq}
	var uses []*object
	for _, w := range queues {
		t.queues, uses = append(t.queues, w.shim.Machine), append(uses, &w.object)
	}
	return made(t, d.create(&t.object, kindTable, uses, func() (func() error, error) {
		for _, w := range queues {
			d.shim.Join(t.cq.shim, w.cq.shim)
		}
		return nothing, nil
	}))
}

// Close closes a table that no QP uses.
func (t *IndirectionTable) Close() error { return t.close() }

// CreateHashQP returns a raw packet QP that spreads the frames of its flows over a table. It has no queues or state of its own.
func (pd *PD) CreateHashQP(table *IndirectionTable, hash verbs.RxHash) (*QP, error) {
	if unknown := hash.Fields &^ verbs.HashAll; unknown != 0 {
		return nil, fault.Limit(syscall.EOPNOTSUPP, "the hash fields %#x are not supported", uint64(unknown))
	}
	q := &QP{typ: verbs.RawPacket, hashes: true}
	q.describe = func() string { return fmt.Sprintf("rx_hash_fields_mask=%#x", uint64(hash.Fields)) }
	return made(q, pd.dev.create(&q.object, kindQP, []*object{&pd.object, &table.object}, func() (func() error, error) {
		spread := &raw.Spread{Hasher: ethernet.NewHasher(hash), Queues: table.queues}
		return func() error { return q.destroy(nil) }, q.build(qp.Config{Type: verbs.RawPacket, Domain: pd.domain, Hashes: true}, table.cq, table.cq, spread)
	}))
}
