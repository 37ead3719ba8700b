package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
)

// This file places long payloads in the stream so that the kernel can copy them quickly.
//
// Once all is acknowledged, TCP copies the next batch to the start of a page. So a payload from an aligned
// buffer would land just a header further into its page than it began, and on AMD's Zen 3 REP MOVSB is 17
// times slower at a distance of 1 to 31 bytes. RC shifts such a payload with ACKs. UC has none, and
// sends its first few bytes in a frame of their own.

const page, copyWidth = 4096, 32

func slow(distance uint64) bool { return distance > 0 && distance < copyWidth }

// distance returns how much further into its page h's payload would land, if it came next.
func distance(out *link.Output, h *framing.Header, source *qp.Source) uint64 {
	return (uint64(len(h.Append(out.Buf))+out.Borrowed()) - source.Addr(h.Offset)) % page
}

// pad adds the ACKs that h needs. The longest frames are also worth one that aligns them.
func pad(out *link.Output, h *framing.Header, source *qp.Source) {
	ack := framing.Header{Opcode: framing.OpAck, Ack: h.Ack}
	for d := distance(out, h, source); slow(d) || h.Length == framing.MaxPayload && d%copyWidth == framing.HeaderSize; d += framing.HeaderSize {
		out.Buf = ack.Append(out.Buf)
	}
}
