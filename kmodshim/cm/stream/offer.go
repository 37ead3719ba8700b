package stream

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

var errSlow = errors.New("the process there has yet to answer")

// target is a TCP port where the listener may be, and whence to dial it.
type target struct {
	from *host.Host
	to   netip.AddrPort
}

func (t target) host() netip.Addr { return t.to.Addr().WithZone("") }

// opening is a stream that a kernel has accepted. Its process may be stopped or
// overworked, so the handshake has no time limit while that kernel answers.
type opening struct {
	conn *greet.Conn
	stop func() bool // keeps the stream from ending with the search
	done chan error  // has the outcome of the handshake
}

// offer sends the request to a target. After errSlow the stream stays open until
// ctx ends, and the next offer to that target takes it up again.
func (d *dialler) offer(ctx context.Context, t target) (*socket, error) {
	o, err := d.slow[t], errSlow
	if o == nil {
		var failed error
		if o, failed = d.open(ctx, t); failed != nil {
			return nil, failed
		}
		select {
		case err = <-o.done:
		case <-time.After(headStart):
		}
	} else if len(o.done) > 0 {
		err = <-o.done
	}
	if errors.Is(err, errSlow) {
		d.slow[t] = o
		return nil, err
	}
	delete(d.slow, t)
	var st *socket
	if err == nil {
		st, err = d.greet(o.conn)
	}
	if !o.stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		o.conn.Abort()
		return nil, err
	}
	_ = o.conn.Control(func(fd int) { limitSilence(fd, 0) }) // a connection outlasts a partition in which it is idle
	return st, nil
}

// open connects to a target, and starts the handshake.
func (d *dialler) open(ctx context.Context, t target) (*opening, error) {
	limited, cancel := context.WithTimeout(ctx, attemptLimit(d.timeout))
	defer cancel()
	conn, err := greet.Connect(limited, t.from, t.to, d.options)
	if err != nil {
		return nil, err
	}
	_ = conn.Control(func(fd int) {
		// If we close first, the kernel resets the connection once all has been
		// acknowledged. Otherwise it would keep the port for a minute, in TIME_WAIT.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_LINGER2, -1)
		_ = tcpbind.SetKeepalive(fd, eagerProbes)
		limitSilence(fd, attemptLimit(d.timeout))
	})
	o := &opening{conn: conn, stop: context.AfterFunc(ctx, conn.Abort), done: make(chan error, 1)}
	go func() {
		o.done <- conn.Handshake(ctx)
		select {
		case d.opened <- struct{}{}:
		default:
		}
	}()
	return o, nil
}

// limitSilence has the kernel fail a connection with ETIMEDOUT once its data or
// probes have gone unanswered for that long. Zero lifts the limit.
func limitSilence(fd int, limit time.Duration) {
	const longest = 24 * time.Hour
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(limit, longest).Milliseconds()))
}

func (d *dialler) greet(conn *greet.Conn) (*socket, error) {
	d.epoch++
	hello := framing.Greeting{Kind: framing.KindCM, Features: framing.FeatureProbes, Session: d.s.name, PeerSession: d.peerName, Epoch: d.epoch}
	if _, err := conn.Write(appendFrame(hello.Append(nil), 0, d.request)); err != nil {
		return nil, err
	}
	m := d.s.m
	st := m.newSocket(conn)
	m.Lock()
	st.queuedMessages, st.probeEvery, st.greeting = 1, eagerProbes, true
	st.watchLoss()
	m.Unlock()

	answer, err := conn.ReadGreeting()
	m.Lock()
	st.greeting, st.probes = false, answer.Features&framing.FeatureProbes != 0
	m.Unlock()
	switch {
	case err != nil:
		return nil, err
	case answer.Verdict == framing.NotYet:
		return nil, cm.ErrBusy
	case answer.Verdict != framing.Accepted || answer.Kind != framing.KindCM || answer.Session == 0:
		return nil, cm.ErrPeerGone
	}
	d.peerName = answer.Session
	return st, nil
}
