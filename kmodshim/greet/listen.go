package greet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// minGreetTime is the least time that a connection has to greet in. A longer
// TCPVERBS_TIMEOUT raises it.
const minGreetTime = 10 * time.Second

// Listener accepts connections and hands over those that greet.
type Listener struct {
	host      *host.Host
	socket    *fds.Socket
	addr      netip.AddrPort
	handle    func(*Conn, framing.Greeting)
	pending   *pendingSet
	greetTime time.Duration
	stopped   chan struct{} // closed when accept has returned
}

// Listen listens at an address; :: takes IPv4 too. If the port is taken the
// error matches EADDRINUSE.
//
// Probes, and callers that the host does not admit, are answered here. For any
// other greeting, handle runs on a goroutine of its own and owns the Conn, which
// has no deadline.
func Listen(h *host.Host, at netip.AddrPort, handle func(*Conn, framing.Greeting)) (*Listener, error) {
	return listen(h, at, handle, processPending(), max(minGreetTime, h.Settings.Timeout))
}

func listen(h *host.Host, at netip.AddrPort, handle func(*Conn, framing.Greeting), pending *pendingSet, greetTime time.Duration) (*Listener, error) {
	socket, err := tcpbind.Listen(netip.AddrPortFrom(scoped(h, at.Addr()), at.Port()), h.Options())
	if err != nil {
		return nil, fmt.Errorf("listen at %s: %w", at, err)
	}
	l := &Listener{host: h, socket: socket, handle: handle, pending: pending, greetTime: greetTime, stopped: make(chan struct{})}
	_ = socket.Control(func(fd int) error {
		l.addr = tcpbind.LocalAddr(fd)
		return nil
	})
	go l.accept()
	return l, nil
}

// Addr returns the address and port that l listens at.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Close frees the port and ends the connections that have not greeted. It does
// not wait for handle, which may still start for one that just has.
func (l *Listener) Close() error {
	err := l.socket.Close()
	<-l.stopped
	l.pending.abortAll(l)
	return err
}

func (l *Listener) accept() {
	defer close(l.stopped)
	starved := false
	for {
		socket, peer, err := tcpbind.Accept(l.socket)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			l.backOff(err, !starved)
			starved = true
			continue
		}
		starved = false
		c := &Conn{socket: socket, peer: peer, key: l.host.Key}
		if s := l.enter(c); s != nil {
			go l.serve(s)
		}
	}
}

// backOff waits out a failed accept, which means a shortage of descriptors or
// memory. Meanwhile callers wait in the kernel's backlog.
func (l *Listener) backOff(err error, first bool) {
	if first {
		hint := ""
		if errors.Is(err, unix.EMFILE) {
			hint = "; each connection takes a descriptor, so raise ulimit -n"
		}
		l.host.Log.Warnf("cannot accept a connection at %s: %v%s", l.addr, err, hint)
	}
	if !l.pending.evictOverdue() {
		time.Sleep(retryPause)
	}
}

// enter waits for room among the pending connections. If l closes first, it closes c and returns nil.
func (l *Listener) enter(c *Conn) *pendingConn {
	for {
		if s := l.pending.enter(l, c); s != nil {
			return s
		}
		if l.socket.Control(func(int) error { return nil }) != nil {
			_ = c.Close()
			return nil
		}
		if !l.pending.evictOverdue() {
			time.Sleep(retryPause)
		}
	}
}

func (l *Listener) serve(s *pendingConn) {
	c := s.conn
	g, err := l.awaitGreeting(c)
	if !l.pending.leave(s) {
		return // thrown out, and closed
	}
	switch {
	case err == nil && !l.admits(c, g.Kind):
		_ = c.WriteGreeting(framing.Greeting{Kind: g.Kind, Verdict: framing.NotAdmitted})
	case err == nil && g.Kind != framing.KindProbe:
		congestion.Answered(c.peer.Addr(), time.Since(s.since))
		_ = c.SetDeadline(time.Time{})
		l.handle(c, g)
		return
	case err == nil:
		_ = c.WriteGreeting(framing.Greeting{
			Kind: framing.KindProbe, Verdict: framing.Accepted,
			Features: g.Features & framing.FeatureEcho, SeenFrom: c.peer.Addr().As16(), SeenAt: c.Local().Addr().As16(),
		})
	case errors.Is(err, ErrKey), errors.Is(err, framing.ErrVersion):
		l.host.Log.Warnf("refused a connection from %s: %v", c.peer.Addr(), err)
	default: // a port scan, or a dial that was given up
		l.host.Log.Debugf("a connection from %s did not greet: %v", c.peer, err)
	}
	_ = c.Close()
}

// admits decides at the greeting, and no sooner, since an RC or UC peer may dial
// before the program has named it. Such a QP takes no other address in any case.
func (l *Listener) admits(c *Conn, kind framing.Kind) bool {
	return kind == framing.KindRC || kind == framing.KindUC || kind == framing.KindXRC || l.host.Admit(c.peer.Addr())
}

func (l *Listener) awaitGreeting(c *Conn) (framing.Greeting, error) {
	_ = c.SetDeadline(time.Now().Add(l.greetTime))
	if err := c.open((*secure.Key).Server); err != nil {
		return framing.Greeting{}, err
	}
	return c.ReadGreeting()
}
