package qp

import (
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has shortcuts for RC's common case: a short SEND, WRITE, READ or atomic, with one element in plain
// memory. A protocol may use them or not. They run inside mem.Guard, and change nothing until their copy is done.
// So after a false result or a fault, the general methods find all as it was, and deal with whatever is unusual.

// Plain reports whether the requester has something to send, and its shortcuts may be taken until the caller returns.
func (r *Requester) Plain() bool {
	return r.next != r.sq.Tail() && r.next == r.begun && r.hold == free && r.why == nil && r.q.attr.State == verbs.StateRTS && r.q.plain
}

// Peek returns the next request if it may go at once, and has at most one element and limit bytes.
func (r *Requester) Peek(limit uint64) *queue.SendWQE {
	if r.next == r.sq.Tail() || r.wireIsFull() {
		return nil
	}
	w := r.sq.At(r.next)
	if w.Total > limit || w.Count > 1 || w.Has(verbs.SendFence) || r.why != nil {
		return nil
	}
	return w
}

// TakePayload copies all the payload of that request to p, and moves on from it.
func (r *Requester) TakePayload(w *queue.SendWQE, p []byte) bool {
	if w.Count == 0 {
		copy(p, w.Inline())
	} else if source := r.find(w, 0); source != 0 {
		source.Load(p)
	} else {
		return false
	}
	r.pass(w)
	return true
}

// TakeFetch moves on from that request, which is a read or an atomic.
func (r *Requester) TakeFetch(w *queue.SendWQE) bool {
	if !r.mayFetch(w) || w.Count == 0 || w.Op != verbs.OpRead && w.Total != wordSize || r.find(w, verbs.AccessLocalWrite) == 0 {
		return false
	}
	r.pass(w)
	return true
}

// PutResult completes the request that Awaiting returned, with all its result.
func (r *Requester) PutResult(w *queue.SendWQE, result []byte) bool {
	if w.Count != 1 || w.Total != uint64(len(result)) {
		return false
	}
	target := r.find(w, verbs.AccessLocalWrite)
	if target == 0 {
		return false
	}
	target.Store(result)
	r.Answered()
	return true
}

// find returns the memory of a request's one element.
func (r *Requester) find(w *queue.SendWQE, want verbs.Access) mem.Place {
	sge := w.First()
	return r.finder.Find(&r.q.user, sge.Addr, sge.Length, sge.LKey, want)
}

// Plain reports whether the responder's shortcuts may be taken, and PutResult, while the QP is Receiving.
func (r *Responder) Plain() bool {
	return r.q.plain && !r.sink.open && r.refusal == nil
}

// Established reports whether a request has come. The first must not take a shortcut.
func (r *Responder) Established() bool { return r.established }

// PutSend carries out a send of at least one byte.
func (r *Responder) PutSend(payload []byte, imm uint32, hasImm, solicited bool) bool {
	length, sge := uint32(len(payload)), &r.held.one[0]
	if !r.takeReceive() || length > sge.Length {
		return false
	}
	target := r.receives.Find(&r.rq.user, sge.Addr, length, sge.LKey, verbs.AccessLocalWrite)
	if target == 0 {
		return false
	}
	target.Store(payload)
	q := r.q
	e := q.config.RecvCQ.Reserve()
	e.ID, e.Opcode, e.ByteLen, e.QPN, e.SrcQPN = r.held.id, uint32(verbs.WCRecv), length, q.config.Num, q.attr.DestQPN
	if hasImm {
		e.SetImm(imm)
	}
	r.holding = false
	q.config.RecvCQ.Commit(e, solicited)
	r.carriedOut(length)
	return true
}

// PutWrite carries out a write of at least one byte.
func (r *Responder) PutWrite(addr uint64, key uint32, payload []byte) bool {
	target := r.find(addr, uint32(len(payload)), key, verbs.AccessRemoteWrite)
	if target == 0 {
		return false
	}
	target.Store(payload)
	r.q.Counts[hw.RxWrites]++
	r.carriedOut(uint32(len(payload)))
	return true
}

// ServeRead carries out a read, for a protocol that has room to answer it.
func (r *Responder) ServeRead(from verbs.SGE, response *Response) bool {
	source := r.find(from.Addr, from.Length, from.LKey, verbs.AccessRemoteRead)
	if source == 0 || from.Length-1 >= CopyLimit {
		return false
	}
	source.Load(response.setRead(r.user, from))
	r.q.Counts[hw.RxReads]++
	r.carriedOut(0)
	return true
}

// ServeAtomic is the same for OpFetchAdd and OpCompareSwap.
func (r *Responder) ServeAtomic(req *Request, response *Response) bool {
	word := r.find(req.Addr, wordSize, req.Key, verbs.AccessRemoteAtomic)
	if word == 0 || (req.Addr|uint64(word))%wordSize != 0 {
		return false
	}
	response.setAtomic(word.Update(atomicChange(req.Op, req.Value, req.Compare)))
	r.q.Counts[hw.RxAtomics]++
	r.carriedOut(0)
	return true
}

func (r *Responder) find(addr uint64, length, key uint32, right verbs.Access) mem.Place {
	if r.q.attr.Access&right == 0 {
		return 0
	}
	return r.targets.Find(&r.q.user, addr, length, key, right)
}
