package qp

import (
	"cmp"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file holds a QP to the card that its device poses as, if there is one.

// bounds is what each request is held to.
type bounds struct {
	message uint64
	readSGE uint8
	opcodes uint32 // a bit for each that the send queue takes
	atomics bool
}

// fitCard refuses a QP that the card could not make, and otherwise sets the bounds. The type is that which was asked for.
func (c *Config) fitCard(typ verbs.QPType) error {
	card := c.Card
	c.bounds = bounds{
		message: card.Bound(like.MaxMessage, framing.MaxMessage), readSGE: uint8(card.Bound(like.MaxReadSGE, MaxSGE)),
		opcodes: opcodesOf(typ), atomics: !card.Lacks(like.Atomics),
	}
	if typ == verbs.UD {
		c.bounds.message = card.Bound(like.ActiveMTU, framing.MaxDatagram)
	}
	if !c.bounds.atomics {
		c.bounds.opcodes &^= 1<<verbs.OpFetchAdd | 1<<verbs.OpCompareSwap
	}
	if typ == verbs.XRCSend && card.Lacks(like.XRC) {
		return card.Need(like.XRC)
	}
	return cmp.Or(
		card.Check(like.MaxQPWR, "max_send_wr", uint64(c.Cap.MaxSendWR)), card.Check(like.MaxQPWR, "max_recv_wr", uint64(c.Cap.MaxRecvWR)),
		card.Check(like.MaxSGE, "max_send_sge", uint64(c.Cap.MaxSendSGE)), card.Check(like.MaxSGE, "max_recv_sge", uint64(c.Cap.MaxRecvSGE)),
	)
}

// checkCard refuses attributes that are beyond the card. Those that are not set yet are 0.
func checkCard(card *like.Card, a *verbs.QPAttr) error {
	return cmp.Or(
		card.Check(like.MaxIssued, "max_rd_atomic", uint64(a.MaxRdAtomic)), card.Check(like.MaxServed, "max_dest_rd_atomic", uint64(a.MaxDestRdAtomic)),
		card.Check(like.ActiveMTU, "path_mtu", mtuBytes(a.PathMTU)),
	)
}
