package qp

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The errors of a full queue. Programs meet them often, so they are made once.
var (
	errSendQueueFull = fault.Limit(syscall.ENOMEM, "the send queue is full; a slot is free once its completion, or a later one, has been polled")
	errRecvQueueFull = fault.Limit(syscall.ENOMEM, "the receive queue is full")
)

// class is how an operation travels.
type class uint8

const (
	unknown  class = iota
	carrying       // it takes a payload to the peer
	fetching       // it completes by its response
	bare           // it is all header
	local          // it never leaves, and has no MSN
)

const (
	onRC  = 1 << verbs.RC
	onUC  = onRC | 1<<verbs.UC
	onAll = onUC | 1<<verbs.UD
)

type operation struct {
	class      class
	transports uint8
	completion verbs.WCOpcode
	// The opcodes of its frames. Those that have only one form use only.
	only, first, middle, last framing.Opcode
}

var operations = [16]operation{
	verbs.OpWrite:       {carrying, onUC, verbs.WCWrite, framing.OpWriteOnly, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLast},
	verbs.OpWriteImm:    {carrying, onUC, verbs.WCWrite, framing.OpWriteOnlyImm, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLastImm},
	verbs.OpSend:        {carrying, onAll, verbs.WCSend, framing.OpSendOnly, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLast},
	verbs.OpSendImm:     {carrying, onAll, verbs.WCSend, framing.OpSendOnlyImm, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastImm},
	verbs.OpSendInv:     {carrying, onUC, verbs.WCSend, framing.OpSendOnlyInv, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastInv},
	verbs.OpRead:        {class: fetching, transports: onRC, completion: verbs.WCRead, only: framing.OpRead},
	verbs.OpCompareSwap: {class: fetching, transports: onRC, completion: verbs.WCCompareSwap, only: framing.OpCompareSwap},
	verbs.OpFetchAdd:    {class: fetching, transports: onRC, completion: verbs.WCFetchAdd, only: framing.OpFetchAdd},
	verbs.OpAtomicWrite: {class: bare, transports: onRC, completion: verbs.WCAtomicWrite, only: framing.OpAtomicWrite},
	verbs.OpLocalInv:    {class: local, transports: onUC, completion: verbs.WCLocalInv},
	verbs.OpBindMW:      {class: local, transports: onUC, completion: verbs.WCBindMW},
}

// frameOpcode returns the form for n bytes at offset in a message of total.
func (o *operation) frameOpcode(offset, n, total uint32) framing.Opcode {
	switch {
	case n == total:
		return o.only
	case offset == 0:
		return o.first
	case offset+n == total:
		return o.last
	}
	return o.middle
}

// sgList is a copy of a program's scatter-gather list. The usual list, of one
// element, needs no memory of its own.
type sgList struct {
	one  [1]verbs.SGE
	many []verbs.SGE
}

// set copies list and returns its length in bytes.
func (l *sgList) set(list []verbs.SGE) (total uint64) {
	if len(list) == 1 {
		l.one[0], l.many = list[0], l.many[:0]
		return uint64(list[0].Length)
	}
	l.one[0], l.many = verbs.SGE{}, append(l.many[:0], list...)
	for _, sge := range list {
		total += uint64(sge.Length)
	}
	return total
}

func (l *sgList) get() []verbs.SGE {
	if len(l.many) > 0 {
		return l.many
	}
	return l.one[:]
}

// sendWQE is a request in the send queue.
type sendWQE struct {
	id    uint64
	op    verbs.Opcode
	class class
	flags verbs.SendFlags
	msn   framing.MSN // of a local request: that of the next one that is not
	total uint64

	list   sgList
	inline []byte

	addr           uint64
	value, compare uint64
	key, imm       uint32
	rare           *rareWQE
}

// rareWQE holds what only datagrams and bindings need.
type rareWQE struct {
	dest verbs.Dest
	bind verbs.Bind
}

// PostSend queues requests up to the first that is refused, and returns how
// many it took and how many bytes they name.
func (q *QP) PostSend(wrs []verbs.SendWR) (n int, bytes uint64, err error) {
	for ; n < len(wrs); n++ {
		if err = q.checkSend(&wrs[n], 0); err != nil {
			break
		}
		bytes += q.queueSend(&wrs[n])
	}
	switch q.attr.State {
	case verbs.StateErr, verbs.StateSQE:
		q.flushSends()
	default:
		q.advance()
	}
	return n, bytes, err
}

// CheckSends reports whether PostSend would take all of wrs.
func (q *QP) CheckSends(wrs []verbs.SendWR) error {
	for i := range wrs {
		if err := q.checkSend(&wrs[i], uint32(i)); err != nil {
			return err
		}
	}
	return nil
}

