package qp

import (
	"encoding/binary"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has RC's common case in a straight line, after TCP's header prediction: a SEND, WRITE
// or READ of one frame, in turn, with one element in plain memory. It changes nothing for a request
// until its copy is done, and leaves whatever is unusual, a fault included, to the general path.

// The extensions of the headers that have one here.
const immSize, rangeSize = 4, 16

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
		if cap(out.buf)-start < framing.HeaderSize+rangeSize+n {
			out.buf = slices.Grow(out.buf, framing.HeaderSize+rangeSize+n)
		}
		h := (*[framing.HeaderSize + rangeSize]byte)(out.buf[start : start+framing.HeaderSize+rangeSize])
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
		default:
			return true
		}
		// Signalled and solicited are the next bits up from the frame's flags for them.
		flags := w.Flags & uint8(verbs.SendSignaled|verbs.SendSolicited) >> 1
		be.PutUint64(h[:], uint64(opcode)<<56|uint64(flags)<<48|uint64(w.MSN)<<32)
		be.PutUint64(h[8:], uint64(n)<<32|ack<<16|uint64(extension)<<8)
		start += framing.HeaderSize + extension
		frames := out.buf[:start+n]
		if opcode == framing.OpRead {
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

// replyPredicted adds the responses at the front of what is unsent, while they are of short reads.
func (q *QP) replyPredicted(out *Output) {
	be, s := binary.BigEndian, &q.resp
	for room := min(out.limit-out.borrowed, maxCopied); s.replying() && s.offset == 0 && len(out.buf) < room; s.unsent++ {
		r := s.responses.At(s.unsent)
		msn, n := uint64(framing.MSN(r.request)), uint64(len(r.copied))
		if n == 0 || n > uint64(out.limit) {
			return
		}
		out.buf = be.AppendUint64(out.buf, uint64(framing.OpReadRespOnly)<<56|msn<<32)
		out.buf = append(be.AppendUint64(out.buf, n<<32|msn<<16), r.copied...)
		s.told(framing.MSN(msn + 1))
		q.stats.SentMessages++
		q.stats.SentBytes += n
	}
}

var predicted = [256]bool{
	framing.OpSendOnly: true, framing.OpSendOnlyImm: true, framing.OpWriteOnly: true,
	framing.OpRead: true, framing.OpReadRespOnly: true, framing.OpAck: true,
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

// readPredicted is takePredicted for a READ.
func (q *QP) readPredicted(p []byte) int {
	const size = framing.HeaderSize + rangeSize
	be, s := binary.BigEndian, &q.resp
	if len(p) < size || !s.started || !s.established || s.responses.Tail()-s.unsent >= q.maxReplies() {
		return 0
	}
	first, second := be.Uint64(p), be.Uint64(p[8:])
	sge := verbs.SGE{Addr: be.Uint64(p[16:]), LKey: be.Uint32(p[24:]), Length: be.Uint32(p[28:])}
	if first<<8>>8&^flagBits != uint64(framing.MSN(s.expect))<<32 || second&^(0xFFFF<<16) != rangeSize<<8 ||
		sge.Length-1 >= copyLimit || q.attr.Access&verbs.AccessRemoteRead == 0 || !q.acknowledged(framing.MSN(second>>16)) {
		return 0
	}
	source := q.user.Find(sge.Addr, sge.Length, sge.LKey, verbs.AccessRemoteRead)
	if source == 0 {
		return 0
	}
	source.Load(s.nextCopy(sge.Length))
	q.queueRead(sge)
	q.carriedOut(framing.Flags(first>>48), 0)
	return size
}

// resultPredicted is takePredicted for the response to one.
func (q *QP) resultPredicted(p []byte) int {
	be, r := binary.BigEndian, &q.req
	first, second := be.Uint64(p), be.Uint64(p[8:])
	end := framing.HeaderSize + int(second>>32)
	if second>>32-1 >= DirectFrom-1 || uint16(second) != 0 || end > len(p) || !q.acknowledged(framing.MSN(second>>16)) || r.fetches == 0 {
		return 0
	}
	w := q.sq.Front()
	if w.Op != verbs.OpRead || first<<8>>8 != uint64(w.MSN)<<32 || w.Count != 1 || w.Total != second>>32 || r.result.done != 0 {
		return 0
	}
	target := q.find(w, verbs.AccessLocalWrite)
	if target == 0 {
		return 0
	}
	target.Store(p[framing.HeaderSize:end])
	q.bulk = false
	q.finishResponse()
	return end
}
