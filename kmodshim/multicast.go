package kmodshim

import (
	"bytes"
	"hash/crc32"
	"io"
	"net/netip"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A multicast packet is a preamble, the group's GID and one datagram frame.
const maxPacket = framing.PreambleSize + len(verbs.GID{}) + framing.MaxHeaderSize + framing.MaxDatagram

var errMulticastKey = fault.New(syscall.EOPNOTSUPP, "multicast cannot be protected, so TCPVERBS_KEY_FILE rules it out")

// membership is a QP's socket for one group.
type membership struct {
	socket *tcpbind.Multicast
	joined bool
}

func (m *membership) close() { _ = m.socket.Close() }

// groupAddress returns where a group's packets go. A GID that is no routable
// group of the device's family is hashed into one; the packets name it in full.
func (d *Device) groupAddress(gid verbs.GID) netip.AddrPort {
	addr, sum := gid.Addr(), crc32.ChecksumIEEE(gid[:])
	switch is4 := d.host.Addr.Is4(); {
	case is4 && !addr.Is4():
		addr = netip.AddrFrom4([4]byte{239, 192 | byte(sum>>16)&3, byte(sum >> 8), byte(sum)})
	case !is4 && (addr.Is4() || gid[1]&0xF < 2):
		addr = netip.AddrFrom16([16]byte{0xFF, 0x12, 12: byte(sum >> 24), byte(sum >> 16), byte(sum >> 8), byte(sum)})
	}
	return netip.AddrPortFrom(addr, d.host.Settings.Ports.First)
}

func (p *datagrams) openGroup(gid verbs.GID, join bool) (*membership, error) {
	q := p.q
	if q.dev.host.Key != nil {
		return nil, errMulticastKey
	}
	socket, err := tcpbind.OpenMulticast(q.dev.host.Iface, q.dev.groupAddress(gid), join)
	if err != nil {
		return nil, err
	}
	m := &membership{socket, join}
	if old := p.groups[gid]; old != nil {
		old.close()
	}
	p.groups[gid] = m
	return m, nil
}

// joiner is a transport that can be in multicast groups. Its methods report whether they have changed anything.
type joiner interface {
	join(gid verbs.GID) (bool, error)
	leave(g *progress.Group, gid verbs.GID) bool
}

// Attach joins a multicast group, and reports whether the QP was not yet in it.
func (q *QP) Attach(gid verbs.GID) (bool, error) {
	defer q.Lock().Unlock()
	if q.Closed {
		return false, fault.ErrClosed
	} else if t, ok := q.transport.(joiner); ok {
		return t.join(gid)
	} else if q.kind == datagram {
		return false, errNotOnRoCE("multicast")
	}
	return false, fault.Invalid("only a UD or raw packet QP can join a multicast group")
}

// Detach leaves a multicast group.
func (q *QP) Detach(gid verbs.GID) error {
	g := q.Lock()
	defer g.Unlock()
	if t, ok := q.transport.(joiner); !ok || q.Closed || !t.leave(g, gid) {
		return fault.Invalid("the QP is not attached to %v", gid)
	}
	return nil
}

func (p *datagrams) join(gid verbs.GID) (bool, error) {
	if !gid.IsMulticast() {
		return false, fault.Invalid("%v is not a multicast GID", gid)
	} else if m := p.groups[gid]; m != nil && m.joined {
		return false, nil
	}
	m, err := p.openGroup(gid, true)
	if err == nil {
		go p.listen(gid, m)
	}
	return err == nil, err
}

func (p *datagrams) leave(_ *progress.Group, gid verbs.GID) bool {
	m := p.groups[gid]
	if m == nil || !m.joined {
		return false
	}
	m.close()
	delete(p.groups, gid)
	return true
}

func (p *datagrams) listen(gid verbs.GID, m *membership) {
	q := p.q
	packet := make([]byte, maxPacket)
	for {
		n, from, err := m.socket.Receive(packet)
		if err != nil {
			return
		}
		if h, payload, ok := parsePacket(packet[:n], gid); ok && !q.dev.host.HeldDown() && q.dev.host.Admit(from.Addr()) {
			noteUse()
			g := q.LockAsleep()
			if p.groups[gid] == m {
				p.protocol.Deliver(verbs.GIDOf(from.Addr()), gid, &h, payload)
			}
			g.Unlock()
		}
	}
}

func parsePacket(packet []byte, gid verbs.GID) (h framing.Header, payload []byte, ok bool) {
	var named verbs.GID
	r := bytes.NewReader(packet)
	if _, err := framing.ReadPreamble(r); err != nil {
		return h, nil, false
	}
	if _, err := io.ReadFull(r, named[:]); err != nil || named != gid {
		return h, nil, false
	}
	var decoder framing.Decoder
	piece, n, err := decoder.Next(packet[len(packet)-r.Len():])
	h = *decoder.Header()
	return h, piece.Payload, err == nil && piece.End && n == r.Len() && (h.Opcode == framing.OpDatagram || h.Opcode == framing.OpDatagramImm)
}

// sendMulticast sends each datagram that waits for a group in a packet of its own.
func (p *datagrams) sendMulticast(g *progress.Group, r *route) {
	q, m := p.q, p.groups[r.gid]
	if m == nil {
		var err error
		if m, err = p.openGroup(r.gid, false); err != nil {
			q.dev.log.Warnf("%v: dropped datagrams for %v: %v", q, r.gid, err)
			r.path.Drop()
			return
		}
	}
	noteUse()
	prefix := append(framing.Preamble{}.Append(make([]byte, 0, maxPacket)), r.gid[:]...)
	var decoder framing.Decoder
	for frames := g.Collect(r.path.Fill); len(frames) > 0; {
		_, n, _ := decoder.Next(frames) // our own, and whole
		_ = m.socket.Send(append(prefix, frames[:n]...))
		frames = frames[n:]
	}
}
