package qp

import (
	"fmt"
	"hash/crc32"
	"math/bits"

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
	// The positions after the last read or atomic, and after the last that a fence has followed.
	fetched, fenced uint64
	late            fifo.Queue[uint32] // the places in sums of those that are taken as their requests start
}

type checksum struct {
	request uint64
	value   uint32
	taken   bool
}

// Strict reports whether the QP is in strict mode.
func (q *QP) Strict() bool { return q.probe.strict() }

func (p *probe) strict() bool { return p != nil && p.Strict }

// ErrNoGRH refuses an address that has only a LID.
var ErrNoGRH = fault.Invalid("strict: on an Ethernet port an address needs a GRH; set is_global and a GID")

func mtuBytes(m verbs.MTU) uint64 { return 128 << m }

func (p *probe) checkAttr(a *verbs.QPAttr, mask verbs.QPAttrMask) error {
	switch {
	case !p.strict():
	case mask&verbs.AttrAH != 0 && !a.AH.Global && !p.q.config.Card.TakesLIDs():
		return ErrNoGRH
	case mask&verbs.AttrPathMTU != 0 && a.PathMTU > p.ActiveMTU():
		return fault.Invalid("strict: path_mtu is %d bytes, and the port's active_mtu, which follows its interface, is %d",
			mtuBytes(a.PathMTU), mtuBytes(p.ActiveMTU()))
	}
	return nil
}

// checkMTUs fails a message whose packets would not have the length that their receiver expects.
func (p *probe) checkMTUs(length uint64) error {
	if ours, theirs := p.q.attr.PathMTU, p.q.remote.PathMTU; theirs != 0 && ours != theirs && length > mtuBytes(min(ours, theirs)) {
		return framing.CauseMTU.Errorf("strict: path_mtu is %d bytes here and %d at the peer, which fails a message of %d", mtuBytes(ours), mtuBytes(theirs), length)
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
	for ; p.late.Len() > 0; p.late.Pop() {
		at := *p.late.Front()
		if at-p.sums.Head() >= uint32(p.sums.Len()) { // its request has been flushed
			continue
		}
		sum := p.sums.At(at)
		if sum.request > r.next {
			break
		}
		if sum.request == r.next {
			sum.value, sum.taken = p.sum(w), true
		}
	}
	if w.Class == Fetching && remote.PathMTU != 0 && r.fetches >= served(remote.MaxDestRdAtomic) {
		return framing.CauseDepth.Errorf("strict: %d reads and atomics would be in flight, and the peer's max_dest_rd_atomic is %d", r.fetches+1, remote.MaxDestRdAtomic)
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
		return framing.CauseDepth.Errorf("strict: the peer has %d reads and atomics in flight, and max_dest_rd_atomic is %d", n+1, limit)
	}
	return p.checkMTUs(uint64(req.Length))
}

// scrutinize looks at the requests that have been posted since it last did.
func (p *probe) scrutinize() {
	const mostReads = 64
	q, sq := p.q, &p.q.Requester.sq
	for p.summed = max(p.summed, sq.Head()); p.summed < sq.Posted(); p.summed++ {
		w := sq.At(p.summed)
		if w.Has(verbs.SendFence) {
			p.fenced = p.fetched
		}
		if operationOf(w).class == Fetching {
			p.fetched = p.summed + 1
		}
		for p.reads.Len() > 0 && (*p.reads.Front() < max(sq.Head(), p.fenced) || p.reads.Len() > mostReads) {
			p.reads.Pop()
		}
		if w.Op == verbs.OpRead {
			*p.reads.Push() = p.summed
			continue
		}
		for i := p.reads.Head(); i != p.reads.Tail(); i++ {
			if read := sq.At(*p.reads.At(i)); clashes(w, read) && q.first(overtookRead) {
				q.owner.Warn(fmt.Errorf("strict: %v with wr_id %#x can overtake the RDMA_READ with wr_id %#x, which uses the same memory; "+
					"set IBV_SEND_FENCE on it, or wait for the read", w.Op, w.ID, read.ID))
			}
		}
		switch {
		case operationOf(w).class != Carrying, w.Count == 0, q.config.Type == verbs.UD:
		case p.fenced > sq.Head(): // it waits for results, which may rightly land in its buffer
			*p.late.Push() = p.sums.Tail()
			*p.sums.Push() = checksum{request: p.summed}
		default:
			*p.sums.Push() = checksum{p.summed, p.sum(w), true}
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
func (p *probe) sum(w *queue.SendWQE) (sum uint32) {
	if p.scratch == nil {
		p.scratch = new([4096]byte)
	}
	buffer := p.scratch[:]
	for _, sge := range w.List() {
		for left := sge.Length; left > 0; sge.Addr, left = sge.Addr+uint64(sge.Length), left-sge.Length {
			sge.Length = min(left, uint32(len(buffer)))
			if span, ok := p.q.user.Resolve(sge, 0); !ok || !span.Load(buffer[:sge.Length]) {
				return sum
			}
			sum = crc32.Update(sum, crc32.IEEETable, buffer[:sge.Length])
		}
	}
	return sum
}

// checkBuffers compares the payloads of the requests before end, which are about to succeed, with what was posted.
func (p *probe) checkBuffers(end uint64) {
	q, sq := p.q, &p.q.Requester.sq
	for ; p.sums.Len() > 0 && p.sums.Front().request < end; p.sums.Pop() {
		posted := p.sums.Front()
		if w := sq.At(posted.request); posted.taken && posted.request >= sq.Head() && !q.warned(changedBuffer) && p.sum(w) != posted.value {
			q.first(changedBuffer)
			q.owner.Warn(fmt.Errorf("strict: the buffer of %v with wr_id %#x changed, or was deregistered, before its completion; "+
				"a card may read it until then", w.Op, w.ID))
		}
	}
}

// acknowledging is checkBuffers for the requests before an MSN.
func (p *probe) acknowledging(ack framing.MSN) {
	if !p.Strict {
		return
	}
	r := &p.q.Requester
	end := r.sq.Head()
	for end != r.next && r.sq.At(end).MSN.Before(ack) {
		end++
	}
	p.checkBuffers(end)
}
