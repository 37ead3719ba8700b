package kmodshim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

const (
	firstPause, longestPause = 500 * time.Microsecond, 50 * time.Millisecond
	// A connect gets this long at first, which covers one lost SYN, and then more.
	// Starting afresh beats the kernel's own waits, which double.
	firstConnect = 1200 * time.Millisecond
	// A step that takes this much longer than it should shows that one end was not running.
	standstill = time.Second
)

var (
	errGone      = errors.New("the peer has no such QP, or it is in ERR or was reset")
	errNotYet    = errors.New("the peer's QP has not reached RTR")
	errWrongPeer = errors.New("the peer's QP is of another type, or is not aimed at this address and QP")
)

// dial is a goroutine's effort to connect.
type dial struct {
	dev    *Device
	gate   *gate
	ctx    context.Context
	cancel context.CancelFunc
	sent   bool // its greeting is out; guarded by the group's lock

	// The rest is the goroutine's own.
	options tcpbind.Options
	tries   int
	misses  int // connects in a row that had no answer
	rebuffs rebuffs
	warned  bool
}

// rebuffs times a run of attempts that reached the peer and were not accepted.
type rebuffs struct{ first, last pace.Instant }

func (r *rebuffs) add(began, at pace.Instant) {
	if r.last = at; at-began > standstill { // a peer is not blamed for having been stopped
		r.first = at
	} else if r.first == 0 {
		r.first = began
	}
}

func (r *rebuffs) span() time.Duration { return r.last - r.first }

// newDial returns a dial for a goroutine that will call end.
func (d *Device) newDial(to address, o tcpbind.Options) *dial {
	var port netip.AddrPort // none, if the QP number is beyond the range
	if slot := framing.Slot(to.qpn); slot < d.host.Slots() {
		port = netip.AddrPortFrom(to.gid.Addr(), d.host.SlotPort(slot))
	}
	ctx, cancel := context.WithCancel(context.Background())
	return &dial{dev: d, gate: d.gates.enter(port), ctx: ctx, cancel: cancel, options: o}
}

func (d *dial) end() {
	d.cancel()
	d.dev.gates.leave(d.gate)
}

func (d *dial) stop() {
	if d != nil {
		d.cancel()
	}
}

func (d *dial) offered() bool { return d != nil && d.sent }

// pause waits before another attempt, and reports whether to make it.
func (d *dial) pause() bool {
	if start := now(); d.tries > 0 {
		select {
		case <-time.After(min(firstPause<<min(d.tries, 10), longestPause)):
		case <-d.ctx.Done():
		}
		if now()-start > standstill {
			d.rebuffs = rebuffs{}
		}
	}
	d.tries++
	return d.ctx.Err() == nil
}

// attempt waits its turn, connects, sends the greeting that offer makes, and on
// acceptance returns the link. Its errors say where it was dialling.
func (d *dial) attempt(offer func() framing.Greeting) (l *link, answer framing.Greeting, err error) {
	if !d.gate.to.IsValid() {
		return nil, answer, fmt.Errorf("%w: its number is beyond the ports of TCPVERBS_PORTS, which must be the same on every host", errGone)
	}
	select {
	case d.gate.turns <- struct{}{}:
		defer func() { <-d.gate.turns }()
	case <-d.ctx.Done():
		return nil, answer, d.ctx.Err()
	}
	conn, err := d.connect()
	if err != nil {
		return nil, answer, err
	}
	began := now()
	d.gate.excuse(began)
	if l, answer, err = d.greet(conn, offer); !d.excuseShortage(err) && err != nil {
		d.rebuffs.add(began, now())
	}
	return l, answer, err
}

func (d *dial) connect() (*greet.Conn, error) {
	began, limit := now(), min(firstConnect*time.Duration(1+d.misses/4), 4*firstConnect)
	ctx, cancel := context.WithTimeout(d.ctx, limit)
	defer cancel()
	conn, err := greet.Connect(ctx, d.dev.host, d.gate.to, d.options)
	if err == nil || d.ctx.Err() != nil || d.excuseShortage(err) {
		d.misses = 0
		return conn, err
	}
	if at := now(); at-began < limit+standstill && !absent(err) {
		d.misses++
		d.gate.miss(began, at)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%v did not answer; is a firewall closing the ports of TCPVERBS_PORTS?", d.gate.to)
	}
	return nil, err
}

// excuseShortage reports whether err is this host's lack of something, which no peer is blamed for.
func (d *dial) excuseShortage(err error) bool {
	cure, short := tcpbind.Shortage(err)
	if !short {
		return false
	}
	d.gate.excuse(now())
	if d.rebuffs = (rebuffs{}); !d.warned {
		d.warned = true
		d.dev.log.Warnf("waiting to open a connection: %v; %s", err, cure)
	}
	return true
}

