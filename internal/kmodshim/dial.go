package kmodshim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	firstPause, longestPause = 500 * time.Microsecond, 50 * time.Millisecond
	// A connect gets this long at first, which covers one lost SYN, and then more.
	// Starting afresh beats the kernel's own waits, which double.
	firstConnect = 1200 * time.Millisecond
)

var (
	errGone      = errors.New("the peer has no such QP, or it is in ERR or was reset")
	errNotYet    = errors.New("the peer's QP has not reached RTR")
	errWrongPeer = errors.New("the peer's QP is of another type, or is not aimed at this address and QP")
)

// dial is a goroutine's effort to connect.
type dial struct {
	ctx         context.Context
	cancel      context.CancelFunc
	conn        atomic.Pointer[greet.Conn] // the connection of this attempt, once TCP has made it
	connectedAt atomic.Int64
	queued      atomic.Bool // it waits its turn, so the peer is not to blame
	sent        bool        // its greeting is out; guarded by the group's lock
}

func newDial() *dial {
	d := new(dial)
	d.ctx, d.cancel = context.WithCancel(context.Background())
	return d
}

func (d *dial) stop() {
	if d != nil {
		d.cancel()
	}
}

func (d *dial) offered() bool { return d != nil && d.sent }

func (d *dial) connection() *greet.Conn {
	if d == nil {
		return nil
	}
	return d.conn.Load()
}

// overdue reports whether a running peer would have answered this attempt by now,
// if only to say that it is not ready.
func (d *dial) overdue(at time.Duration) bool {
	return at-time.Duration(d.connectedAt.Load()) > parkTime+parkTime/2
}

// pause waits before another attempt, and reports whether to make it.
func (d *dial) pause(attempt int) bool {
	if attempt > 0 {
		select {
		case <-time.After(min(firstPause<<min(attempt, 10), longestPause)):
		case <-d.ctx.Done():
		}
	}
	return d.ctx.Err() == nil
}

// takeTurn waits, for a while, until few others are dialling the same port.
// Thousands at once would overflow its backlog, and wait out lost SYNs.
func (d *dial) takeTurn(dev *Device, to netip.AddrPort) (done func()) {
	const atOnce, longestWait = 64, 3 * time.Second
	value, ok := dev.turns.Load(to)
	if !ok {
		value, _ = dev.turns.LoadOrStore(to, make(chan struct{}, atOnce))
	}
	turns := value.(chan struct{})
	d.queued.Store(true)
	defer d.queued.Store(false)
	select {
	case turns <- struct{}{}:
		return func() { <-turns }
	case <-time.After(longestWait):
	case <-d.ctx.Done():
	}
	return func() {}
}

// attempt connects, sends the greeting that offer makes, and on acceptance
// returns the link. Its errors say where it was dialling.
func (d *dial) attempt(dev *Device, to netip.AddrPort, o tcpbind.Options, tries int, offer func() framing.Greeting) (*link, framing.Greeting, error) {
	var answer framing.Greeting
	if tries == 0 {
		defer d.takeTurn(dev, to)()
	}
	ctx, cancel := context.WithTimeout(d.ctx, min(firstConnect*time.Duration(1+tries/4), 4*firstConnect))
	conn, err := greet.Connect(ctx, dev.host, to, o)
	if cancel(); errors.Is(err, context.DeadlineExceeded) {
		return nil, answer, fmt.Errorf("%v did not answer; is a firewall closing the ports of TCPVERBS_PORTS?", to)
	} else if err != nil {
		return nil, answer, err
	}
	d.connectedAt.Store(int64(now()))
	d.conn.Store(conn)
	defer d.conn.Store(nil)
	defer conn.Close()
	defer context.AfterFunc(d.ctx, func() { _ = conn.Close() })()
	if err := conn.Handshake(d.ctx); err != nil {
		return nil, answer, err
	}
	ours := offer()
	if err = d.ctx.Err(); err == nil {
		err = conn.WriteGreeting(ours)
	}
	if err == nil {
		answer, err = conn.ReadGreeting()
	}
	if err == nil {
		err = checkAnswer(&ours, &answer)
	}
	l := new(link)
	if err == nil {
		l.fd, l.tls, err = conn.Detach()
	}
	if err != nil {
		return nil, answer, fmt.Errorf("at %v: %w", to, err)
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

// address returns the socket address that a GID and a QP number name.
func (d *Device) address(gid verbs.GID, qpn uint32) (netip.AddrPort, error) {
	slot := framing.Slot(qpn)
	if slot >= d.host.Slots() {
		return netip.AddrPort{}, fmt.Errorf("%w: QP %#x is beyond the ports of TCPVERBS_PORTS, which must be the same on every host", errGone, qpn)
	}
	return netip.AddrPortFrom(gid.Addr(), d.host.SlotPort(slot)), nil
}

// dial starts connecting the session, unless that is under way or of no use.
func (q *QP) dial() {
	s := &q.session
	if s.dial != nil || s.dead || s.link != nil {
		return
	}
	s.dial = newDial()
	go q.keepDialling(s.dial, s.gid, s.qpn, q.currentOptions(), s.peerID != 0)
}

// keepDialling goes on until the session has a link, or no more need of one. The
// watchdog sets the time limit.
func (q *QP) keepDialling(d *dial, gid verbs.GID, qpn uint32, o tcpbind.Options, again bool) {
	defer d.cancel()
	if again { // do not spin on a connection that breaks as soon as it is made
		d.pause(1)
	}
	for attempt := 0; d.pause(attempt); attempt++ {
		l, answer, err := q.connect(d, gid, qpn, o, attempt)
		if !q.dialled(d, l, &answer, err) {
			return
		}
	}
}

func (q *QP) connect(d *dial, gid verbs.GID, qpn uint32, o tcpbind.Options, attempt int) (l *link, answer framing.Greeting, err error) {
	offer := func() framing.Greeting {
		defer q.lock().unlock()
		if q.session.dial == d {
			q.session.epoch++
			d.sent = true
		}
		return q.greeting(framing.Offered)
	}
	if gid == q.dev.GID && qpn == q.num { // it hears its own frames, so it greets itself
		l = new(link)
		l.fd, err = tcpbind.SelfConnect(q.dev.loopback(), o)
		return l, offer(), err
	}
	to, err := q.dev.address(gid, qpn)
	if err != nil {
		return nil, answer, err
	}
	return d.attempt(q.dev, to, o, attempt, offer)
}

// dialled acts on the outcome of an attempt, and reports whether to make another.
func (q *QP) dialled(d *dial, l *link, answer *framing.Greeting, err error) bool {
	g := q.lock()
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
	}
	if s.dial == d && !q.machine.Outstanding() {
		s.dial = nil
	}
	return s.dial == d
}
