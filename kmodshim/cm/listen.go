package cm

import (
	"errors"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
)

const (
	// MaxWaiting bounds the requests that a listener holds for its program, and
	// the streams on a TCP port that have yet to state theirs. One address may
	// Take a quarter, so that a flood from it leaves room for others.
	MaxWaiting        = 4096
	maxWaitingPerPeer = MaxWaiting / 4
)

// ErrBusy means that a request should be made again later.
var ErrBusy = errors.New("the listener has too many requests waiting")

// Listen raises a ConnectRequest for each request to the ID's address and port.
// An unbound ID listens on a free port of the IPv4 wildcard.
//
// There is no backlog to set. Linux makes a dialler retry unseen when that is
// full, so holding up to MaxWaiting requests differs only in being quicker.
func (id *ID) Listen() error {
	id.m.Lock()
	defer id.m.Unlock()
	if id.stage == unbound {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	if id.stage != bound {
		return fault.Invalid("cannot listen: the id has a peer, or is listening already")
	}
	wasShared := id.claim.Shared
	if wasShared {
		if err := id.claim.Change(id.claim.Addrs, false); err != nil {
			return err
		}
	}
	l := &Listener{Space: id.space, Addr: id.local, AFOnly: id.afOnly, id: id}
	stop, err := id.m.carrier.Listen(l)
	if err != nil {
		_ = id.claim.Change(id.claim.Addrs, wasShared) // at worst it stays exclusive
		return err
	}
	id.stage, id.stopListening = listening, stop
	return nil
}

// Listener is a listening ID as its carrier sees it. Its methods need the lock of [Shared].
type Listener struct {
	Space  framing.CMSpace
	Addr   netip.AddrPort // as the program gave it
	AFOnly bool           // a wildcard stands for its own family alone

	id      *ID
	waiting Quota // requests that the program has yet to see
	wasFull bool  // it has logged that it has no room for more
}

// Wants reports whether a request is for this listener.
func (l *Listener) Wants(request framing.CMMessage) bool {
	return request.Space == l.Space && request.Destination.Port() == l.Addr.Port() && l.id.claim.Covers(request.Destination.Addr())
}

// Admit starts the connection of a new request that l wants, or fails with ErrBusy. The request's Source must
// be the address that it came from, peer, unless both are this host's. A refusal may be sent on ch at once.
func (l *Listener) Admit(request framing.CMMessage, peer netip.Addr, e Ends, ch Channel) (*Conn, error) {
	m := l.id.m
	if !l.waiting.Take(peer) {
		if !l.wasFull {
			l.wasFull = true
			m.Host.Log.Warnf("rdma_cm: port %d has too many requests waiting; %v must wait until the program takes some", l.Addr.Port(), peer)
		}
		return nil, ErrBusy
	}
	id := l.spawn(request)
	c := &Conn{machine: newPassive(request), id: id, channel: ch, peer: peer, ends: e, timed: closed}
	id.conn = c
	var reason uint16
	if err := m.checkReach(e, peer); err != nil {
		m.Host.Log.Warnf("rdma_cm: rejecting %v: %v", peer, err)
		reason = ReasonInvalidGID
	} else if m.fails("cm_reject", e.Ours, peer) {
		reason = ReasonConsumer
	}
	if reason != 0 {
		id.seen()
		delete(m.placed, id)
		id.stage, c.events = destroyed, nil
		_ = c.reject(reason, nil) // it has just been asked
	}
	c.sync()
	return c, nil
}

// spawn returns the ID for a request to this listener.
func (l *Listener) spawn(request framing.CMMessage) *ID {
	id := l.id
	child := id.m.NewID(id.space, id.handle)
	child.stage, child.attached, child.origin = connecting, true, l
	child.remote = request.Source
	child.place(request.Destination)
	child.ackTimeout, child.tos = id.ackTimeout, request.TrafficClass
	if id.tosSet {
		child.tos = id.tos
	}
	return child
}

// Quota counts what peers are making us hold.
type Quota struct {
	total  int
	byPeer map[netip.Addr]int
}

// Take reports whether peer may have one more, and if so counts it.
func (q *Quota) Take(peer netip.Addr) bool {
	if q.total >= MaxWaiting || q.byPeer[peer] >= maxWaitingPerPeer {
		return false
	}
	if q.byPeer == nil {
		q.byPeer = map[netip.Addr]int{}
	}
	q.total++
	q.byPeer[peer]++
	return true
}

// Give undoes a Take.
func (q *Quota) Give(peer netip.Addr) {
	q.total--
	q.byPeer[peer]--
	if q.byPeer[peer] == 0 {
		delete(q.byPeer, peer)
	}
}
