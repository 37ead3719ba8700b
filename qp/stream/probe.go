package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
)

// OnProbe implements link.Prober.
func (c *Connected) OnProbe(heard func()) (asks bool) {
	c.onProbe = heard
	return c.agreed(framing.FeatureProbes)
}

// Probe implements link.Prober. It repeats the last acknowledgement, so it may go between any two frames.
func (c *Connected) Probe(out *link.Output, ask bool) {
	h := framing.Header{Opcode: framing.OpAck, Ack: c.acked}
	if ask {
		h.Opcode = framing.OpProbe
	}
	out.Buf = h.Append(out.Buf)
}

func (c *Connected) probed() {
	if c.onProbe != nil {
		c.onProbe()
	}
}