// checkSend checks a request that would follow `ahead` others not yet queued.
func (q *QP) checkSend(wr *verbs.SendWR, ahead uint32) error {
	const knownFlags = verbs.SendFence | verbs.SendSignaled | verbs.SendSolicited
	limits := &q.config.Cap
	q.config.SendCQ.Notice() // which may free slots
	switch {
	case q.attr.State < verbs.StateRTS:
		return fault.Invalid("the QP is in %v, and takes sends from RTS on", q.attr.State)
	case int(wr.Opcode) >= len(operations) || operations[wr.Opcode].transports&(1<<q.config.Type) == 0:
		return fault.Invalid("an %v QP does not take %v", q.config.Type, wr.Opcode)
	case wr.Flags&^knownFlags != 0:
		return fault.Invalid("unknown send flags %#x", uint32(wr.Flags&^knownFlags))
	case len(wr.SGList) > int(limits.MaxSendSGE):
		return fault.Invalid("%d elements are more than the QP's max_send_sge of %d", len(wr.SGList), limits.MaxSendSGE)
	case wr.Inline != nil && operations[wr.Opcode].class != carrying:
		return fault.Invalid("%v takes no inline data", wr.Opcode)
	case len(wr.Inline) > int(limits.MaxInline):
		return fault.Invalid("%d bytes of inline data are more than the QP's max_inline_data of %d", len(wr.Inline), limits.MaxInline)
	case wr.Opcode == verbs.OpBindMW && wr.Bind == nil:
		return fault.Invalid("BIND_MW has no binding")
	case q.config.Type == verbs.UD && wr.Dest.GID == verbs.GID{}:
		return fault.Invalid("the datagram has no destination")
	case q.sq.Tail()-q.freed+ahead >= limits.MaxSendWR:
		return errSendQueueFull
	}
	return nil
}

func (q *QP) queueSend(wr *verbs.SendWR) (bytes uint64) {
	w := q.sq.Push()
	w.id, w.op, w.class, w.flags = wr.ID, wr.Opcode, operations[wr.Opcode].class, wr.Flags
	w.addr, w.key, w.imm, w.value = wr.RemoteAddr, wr.RKey, wr.Imm, wr.CompareAdd
	if q.config.SignalAll {
		w.flags |= verbs.SendSignaled
	}
	if w.inline = append(w.inline[:0], wr.Inline...); wr.Inline != nil || w.class >= bare {
		w.list.set(nil)
		w.total = uint64(len(wr.Inline))
	} else {
		w.total = w.list.set(wr.SGList)
	}
	switch wr.Opcode {
	case verbs.OpCompareSwap, verbs.OpAtomicWrite:
		w.value, w.compare = wr.Swap, wr.CompareAdd
	case verbs.OpFetchAdd:
		w.compare = 0
	case verbs.OpSendInv, verbs.OpLocalInv:
		w.key = wr.InvalidateRKey
	case verbs.OpBindMW:
		w.extra().bind = *wr.Bind
	}
	if q.config.Type == verbs.UD {
		w.extra().dest = wr.Dest
	}
	if w.msn = q.req.nextMSN; w.class != local {
		q.req.nextMSN++
	}
	return w.total
}

func (w *sendWQE) extra() *rareWQE {
	if w.rare == nil {
		w.rare = new(rareWQE)
	}
	return w.rare
}

// finishSend takes the oldest request off the queue.
func (q *QP) finishSend(status verbs.Status) {
	w := q.sq.Pop()
	if status == verbs.Success {
		switch w.class {
		case local:
		case fetching:
			q.stats.SentMessages++
			q.stats.ReceivedMessages++
			q.stats.ReceivedBytes += w.total
		default:
			q.stats.SentMessages++
			q.stats.SentBytes += w.total
		}
		if w.flags&verbs.SendSignaled == 0 {
			return
		}
	}
	wc := verbs.WC{ID: w.id, Status: status, Opcode: operations[w.op].completion, ByteLen: uint32(w.total), QPN: q.config.Num}
	q.config.SendCQ.Push(&wc, false, &q.freed, q.sq.Head())
}

// PostRecv queues receives up to the first that is refused, and returns how many it took.
func (q *QP) PostRecv(wrs []verbs.RecvWR) (int, error) {
	switch {
	case len(wrs) == 0:
		return 0, nil
	case q.rq.shared:
		return 0, fault.Invalid("the QP takes its receives from an SRQ")
	case q.attr.State == verbs.StateReset:
		return 0, fault.Invalid("the QP is in RESET, and takes receives from INIT on")
	}
	n, err := q.rq.post(wrs)
	if q.attr.State == verbs.StateErr {
		q.flushReceives()
	} else if n > 0 {
		q.Replenished()
	}
	q.OpenTray()
	return n, err
}
