package kmodshim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// dialsAtOnce is how many connections a device has between SYN and answer at one port.
// Thousands would overflow its backlog, and wait out lost SYNs.
const dialsAtOnce = 64

// remotePort is what the dials to one port share. It lasts only while it has one.
type remotePort struct {
	session.Port
	addr  netip.AddrPort
	turns chan struct{}
	dials int // guarded by remotePorts.mu
}

type remotePorts struct {
	mu  sync.Mutex
	all map[netip.AddrPort]*remotePort
}

func (s *remotePorts) acquire(addr netip.AddrPort) *remotePort {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.all[addr]
	if p == nil {
		p = &remotePort{addr: addr, turns: make(chan struct{}, dialsAtOnce)}
		if s.all == nil {
			s.all = map[netip.AddrPort]*remotePort{}
		}
		s.all[addr] = p
	}
	p.dials++
	return p
}

func (s *remotePorts) release(p *remotePort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.dials--
	if p.dials == 0 {
		delete(s.all, p.addr)
	}
}

// dial is a goroutine's attempts to connect, at the pace that package session sets.
type dial struct {
	session.Dial
	dev     *Device
	from    *host.Host
	to      *remotePort
	ctx     context.Context
	options tcpbind.Options
	warned  bool // of a shortage
}

// newDial returns a dial for a goroutine that will call end.
func (d *Device) newDial(from verbs.GID, to session.Address, o tcpbind.Options) *dial {
	var addr netip.AddrPort // none, if the QP number is beyond the range
	if slot := framing.Slot(to.QPN); slot < d.host.Slots() {
		addr = netip.AddrPortFrom(like.Plain(to.GID).Addr(), d.host.SlotPort(slot))
	}
	port := d.remotes.acquire(addr)
	ctx, cancel := context.WithCancel(context.Background())
	return &dial{Dial: session.Dial{Port: &port.Port, Cancel: cancel}, dev: d, from: d.host.From(from.Addr()), to: port, ctx: ctx, options: o}
}

func (d *dial) end() {
	d.Cancel()
	d.dev.remotes.release(d.to)
}

// pause waits before an attempt, and reports whether to make it.
func (d *dial) pause() bool {
	if began, wait := progress.Now(), d.Pause(); wait > 0 {
		select {
		case <-time.After(wait):
		case <-d.ctx.Done():
		}
		d.Paused(began, progress.Now())
	}
	return d.ctx.Err() == nil
}

// attempt waits its turn, connects, sends the greeting that offer makes, and on
// acceptance returns the link. Its errors say where it was dialling.
func (d *dial) attempt(offer func() framing.Greeting) (l *connection, answer framing.Greeting, err error) {
	if !d.to.addr.IsValid() {
		return nil, answer, fmt.Errorf("%w: its number is beyond the ports of TCPVERBS_PORTS, which must be the same on every host", session.ErrGone)
	}
	if d.dev.host.HeldDown() {
		return nil, answer, errPortDown
	}
	select {
	case d.to.turns <- struct{}{}:
		defer func() { <-d.to.turns }()
	case <-d.ctx.Done():
		return nil, answer, d.ctx.Err()
	}
	conn, err := d.connect()
	if err != nil {
		return nil, answer, err
	}
	began := progress.Now()
	if l, answer, err = d.greet(conn, offer); err != nil && !d.shortage(err) {
		d.Refused(began, progress.Now())
	}
	if errors.Is(err, greet.ErrKey) || errors.Is(err, greet.ErrForeign) {
		err = session.MarkAbsent(err)
	}
	return l, answer, err
}

// loopBack is attempt for a QP that is aimed at itself. It hears its own frames, so its offer is the answer.
func (d *dial) loopBack(offer func() framing.Greeting) (l *connection, answer framing.Greeting, err error) {
	if d.dev.prefersMemory(d.dev.host.Addr, d.options) {
		local, err := shmbind.Loop()
		if err == nil {
			l = newLocalConnection(local)
			l.Looped = true
			return l, offer(), nil
		}
		d.dev.stayOnTCP(err)
	}
	fd, err := tcpbind.SelfConnect(d.dev.loopback(), d.options)
	l = newConnection(fd, nil)
	l.Looped = true
	d.shortage(err)
	return l, offer(), err
}

