package qp

import (
	"encoding/binary"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has RC's common case in a straight line, after TCP's header prediction: a SEND, WRITE,
// READ or atomic of one frame, in turn, with one element in plain memory. It changes nothing for a request
// until its copy is done, and leaves whatever is unusual, a fault included, to the general path.

// The extensions of the headers that have one here.
const immSize, rangeSize, atomicSize = 4, 16, 28

// flagBits are the flags that may be set in a header's first word.
const flagBits = uint64(framing.FlagAckWanted|framing.FlagSolicited) << 48

// sendPredicted adds the requests at the front of what is unsent, while they are of that kind.
func (q *QP) sendPredicted(out *Output) {
	r := &q.req
	if r.next != r.begun || r.next == q.sq.Tail() || !r.started || r.waiting || r.why != nil ||
		q.attr.State != verbs.StateRTS || q.resp.replying() || q.general {
		return
	}
	first := r.next
	q.framePredicted(out)
	if r.begun = r.next; r.next == first {
		return
	}
	if q.resp.told(framing.MSN(q.resp.expect)); r.next != q.sq.Tail() && q.sq.At(r.next).Class == local {
		q.advance()
	}
}

func (q *QP) framePredicted(out *Output) (ok bool) {
	defer mem.EndGuard(mem.BeginGuard(), &ok)
	be, r, ack := binary.BigEndian, &q.req, uint64(framing.MSN(q.resp.expect))
	room, longest := min(out.limit-out.borrowed, maxCopied), uint64(min(out.limit, copyLimit))
	for tail := q.sq.Tail(); r.next != tail && len(out.buf) < room; r.next++ {
		w := q.sq.At(r.next)
		if w.Total > longest || w.Count > 1 || w.Has(verbs.SendFence) {
			return true
		}
		start, n := len(out.buf), int(w.Total)
		if cap(out.buf)-start < framing.MaxHeaderSize+n {
			out.buf = slices.Grow(out.buf, framing.MaxHeaderSize+n)
		}
		h := (*[framing.MaxHeaderSize]byte)(out.buf[start : start+framing.MaxHeaderSize])
		var opcode framing.Opcode
		var extension int
		switch w.Op {
		case verbs.OpSend:
			opcode = framing.OpSendOnly
		case verbs.OpSendImm:
			opcode, extension = framing.OpSendOnlyImm, immSize
			be.PutUint32(h[16:], w.Imm)
		case verbs.OpWrite:
			opcode, extension = framing.OpWriteOnly, rangeSize
			be.PutUint64(h[16:], w.Addr)
			be.PutUint64(h[24:], uint64(w.Key)<<32|w.Total)
		case verbs.OpRead:
			if !q.mayFetch(w) || w.Count == 0 || q.find(w, verbs.AccessLocalWrite) == 0 {
				return true
			}
			opcode, extension, n = framing.OpRead, rangeSize, 0
			be.PutUint64(h[16:], w.Addr)
			be.PutUint64(h[24:], uint64(w.Key)<<32|w.Total)
		case verbs.OpFetchAdd, verbs.OpCompareSwap:
			if !q.mayFetch(w) || w.Count == 0 || n != wordSize || q.find(w, verbs.AccessLocalWrite) == 0 {
				return true
			}
			opcode, extension, n = operations[w.Op].only, atomicSize, 0
			be.PutUint64(h[16:], w.Addr)
			be.PutUint32(h[24:], w.Key)
			be.PutUint64(h[28:], w.Value)
			be.PutUint64(h[36:], w.Compare)
		default:
			return true
		}
		// Signalled and solicited are the next bits up from the frame's flags for them.
		flags := w.Flags & uint8(verbs.SendSignaled|verbs.SendSolicited) >> 1
		be.PutUint64(h[:], uint64(opcode)<<56|uint64(flags)<<48|uint64(w.MSN)<<32)
		be.PutUint64(h[8:], uint64(n)<<32|ack<<16|uint64(extension)<<8)
		start += framing.HeaderSize + extension
		frames := out.buf[:start+n]
		if w.Class == fetching {
			r.count(w, 1)
		} else if w.Count == 0 {
			copy(frames[start:], w.Inline())
		} else if source := q.find(w, 0); source != 0 {
			source.Load(frames[start:])
		} else {
			return true
		}
		out.buf = frames
	}
	return true
}

// find returns the memory of a request's one element.
func (q *QP) find(w *queue.SendWQE, want verbs.Access) mem.Place {
	sge := w.First()
	return q.user.Find(sge.Addr, sge.Length, sge.LKey, want)
}

// replyPredicted adds the responses at the front of what is unsent, while they are of atomics or short reads.
func (q *QP) replyPredicted(out *Output) {
	be, s := binary.BigEndian, &q.resp
	for room := min(out.limit-out.borrowed, maxCopied); s.replying() && s.offset == 0 && len(out.buf) < room; s.unsent++ {
		r := s.responses.At(s.unsent)
		msn, n := uint64(framing.MSN(r.request)), uint64(len(r.copied))
		switch {
		case r.atomic:
			out.buf = be.AppendUint64(out.buf, uint64(framing.OpAtomicAck)<<56|msn<<32)
			out.buf, n = be.AppendUint64(be.AppendUint64(out.buf, msn<<16|wordSize<<8), r.value), wordSize
		case n == 0 || n > uint64(out.limit):
			return
		default:
			out.buf = be.AppendUint64(out.buf, uint64(framing.OpReadRespOnly)<<56|msn<<32)
			out.buf = append(be.AppendUint64(out.buf, n<<32|msn<<16), r.copied...)
		}
		s.told(framing.MSN(msn + 1))
		q.stats.SentMessages++
		q.stats.SentBytes += n
	}
}

var predicted = [256]bool{
	framing.OpSendOnly: true, framing.OpSendOnlyImm: true, framing.OpWriteOnly: true,
	framing.OpRead: true, framing.OpReadRespOnly: true, framing.OpAck: true,
	framing.OpFetchAdd: true, framing.OpCompareSwap: true, framing.OpAtomicAck: true,
}

// predictable reports whether the next frame may be of that kind.
func (q *QP) predictable() bool {
	s := &q.resp
	return !q.midway && !s.skipping && !s.message.open && s.refusal == nil && !q.general
}

// receivePredicted consumes the frames at the start of p while they are of that kind, or
// acknowledgements, and returns their length.
func (q *QP) receivePredicted(p []byte) (done int) {
	ok := false
	defer mem.EndGuard(mem.BeginGuard(), &ok)
	for len(p) >= framing.HeaderSize {
		n := q.takePredicted(p)
		if done += n; n == 0 || n == len(p) {
			break
		}
		p = p[n:]
	}
	ok = true
	return done
}

// takePredicted consumes one frame and returns its length, or else returns 0.
func (q *QP) takePredicted(p []byte) int {
	be, s := binary.BigEndian, &q.resp
	first, second := be.Uint64(p), be.Uint64(p[8:])
	opcode, flags, length := framing.Opcode(first>>56), framing.Flags(first>>48), uint32(second>>32)
	start := framing.HeaderSize
	switch opcode {
	case framing.OpSendOnly:
	case framing.OpSendOnlyImm:
		start += immSize
	case framing.OpWriteOnly:
		start += rangeSize
	case framing.OpRead:
		return q.readPredicted(p)
	case framing.OpReadRespOnly:
		return q.resultPredicted(p)
	case framing.OpFetchAdd, framing.OpCompareSwap:
		return q.atomicPredicted(p)
	case framing.OpAtomicAck:
		return q.oldValuePredicted(p)
	case framing.OpAck:
		if first<<8 != 0 || second&^(0xFFFF<<16) != 0 || q.acknowledge(framing.MSN(second>>16)) != nil || !q.Receiving() {
			return 0
		}
		return start
	default:
		return 0
	}
	end := start + int(length)
	if first<<8>>8&^flagBits != uint64(framing.MSN(s.expect))<<32 || uint16(second) != uint16(start-framing.HeaderSize)<<8 ||
		length-1 >= DirectFrom-1 || end > len(p) || !s.started || !s.established {
		return 0
	}
	if !q.acknowledged(framing.MSN(second >> 16)) {
		return 0
	}
	var target mem.Place
	if opcode != framing.OpWriteOnly {
		if q.takeReceive() && length <= s.held.one[0].Length {
			target = q.rq.user.Find(s.held.one[0].Addr, length, s.held.one[0].LKey, verbs.AccessLocalWrite)
		}
	} else if key := be.Uint64(p[24:]); uint32(key) == length && q.attr.Access&verbs.AccessRemoteWrite != 0 {
		target = q.user.Find(be.Uint64(p[16:]), length, uint32(key>>32), verbs.AccessRemoteWrite)
	}
	if target == 0 {
		return 0
	}
	target.Store(p[start:end])
	if opcode != framing.OpWriteOnly {
		e := q.finishReceive(verbs.WCRecv, length, q.attr.DestQPN)
		if opcode == framing.OpSendOnlyImm {
			e.SetImm(be.Uint32(p[16:]))
		}
		q.config.RecvCQ.Commit(e, flags&framing.FlagSolicited != 0)
	}
	q.bulk = false
	q.carriedOut(flags, length)
	return end
}

// acknowledged acts on a frame's ack, and reports whether the frame itself may follow.
func (q *QP) acknowledged(ack framing.MSN) bool {
	return ack == q.msnAt(q.sq.Head()) || q.acknowledge(ack) == nil && q.Receiving()
}
