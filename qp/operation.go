package qp

import (
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The classes of request, which say how each travels.
const (
	Carrying = iota + 1 // it takes a payload to the peer
	Fetching            // it completes by its response
	Bare                // it is all header
	local               // it never leaves, and has no MSN
)

// The Value of a FLUSH has its placement types, and this bit for the whole region.
const flushPlacements, flushWholeRegion = 3, 1 << 8

const (
	onRC  = 1<<verbs.RC | 1<<verbs.XRCSend
	onUC  = onRC | 1<<verbs.UC
	onUD  = onUC | 1<<verbs.UD
	onRaw = 1 << verbs.RawPacket
)

type operation struct {
	class      uint8
	completion verbs.WCOpcode
	transports uint16
}

var operations = [16]operation{
	verbs.OpWrite:       {Carrying, verbs.WCWrite, onUC},
	verbs.OpWriteImm:    {Carrying, verbs.WCWrite, onUC},
	verbs.OpSend:        {Carrying, verbs.WCSend, onUD | onRaw},
	verbs.OpSendImm:     {Carrying, verbs.WCSend, onUD},
	verbs.OpSendInv:     {Carrying, verbs.WCSend, onUC},
	verbs.OpRead:        {Fetching, verbs.WCRead, onRC},
	verbs.OpCompareSwap: {Fetching, verbs.WCCompareSwap, onRC},
	verbs.OpFetchAdd:    {Fetching, verbs.WCFetchAdd, onRC},
	verbs.OpAtomicWrite: {Bare, verbs.WCAtomicWrite, onRC},
	verbs.OpFlush:       {Bare, verbs.WCFlush, 1 << verbs.RC},
	verbs.OpTSO:         {Carrying, verbs.WCTSO, onRaw},
	verbs.OpLocalInv:    {local, verbs.WCLocalInv, onUC},
	verbs.OpBindMW:      {local, verbs.WCBindMW, onUC},
}

func operationOf(w *queue.SendWQE) *operation { return &operations[uint(w.Op)%uint(len(operations))] }

// opcodesOf returns a bit for each opcode that a transport takes.
func opcodesOf(t verbs.QPType) (bits uint32) {
	for op := range operations {
		if operations[op].transports&(1<<t) != 0 {
			bits |= 1 << op
		}
	}
	return bits
}