func (d *dial) connect() (*greet.Conn, error) {
	began := progress.Now()
	ctx, cancel := context.WithTimeout(d.ctx, d.ConnectLimit())
	defer cancel()
	conn, err := greet.Connect(ctx, d.from, d.to.addr, d.options)
	switch {
	case err == nil:
		d.Connected(began, progress.Now())
	case d.ctx.Err() != nil, d.shortage(err):
	default:
		d.ConnectFailed(began, progress.Now(), err)
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("%v did not answer; is a firewall closing the ports of TCPVERBS_PORTS, or is it behind address translation?", d.to.addr)
		} else if errors.Is(err, syscall.ECONNREFUSED) && !d.Resuming {
			err = fmt.Errorf("%w; the peer has ended, or it speaks RoCE and this side needs --wire roce", err)
		}
	}
	return conn, err
}

// shortage reports whether err is this host's lack of something.
func (d *dial) shortage(err error) bool {
	cure, short := tcpbind.Shortage(err)
	if !short {
		return false
	}
	d.Shortage(progress.Now())
	if !d.warned {
		d.warned = true
		d.dev.log.Warnf("waiting to open a connection: %v; %s", err, cure)
	}
	return true
}

// greet ends a connection that it cannot use with a reset, which frees its port at once.
func (d *dial) greet(conn *greet.Conn, offer func() framing.Greeting) (*connection, framing.Greeting, error) {
	defer conn.Abort()
	defer context.AfterFunc(d.ctx, conn.Abort)()
	stopWatching := d.watch(conn)
	var ours, answer framing.Greeting
	err := conn.Handshake(context.Background())
	if err == nil {
		ours = offer()
		err = d.ctx.Err()
	}
	settle := d.offerMemory(&ours)
	if err == nil {
		err = conn.WriteGreeting(ours)
	}
	if err == nil {
		answer, err = conn.ReadGreeting()
	}
	if blind := stopWatching(); blind {
		d.options.Multipath = false // plain TCP always takes keepalives
	}
	if err == nil {
		err = session.CheckAnswer(&ours, &answer)
	}
	var l *connection
	if err != nil {
		settle(nil)
	} else if l = settle(&answer); l == nil && answer.Features&framing.FeatureRings != 0 {
		err = fmt.Errorf("%w: it accepts shared memory that it was not given", framing.ErrMalformed)
	} else if l == nil {
		var fd int
		var tls *secure.Stream
		fd, tls, err = conn.Detach()
		l = newConnection(fd, tls)
	}
	if err != nil {
		return nil, answer, fmt.Errorf("at %v: %w", d.to.addr, err)
	}
	return l, answer, nil
}

// watch checks on a connection that awaits its answer, and aborts it if the dial says so.
// Stop reports whether that was because the kernel would not probe it.
func (d *dial) watch(conn *greet.Conn) (stop func() (blind bool)) {
	stopped, outcome := make(chan struct{}), make(chan bool)
	began, every := progress.Now(), session.CheckInterval(d.dev.host.Settings.Timeout)
	timer := time.AfterFunc(every, func() {
		var probes keepalive
		var abort, blind bool
		check := func(fd int) { abort, blind = d.Awaiting(began, progress.Now(), readHealth(fd), probes.set(fd, true)) }
		for waiting := true; waiting; {
			_ = conn.Control(check)
			if abort {
				conn.Abort()
			}
			select {
			case <-time.After(every):
			case <-stopped:
				waiting = false
			}
		}
		_ = conn.Control(func(fd int) { probes.set(fd, false) })
		outcome <- blind
	})
	return func() bool {
		if timer.Stop() {
			return false
		}
		close(stopped)
		return <-outcome
	}
}