// greet ends a connection that it cannot use with a reset, which frees its port at once.
func (d *dial) greet(conn *greet.Conn, offer func() framing.Greeting) (*link, framing.Greeting, error) {
	defer conn.Abort()
	defer context.AfterFunc(d.ctx, conn.Abort)()
	stopVigil := d.keepVigil(conn)
	var ours, answer framing.Greeting
	err := conn.Handshake(context.Background())
	if err == nil {
		ours = offer()
		err = d.ctx.Err()
	}
	if err == nil {
		err = conn.WriteGreeting(ours)
	}
	if err == nil {
		answer, err = conn.ReadGreeting()
	}
	if blind := stopVigil(); blind {
		d.options.Multipath = false // plain TCP always takes keepalives
	}
	if err == nil {
		err = checkAnswer(&ours, &answer)
	}
	l := new(link)
	if err == nil {
		l.fd, l.tls, err = conn.Detach()
	}
	if err != nil {
		return nil, answer, fmt.Errorf("at %v: %w", d.gate.to, err)
	}
	return l, answer, nil
}

func checkAnswer(ours, answer *framing.Greeting) error {
	switch answer.Verdict {
	case framing.Accepted:
	case framing.NotYet:
		return errNotYet
	case framing.WrongPeer:
		return errWrongPeer
	default:
		return errGone
	}
	if answer.Kind != ours.Kind || answer.SrcQPN != ours.DstQPN || answer.DstQPN != ours.SrcQPN ||
		ours.Kind != datagram && (answer.Session == 0 || answer.PeerSession != ours.Session || answer.Epoch < ours.Epoch ||
			ours.PeerSession != 0 && answer.Session != ours.PeerSession) {
		return fmt.Errorf("%w: its answer does not match our greeting", framing.ErrMalformed)
	}
	return nil
}

// absent reports whether a dial's error means that nobody is there to wait for.
func absent(err error) bool {
	for _, sign := range []error{errGone, errWrongPeer, syscall.ECONNREFUSED, greet.ErrKey, greet.ErrForeign, framing.ErrVersion, framing.ErrMalformed} {
		if errors.Is(err, sign) {
			return true
		}
	}
	return false
}

// dial starts connecting the session, unless that is under way or of no use.
func (q *QP) dial() {
	s := &q.session
	if s.dial != nil || s.dead || s.link != nil {
		return
	}
	to := address{s.gid, s.qpn}
	if s.dial = q.dev.newDial(to, q.currentOptions()); s.peerID != 0 {
		s.dial.tries = 1 // do not spin on a connection that breaks as soon as it is made
	}
	go q.keepDialling(s.dial, to == address{q.dev.GID, q.num})
}

// keepDialling goes on until the session has a link, or no more need of one. The
// watchdog sets the time limit for silence.
func (q *QP) keepDialling(d *dial, looped bool) {
	defer d.end()
	for d.pause() {
		l, answer, err := q.connect(d, looped)
		if !q.dialled(d, l, &answer, err) {
			return
		}
	}
}

func (q *QP) connect(d *dial, looped bool) (l *link, answer framing.Greeting, err error) {
	offer := func() framing.Greeting {
		defer q.lockAsleep().unlock()
		if q.session.dial == d {
			q.session.epoch++
			d.sent = true
		}
		return q.greeting(framing.Offered)
	}
	if !looped {
		return d.attempt(offer)
	}
	l = &link{looped: true} // it hears its own frames, so it greets itself
	l.fd, err = tcpbind.SelfConnect(q.dev.loopback(), d.options)
	d.excuseShortage(err)
	return l, offer(), err
}

// dialled acts on the outcome of an attempt, and reports whether to make another.
func (q *QP) dialled(d *dial, l *link, answer *framing.Greeting, err error) bool {
	g := q.lockAsleep()
	defer g.unlock()
	s := &q.session
	d.sent = false
	switch {
	case s.dial != d:
		if err == nil {
			tcpbind.Abort(l.fd)
		}
		return false
	case err == nil:
		s.dial = nil
		q.bind(g, l, answer, false)
		if s.link != nil {
			_ = tcpbind.Tune(l.fd, q.currentOptions()) // they may have changed meanwhile
		}
		return false
	case absent(err):
		// Before its first connection a peer may yet appear, as on a NIC.
		q.peerGone(err, s.peerID != 0)
	default:
		s.trouble, s.epoch = err, max(s.epoch, answer.Epoch)
		if errors.Is(err, errNotYet) {
			s.reprieve()
		}
		q.rebuffed(d.rebuffs.span())
	}
	if s.dial == d && !q.machine.Outstanding() {
		s.dial = nil
	}
	return s.dial == d
}
