package cm

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
)

// acceptor is a TCP listener. It serves any number of this process's CM listeners,
// and stays open after them while one of their connections might dial again.
// The manager's lock guards it.
type acceptor struct {
	m         *Manager
	at        netip.AddrPort
	tcp       *greet.Listener
	listeners map[uint16][]*ID // by CM port
	sessions  map[sessionKey]*session
	opening   quota // streams that have greeted, and not yet sent their request
}

// sessionKey names a passive session by its dialler.
type sessionKey struct {
	peer netip.Addr
	name uint64
}

func (m *Manager) openAcceptor(at netip.AddrPort) (*acceptor, error) {
	if d := m.acceptors[at]; d != nil {
		return d, nil
	}
	d := &acceptor{m: m, at: at, listeners: map[uint16][]*ID{}, sessions: map[sessionKey]*session{}}
	var err error
	if d.tcp, err = greet.Listen(m.host, at, d.serve); err != nil {
		return nil, err
	}
	m.acceptors[at] = d
	return d, nil
}

func (d *acceptor) addListener(id *ID) {
	port := id.local.Port()
	d.listeners[port] = append(d.listeners[port], id)
}

func (d *acceptor) removeListener(id *ID) {
	port := id.local.Port()
	if d.listeners[port] = slices.DeleteFunc(d.listeners[port], func(l *ID) bool { return l == id }); len(d.listeners[port]) == 0 {
		delete(d.listeners, port)
	}
	d.closeIfUnused()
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

	d.m.mu.Lock()
	var s *session
	if verdict == framing.Accepted {
		s, verdict = d.admit(sessionKey{conn.Peer().Addr(), hello.Session}, hello, request, ends)
	}
	if answer.Verdict = verdict; s == nil {
		d.m.unlock()
		_ = conn.WriteGreeting(answer) // it is a courtesy
		_ = conn.Close()
		return
	}
	answer.Session, s.epoch = s.name, hello.Epoch
	_ = conn.SetDeadline(time.Time{})
	st := &stream{conn: conn}
	st.queue(answer.Append(nil))
	d.m.afterUnlock(st.flush)
	s.attach(st)
	d.m.unlock()

	if lost, why := s.read(st, 1); lost {
		d.awaitRedial(s, hello.Epoch, why)
	}
}

// readRequest reads the first message, and says whether it is worth looking at.
func (d *acceptor) readRequest(conn *greet.Conn, hello framing.Greeting) (request framing.CMMessage, e ends, _ framing.Verdict) {
	m, peer := d.m, conn.Peer().Addr()
	_ = conn.SetDeadline(time.Now().Add(m.patience()))
	if hello.Kind != framing.KindCM || hello.Session == 0 {
		return request, e, framing.WrongPeer
	}
	m.mu.Lock()
	room := d.opening.take(peer)
	m.unlock()
	if !room {
		return request, e, framing.NotYet
	}
	request, err := readFrame(conn, 0)
	m.mu.Lock()
	d.opening.give(peer)
	m.unlock()

	if err == nil {
		e, err = m.locate(&request, plain(peer), plain(conn.Local().Addr()))
	}
	if errors.Is(err, framing.ErrMalformed) {
		m.host.Log.Warnf("rdma_cm: refusing a stream from %v: %v", peer, err)
		return request, e, framing.WrongPeer
	}
	if err != nil {
		return request, e, framing.NotYet
	}
	return request, e, framing.Accepted
}

// admit finds the session that a stream resumes, or starts one.
func (d *acceptor) admit(key sessionKey, hello framing.Greeting, request framing.CMMessage, e ends) (*session, framing.Verdict) {
	if s := d.sessions[key]; s != nil {
		// A dialler that never saw our answer does not know our name yet.
		if hello.PeerSession != 0 && hello.PeerSession != s.name || hello.Epoch <= s.epoch {
			return nil, framing.Gone
		}
		return s, framing.Accepted
	}
	listeners := d.listeners[request.Destination.Port()]
	i := slices.IndexFunc(listeners, func(l *ID) bool { return l.wants(request) })
	if i < 0 || hello.PeerSession != 0 {
		return nil, framing.Gone
	}
	listener := listeners[i]
	if !listener.waiting.take(key.peer) {
		if !listener.wasFull {
			listener.wasFull = true
			d.m.host.Log.Warnf("rdma_cm: port %d has too many requests waiting; %v must wait until the program takes some", listener.local.Port(), key.peer)
		}
		return nil, framing.NotYet
	}
	id := listener.spawn(request)
	s := newSession(id, newPassive(request), func() {
		delete(d.sessions, key)
		d.closeIfUnused()
	})
	s.key, s.peerName, s.ends = key, key.name, e
	id.session, d.sessions[key] = s, s
	var reason uint16
	if err := d.m.checkReach(e, key.peer); err != nil {
		d.m.host.Log.Warnf("rdma_cm: rejecting %v: %v", key.peer, err)
		reason = ReasonInvalidGID
	} else if d.m.host.Faults.Fails("cm_reject") {
		reason = ReasonConsumer
	}
	if reason != 0 {
		id.seen()
		delete(d.m.placed, id)
		id.stage = destroyed
		_ = s.reject(reason, nil) // it has just been asked
	}
	return s, framing.Accepted
}

// checkReach refuses a connection whose QPs could never exchange a byte.
func (m *Manager) checkReach(e ends, peer netip.Addr) error {
	gid, device := e.theirs, e.ours
	if _, ok := m.deviceOf(device).GIDIndex(device); !ok && e.named {
		return fmt.Errorf("its address is translated, and it arrives at %v, which is not the device's; set TCPVERBS_ADDR", device)
	}
	if gid.Is4() != device.Is4() || (gid.IsLoopback() || device.IsLoopback()) && !m.host.IsLocal(peer) {
		return fmt.Errorf("its device is at %v and ours at %v, which cannot reach each other; set TCPVERBS_ADDR", gid, device)
	}
	return nil
}

// awaitRedial gives the dialler time to mend the stream of that epoch.
func (d *acceptor) awaitRedial(s *session, epoch uint32, why error) {
	wait, cause := d.m.idleProbes()+d.m.patience(), errSilent // it learns of a reset at its next probe
	if errors.Is(why, io.EOF) {
		wait, cause = hangUpGrace, errPeerGone
	}
	d.m.mu.Lock()
	defer d.m.unlock()
	s.orphan(epoch, wait, cause)
}

// orphan gives up after wait, unless a stream newer than epoch has come. If this
// process is not running when the time is up, the wait starts again: that stream
// may be in the kernel's backlog.
func (s *session) orphan(epoch uint32, wait time.Duration, cause error) {
	if s.epoch != epoch || !s.needsStream() {
		return
	}
	stop(s.orphaned)
	due := time.Now().Add(wait)
	s.orphaned = time.AfterFunc(wait, func() {
		if time.Since(due) < hangUpGrace {
			s.giveUp(epoch, cause)
			return
		}
		s.id.m.mu.Lock()
		defer s.id.m.unlock()
		s.orphan(epoch, wait, cause)
	})
}
