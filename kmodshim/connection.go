package kmodshim

import (
	"errors"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/loss"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

var errWantsTCP = errors.New("the QP's settings now ask for TCP")

// connection is a greeted link of a QP: a TCP socket, or shared memory in its place.
type connection struct {
	progress.Conn
	fd        int            // of the TCP socket
	local     *shmbind.Link  // in its place
	first     bool           // of several lanes
	trim      progress.Timer // of that
	route     *route         // of a UD queue pair
	keepalive keepalive
}

func newConnection(fd int, tls *secure.Stream) *connection {
	return &connection{fd: fd, Conn: progress.Conn{Link: tcpbind.NewLink(fd), TLS: tls}}
}

func newLocalConnection(local *shmbind.Link) *connection {
	return &connection{fd: -1, local: local, Conn: progress.Conn{Link: local}}
}

// attach starts driving a link that is ready but for that.
func (q *QP) attach(g *progress.Group, l *connection, greeting []byte) {
	q.noteLink(l)
	l.QP, q.lastLink = &q.QP, l.kind()
	if l.local == nil {
		q.dev.tcpLinks.Add(1)
		q.addOption(l, len(greeting))
		q.watchLoss(l)
		g.Attach(&l.Conn, greeting)
		return
	}
	q.dev.localLinks.Add(1)
	l.local.Grew, l.trim.Func = l.trimLater, l.trimNow
	g.Attach(&l.Conn, greeting)
	q.dropUnfit(g) // its options may have changed during the dial
}

// dropUnfit breaks the links that the QP's options now rule out. The next connection will fit them.
func (q *QP) dropUnfit(g *progress.Group) {
	for l := range q.transport.connections {
		if l.local != nil && !q.dev.allowsMemory(q.currentOptions()) {
			g.Break(&l.Conn, errWantsTCP)
		} else if l.first && q.wantedLanes() == 1 {
			g.Break(&l.Conn, errOneLane)
		}
	}
}

// probeBudgets are those of the process's QPs.
var probeBudgets loss.Budgets

// watchLoss has an RC queue pair probe its TCP link when an answer is overdue.
func (q *QP) watchLoss(l *connection) {
	if peer, _ := q.Machine.Peer(); q.Machine.Type() == verbs.RC {
		l.Loss = loss.NewWatch(probeBudgets.Of(peer.Addr()), func() loss.Flight { return loss.Flight(tcpbind.ReadFlight(l.fd)) })
	}
}

// addOption has a TCP link's segments carry the TCP option, if the device is set to.
func (q *QP) addOption(l *connection, greeting int) {
	writer := q.dev.host.Option
	if writer == nil || l.Looped {
		return
	}
	if with, err := writer.NewLink(l.fd, greeting); err != nil {
		q.dev.log.Warnf("%v: a connection goes without the TCP option: %v", q, err)
	} else {
		l.Link, l.ZeroCopy = with, false
	}
}

func (l *connection) kind() verbs.Link {
	if l.local != nil {
		return verbs.LinkSharedMemory
	}
	return verbs.LinkTCP
}

func (l *connection) tune(o tcpbind.Options) error {
	if l.local != nil {
		return nil
	}
	return tcpbind.Tune(l.fd, l.options(o))
}

// health finds a peer in shared memory alive, since its death closes the link.
func (l *connection) health() session.Health {
	if l.local != nil {
		return session.Health{Known: true}
	}
	return readHealth(l.fd)
}

func readHealth(fd int) session.Health {
	i, err := tcpbind.ReadInfo(fd)
	return session.Health{Known: err == nil, SinceHeard: i.SinceHeard, Unacked: i.Unacked, Unsent: i.Unsent, Probes: i.Probes, Backoff: i.Backoff}
}

// keepalive is the kernel's testing of a quiet connection. Before Linux 6.10 it will not test an MPTCP one.
type keepalive struct{ asked, running bool }

// set reports whether the kernel is testing.
func (k *keepalive) set(fd int, on bool) bool {
	switch {
	case on == k.asked:
	case on:
		k.asked, k.running = true, tcpbind.SetKeepalive(fd, session.ProbeEvery) == nil
	default:
		*k = keepalive{}
		_ = tcpbind.SetKeepalive(fd, 0)
	}
	return k.running
}
