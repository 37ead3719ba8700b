package qp

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The errors of a full queue. Programs meet them often, so they are made once.
var (
	errSendQueueFull = fault.Limit(syscall.ENOMEM, "the send queue is full; a slot is free once its completion, or a later one, has been polled")
	errRecvQueueFull = fault.Limit(syscall.ENOMEM, "the receive queue is full")
)

// This file is the Go API's side of the work queues. provider/cabi/front/post.c is C's.

// PostSend writes requests to the send queue, up to the first that is refused. It returns how
// many it wrote, and whether to ring the doorbell: the QP sees them at TakeSends.
func (q *QP) PostSend(wrs []verbs.SendWR) (n int, doorbell bool, err error) {
	sq := &q.Requester.sq
	for tail := sq.Posted(); n < len(wrs); n++ {
		if err = q.checkSend(&wrs[n]); err != nil {
			break
		}
		w := sq.Claim(tail + uint64(n))
		if w == nil {
			doorbell = n > 0 && sq.Post(n)
			q.NoteFull()
			return n, doorbell, errSendQueueFull
		}
		q.writeSend(w, &wrs[n])
	}
	return n, n > 0 && sq.Post(n), err
}

func (q *QP) checkSend(wr *verbs.SendWR) error {
	limits, knownFlags := &q.config.Cap, verbs.SendFence|verbs.SendSignaled|verbs.SendSolicited
	if q.typ == verbs.RawPacket {
		knownFlags |= verbs.SendIPCsum | verbs.SendVLAN
	}
	switch {
	case q.attr.State < verbs.StateRTS:
		return fault.Invalid("the QP is in %v, and takes sends from RTS on", q.attr.State)
	case q.config.bounds.opcodes>>wr.Opcode&1 == 0:
		return fault.Invalid("an %v QP of this device does not take %v", q.typ, wr.Opcode)
	case wr.Flags&^knownFlags != 0:
		return fault.Invalid("unknown send flags %#x", uint32(wr.Flags&^knownFlags))
	case len(wr.SGList) > int(limits.MaxSendSGE):
		return fault.Invalid("%d elements are more than the QP's max_send_sge of %d", len(wr.SGList), limits.MaxSendSGE)
	case wr.Inline != nil && operations[wr.Opcode].class != Carrying:
		return fault.Invalid("%v takes no inline data", wr.Opcode)
	case len(wr.Inline) > int(limits.MaxInline):
		return fault.Invalid("%d bytes of inline data are more than the QP's max_inline_data of %d", len(wr.Inline), limits.MaxInline)
	case wr.Opcode == verbs.OpBindMW && wr.Bind == nil:
		return fault.Invalid("BIND_MW has no binding")
	case wr.Opcode == verbs.OpTSO && (wr.TSO == nil || len(wr.TSO.Header) > int(q.config.MaxTSOHeader)):
		return fault.Invalid("TSO needs a header of at most the QP's max_tso_header of %d", q.config.MaxTSOHeader)
	case q.config.Type == verbs.UD && wr.Dest.GID == verbs.GID{}:
		return fault.Invalid("the datagram has no destination")
	}
	return nil
}

func (q *QP) writeSend(w *queue.SendWQE, wr *verbs.SendWR) {
	w.ID, w.Op, w.Flags, w.Count, w.Total = wr.ID, wr.Opcode, uint8(wr.Flags), 0, uint64(len(wr.Inline))
	w.Addr, w.Key, w.Imm, w.Value, w.Compare = wr.RemoteAddr, wr.RKey, wr.Imm, wr.CompareAdd, 0
	if wr.Inline != nil {
		copy(w.Inline(), wr.Inline)
	} else if operations[wr.Opcode].class < Bare {
		w.Count = uint8(len(wr.SGList))
		for i, list := 0, w.List(); i < len(list); i++ {
			list[i] = wr.SGList[i]
			w.Total += uint64(list[i].Length)
		}
	}
	switch wr.Opcode {
	case verbs.OpCompareSwap, verbs.OpAtomicWrite:
		w.Value, w.Compare = wr.Swap, wr.CompareAdd
	case verbs.OpSendInv, verbs.OpLocalInv:
		w.Key = wr.InvalidateRKey
	case verbs.OpBindMW:
		*w.Bind() = *wr.Bind
	case verbs.OpTSO:
		w.Key, w.Imm = uint32(wr.TSO.MSS), uint32(len(wr.TSO.Header))
		copy(q.Requester.sq.Header(w), wr.TSO.Header)
	case verbs.OpFlush:
		w.Value, w.Compare = uint64(wr.Flush.Placement/verbs.AccessFlushGlobal), wr.Flush.Length
		if wr.Flush.WholeRegion {
			w.Value |= flushWholeRegion
		}
	}
	if w.Has(verbs.SendVLAN) {
		w.Value = uint64(wr.VLAN)
	}
	if q.typ == verbs.XRCSend {
		*w.SRQN() = wr.SRQN
	}
	if q.config.Type == verbs.UD {
		*w.Dest() = wr.Dest
	}
}

// PostRecv writes receives to the QP's own queue, up to the first that is refused. It returns
// how many it wrote, and whether to ring the doorbell by calling Replenished.
func (q *QP) PostRecv(wrs []verbs.RecvWR) (n int, doorbell bool, err error) {
	switch {
	case len(wrs) == 0:
		return 0, false, nil
	case q.Responder.rq.shared, q.typ == verbs.XRCSend:
		return 0, false, fault.Invalid("the QP takes its receives from an SRQ")
	case q.attr.State == verbs.StateReset:
		return 0, false, fault.Invalid("the QP is in RESET, and takes receives from INIT on")
	}
	return q.Responder.rq.Post(wrs)
}

// Post is QP.PostRecv for a shared queue, whose doorbell is Waiters.
func (r *RecvQueue) Post(wrs []verbs.RecvWR) (n int, doorbell bool, err error) {
	r.lock()
	for tail := r.ring.Posted(); n < len(wrs) && err == nil; {
		switch wr, limit := &wrs[n], r.ring.Shared.MaxSGE; {
		case r.ring.Shared.Takes.Load() == 0:
			err = fault.ErrClosed
		case len(wr.SGList) > int(limit):
			err = fault.Invalid("%d elements are more than the queue's limit of %d", len(wr.SGList), limit)
		case r.ring.Claim(tail+uint64(n)) == nil:
			err = errRecvQueueFull
		default:
			w := r.ring.At(tail + uint64(n))
			w.ID, w.Count = wr.ID, uint64(len(wr.SGList))
			for i, list := 0, w.List(); i < len(list); i++ {
				list[i] = wr.SGList[i]
			}
			n++
		}
	}
	doorbell = n > 0 && r.ring.Post(n)
	r.unlock()
	return n, doorbell, err
}
