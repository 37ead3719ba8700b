package kmodshim

import (
	"cmp"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/packetbind"
	"github.com/tcpverbs/tcpverbs/qp/raw"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// rawPort is a raw packet QP's transport: its socket and rules. The kernel gives the socket every frame that one of those
// could take, and the port's table then says whether another QP's rule comes first.
type rawPort struct {
	idle
	conn     progress.Conn
	q        *QP
	link     *packetbind.Link
	protocol *raw.Protocol

	rules    map[*ethernet.Rule]struct{}
	groups   map[verbs.GID]*ethernet.Rule
	sniffers int
	cover    ethernet.Cover
	stale    int // rules that have gone since the cover was made
}

var wholeMAC = [6]byte{0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF}

// ruleTables has an *ethernet.Table for each interface, which the process's devices share.
var ruleTables sync.Map

// OpenPort gives a new raw packet QP its socket. One that has none is a work queue, and a hash QP has a spread of those.
func (q *QP) OpenPort(spread *raw.Spread) error {
	h := q.dev.host
	if h.Key != nil {
		return fault.New(syscall.EOPNOTSUPP, "raw frames cannot be protected, so TCPVERBS_KEY_FILE rules them out")
	}
	link, err := packetbind.Open(h.Iface.Index)
	if err != nil {
		return err
	}
	table, _ := ruleTables.LoadOrStore([2]any{h.Iface.Index, h.Iface.MAC}, new(ethernet.Table))
	p := &rawPort{q: q, link: link, rules: map[*ethernet.Rule]struct{}{}, groups: map[verbs.GID]*ethernet.Rule{}}
	g := q.Lock()
	defer g.Unlock()
	p.protocol = raw.New(q.Machine, p, table.(*ethernet.Table))
	p.protocol.Spread = spread
	p.conn = progress.Conn{Link: link, QP: &q.QP, Protocol: p.protocol, Broken: func(why error) { err = why }}
	g.Attach(&p.conn, nil)
	if err == nil {
		q.transport, q.lastLink, p.conn.Broken = p, verbs.LinkPacket, q.Machine.Abort
	}
	return err
}

func (p *rawPort) kick(g *progress.Group) {
	g.Note(&p.conn)
	g.Favour(&p.conn)
}

func (p *rawPort) count(s *verbs.QPStats) { s.Dropped += p.link.Lost() }

func (p *rawPort) MTU() int { return p.q.dev.host.MTU() }

func (p *rawPort) Up() bool { return !p.q.dev.host.HeldDown() }

func (p *rawPort) Carried() { noteUse() }

func (p *rawPort) Age(arrived int64) time.Duration { return time.Since(time.Unix(0, arrived)) }

func (p *rawPort) Rate() uint64 { return p.q.rate() }

// AddRule puts a flow in force.
func (q *QP) AddRule(r *ethernet.Rule) error {
	defer q.Lock().Unlock()
	if p, ok := q.transport.(*rawPort); ok {
		return p.add(r)
	}
	return fault.Limit(syscall.EOPNOTSUPP, "only a raw packet QP takes flows")
}

// RemoveRule undoes AddRule.
func (q *QP) RemoveRule(r *ethernet.Rule) {
	g := q.Lock()
	defer g.Unlock()
	q.transport.(*rawPort).remove(g, r)
}

func (p *rawPort) add(r *ethernet.Rule) error {
	cover, sniffs := p.cover.With(r.Match), r.Type == verbs.FlowSniffer
	if !slices.Equal(cover, p.cover) || sniffs {
		if err := p.link.Filter(cover, sniffs || p.sniffers > 0); err != nil {
			return err
		}
	}
	if err := p.subscribe(r, true); err != nil {
		_ = p.link.Filter(p.cover, p.sniffers > 0) // a wider one only costs time
		return err
	}
	p.cover, p.rules[r] = cover, struct{}{}
	if sniffs {
		p.sniffers++
	}
	p.protocol.Rules.Table.Add(r, &p.protocol.Rules)
	return nil
}

func (p *rawPort) remove(g *progress.Group, r *ethernet.Rule) {
	const wholeRing = 16
	for i := 0; i == 0 || i < wholeRing && p.link.Pending(); i++ {
		g.Sync() // for the frames that it has already taken
	}
	p.protocol.Rules.Table.Remove(r)
	delete(p.rules, r)
	_ = p.subscribe(r, false) // the interface may have gone
	sniffed := r.Type == verbs.FlowSniffer
	p.stale++
	if sniffed {
		p.sniffers--
	}
	if len(p.rules) > max(ethernet.MaxCover, p.stale) && (!sniffed || p.sniffers > 0) {
		return
	}
	p.cover, p.stale = nil, 0
	for r := range p.rules {
		p.cover = p.cover.With(r.Match)
	}
	_ = p.link.Filter(p.cover, p.sniffers > 0) // a wider one only costs time
}

// subscribe opens the interface's own filter to a rule's frames, or closes it again.
func (p *rawPort) subscribe(r *ethernet.Rule, on bool) error {
	m := packetbind.Membership{Type: unix.PACKET_MR_PROMISC}
	own := p.q.dev.host.Iface.MAC
	switch mac, mask := r.Destination(); {
	case r.Type == verbs.FlowMcDefault:
		m.Type = unix.PACKET_MR_ALLMULTI
	case r.Type != verbs.FlowNormal:
	case mask == [6]byte{}, mask == wholeMAC && mac == own:
		return nil
	case mask != wholeMAC && mac[0]&mask[0]&1 != 0:
		m.Type = unix.PACKET_MR_ALLMULTI
	case mask != wholeMAC:
	case mac[0]&1 != 0:
		m = packetbind.Membership{Type: unix.PACKET_MR_MULTICAST, MAC: mac}
	default:
		m = packetbind.Membership{Type: unix.PACKET_MR_UNICAST, MAC: mac}
	}
	return p.link.Subscribe(m, on)
}

// groupMAC returns the address of an IP group, or else the one that ends the GID.
func groupMAC(gid verbs.GID) [6]byte {
	switch {
	case !gid.IsMulticast():
		return [6]byte(gid[10:])
	case gid.Addr().Is4():
		return [6]byte{0x01, 0x00, 0x5E, gid[13] & 0x7F, gid[14], gid[15]}
	}
	return [6]byte{0x33, 0x33, gid[12], gid[13], gid[14], gid[15]}
}

// join does so by a rule of the lowest priority.
func (p *rawPort) join(gid verbs.GID) (bool, error) {
	mac := groupMAC(gid)
	if mac[0]&1 == 0 || !gid.IsMulticast() && gid.Addr().Is4() && gid[12] != 0xFF {
		return false, fault.Invalid("%v is no multicast GID, and does not end with a multicast MAC address", gid)
	} else if p.groups[gid] != nil {
		return false, nil
	}
	r, err := ethernet.NewRule(&verbs.Flow{Priority: 1<<16 - 1, Eth: &verbs.Masked[verbs.EthFields]{
		Value: verbs.EthFields{Dst: mac}, Mask: verbs.EthFields{Dst: wholeMAC},
	}}, nil)
	if err == nil {
		err = p.add(r)
	}
	if err == nil {
		p.groups[gid] = r
	}
	return err == nil, err
}

func (p *rawPort) leave(g *progress.Group, gid verbs.GID) bool {
	r := p.groups[gid]
	if r != nil {
		p.remove(g, r)
		delete(p.groups, gid)
	}
	return r != nil
}

func (p *rawPort) close(g *progress.Group) {
	for r := range p.rules {
		p.protocol.Rules.Table.Remove(r)
	}
	g.Abort(&p.conn)
}

// Flows returns the rules of every QP.
func (d *Device) Flows() (flows []stat.Flow) {
	each(d.allQPs(), func(q *QP, _ *progress.Group) {
		if p, ok := q.transport.(*rawPort); ok {
			for r := range p.rules {
				flows = append(flows, stat.Flow{QPN: q.num, Rule: r.Text, Packets: r.Own.Packets.Load(), Bytes: r.Own.Bytes.Load()})
			}
		}
	})
	slices.SortFunc(flows, func(a, b stat.Flow) int { return cmp.Or(cmp.Compare(a.QPN, b.QPN), cmp.Compare(a.Rule, b.Rule)) })
	return flows
}
