package kmodshim

import (
	"errors"
	"maps"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// maxDatagramLinks bounds the connections that peers may open to one UD queue pair.
	maxDatagramLinks = 1 << 14
	// shunTime is how long datagrams are dropped for a destination that was not there.
	shunTime = 20 * time.Millisecond
)

type address struct {
	gid verbs.GID
	qpn uint32
	own uint8 // the index of our GID
}

// route is a UD queue pair's dealings with one other. Each has its own queue and
// connection, so a slow one delays no other.
type route struct {
	address
	path         *stream.Path
	link         *connection
	dial         *dial
	class, level uint8
	touched      bool // it is in datagrams.touched
	used         bool // it has had a datagram since the watchdog looked
	awaited      bool // it is in datagrams.waiting
	lastHeard    pace.Instant
	shunned      pace.Instant // until then
	bound        pace.Instant // when it got its link
}

// datagrams is the transport of a UD queue pair.
type datagrams struct {
	idle
	q        *QP
	protocol *stream.Datagrams

	routes  map[address]*route
	last    *route
	links   map[*connection]struct{}
	touched []*route            // given datagrams since the last kick
	waiting map[*route]struct{} // those with no link, or with bytes that may not have arrived
	groups  map[verbs.GID]*membership
}

func newDatagrams(q *QP) *datagrams {
	return &datagrams{
		q: q, protocol: stream.NewDatagrams(q.Machine), routes: map[address]*route{}, links: map[*connection]struct{}{},
		waiting: map[*route]struct{}{}, groups: map[verbs.GID]*membership{},
	}
}

func (p *datagrams) connections(yield func(*connection) bool) { maps.Keys(p.links)(yield) }

// options returns o, with the class and level of the link's destination if it has its own.
func (l *connection) options(o tcpbind.Options) tcpbind.Options {
	if l.route != nil {
		return l.route.options(o)
	}
	return o
}

func (r *route) options(o tcpbind.Options) tcpbind.Options {
	o.TrafficClass, o.Priority = max(o.TrafficClass, r.class), r.level
	return o
}

func (p *datagrams) forget(r *route) {
	if p.routes[r.address] == r {
		delete(p.routes, r.address)
	}
	delete(p.waiting, r)
	if p.last == r {
		p.last = nil
	}
	if m := p.groups[r.gid]; m != nil && !m.joined {
		m.close()
		delete(p.groups, r.gid)
	}
}

func (p *datagrams) route(dest *verbs.Dest) *stream.Path {
	q, to, r := p.q, address{dest.GID, dest.QPN, dest.SGIDIndex}, p.last
	if r == nil || r.address != to {
		if r = p.routes[to]; r == nil {
			own := q.dev.SourceGID(to.own)
			if own == (verbs.GID{}) {
				return nil
			}
			r = &route{address: to, path: p.protocol.NewPath(own, dest.GID)}
			p.routes[to] = r
		}
		p.last = r
	}
	if q.dev.host.HeldDown() || r.shunned != 0 && progress.Now() < r.shunned {
		return nil
	}
	if r.class != dest.TrafficClass || r.level != dest.SL {
		r.class, r.level = dest.TrafficClass, dest.SL
		if r.link != nil {
			_ = r.link.tune(q.currentOptions())
		}
	}
	if !r.touched {
		r.touched, p.touched = true, append(p.touched, r)
	}
	return r.path
}

// kick starts the datagrams that have been posted on their way.
func (p *datagrams) kick(g *progress.Group) {
	q := p.q
	p.protocol.Send(p.route)
	for _, r := range p.touched {
		r.touched, r.used = false, true
		if !r.awaited {
			r.awaited, r.lastHeard, p.waiting[r] = true, progress.Now(), struct{}{}
			g.Watch(&q.QP)
		}
		switch {
		case r.link != nil:
			g.Note(&r.link.Conn)
		case r.gid.IsMulticast():
			p.sendMulticast(g, r)
		case r.dial == nil:
			r.dial, r.lastHeard = q.dev.newDial(q.dev.SourceGID(r.own), session.Address{GID: r.gid, QPN: r.qpn}, r.options(q.currentOptions())), progress.Now()
			q.dev.dialling.Add(1)
			go p.dialRoute(r, r.dial)
		}
	}
	clear(p.touched)
	p.touched = p.touched[:0]
}

