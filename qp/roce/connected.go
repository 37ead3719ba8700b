// Package roce is the InfiniBand transport, as RoCE v2 has it. [Connected] is for RC and UC, and [Datagrams] is for UD.
// Both are for a packet link that carries package ibpacket's records, and sees to the ICRC.
//
// It cuts requests into packets, numbers them, acknowledges them and sends them again. What a request does is for
// package qp to say. Like that, it has no sockets, goroutines or clock.
//
// It is no promised API, and may change in any release.
package roce

import (
	"time"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Port is what a QP asks of its device.
type Port interface {
	// Up is false while packets are to be dropped.
	Up() bool
	// Rate is the QP's pacing limit in bits a second, or 0.
	Rate() uint64
	// TrafficClass is that of a connected QP.
	TrafficClass() uint8
	// Patience is the least time that a silent peer is given, whatever the QP's timeout and retry_cnt.
	Patience() time.Duration
	// Unread reports whether packets have come that the QP has not been given yet.
	Unread() bool
	// Carried says that packets have begun to pass between the QP and another.
	Carried()

	// The rest are for datagrams.
	MTU() verbs.MTU
	// Route returns the GID from which a datagram leaves, or zero if it cannot.
	Route(to *verbs.Dest) verbs.GID
	// Admit reports whether an address may send them.
	Admit(peer verbs.GID) bool
}

// A seq counts packets from a QP's first PSN, and so never wraps.
type seq int64

// locate returns the seq of a PSN, which is taken to lie near another.
func locate(psn ibpacket.PSN, first uint32, near seq) seq {
	return near + seq(psn.Sub(near.psn(first)))
}

func (s seq) psn(first uint32) ibpacket.PSN { return ibpacket.PSN(first + uint32(s)) }

// Connected is the link.Protocol of an RC or UC queue pair.
type Connected struct {
	q        *qp.QP
	port     Port
	reliable bool
	Stats    verbs.RoCEStats

	header ibpacket.Header // of the packet that is being read
	taken  int             // bytes of the packets of a record that has had to wait
	heard  bool            // a packet has come from the peer
	batch  batch
	pacer  pacer

	cnpDue  bool
	cnpFrom time.Duration // the earliest time for the next

	requester
	responder
}

// NewConnected gives a new QP this protocol.
func NewConnected(q *qp.QP, port Port) *Connected {
	c := &Connected{q: q, port: port, reliable: q.Type() == verbs.RC}
	c.Reset()
	q.SetProtocol(c)
	return c
}

// Reset implements qp.Protocol.
func (c *Connected) Reset() {
	*c = Connected{q: c.q, port: c.port, reliable: c.reliable, Stats: c.Stats}
	c.window = newWindow()
}

func (c *Connected) mtu() uint32 { return 128 << c.q.Attr().PathMTU }

// packets returns how many carry a payload.
func (c *Connected) packets(length uint32) seq {
	return max(1, (seq(length)+seq(c.mtu())-1)>>(7+c.q.Attr().PathMTU))
}

// Urgency implements link.Protocol.
func (c *Connected) Urgency() link.Urgency {
	switch {
	case !c.q.Receiving():
	case c.cnpDue, c.owesVerdict(), !c.pacer.waiting && (c.replying() || c.mayRequest()):
		return link.Frames
	case c.ackDue && c.mayAck():
		return link.WantedAck
	}
	return link.Nothing
}

// Fill implements link.Protocol. An acknowledgement goes last, where one send can carry it with the packets before it.
func (c *Connected) Fill(out *link.Output) {
	q := c.q
	if !q.Receiving() {
		return
	}
	c.beginBatch(out)
	c.pacer.begin(q, c.port.Rate())
	if c.cnpDue {
		c.cnpDue = false
		c.Stats.CNPsSent++
		c.batch.add(&ibpacket.Header{Opcode: ibpacket.CNP})
	}
	for more := true; more; {
		more = c.takeTurn((*Connected).sendResponse)
		more = c.takeTurn((*Connected).sendRequest) || more
	}
	q.Responder.Enforce()
	if q.Receiving() {
		c.sendVerdict()
	}
	if c.pacer.end(len(out.Buf)) {
		c.setDeadline()
	}
	if !c.port.Up() {
		out.Buf = out.Buf[:0]
	}
	if len(out.Buf) == 0 {
		c.Sent()
	}
}

func (c *Connected) beginBatch(out *link.Output) {
	peer, qpn := c.q.Peer()
	c.batch.begin(out)
	c.batch.aim(ibpacket.Head{From: c.q.Source(), To: peer, TrafficClass: c.port.TrafficClass()&^ibpacket.ECNMask | ibpacket.ECT}, qpn)
}

// takeTurn lets requests or responses fill about one record, and reports whether they may have more.
func (c *Connected) takeTurn(send func(*Connected) bool) bool {
	for range ibpacket.MaxSegments {
		if !c.q.Receiving() || c.batch.full() || !c.pacer.allows(len(c.batch.out.Buf)) || !send(c) {
			return false
		}
	}
	return true
}

// Sent implements link.Protocol. It completes the requests of a UC queue pair.
func (c *Connected) Sent() {
	if !c.reliable {
		c.q.Requester.CompleteSent()
	}
}

// Farewell adds what a QP that has ended owes its peer: a NAK, or an acknowledgement.
func (c *Connected) Farewell(out *link.Output) {
	if c.reliable && c.port.Up() {
		c.beginBatch(out)
		c.sendLastVerdict()
	}
}

func (c *Connected) setDeadline() {
	at := c.timer.at
	if p := &c.pacer; p.waiting && (at == 0 || p.due < at) {
		at = p.due
	}
	c.q.SetDeadline(at)
}

// Expired implements qp.Protocol.
func (c *Connected) Expired() {
	now := c.q.Now()
	c.pacer.waiting = c.pacer.waiting && now < c.pacer.due
	if c.timer.at != 0 && c.timer.at <= now {
		c.timedOut(now)
	}
	c.setDeadline()
}

// Receive implements link.Protocol. It takes whole records.
func (c *Connected) Receive(p []byte) (done int, _ error) {
	peer, _ := c.q.Peer()
	for up := c.port.Up(); done < len(p) && up && c.q.Receiving(); {
		record := ibpacket.First(p[done:])
		if *record.From() != peer {
			c.Stats.BadPackets++
		} else if !c.receiveRecord(record) {
			return done, nil
		}
		done, c.taken = done+len(record), 0
	}
	c.taken = 0
	return len(p), nil
}

// receiveRecord reports whether it has taken all of the packets.
func (c *Connected) receiveRecord(record ibpacket.Record) bool {
	packets, segment := record.Packets(), record.Segment()
	if !c.heard {
		c.heard = true
		c.port.Carried()
	}
	if record.TrafficClass()&ibpacket.ECNMask == ibpacket.CE && c.taken == 0 {
		c.marked(ibpacket.Opcode(packets[0]), (len(packets)+segment-1)/segment)
	}
	if at := ridingAck(packets, segment); at > 0 {
		if c.taken == 0 && !c.receivePacket(packets[at:]) {
			return false
		}
		packets = packets[:at]
	}
	for c.taken < len(packets) && c.q.Receiving() {
		packet, _ := ibpacket.Cut(packets[c.taken:], segment)
		if !c.receivePacket(packet) {
			return false
		}
		c.taken += len(packet)
	}
	return true
}

// ridingAck returns where a record of requests ends with an ACK, or 0. That is taken first: from a card it would have
// come first, and programs count on a send's completing before its reply arrives.
func ridingAck(packets []byte, segment int) (at int) {
	for at+segment < len(packets) {
		if ibpacket.Opcode(packets[at]).IsResponse() {
			return 0
		}
		at += segment
	}
	if len(packets)-at != ibpacket.Ack.Size(0) || ibpacket.Opcode(packets[at]) != ibpacket.Ack || !ibpacket.Syndrome(packets[at+ibpacket.BTHSize]).IsAck() {
		return 0
	}
	return at
}

// receivePacket reports whether the packet has been dealt with, and need not be offered again.
func (c *Connected) receivePacket(packet []byte) bool {
	h := &c.header
	payload, err := h.Parse(packet)
	switch service := h.Opcode.Service(); {
	case err == nil && h.Opcode == ibpacket.CNP:
		c.notified()
	case err == nil && c.reliable && service == ibpacket.RC:
		if h.Opcode.IsResponse() {
			return c.receiveResponse(h, payload)
		}
		return c.receiveRequest(h, payload)
	case err == nil && !c.reliable && service == ibpacket.UC && h.Opcode.Known():
		return c.receiveUnreliable(h, payload)
	default:
		c.Stats.BadPackets++
	}
	return true
}
