package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// link is a greeted connection of a QP: a TCP socket, or shared memory in its place.
type link struct {
	progress.Conn
	fd        int    // of the TCP socket
	route     *route // of a UD queue pair
	keepalive keepalive
}

func newLink(fd int, tls *secure.Stream) *link {
	return &link{fd: fd, Conn: progress.Conn{Link: tcpbind.Socket(fd), TLS: tls}}
}

func newLocalLink(local *shmbind.Link) *link {
	return &link{fd: -1, Conn: progress.Conn{Link: local, Local: local}}
}

func (l *link) kind() verbs.Link {
	if l.Local != nil {
		return verbs.LinkSharedMemory
	}
	return verbs.LinkTCP
}

func (l *link) tune(o tcpbind.Options) error {
	if l.Local != nil {
		return nil
	}
	return tcpbind.Tune(l.fd, l.options(o))
}

// health finds a peer in shared memory alive, since its death closes the link.
func (l *link) health() session.Health {
	if l.Local != nil {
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