// check gives up on silent destinations, whose datagrams are better lost than late,
// and forgets those that are out of use. It reports whether any is still awaited.
func (p *datagrams) check(g *progress.Group, now pace.Instant, late time.Duration) bool {
	for r := range p.waiting {
		used := r.used
		r.used, r.lastHeard = false, min(r.lastHeard+late, now)
		switch limit := p.q.dev.host.Settings.Timeout; {
		case r.link != nil:
			h := r.link.health()
			r.lastHeard = max(r.lastHeard, r.link.Heard(), h.AliveAt(now))
			if h.Stuck() || now-r.lastHeard > limit {
				g.Break(&r.link.Conn, session.ErrSilent)
			} else if !used && !r.link.Blocked() && h.Delivered() {
				r.awaited = false
				delete(p.waiting, r)
			}
		case r.dial != nil:
			r.lastHeard = max(r.lastHeard, r.dial.Port.Alive())
			if r.dial.Port.MissedSince(r.lastHeard) || now-r.lastHeard > limit {
				r.dial.Cancel()
			}
		case !used && now >= r.shunned:
			p.forget(r)
		}
	}
	return len(p.waiting) > 0
}

// dialRoute connects a route. It goes on if the QP closes meanwhile, since the
// datagrams that wait have already completed.
func (p *datagrams) dialRoute(r *route, d *dial) {
	q := p.q
	defer q.dev.dialling.Add(-1)
	defer d.end()
	var l *connection
	err, began := session.ErrSilent, progress.Now()
	for d.pause() {
		l, _, err = d.attempt(func() framing.Greeting {
			return framing.Greeting{Kind: datagram, SrcQPN: q.num, DstQPN: r.qpn}
		})
		if err == nil || session.Absent(err) || d.Port.MissedSince(began) || d.RefusedFor() > q.dev.host.Settings.Timeout {
			break
		}
	}
	g := q.LockAsleep()
	defer g.Unlock()
	r.dial = nil
	switch {
	case err != nil:
		if errors.Is(err, greet.ErrKey) {
			q.dev.log.Errorf("%v: %v", q, err)
		}
		q.dev.log.Infof("%v: dropped datagrams for %v QP %#x: %v", q, r.gid, r.qpn, err)
		r.path.Drop()
		if session.Absent(err) || progress.Now()-began < shunTime { // or else the dial itself was pause enough
			r.shunned = progress.Now() + shunTime
		}
	case q.Closed:
		g.Linger(&l.Conn, r.path.Fill)
	default:
		p.bind(g, r, l, nil)
	}
}

// accept takes a connection from another UD queue pair. Replies use it
// too, unless it crossed one of ours: a peer that dials again has lost the old one.
func (p *datagrams) accept(conn *arrival, reply *framing.Greeting) {
	q := p.q
	g := q.LockAsleep()
	defer g.Unlock()
	if q.Closed || len(p.links) >= maxDatagramLinks {
		reply.Verdict = framing.Gone
		return
	}
	reply.Verdict = framing.Accepted
	own, ok := q.dev.host.GIDIndex(conn.Local().Addr().WithZone(""))
	if !ok {
		own = int(q.dev.host.FirstIndex())
	}
	from := address{verbs.GIDOf(conn.Peer().Addr()), conn.greeting.SrcQPN, uint8(own)}
	l, err := q.take(conn)
	if err != nil {
		q.dev.log.Warnf("%v: cannot take a connection: %v", q, err)
		return
	}
	r := &route{address: from, path: p.protocol.NewPath(q.dev.SourceGID(from.own), from.gid)}
	if old := p.routes[from]; old == nil || old.link == nil && old.dial == nil || old.link != nil && progress.Now()-old.bound > session.Stall {
		p.last, p.routes[from] = nil, r
	}
	_ = l.tune(q.currentOptions())
	p.bind(g, r, l, conn.answer(l, *reply))
}

func (p *datagrams) bind(g *progress.Group, r *route, l *connection, greeting []byte) {
	l.Protocol, l.route, r.link, r.bound = r.path, r, l, progress.Now()
	l.Broken = func(why error) { p.broken(l, why) }
	if l.local == nil {
		tcpbind.CloseWhenDead(l.fd)
	}
	p.links[l] = struct{}{}
	p.q.attach(g, l, greeting)
}

// broken forgets a route, whose next datagram will dial again.
func (p *datagrams) broken(l *connection, why error) {
	if errors.Is(why, framing.ErrMalformed) {
		p.q.dev.log.Warnf("%v: dropped a connection from %v: %v", p.q, l.route.gid, why)
	}
	l.route.path.Drop()
	l.route.link = nil
	delete(p.links, l)
	p.forget(l.route)
}

// close ends every connection, after the datagrams that wait for it.
func (p *datagrams) close(g *progress.Group) {
	for l := range p.links {
		g.HangUp(&l.Conn, l.route.path.Fill)
	}
	for r := range p.waiting {
		if r.dial != nil {
			time.AfterFunc(p.q.dev.host.Settings.Timeout, r.dial.Cancel)
		}
	}
	for _, m := range p.groups {
		m.close()
	}
	p.routes, p.last, p.links, p.waiting, p.groups = nil, nil, nil, nil, nil
}
