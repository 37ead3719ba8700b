package stream

import (
	"encoding/binary"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file is the receiving half of predictsend.go.

// flagBits are the flags that may be set in a header's first word.
const flagBits = uint64(framing.FlagAckWanted|framing.FlagSolicited) << 48

var predicted = [256]bool{
	framing.OpSendOnly: true, framing.OpSendOnlyImm: true, framing.OpWriteOnly: true,
	framing.OpRead: true, framing.OpReadRespOnly: true, framing.OpAck: true,
	framing.OpFetchAdd: true, framing.OpCompareSwap: true, framing.OpAtomicAck: true,
}

// predictable reports whether the next frame may be of that kind.
func (c *Connected) predictable() bool {
	return !c.midway && !c.skipping && c.q.Responder.Plain() && c.q.Receiving()
}

// receivePredicted consumes the frames at the start of p while they are of that kind, or
// acknowledgements, and returns their length.
func (c *Connected) receivePredicted(p []byte) (done int) {
	ok := false
	defer mem.EndGuard(mem.BeginGuard(), &ok)
	for len(p) >= framing.HeaderSize {
		n := c.takePredicted(p)
		done += n
		if n == 0 || n == len(p) {
			break
		}
		p = p[n:]
	}
	ok = true
	return done
}

// takePredicted consumes one frame and returns its length, or else returns 0.
func (c *Connected) takePredicted(p []byte) int {
	be, r := binary.BigEndian, &c.q.Responder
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
		return c.readPredicted(p)
	case framing.OpReadRespOnly:
		return c.resultPredicted(p)
	case framing.OpFetchAdd, framing.OpCompareSwap:
		return c.atomicPredicted(p)
	case framing.OpAtomicAck:
		return c.oldValuePredicted(p)
	case framing.OpAck:
		if first<<8 != 0 || second&^(0xFFFF<<16) != 0 || !c.acknowledged(framing.MSN(second>>16)) {
			return 0
		}
		return start
	default:
		return 0
	}
	end := start + int(length)
	if !c.inTurn(first) || uint16(second) != uint16(start-framing.HeaderSize)<<8 || length-1 >= DirectFrom-1 || end > len(p) ||
		!c.acknowledged(framing.MSN(second>>16)) {
		return 0
	}
	if opcode == framing.OpWriteOnly {
		if key := be.Uint64(p[24:]); uint32(key) != length || !r.PutWrite(be.Uint64(p[16:]), uint32(key>>32), p[start:end]) {
			return 0
		}
	} else {
		var imm uint32
		if opcode == framing.OpSendOnlyImm {
			imm = be.Uint32(p[16:])
		}
		if !r.PutSend(p[start:end], imm, opcode == framing.OpSendOnlyImm, flags&framing.FlagSolicited != 0) {
			return 0
		}
	}
	c.bulk = false
	c.carriedOut(flags)
	return end
}

// inTurn reports whether a header's first word is that of the next request, which may take a shortcut.
func (c *Connected) inTurn(first uint64) bool {
	return first<<8>>8&^flagBits == uint64(c.expected())<<32 && c.heardStart && c.q.Responder.Established()
}

// acknowledged acts on a frame's ack, and reports whether the frame itself may follow.
func (c *Connected) acknowledged(ack framing.MSN) bool {
	r := &c.q.Requester
	return ack == r.Oldest() || r.Acknowledge(ack) == nil && c.q.Receiving()
}

// mayServe reports whether p starts with the next request, whole, and whether that may be answered.
func (c *Connected) mayServe(p []byte, extension int) bool {
	second := binary.BigEndian.Uint64(p[8:])
	return len(p) >= framing.HeaderSize+extension && c.inTurn(binary.BigEndian.Uint64(p)) && c.Answering() < c.q.ReadDepth() &&
		second&^(0xFFFF<<16) == uint64(extension)<<8 && c.acknowledged(framing.MSN(second>>16))
}

func (c *Connected) readPredicted(p []byte) int {
	be := binary.BigEndian
	if !c.mayServe(p, rangeSize) ||
		!c.q.Responder.ServeRead(verbs.SGE{Addr: be.Uint64(p[16:]), LKey: be.Uint32(p[24:]), Length: be.Uint32(p[28:])}, &c.spare) {
		return 0
	}
	c.queueReply()
	c.carriedOut(framing.Flags(p[1]))
	return framing.HeaderSize + rangeSize
}

func (c *Connected) atomicPredicted(p []byte) int {
	be := binary.BigEndian
	if !c.mayServe(p, atomicSize) || !c.q.Responder.ServeAtomic(&qp.Request{
		Op: requestOps[p[0]], Addr: be.Uint64(p[16:]), Key: be.Uint32(p[24:]), Value: be.Uint64(p[28:]), Compare: be.Uint64(p[36:]),
	}, &c.spare) {
		return 0
	}
	c.queueReply()
	c.carriedOut(framing.Flags(p[1]))
	return framing.HeaderSize + atomicSize
}

func (c *Connected) resultPredicted(p []byte) int {
	second := binary.BigEndian.Uint64(p[8:])
	end := framing.HeaderSize + int(second>>32)
	if second>>32-1 >= DirectFrom-1 || uint16(second) != 0 || end > len(p) || !c.answerPredicted(p, p[framing.HeaderSize:end]) {
		return 0
	}
	c.bulk = false
	return end
}

func (c *Connected) oldValuePredicted(p []byte) int {
	const size = framing.HeaderSize + wordSize
	if len(p) < size || binary.BigEndian.Uint64(p[8:])&^(0xFFFF<<16) != wordSize<<8 {
		return 0
	}
	binary.NativeEndian.PutUint64(c.word[:], binary.BigEndian.Uint64(p[16:]))
	if !c.answerPredicted(p, c.word[:]) {
		return 0
	}
	return size
}

// answerPredicted completes the oldest request with result, if the header at p answers it.
func (c *Connected) answerPredicted(p, result []byte) bool {
	be, r := binary.BigEndian, &c.q.Requester
	if !c.acknowledged(framing.MSN(be.Uint16(p[12:]))) {
		return false
	}
	w, done := r.Awaiting()
	return w != nil && done == 0 && (w.Op == verbs.OpRead) != (framing.Opcode(p[0]) == framing.OpAtomicAck) &&
		be.Uint64(p)<<8>>8 == uint64(w.MSN)<<32 && r.PutResult(w, result)
}
