package kmodshim

import (
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/gsi"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp/roce"
	"github.com/tcpverbs/tcpverbs/udpbind"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// rocePort is what a device on the RoCE wire has in place of a TCP port.
type rocePort struct {
	seat   *port.Seat
	socket *udpbind.Socket
	index  uint32 // of the last QP number
	stop   func() // answering for QP 1
}

func errNotOnRoCE(what string) error {
	return fault.Limit(syscall.EOPNOTSUPP, "%s needs the TCP wire, and TCPVERBS_WIRE is roce", what)
}

func (d *Device) openRoCE() (*rocePort, error) {
	seat, err := port.Take()
	if err != nil {
		return nil, err
	}
	socket, err := udpbind.Open(udpbind.Config{FD: seat.FD(), Zone: d.host.Iface.Index, Owns: d.host.Owns, Log: d.log})
	if err != nil {
		seat.Close()
		return nil, err
	}
	p := &rocePort{seat: seat, socket: socket, index: rand.Uint32N(port.QPs)} // a later process will have the same seat
	if p.stop, err = gsi.Answer(seat, d.host); err != nil {
		socket.Close()
		seat.Close()
		return nil, err
	}
	return p, nil
}

// nextQPN returns a number that is not among some, which are fewer than a seat has.
func (p *rocePort) nextQPN(taken map[uint32]*QP) uint32 {
	for {
		p.index = (p.index + 1) % port.QPs
		if qpn := p.seat.FirstQPN() + p.index; taken[qpn] == nil {
			return qpn
		}
	}
}

func (p *rocePort) close() {
	p.stop()
	p.socket.Close()
	p.seat.Close()
}

// BadPackets returns how many have come on the RoCE wire that no QP could be given. Those for QP 1 are the whole process's.
func (d *Device) BadPackets() uint64 {
	if d.roce == nil {
		return 0
	}
	return d.roce.socket.Bad() + gsi.Dropped()
}

// packets is the transport of an RC, UC or UD queue pair on the RoCE wire. It has one link for all its life.
type packets struct {
	idle
	q         *QP
	conn      progress.Conn
	link      *udpbind.Link
	connected *roce.Connected // or nil
	stats     *verbs.RoCEStats
	source    verbs.GID // of the last datagram sent, and its index
	index     uint8
	admitted  verbs.GID // the last to send one
	ended     bool      // by ERR or RESET, and has not been in RTR since
}

// usePackets gives a new QP that transport.
func (q *QP) usePackets() (err error) {
	p := &packets{q: q, source: q.dev.SourceGID(0)}
	if p.link, err = q.dev.roce.socket.NewLink(q.num); err != nil {
		return err
	}
	p.conn = progress.Conn{Link: p.link, QP: &q.QP, Broken: func(why error) { err = why }}
	g := q.Lock()
	defer g.Unlock()
	if q.kind == datagram {
		protocol := roce.NewDatagrams(q.Machine, p)
		p.conn.Protocol, p.stats = protocol, &protocol.Stats
	} else {
		p.connected = roce.NewConnected(q.Machine, p)
		p.conn.Protocol, p.stats = p.connected, &p.connected.Stats
	}
	g.Attach(&p.conn, nil)
	if err == nil {
		q.transport, q.Conn, q.lastLink, p.conn.Broken = p, &p.conn, verbs.LinkRoCE, q.Machine.Abort
	}
	return err
}

func (p *packets) kick(g *progress.Group) {
	g.Note(&p.conn)
	if p.q.Machine.Requester.Outstanding() { // the posts of a QP that is watched take a shorter path
		g.Watch(&p.q.QP)
	}
}

// begin drops what has come since the last connection ended, as a card would have at once. Its PSNs may be used again.
func (p *packets) begin() {
	if p.ended {
		p.link.Discard()
	}
	p.ended = false
}

func (p *packets) end(g *progress.Group) {
	if p.connected != nil && !p.conn.Closed() && !p.ended {
		p.link.Send(g.Collect(p.connected.Farewell))
	}
	p.ended = true
}

func (p *packets) close(g *progress.Group) { g.Abort(&p.conn) }

func (p *packets) count(s *verbs.QPStats) { s.RoCE, s.Dropped = *p.stats, s.Dropped+p.link.Lost() }

// checkPath refuses a path MTU that the port's interface cannot carry.
func (p *packets) checkPath(mtu verbs.MTU) error {
	if active := p.MTU(); mtu > active {
		return fault.Invalid("path_mtu is %d bytes, and the port's active_mtu, which follows its interface, is %d", 128<<mtu, 128<<active)
	}
	return nil
}

// The rest implement roce.Port.

func (p *packets) Up() bool { return !p.q.dev.host.HeldDown() }

func (p *packets) Rate() uint64 { return p.q.rate() }

func (p *packets) TrafficClass() uint8 {
	if class := p.q.trafficClass; class != nil {
		return *class
	}
	return p.q.Machine.Attr().AH.TrafficClass
}

func (p *packets) Patience() time.Duration {
	if s := &p.q.dev.host.Settings; !s.Strict {
		return s.Timeout
	}
	return 0
}

func (p *packets) Unread() bool { return p.link.Unread() }

func (p *packets) Carried() { noteUse() }

func (p *packets) MTU() verbs.MTU { return p.q.dev.host.ActiveMTU() }

func (p *packets) Route(to *verbs.Dest) verbs.GID {
	if to.SGIDIndex != p.index {
		p.source, p.index = p.q.dev.SourceGID(to.SGIDIndex), to.SGIDIndex
	}
	to.GID = like.Plain(to.GID)
	if to.GID.Addr().Is4() != p.source.Addr().Is4() {
		return verbs.GID{}
	} else if to.QPN != p.q.num || to.GID != p.source { // see noteLink
		noteUse()
	}
	return p.source
}

func (p *packets) Admit(peer verbs.GID) bool {
	if peer != p.admitted && !p.q.dev.host.Admit(peer.Addr()) {
		return false
	}
	p.admitted = peer
	return true
}
