package cm

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
)

// door is a TCP listener. It serves any number of this process's CM listeners,
// and stays open after them while one of their connections might dial again.
// The manager's lock guards it.
type door struct {
	m         *Manager
	at        netip.AddrPort
	tcp       *greet.Listener
	listeners []*ID
	sessions  map[sessionKey]*session
	opening   quota // streams that have greeted, and not yet sent their request
}

// sessionKey names a passive session by its dialler.
type sessionKey struct {
	peer netip.Addr
	name uint64
}

func (m *Manager) openDoor(at netip.AddrPort) (*door, error) {
	if d := m.doors[at]; d != nil {
		return d, nil
	}
	d := &door{m: m, at: at, sessions: map[sessionKey]*session{}}
	var err error
	if d.tcp, err = greet.Listen(m.host, at, d.serve); err != nil {
		return nil, err
	}
	m.doors[at] = d
	return d, nil
}

func (d *door) removeListener(id *ID) {
	d.listeners = slices.DeleteFunc(d.listeners, func(l *ID) bool { return l == id })
	d.closeIfUnused()
}

func (d *door) closeIfUnused() {
	if len(d.listeners) == 0 && len(d.sessions) == 0 {
		delete(d.m.doors, d.at)
		_ = d.tcp.Close() // nothing is written to a listener
	}
}

// serve runs one incoming stream to its end.
func (d *door) serve(conn *greet.Conn, hello framing.Greeting) {
	mu := &d.m.mu
	request, verdict := d.readRequest(conn, hello)
	answer := framing.Greeting{Kind: hello.Kind, PeerSession: hello.Session, Epoch: hello.Epoch}

	mu.Lock()
	var s *session
	if verdict == framing.Accepted {
		s, verdict = d.admit(sessionKey{conn.Peer().Addr(), hello.Session}, hello, request)
	}
	if answer.Verdict = verdict; s == nil {
		mu.Unlock()
		_ = conn.WriteGreeting(answer) // it is a courtesy
		_ = conn.Close()
		return
	}
	answer.Session, s.epoch = s.name, hello.Epoch
	_ = conn.WriteGreeting(answer) // if it fails, so does the first read
	_ = conn.SetDeadline(time.Time{})
	s.attach(conn, 0)
	mu.Unlock()

	if lost, why := s.read(conn, 1); lost {
		d.awaitRedial(s, hello.Epoch, why)
	}
}

// readRequest reads the first message, and says whether it is worth looking at.
func (d *door) readRequest(conn *greet.Conn, hello framing.Greeting) (request framing.CMMessage, _ framing.Verdict) {
	m, peer := d.m, conn.Peer().Addr()
	_ = conn.SetDeadline(time.Now().Add(m.patience()))
	if hello.Kind != framing.KindCM || hello.Session == 0 {
		return request, framing.WrongPeer
	}
	m.mu.Lock()
	room := d.opening.take(peer)
	m.mu.Unlock()
	if !room {
		return request, framing.NotYet
	}
	request, err := readFrame(conn, 0)
	m.mu.Lock()
	d.opening.give(peer)
	m.mu.Unlock()

	if err == nil {
		err = m.checkRequest(request, peer)
	}
	if errors.Is(err, framing.ErrMalformed) {
		m.host.Log.Warnf("rdma_cm: refusing a stream from %v: %v", peer, err)
		return request, framing.WrongPeer
	}
	if err != nil {
		return request, framing.NotYet
	}
	return request, framing.Accepted
}

// checkRequest holds a peer to the truth about addresses, since programs decide
// by them whom to let in.
func (m *Manager) checkRequest(request framing.CMMessage, peer netip.Addr) error {
	from, to := request.Source.Addr(), request.Destination.Addr()
	switch {
	case request.Type != framing.CMRequest:
		return fmt.Errorf("%w: the first CM message is of type %d", framing.ErrMalformed, request.Type)
	case from != peer && (!m.host.IsLocal(peer) || !m.host.IsLocal(from)):
		return fmt.Errorf("%w: its request claims to come from %v; address translation is not supported", framing.ErrMalformed, from)
	case to != m.host.Addr && !m.host.IsLocal(to), to.IsLoopback() && !m.host.IsLocal(peer):
		return fmt.Errorf("%w: its request is for %v; address translation is not supported", framing.ErrMalformed, to)
	}
	return nil
}

// admit finds the session that a stream resumes, or starts one.
func (d *door) admit(key sessionKey, hello framing.Greeting, request framing.CMMessage) (*session, framing.Verdict) {
	if s := d.sessions[key]; s != nil {
		// A dialler that never saw our answer does not know our name yet.
		if hello.PeerSession != 0 && hello.PeerSession != s.name || hello.Epoch <= s.epoch {
			return nil, framing.Gone
		}
		return s, framing.Accepted
	}
	i := slices.IndexFunc(d.listeners, func(l *ID) bool { return l.wants(request) })
	if i < 0 || hello.PeerSession != 0 {
		return nil, framing.Gone
	}
	listener := d.listeners[i]
	if !listener.waiting.take(key.peer) {
		d.m.host.Log.Warnf("rdma_cm: port %d has too many requests waiting; %v must try again", listener.local.Port(), key.peer)
		return nil, framing.NotYet
	}
	id := listener.spawn(request)
	s := newSession(id, newPassive(request), func() {
		delete(d.sessions, key)
		d.closeIfUnused()
	})
	s.key, s.peerName = key, key.name
	id.session, d.sessions[key] = s, s
	if err := d.m.checkReach(request.GID, key.peer); err != nil {
		d.m.host.Log.Warnf("rdma_cm: rejecting %v: %v", key.peer, err)
		id.seen()
		id.stage = destroyed
		_ = s.reject(ReasonInvalidGID, nil) // it has just been asked
	}
	return s, framing.Accepted
}

// checkReach refuses a connection whose QPs could never exchange a byte.
func (m *Manager) checkReach(gid, peer netip.Addr) error {
	device := m.host.Addr
	if gid.Is4() != device.Is4() || (gid.IsLoopback() || device.IsLoopback()) && !m.host.IsLocal(peer) {
		return fmt.Errorf("its device is at %v and ours at %v, which cannot reach each other; set TCPVERBS_ADDR", gid, device)
	}
	return nil
}

// awaitRedial gives the dialler time to mend the stream of that epoch.
func (d *door) awaitRedial(s *session, epoch uint32, why error) {
	wait, cause := d.m.patience(), errSilent
	if errors.Is(why, io.EOF) || errors.Is(why, io.ErrUnexpectedEOF) || errors.Is(why, syscall.EPIPE) {
		wait, cause = hangUpGrace, errPeerGone
	}
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	if s.epoch == epoch {
		if s.orphaned != nil {
			s.orphaned.Stop()
		}
		s.orphaned = time.AfterFunc(wait, func() { s.giveUp(epoch, cause) })
	}
}
