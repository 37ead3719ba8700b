package roce

import (
	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
)

// batch adds packets to an Output, in as few records as their sizes allow.
//
// It copies every payload. The ICRC must be of the bytes that leave, and a program may be changing its own.
type batch struct {
	out  *link.Output
	head ibpacket.Head
	qpn  uint32

	// The last record: where it starts, the size of its packets, and how many more it can take.
	start, segment, room int
}

func (b *batch) begin(out *link.Output) { b.out, b.room = out, 0 }

// aim says where the next packets go.
func (b *batch) aim(head ibpacket.Head, qpn uint32) {
	if head != b.head || qpn != b.qpn {
		b.head, b.qpn, b.room = head, qpn, 0
	}
}

// full waits for the end of a record, since a short one costs as much to send as a long one.
func (b *batch) full() bool { return b.room == 0 && b.out.Full() }

// open makes sure that the last record can take a packet of that size, and adds its headers.
func (b *batch) open(h *ibpacket.Header, n int) {
	out, size := b.out, h.Opcode.Size(n)
	if b.room == 0 || size > b.segment {
		b.start, b.segment, b.room = len(out.Buf), size, min(ibpacket.MaxSegments, (ibpacket.MaxRecord-ibpacket.HeadSize)/size)
		out.Buf = b.head.Append(out.Buf, size)
	}
	b.room--
	if size < b.segment {
		b.room = 0
	}
	h.DestQPN = b.qpn
	out.Buf = h.Append(out.Buf, n)
}

func (b *batch) close(n int) {
	b.out.Buf = ibpacket.End(b.out.Buf, n)
	ibpacket.Record(b.out.Buf[b.start:]).SetLength()
}

// add adds a packet whose payload, if any, is at hand.
func (b *batch) add(h *ibpacket.Header, payload ...byte) {
	b.open(h, len(payload))
	b.out.Buf = append(b.out.Buf, payload...)
	b.close(len(payload))
}

// addFrom adds a packet with n bytes of a source. If a key fails it adds nothing, and says why.
func (b *batch) addFrom(h *ibpacket.Header, source *qp.Source, offset, n uint32) error {
	before := len(b.out.Buf)
	b.open(h, int(n))
	if err := source.CopyTo(b.out, offset, n); err != nil {
		b.out.Buf, b.room = b.out.Buf[:before], 0
		return err
	}
	b.close(int(n))
	return nil
}

// forms are the opcodes of a message's packets.
type forms struct{ only, first, middle, last ibpacket.Opcode }

func (f *forms) pick(begins, ends bool) ibpacket.Opcode {
	switch {
	case begins && ends:
		return f.only
	case begins:
		return f.first
	case ends:
		return f.last
	}
	return f.middle
}
