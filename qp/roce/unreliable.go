package roce

import (
	"errors"
	"fmt"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has UC and UD, which send nothing again.

// sendUnreliable is sendRequest for UC.
func (c *Connected) sendUnreliable() bool {
	r := &c.q.Requester
	w, offset, _ := r.Next()
	if w == nil {
		return false
	} else if w.Op == verbs.OpSendInv {
		r.Fault(verbs.LocQPOpErr, errors.New("RoCE has that only on RC"))
		return false
	}
	h := ibpacket.Header{PSN: c.next.psn(c.q.Attr().SQPSN)}
	source, n := r.Source(w), c.describe(&h, w, offset)
	h.Opcode |= ibpacket.UC
	if err := c.batch.addFrom(&h, &source, offset, n); err != nil {
		r.Fault(verbs.LocProtErr, err)
		return false
	}
	if c.next == 0 {
		c.port.Carried()
	}
	c.next++
	r.Advance(w, n)
	return true
}

// receiveUnreliable is receiveRequest for UC. A gap loses the message that it is in, and any first packet starts anew.
func (c *Connected) receiveUnreliable(h *ibpacket.Header, payload []byte) bool {
	r, op := &c.q.Responder, requestOps[h.Opcode.Operation()]
	at, begins := locate(h.PSN, c.q.Attr().RQPSN, c.expected), h.Opcode.Begins()
	if r.Blocked(op, begins) || (begins && op == verbs.OpSend || op == verbs.OpWriteImm) && r.MustWait() {
		return false
	}
	_, _, _, arriving := r.Arriving()
	if arriving && (begins || at != c.expected) {
		c.q.Dropped(1)
		r.Abandon()
		arriving = false
	}
	c.expected = at + 1
	if (begins || arriving) && c.place(op, h, payload) == qp.Refused && c.q.Receiving() {
		r.Abandon()
	}
	return true
}

// Datagrams is the link.Protocol of a UD queue pair.
type Datagrams struct {
	qp.Passive
	Stats verbs.RoCEStats

	q     *qp.QP
	port  Port
	next  seq
	heard bool
	taken int // bytes of the packets of a record that has had to wait
	batch batch
	pacer pacer
}

// NewDatagrams gives a new QP this protocol.
func NewDatagrams(q *qp.QP, port Port) *Datagrams {
	d := &Datagrams{q: q, port: port}
	q.SetProtocol(d)
	return d
}

// Reset implements qp.Protocol.
func (d *Datagrams) Reset() { d.next, d.pacer = 0, pacer{} }

// Expired implements qp.Protocol.
func (d *Datagrams) Expired() { d.pacer.waiting = false }

// Urgency implements link.Protocol.
func (d *Datagrams) Urgency() link.Urgency {
	if !d.pacer.waiting && d.q.Requester.Pending() {
		return link.Frames
	}
	return link.Nothing
}

// Fill implements link.Protocol. A datagram is complete once it has been copied.
func (d *Datagrams) Fill(out *link.Output) {
	r, up := &d.q.Requester, d.port.Up()
	d.batch.begin(out)
	d.pacer.begin(d.q, d.port.Rate())
	for mtu := uint32(128) << d.port.MTU(); !d.batch.full() && d.pacer.allows(len(out.Buf)); {
		w, _, n := r.Next()
		if w == nil {
			break
		}
		if n > mtu {
			r.Fault(verbs.LocLenErr, fmt.Errorf("its %d bytes are more than the port's active_mtu of %d", n, mtu))
		} else if dest := w.Dest(); dest.GID.IsMulticast() {
			r.Fault(verbs.LocQPOpErr, errors.New("the RoCE wire has no multicast"))
		} else if from := d.port.Route(dest); from == (verbs.GID{}) || !up {
			r.Discard(w)
		} else {
			d.add(w, from, n)
		}
	}
	r.CompleteSent()
	if d.pacer.end(len(out.Buf)) {
		d.q.SetDeadline(d.pacer.due)
	}
}

func (d *Datagrams) add(w *queue.SendWQE, from verbs.GID, n uint32) {
	const ownQKey = 1 << 31
	r, dest, attr := &d.q.Requester, w.Dest(), d.q.Attr()
	h := ibpacket.Header{
		Opcode: ibpacket.UD | requestForms[w.Op].only, PSN: d.next.psn(attr.SQPSN), Solicited: w.Has(verbs.SendSolicited),
		QKey: dest.QKey, SrcQPN: d.q.Num(), Imm: w.Imm,
	}
	if dest.QKey&ownQKey != 0 {
		h.QKey = attr.QKey
	}
	d.batch.aim(ibpacket.Head{From: from, To: dest.GID, TrafficClass: dest.TrafficClass &^ ibpacket.ECNMask}, dest.QPN)
	source := r.Source(w)
	if err := d.batch.addFrom(&h, &source, 0, n); err != nil {
		r.Fault(verbs.LocProtErr, err)
		return
	}
	d.next++
	r.Advance(w, n)
}

// Sent implements link.Protocol.
func (d *Datagrams) Sent() {}

// Receive implements link.Protocol. It takes whole records.
func (d *Datagrams) Receive(p []byte) (done int, _ error) {
	for up := d.port.Up(); done < len(p) && up; {
		record := ibpacket.First(p[done:])
		if !d.port.Admit(*record.From()) {
			d.Stats.BadPackets++
		} else if !d.receiveRecord(record) {
			return done, nil
		}
		done, d.taken = done+len(record), 0
	}
	d.taken = 0
	return len(p), nil
}

func (d *Datagrams) receiveRecord(record ibpacket.Record) bool {
	var h ibpacket.Header
	for r, packets := &d.q.Responder, record.Packets(); d.taken < len(packets); {
		if r.Blocked(verbs.OpSend, true) || r.MustWait() {
			return false
		}
		packet, _ := ibpacket.Cut(packets[d.taken:], record.Segment())
		d.taken += len(packet)
		payload, err := h.Parse(packet)
		if err != nil || h.Opcode.Service() != ibpacket.UD || !h.Opcode.Known() {
			d.Stats.BadPackets++
			continue
		}
		if !d.heard && (h.SrcQPN != d.q.Num() || *record.From() != *record.To()) {
			d.heard = true
			d.port.Carried()
		}
		r.Deliver(&qp.Datagram{
			From: *record.From(), To: *record.To(), SrcQPN: h.SrcQPN, QKey: h.QKey, TrafficClass: record.TrafficClass(), Payload: payload,
			Ending: qp.Ending{Imm: h.Imm, HasImm: h.Opcode.HasImm(), Solicited: h.Solicited},
		})
	}
	return true
}
