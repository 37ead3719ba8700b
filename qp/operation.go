package qp

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// class is how an operation travels.
type class = uint8

const (
	unknown  class = iota
	carrying       // it takes a payload to the peer
	fetching       // it completes by its response
	bare           // it is all header
	local          // it never leaves, and has no MSN
)

const (
	onRC  = 1<<verbs.RC | 1<<verbs.XRCSend
	onUC  = onRC | 1<<verbs.UC
	onUD  = onUC | 1<<verbs.UD
	onRaw = 1 << verbs.RawPacket
)

type operation struct {
	class      class
	transports uint16
	completion verbs.WCOpcode
	// The opcodes of its frames. Those that have only one form use only.
	only, first, middle, last framing.Opcode
}

var operations = [16]operation{
	verbs.OpWrite:       {carrying, onUC, verbs.WCWrite, framing.OpWriteOnly, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLast},
	verbs.OpWriteImm:    {carrying, onUC, verbs.WCWrite, framing.OpWriteOnlyImm, framing.OpWriteFirst, framing.OpWriteMiddle, framing.OpWriteLastImm},
	verbs.OpSend:        {carrying, onUD | onRaw, verbs.WCSend, framing.OpSendOnly, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLast},
	verbs.OpSendImm:     {carrying, onUD, verbs.WCSend, framing.OpSendOnlyImm, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastImm},
	verbs.OpSendInv:     {carrying, onUC, verbs.WCSend, framing.OpSendOnlyInv, framing.OpSendFirst, framing.OpSendMiddle, framing.OpSendLastInv},
	verbs.OpRead:        {class: fetching, transports: onRC, completion: verbs.WCRead, only: framing.OpRead},
	verbs.OpCompareSwap: {class: fetching, transports: onRC, completion: verbs.WCCompareSwap, only: framing.OpCompareSwap},
	verbs.OpFetchAdd:    {class: fetching, transports: onRC, completion: verbs.WCFetchAdd, only: framing.OpFetchAdd},
	verbs.OpAtomicWrite: {class: bare, transports: onRC, completion: verbs.WCAtomicWrite, only: framing.OpAtomicWrite},
	verbs.OpFlush:       {class: bare, transports: 1 << verbs.RC, completion: verbs.WCFlush, only: framing.OpFlush},
	verbs.OpTSO:         {class: carrying, transports: onRaw, completion: verbs.WCTSO},
	verbs.OpLocalInv:    {class: local, transports: onUC, completion: verbs.WCLocalInv},
	verbs.OpBindMW:      {class: local, transports: onUC, completion: verbs.WCBindMW},
}

func operationOf(w *queue.SendWQE) *operation { return &operations[uint(w.Op)%uint(len(operations))] }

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

// opcodesOf returns a bit for each opcode that a transport takes.
func opcodesOf(t verbs.QPType) (bits uint32) {
	for op := range operations {
		if operations[op].transports&(1<<t) != 0 {
			bits |= 1 << op
		}
	}
	return bits
}
