package stream

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Datagrams beyond these many bytes, unsent, are dropped.
const (
	maxQueuedPerPath = 8 << 20
	maxQueuedPerQP   = 64 << 20
	// Every path may queue this much, whatever the slow ones hold.
	pathReserve = 64 << 10
)

// Datagrams is the protocol of a UD queue pair. Each other QP, or multicast group, has a Path.
type Datagrams struct {
	q      *qp.QP
	queued int // bytes in the paths
}

// NewDatagrams returns a UD queue pair's.
func NewDatagrams(q *qp.QP) *Datagrams { return &Datagrams{q: q} }

// Path is the link.Protocol between a UD queue pair and one other.
type Path struct {
	*Datagrams
	from, to verbs.GID // of what arrives

	queue   link.Output // whole frames
	count   uint64      // of them
	decoder framing.Decoder
	midway  bool
	partial []byte // the payload so far, where the stream cut it
}

// NewPath returns a path between one of the port's GIDs and a peer's.
func (d *Datagrams) NewPath(own, peer verbs.GID) *Path {
	return &Path{Datagrams: d, from: peer, to: own}
}

// Send copies each posted datagram to the path that route returns, and completes it. With no path it is dropped.
func (d *Datagrams) Send(route func(*verbs.Dest) *Path) {
	r := &d.q.Requester
	for w, _, n := r.Next(); w != nil; w, _, n = r.Next() {
		if p := route(w.Dest()); p == nil || p.full() {
			r.Discard(w)
		} else if err := p.add(w, n); err != nil {
			r.Fault(verbs.LocProtErr, err)
		} else {
			r.Advance(w, n)
		}
	}
	r.CompleteSent()
}

func (p *Path) full() bool {
	return len(p.queue.Buf) >= maxQueuedPerPath || p.queued >= maxQueuedPerQP && len(p.queue.Buf) >= pathReserve
}

func (p *Path) add(w *queue.SendWQE, n uint32) error {
	const ownQKey = 1 << 31
	dest, source, start := w.Dest(), p.q.Requester.Source(w), len(p.queue.Buf)
	h := framing.Header{Opcode: framing.OpDatagram, MSN: w.MSN, Length: n, Ack: framing.MSN(dest.TrafficClass), QKey: dest.QKey, SrcQPN: p.q.Num(), Imm: w.Imm}
	if w.Op == verbs.OpSendImm {
		h.Opcode = framing.OpDatagramImm
	}
	if w.Has(verbs.SendSolicited) {
		h.Flags = framing.FlagSolicited
	}
	if dest.QKey&ownQKey != 0 {
		h.QKey = p.q.Attr().QKey
	}
	p.queue.Buf = h.Append(p.queue.Buf)
	if err := source.CopyTo(&p.queue, 0, n); err != nil {
		p.queue.Buf = p.queue.Buf[:start]
		return err
	}
	p.queued += len(p.queue.Buf) - start
	p.count++
	return nil
}

// Urgency implements link.Protocol.
func (p *Path) Urgency() link.Urgency {
	if len(p.queue.Buf) > 0 {
		return link.Frames
	}
	return link.Nothing
}

// Fill implements link.Protocol.
func (p *Path) Fill(out *link.Output) {
	const worthTrading = 16 << 10
	p.queued, p.count = p.queued-len(p.queue.Buf), 0
	if len(out.Buf) == 0 && len(p.queue.Buf) >= worthTrading {
		out.Buf, p.queue.Buf = p.queue.Buf, out.Buf
	} else {
		out.Buf = append(out.Buf, p.queue.Buf...)
		p.queue.Clear()
	}
}

// Drop discards the datagrams that wait, and their buffer.
func (p *Path) Drop() {
	p.q.Dropped(p.count)
	p.queued, p.count, p.queue.Buf = p.queued-len(p.queue.Buf), 0, nil
}

// Sent implements link.Protocol.
func (p *Path) Sent() {}

// Receive implements link.Protocol.
func (p *Path) Receive(b []byte) (int, error) {
	h := p.decoder.Header()
	for done := 0; done < len(b); {
		if !p.midway && p.q.Responder.MustWait() {
			return done, nil
		}
		piece, n, err := p.decoder.Next(b[done:])
		if piece.Start && h.Opcode != framing.OpDatagram && h.Opcode != framing.OpDatagramImm {
			err = violation("%v is not for a UD QP", h.Opcode)
		}
		done, p.midway = done+n, !piece.End
		if err != nil {
			return done, err
		}
		payload := piece.Payload
		if p.midway || len(p.partial) > 0 {
			p.partial = append(p.partial, payload...)
			payload = p.partial
		}
		if piece.End {
			p.Deliver(p.from, p.to, h, payload)
			p.partial = p.partial[:0]
		}
	}
	return len(b), nil
}

// Deliver gives the QP a datagram's frame.
func (d *Datagrams) Deliver(from, to verbs.GID, h *framing.Header, payload []byte) {
	d.q.Responder.Deliver(&qp.Datagram{
		From: from, To: to, SrcQPN: h.SrcQPN, QKey: h.QKey, TrafficClass: uint8(h.Ack), Payload: payload, Ending: ending(h),
	})
}
