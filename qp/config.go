package qp

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The limits of a queue pair.
const (
	MaxWR     = 1 << 15
	MaxSGE    = 32
	MaxInline = 828
	// MaxInFlight bounds the requests that await the peer's answer: well under the 32,768 that an MSN can order.
	MaxInFlight = 1 << 14
	// MaxTSOHeader bounds the headers of a request for segmentation.
	MaxTSOHeader = 256
)

// Config is what a QP is made with.
type Config struct {
	Num            uint32
	Sources        Sources
	Type           verbs.QPType
	Cap            verbs.QPCap
	SignalAll      bool
	SendCQ, RecvCQ *queue.CQ
	SRQ            *RecvQueue // or nil
	Domain         *mem.Domain
	XRCD           *XRCDomain // of XRCRecv, in place of the last three
	Card           *like.Card // or nil

	// These are for RawPacket.
	MaxTSOHeader uint32
	StripVLAN    bool
	Hashes       bool // it only feeds work queues, and takes no requests

	bounds bounds
}

// grant turns what was asked for into what the QP gets, or says why it cannot be had.
func (c *Config) grant() error {
	typ := c.Type
	if typ == verbs.XRCSend || typ == verbs.XRCRecv {
		c.Type, c.Cap.MaxRecvWR = verbs.RC, 0
	}
	if c.XRCD != nil {
		c.SRQ = c.XRCD.nowhere.SRQ
	}
	if c.SRQ != nil {
		c.Cap.MaxRecvWR, c.Cap.MaxRecvSGE = 0, 0
	} else {
		c.Cap.MaxRecvSGE = max(c.Cap.MaxRecvSGE, 1)
	}
	if err := c.fitCard(typ); err != nil {
		return err
	}
	switch limits := c.Cap; {
	case c.Type != verbs.RC && c.Type != verbs.UC && c.Type != verbs.UD && c.Type != verbs.RawPacket, typ == verbs.XRCRecv && c.XRCD == nil:
		return fault.Limit(syscall.EOPNOTSUPP, "%v is not supported", typ)
	case max(limits.MaxSendWR, limits.MaxRecvWR) > MaxWR:
		return fault.Limit(syscall.EINVAL, "a queue takes at most %d requests, not %d", MaxWR, max(limits.MaxSendWR, limits.MaxRecvWR))
	case max(limits.MaxSendSGE, limits.MaxRecvSGE) > MaxSGE:
		return fault.Limit(syscall.EINVAL, "a request takes at most %d elements, not %d", MaxSGE, max(limits.MaxSendSGE, limits.MaxRecvSGE))
	case c.Type != verbs.RawPacket && (c.StripVLAN || c.MaxTSOHeader != 0):
		return fault.Limit(syscall.EOPNOTSUPP, "only a raw packet QP has TSO and VLAN stripping")
	case c.MaxTSOHeader > MaxTSOHeader:
		return fault.Limit(syscall.EINVAL, "max_tso_header is at most %d, not %d", MaxTSOHeader, c.MaxTSOHeader)
	case limits.MaxInline > MaxInline:
		return fault.Limit(syscall.EINVAL, "max_inline_data is at most %d, not %d", MaxInline, limits.MaxInline)
	}
	// Hardware always has room for one element and a little inline data, and programs lean on it.
	const leastInline = 64
	c.Cap.MaxSendSGE, c.Cap.MaxInline = max(c.Cap.MaxSendSGE, 1), max(c.Cap.MaxInline, leastInline)
	return nil
}
