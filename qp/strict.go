package qp

import (
	"math/bits"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has what a RoCE card refuses, and strict mode with it. Package check has what one lets pass by luck.

// Strict reports whether the QP is in strict mode.
func (q *QP) Strict() bool { return q.probe.strict() }

func (p *probe) strict() bool { return p != nil && p.Strict }

// ErrNoGRH refuses an address that has only a LID.
var ErrNoGRH = report.Strictly(fault.Invalid("on an Ethernet port an address needs a GRH; set is_global and a GID"))

func mtuBytes(m verbs.MTU) uint64 { return 128 << m }

func (p *probe) checkAttr(a *verbs.QPAttr, mask verbs.QPAttrMask) error {
	switch {
	case !p.strict():
	case mask&verbs.AttrAH != 0 && !a.AH.Global && !p.q.config.Card.TakesLIDs():
		return ErrNoGRH
	case mask&verbs.AttrPathMTU != 0 && a.PathMTU > p.ActiveMTU():
		return report.Strictly(fault.Invalid("path_mtu is %d bytes, and the port's active_mtu, which follows its interface, is %d",
			mtuBytes(a.PathMTU), mtuBytes(p.ActiveMTU())))
	}
	return nil
}

// checkMTUs fails a message whose packets would not have the length that their receiver expects.
func (p *probe) checkMTUs(length uint64) error {
	if ours, theirs := p.q.attr.PathMTU, p.q.remote.PathMTU; theirs != 0 && ours != theirs && length > mtuBytes(min(ours, theirs)) {
		return report.Strictly(framing.CauseMTU.Errorf("path_mtu is %d bytes here and %d at the peer, which fails a message of %d", mtuBytes(ours), mtuBytes(theirs), length))
	}
	return nil
}

// served returns how many reads and atomics a card takes at once. The mlx4, mlx5 and rxe drivers all round
// max_dest_rd_atomic up to a power of two.
func served(maxDestRdAtomic uint8) int {
	if maxDestRdAtomic == 0 {
		return 0
	}
	return 1 << bits.Len8(maxDestRdAtomic-1)
}

// checkRequest finds what the peer's card would refuse in a request that is about to start.
func (p *probe) checkRequest(w *queue.SendWQE) error {
	r, remote := &p.q.Requester, &p.q.remote
	if w.Class == Fetching && remote.PathMTU != 0 && r.fetches >= served(remote.MaxDestRdAtomic) {
		return report.Strictly(framing.CauseDepth.Errorf("%d reads and atomics would be in flight, and the peer's max_dest_rd_atomic is %d", r.fetches+1, remote.MaxDestRdAtomic))
	}
	if p.q.config.Type != verbs.RC { // its receiver drops it
		return nil
	}
	return p.checkMTUs(w.Total)
}

// checkArrival finds what a card would refuse in an arriving request.
func (p *probe) checkArrival(req *Request) error {
	limit := p.q.attr.MaxDestRdAtomic
	if n := p.q.protocol.Answering(); operations[req.Op].class == Fetching && n >= served(limit) {
		return report.Strictly(framing.CauseDepth.Errorf("the peer has %d reads and atomics in flight, and max_dest_rd_atomic is %d", n+1, limit))
	}
	return p.checkMTUs(uint64(req.Length))
}
