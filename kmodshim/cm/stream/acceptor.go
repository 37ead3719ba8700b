package stream

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
)

// acceptor is a TCP listener. It serves any number of this process's CM listeners,
// and stays open after them while one of their connections might dial again.
// The manager's lock guards it.
type acceptor struct {
	m         *carrier
	at        netip.AddrPort
	tcp       *greet.Listener
	listeners map[uint16][]*cm.Listener // by CM port
	sessions  map[sessionKey]*session
	opening   cm.Quota // streams that have greeted, and not yet sent their request
}

// sessionKey names a passive session by its dialler.
type sessionKey struct {
	peer netip.Addr
	name uint64
}

func (m *carrier) openAcceptor(at netip.AddrPort) (*acceptor, error) {
	if d := m.acceptors[at]; d != nil {
		return d, nil
	}
	d := &acceptor{m: m, at: at, listeners: map[uint16][]*cm.Listener{}, sessions: map[sessionKey]*session{}}
	var err error
	if d.tcp, err = greet.Listen(m.Host, at, d.serve); err != nil {
		return nil, err
	}
	m.acceptors[at] = d
	return d, nil
}

func (d *acceptor) add(l *cm.Listener) (remove func()) {
	port := l.Addr.Port()
	d.listeners[port] = append(d.listeners[port], l)
	return func() {
		d.listeners[port] = slices.DeleteFunc(d.listeners[port], func(other *cm.Listener) bool { return other == l })
		if len(d.listeners[port]) == 0 {
			delete(d.listeners, port)
		}
		d.closeIfUnused()
	}
}

func (d *acceptor) closeIfUnused() {
	if len(d.listeners) == 0 && len(d.sessions) == 0 {
		delete(d.m.acceptors, d.at)
		_ = d.tcp.Close() // nothing is written to a listener
	}
}

// serve runs one incoming stream to its end.
func (d *acceptor) serve(conn *greet.Conn, hello framing.Greeting) {
	request, ends, verdict := d.readRequest(conn, hello)
	answer := framing.Greeting{Kind: hello.Kind, PeerSession: hello.Session, Epoch: hello.Epoch}

	d.m.Lock()
	var s *session
	if verdict == framing.Accepted {
		s, verdict = d.admit(sessionKey{conn.Peer().Addr(), hello.Session}, hello, request, ends)
	}
	answer.Verdict = verdict
	if s == nil {
		d.m.Unlock()
		_ = conn.WriteGreeting(answer) // it is a courtesy
		_ = conn.Close()
		return
	}
	answer.Session, answer.Features, s.epoch = s.name, hello.Features&framing.FeatureProbes, hello.Epoch
	_ = conn.SetDeadline(time.Time{})
	st := d.m.newSocket(conn)
	st.probes = answer.Features != 0
	st.queue(answer.Append(nil))
	st.watchLoss()
	d.m.AfterUnlock(st.flush)
	s.attach(st)
	d.m.Unlock()

	if lost, why := s.read(st, 1); lost {
		s.awaitRedial(conn.Peer().Addr(), hello.Epoch, why)
	}
}

// readRequest reads the first message, and says whether it is worth looking at.
func (d *acceptor) readRequest(conn *greet.Conn, hello framing.Greeting) (request framing.CMMessage, e cm.Ends, _ framing.Verdict) {
	m, peer := d.m, conn.Peer().Addr()
	_ = conn.SetDeadline(time.Now().Add(m.Timeout()))
	if hello.Kind != framing.KindCM || hello.Session == 0 {
		return request, e, framing.WrongPeer
	}
	m.Lock()
	room := d.opening.Take(peer)
	m.Unlock()
	if !room {
		return request, e, framing.NotYet
	}
	request, err := readFrame(conn, 0)
	m.Lock()
	d.opening.Give(peer)
	m.Unlock()

	if err == nil {
		e, err = m.locate(&request, peer, conn.Local().Addr())
	}
	if errors.Is(err, framing.ErrMalformed) {
		m.Host.Log.Warnf("rdma_cm: refusing a stream from %v: %v", peer, err)
		return request, e, framing.WrongPeer
	}
	if err != nil {
		return request, e, framing.NotYet
	}
	return request, e, framing.Accepted
}

// admit finds the session that a stream resumes, or starts one.
func (d *acceptor) admit(key sessionKey, hello framing.Greeting, request framing.CMMessage, e cm.Ends) (*session, framing.Verdict) {
	if s := d.sessions[key]; s != nil {
		// A dialler that never saw our answer does not know our name yet.
		if hello.PeerSession != 0 && hello.PeerSession != s.name || hello.Epoch <= s.epoch {
			return nil, framing.Gone
		}
		return s, framing.Accepted
	}
	listeners := d.listeners[request.Destination.Port()]
	i := slices.IndexFunc(listeners, func(l *cm.Listener) bool { return l.Wants(request) })
	if i < 0 || hello.PeerSession != 0 {
		return nil, framing.Gone
	}
	s := d.m.newSession(func() {
		delete(d.sessions, key)
		d.closeIfUnused()
	})
	s.peerName, s.heard = key.name, 1
	var err error
	if s.conn, err = listeners[i].Admit(request, key.peer, e, s); err != nil {
		return nil, framing.NotYet
	}
	d.sessions[key] = s
	return s, framing.Accepted
}

// locate settles a request that has come on a stream from peer to local. It leaves the addresses
// in it as this host sees them, since programs decide by them whom to let in.
func (m *carrier) locate(request *framing.CMMessage, peer, local netip.Addr) (cm.Ends, error) {
	from, to := request.Source.Addr(), request.Destination.Addr()
	nearby := m.Host.IsLocal(peer)
	translated := from != peer && (!nearby || !m.Host.IsLocal(from)) || !m.Host.IsLocal(to) || to.IsLoopback() && !nearby
	switch {
	case request.Type != framing.CMRequest:
		return cm.Ends{}, fmt.Errorf("%w: the first CM message is of type %d", framing.ErrMalformed, request.Type)
	case translated && !request.Routed:
		return cm.Ends{}, fmt.Errorf("%w: its request is from %v to %v, and its release cannot pass address translation", framing.ErrMalformed, from, to)
	case translated:
		request.Source, request.Destination = netip.AddrPortFrom(peer, request.Source.Port()), netip.AddrPortFrom(local, request.Destination.Port())
		e := cm.Ends{Ours: local, Theirs: peer, Named: true}
		_, _ = rand.Read(e.Token[:]) // never fails
		return e, nil
	}
	h := m.DeviceOf(to)
	if request.Via == from {
		if _, ok := h.GIDIndex(to); ok {
			return cm.Ends{Ours: to, Theirs: from, Named: true}, nil
		}
	}
	return cm.Ends{Ours: h.Addr, Theirs: request.GID}, nil
}

// awaitRedial gives the dialler time to mend the stream of that epoch. If this process is not
// running when the time is up, the wait starts again: a new stream may be in the kernel's backlog.
func (s *session) awaitRedial(peer netip.Addr, epoch uint32, why error) {
	wait, cause := s.m.idleProbes()+s.m.Timeout(), cm.ErrSilent // it learns of a reset at its next probe
	if errors.Is(why, io.EOF) {
		wait, cause = hangUpGrace, cm.ErrPeerGone
	}
	s.m.Lock()
	defer s.m.Unlock()
	if s.epoch != epoch || s.closed {
		return
	}
	s.setTimer(congestion.AfterFunc(peer, wait, func(late time.Duration) {
		if late < hangUpGrace {
			s.giveUp(epoch, cause)
		} else {
			s.awaitRedial(peer, epoch, why)
		}
	}))
}
