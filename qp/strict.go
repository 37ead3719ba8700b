package qp

import (
	"fmt"
	"hash/crc32"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has strict mode's rules: what a RoCE card refuses, and what it lets pass by luck.

type strictState struct {
	scratch *[4096]byte
	summed  uint64 // the first request that has not been looked at
	sums    fifo.Queue[checksum]
	reads   fifo.Queue[uint64] // the positions of the latest reads since a fence
}

type checksum struct {
	request uint64
	value   uint32
}

// Strict reports whether the QP is in strict mode.
func (q *QP) Strict() bool { return q.probe != nil && q.probe.Strict }

// ErrNoGRH refuses an address that has only a LID.
var ErrNoGRH = fault.Invalid("strict: on an Ethernet port an address needs a GRH; set is_global and a GID")

func mtuBytes(m verbs.MTU) uint64 { return 128 << m }

func (q *QP) checkStrictly(a *verbs.QPAttr, mask verbs.QPAttrMask) error {
	switch {
	case !q.Strict():
	case mask&verbs.AttrAH != 0 && !a.AH.Global:
		return ErrNoGRH
	case mask&verbs.AttrPathMTU != 0 && a.PathMTU > q.probe.ActiveMTU():
		return fault.Invalid("strict: path_mtu is %d bytes, and the port's active_mtu, which follows its interface, is %d",
			mtuBytes(a.PathMTU), mtuBytes(q.probe.ActiveMTU()))
	}
	return nil
}

// checkMTUs fails a message whose packets would not have the length that their receiver expects.
func (q *QP) checkMTUs(length uint64) error {
	if ours, theirs := q.attr.PathMTU, q.peerMTU; theirs != 0 && ours != theirs && length > mtuBytes(min(ours, theirs)) {
		return framing.CauseMTU.Errorf("strict: path_mtu is %d bytes here and %d at the peer, which fails a message of %d", mtuBytes(ours), mtuBytes(theirs), length)
	}
	return nil
}

// checkAgainstPeer finds what the peer's card would refuse in a request.
func (q *QP) checkAgainstPeer(w *queue.SendWQE) error {
	if w.Class == fetching && q.peerMTU != 0 && q.req.fetches >= int(q.peerServes) {
		return fmt.Errorf("strict: %d reads and atomics would be in flight, and the peer's max_dest_rd_atomic is %d", q.req.fetches+1, q.peerServes)
	}
	if q.config.Type != verbs.RC { // its receiver drops it
		return nil
	}
	return q.checkMTUs(w.Total)
}

// refusedStrictly reports whether the responder has refused an arriving request as a card would.
func (q *QP) refusedStrictly(h *framing.Header) bool {
	s, err := &q.resp, q.checkMTUs(uint64(h.Total))
	if op := h.Opcode; op == framing.OpRead || op == framing.OpCompareSwap || op == framing.OpFetchAdd {
		if n := s.responses.Tail() - s.unsent; n >= uint32(q.attr.MaxDestRdAtomic) {
			err = framing.CauseDepth.Errorf("strict: the peer has %d reads and atomics in flight, and max_dest_rd_atomic is %d", n+1, q.attr.MaxDestRdAtomic)
		}
	}
	if err != nil {
		q.refuse(framing.NakInvalidRequest, 0, err)
	}
	return err != nil
}

// scrutinize looks at the requests that have been posted since it last did.
func (q *QP) scrutinize() {
	const mostReads = 64
	p := q.probe
	for p.summed = max(p.summed, q.sq.Head()); p.summed < q.sq.Posted(); p.summed++ {
		w := q.sq.At(p.summed)
		for p.reads.Len() > 0 && (w.Has(verbs.SendFence) || *p.reads.At(p.reads.Head()) < q.sq.Head() || p.reads.Len() > mostReads) {
			p.reads.Pop()
		}
		if w.Op == verbs.OpRead {
			*p.reads.Push() = p.summed
			continue
		}
		for i := p.reads.Head(); i != p.reads.Tail(); i++ {
			if read := q.sq.At(*p.reads.At(i)); clashes(w, read) && q.first(overtookRead) {
				q.owner.Warn(fmt.Errorf("strict: %v with wr_id %#x can overtake the RDMA_READ with wr_id %#x, which uses the same memory; "+
					"set IBV_SEND_FENCE on it, or wait for the read", w.Op, w.ID, read.ID))
			}
		}
		if operationOf(w).class == carrying && w.Count > 0 && q.config.Type != verbs.UD {
			*p.sums.Push() = checksum{p.summed, q.sum(w)}
		}
	}
}

// clashes reports whether a request changes what a read takes, or sends what it brings.
func clashes(w, read *queue.SendWQE) bool {
	overlap := func(a, n, b, m uint64) bool { return n > 0 && m > 0 && (a-b < m || b-a < n) }
	switch w.Op {
	case verbs.OpAtomicWrite, verbs.OpCompareSwap, verbs.OpFetchAdd:
		return w.Key == read.Key && overlap(w.Addr, 8, read.Addr, read.Total)
	case verbs.OpWrite, verbs.OpWriteImm:
		if w.Key == read.Key && overlap(w.Addr, w.Total, read.Addr, read.Total) {
			return true
		}
	}
	for _, from := range w.List() {
		for _, into := range read.List() {
			if from.LKey == into.LKey && overlap(from.Addr, uint64(from.Length), into.Addr, uint64(into.Length)) {
				return true
			}
		}
	}
	return false
}

// sum returns a checksum of as much of a request's payload as its keys reach.
func (q *QP) sum(w *queue.SendWQE) (sum uint32) {
	if q.probe.scratch == nil {
		q.probe.scratch = new([4096]byte)
	}
	buffer := q.probe.scratch[:]
	for _, sge := range w.List() {
		for left := sge.Length; left > 0; sge.Addr, left = sge.Addr+uint64(sge.Length), left-sge.Length {
			sge.Length = min(left, uint32(len(buffer)))
			if span, ok := q.user.Resolve(sge, 0); !ok || !span.Load(buffer[:sge.Length]) {
				return sum
			}
			sum = crc32.Update(sum, crc32.IEEETable, buffer[:sge.Length])
		}
	}
	return sum
}

// checkBuffers compares the payloads of the requests before end, which are about to succeed, with what was posted.
func (q *QP) checkBuffers(end uint64) {
	for sums := &q.probe.sums; sums.Len() > 0 && sums.At(sums.Head()).request < end; sums.Pop() {
		posted := sums.At(sums.Head())
		if w := q.sq.At(posted.request); posted.request >= q.sq.Head() && q.reported&(1<<changedBuffer) == 0 && q.sum(w) != posted.value {
			q.first(changedBuffer)
			q.owner.Warn(fmt.Errorf("strict: the buffer of %v with wr_id %#x changed, or was deregistered, before its completion; "+
				"a card may read it until then", w.Op, w.ID))
		}
	}
}

// checkAcknowledged is checkBuffers for the requests before an MSN.
func (q *QP) checkAcknowledged(ack framing.MSN) {
	end := q.sq.Head()
	for end != q.req.next && q.sq.At(end).MSN.Before(ack) {
		end++
	}
	q.checkBuffers(end)
}
