package qp

import (
	"encoding/binary"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has takePredicted's cases for reads, atomics and their responses.

// mayServe reports whether p starts with the next request, whole, and whether that may be answered.
func (q *QP) mayServe(p []byte, extension int, right verbs.Access) bool {
	be, s := binary.BigEndian, &q.resp
	first, second := be.Uint64(p), be.Uint64(p[8:])
	return len(p) >= framing.HeaderSize+extension && s.started && s.established && s.responses.Tail()-s.unsent < q.maxReplies() &&
		first<<8>>8&^flagBits == uint64(framing.MSN(s.expect))<<32 && second&^(0xFFFF<<16) == uint64(extension)<<8 &&
		q.attr.Access&right != 0 && q.acknowledged(framing.MSN(second>>16))
}

func (q *QP) readPredicted(p []byte) int {
	if !q.mayServe(p, rangeSize, verbs.AccessRemoteRead) {
		return 0
	}
	be := binary.BigEndian
	sge := verbs.SGE{Addr: be.Uint64(p[16:]), LKey: be.Uint32(p[24:]), Length: be.Uint32(p[28:])}
	source := q.user.Find(sge.Addr, sge.Length, sge.LKey, verbs.AccessRemoteRead)
	if source == 0 || sge.Length-1 >= copyLimit {
		return 0
	}
	source.Load(q.resp.nextCopy(sge.Length))
	q.queueRead(sge)
	q.carriedOut(framing.Flags(p[1]), 0)
	return framing.HeaderSize + rangeSize
}

func (q *QP) atomicPredicted(p []byte) int {
	if !q.mayServe(p, atomicSize, verbs.AccessRemoteAtomic) {
		return 0
	}
	be := binary.BigEndian
	addr := be.Uint64(p[16:])
	word := q.user.Find(addr, wordSize, be.Uint32(p[24:]), verbs.AccessRemoteAtomic)
	if word == 0 || (addr|uint64(word))%wordSize != 0 {
		return 0
	}
	q.queueAtomic(word.Update(atomicChange(framing.Opcode(p[0]), be.Uint64(p[28:]), be.Uint64(p[36:]))))
	q.carriedOut(framing.Flags(p[1]), 0)
	return framing.HeaderSize + atomicSize
}

func (q *QP) resultPredicted(p []byte) int {
	second := binary.BigEndian.Uint64(p[8:])
	end := framing.HeaderSize + int(second>>32)
	if second>>32-1 >= DirectFrom-1 || uint16(second) != 0 || end > len(p) || !q.answerPredicted(p, p[framing.HeaderSize:end]) {
		return 0
	}
	q.bulk = false
	return end
}

func (q *QP) oldValuePredicted(p []byte) int {
	const size = framing.HeaderSize + wordSize
	if len(p) < size || binary.BigEndian.Uint64(p[8:])&^(0xFFFF<<16) != wordSize<<8 {
		return 0
	}
	binary.NativeEndian.PutUint64(q.req.word[:], binary.BigEndian.Uint64(p[16:]))
	if !q.answerPredicted(p, q.req.word[:]) {
		return 0
	}
	return size
}

// answerPredicted completes the oldest request with result, if the header at p answers it.
func (q *QP) answerPredicted(p, result []byte) bool {
	be, r := binary.BigEndian, &q.req
	if !q.acknowledged(framing.MSN(be.Uint16(p[12:]))) || r.fetches == 0 || r.result.done != 0 {
		return false
	}
	w := q.sq.Front()
	if w.Class != fetching || (w.Op == verbs.OpRead) == (framing.Opcode(p[0]) == framing.OpAtomicAck) ||
		be.Uint64(p)<<8>>8 != uint64(w.MSN)<<32 || w.Count != 1 || w.Total != uint64(len(result)) {
		return false
	}
	target := q.find(w, verbs.AccessLocalWrite)
	if target == 0 {
		return false
	}
	target.Store(result)
	q.finishResponse()
	return true
}
