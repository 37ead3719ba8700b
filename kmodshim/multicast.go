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

func (q *QP) openGroup(gid verbs.GID, join bool) (*membership, error) {
	if q.dev.host.Key != nil {
		return nil, errMulticastKey
	}
	socket, err := tcpbind.OpenMulticast(q.dev.host.Iface, q.dev.groupAddress(gid), join)
	if err != nil {
		return nil, err
	}
	p, m := &q.paths, &membership{socket, join}
	if p.groups == nil {
		p.groups = map[verbs.GID]*membership{}
	}
	if old := p.groups[gid]; old != nil {
		old.close()
	}
	p.groups[gid] = m
	return m, nil
}

// Attach joins a multicast group, and reports whether the QP was not yet in it.
func (q *QP) Attach(gid verbs.GID) (bool, error) {
	defer q.Lock().Unlock()
	switch m := q.paths.groups[gid]; {
	case q.Closed:
		return false, fault.ErrClosed
	case q.raw != nil:
		return q.raw.attach(gid)
	case q.kind != datagram:
		return false, fault.Invalid("only a UD or raw packet QP can join a multicast group")
	case !gid.IsMulticast():
		return false, fault.Invalid("%v is not a multicast GID", gid)
	case m != nil && m.joined:
		return false, nil
	}
	m, err := q.openGroup(gid, true)
	if err == nil {
		go q.listen(gid, m)
	}
	return err == nil, err
}

// Detach leaves a multicast group.
func (q *QP) Detach(gid verbs.GID) error {
	g := q.Lock()
	defer g.Unlock()
	if q.raw != nil && !q.Closed && q.raw.detach(g, gid) {
		return nil
	}
	m := q.paths.groups[gid]
	if m == nil || !m.joined {
		return fault.Invalid("the QP is not attached to %v", gid)
	}
	m.close()
	delete(q.paths.groups, gid)
	return nil
}

func (q *QP) listen(gid verbs.GID, m *membership) {
	packet := make([]byte, maxPacket)
	for {
		n, from, err := m.socket.Receive(packet)
		if err != nil {
			return
		}
		if h, payload, ok := parsePacket(packet[:n], gid); ok && !q.dev.host.HeldDown() && q.dev.host.Admit(from.Addr()) {
			noteUse()
			g := q.LockAsleep()
			if q.paths.groups[gid] == m {
				q.Machine.Deliver(verbs.GIDOf(from.Addr()), gid, &h, payload)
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
func (q *QP) sendMulticast(g *progress.Group, r *route) {
	m := q.paths.groups[r.gid]
	if m == nil {
		var err error
		if m, err = q.openGroup(r.gid, false); err != nil {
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
