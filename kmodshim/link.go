package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// link is a greeted TCP connection of a QP.
type link struct {
	progress.Conn
	fd        int
	route     *route // of a UD queue pair
	keepalive keepalive
}

func newLink(fd int, tls *secure.Stream) *link {
	return &link{fd: fd, Conn: progress.Conn{Link: tcpbind.Socket(fd), TLS: tls}}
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
