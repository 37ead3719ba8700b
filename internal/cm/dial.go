package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/host"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

// Pauses between attempts double from the first to the last.
const (
	firstPause = 20 * time.Millisecond
	lastPause  = 500 * time.Millisecond
)

var errBusy = errors.New("the listener has too many requests waiting")

// dialler finds the listener for an active session, and dials again whenever
// its stream breaks. It is a goroutine's own.
type dialler struct {
	s        *session
	request  framing.CMMessage
	options  tcpbind.Options
	patience time.Duration
	epoch    uint32
	peerName uint64
}

// target is a TCP port where the listener may be, and whence to dial it.
type target struct {
	from *host.Host
	to   netip.AddrPort
}

func startActive(id *ID, request framing.CMMessage) *session {
	ctx, cancel := context.WithCancel(context.Background())
	s := newSession(id, newActive(request), cancel)
	s.sync()
	d := &dialler{s: s, request: request, options: id.m.streamOptions(id.tos), patience: id.m.patience()}
	go d.run(ctx, id.m.targets(request))
	return s
}

// streamOptions tunes a CM stream, which has no use for pacing or more paths.
func (m *Manager) streamOptions(tos uint8) tcpbind.Options {
	return tcpbind.Options{CC: m.host.Options().CC, TrafficClass: tos}
}

func (m *Manager) targets(request framing.CMMessage) []target {
	from, to := *m.host, request.Destination.Addr().Unmap()
	from.Addr = plain(request.Source.Addr())
	var targets []target
	for _, port := range candidates(m.host.CMPorts(), request.Space, request.Destination.Port()) {
		targets = append(targets, target{&from, netip.AddrPortFrom(to, port)})
		if device := m.host.Addr; device.IsLoopback() && to != device {
			// On such a device, a wildcard listener's door is on that address alone.
			targets = append(targets, target{m.host, netip.AddrPortFrom(device, port)})
		}
	}
	return targets
}

func (d *dialler) run(ctx context.Context, targets []target) {
	s, mu := d.s, &d.s.id.m.mu
	conn, found, err := d.find(ctx, targets)
	for err == nil {
		mu.Lock()
		if !s.needsStream() {
			mu.Unlock()
			_ = conn.Close()
			return
		}
		s.peerName = d.peerName
		s.attach(conn, 1)
		mu.Unlock()

		since := time.Now()
		lost, why := s.read(conn, 0)
		if !lost {
			return
		}
		s.id.m.host.Log.Debugf("rdma_cm: the stream to %v broke (%v); dialling again", found.to, why)
		pause(ctx, firstPause-time.Since(since))
		conn, err = d.redial(ctx, found)
	}
	s.giveUp(0, err)
}

// find offers the request at each target in turn, round after round, until one
// takes it, all have refused it for listenGrace, or patience runs out.
func (d *dialler) find(ctx context.Context, targets []target) (*greet.Conn, target, error) {
	start := time.Now()
	for wait := firstPause; ; wait = min(2*wait, lastPause) {
		var doubt, wrongKey error // why a refusal from all the rest would not settle it
		late := time.Since(start) >= listenGrace
		for _, t := range targets {
			conn, err := d.offer(ctx, t)
			switch {
			case err == nil:
				return conn, t, nil
			case errors.Is(err, greet.ErrKey):
				wrongKey = fmt.Errorf("%w: %w", err, syscall.EACCES)
			case !refusal(err) && doubt == nil:
				doubt = fmt.Errorf("TCP port %v: %v", t.to, err) //nolint:errorlint // its errno must not become the status
			}
			if errors.Is(err, errBusy) || errors.Is(err, syscall.EHOSTUNREACH) || ctx.Err() != nil || doubt != nil && time.Since(start) >= d.patience {
				break
			}
		}
		switch {
		case ctx.Err() != nil:
			return nil, target{}, ctx.Err()
		case doubt == nil && wrongKey != nil:
			return nil, target{}, wrongKey
		case doubt == nil && late:
			return nil, target{}, errNoListener
		case doubt != nil && time.Since(start) >= d.patience:
			return nil, target{}, fmt.Errorf("%w (%w)", errSilent, doubt)
		}
		if left := listenGrace - time.Since(start); doubt == nil {
			wait = min(wait, left)
		}
		pause(ctx, wait)
	}
}

// redial mends the stream, unless the peer has gone or patience runs out.
func (d *dialler) redial(ctx context.Context, t target) (*greet.Conn, error) {
	start := time.Now()
	for wait := firstPause; ; wait = min(2*wait, lastPause) {
		conn, err := d.offer(ctx, t)
		switch {
		case err == nil:
			return conn, nil
		case refusal(err) || errors.Is(err, greet.ErrKey):
			return nil, errPeerGone
		case ctx.Err() != nil || time.Since(start) >= d.patience:
			return nil, errSilent
		}
		pause(ctx, wait)
	}
}

// refusal reports whether err shows that the one we want is not at that port.
func refusal(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, errPeerGone) || errors.Is(err, framing.ErrMalformed)
}

// offer makes one stream and sends the request on it. One attempt gets half of
// the patience, so that a stopped process at an earlier port hides nobody.
func (d *dialler) offer(ctx context.Context, t target) (*greet.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, d.patience/2)
	defer cancel()
	conn, err := greet.Dial(ctx, t.from, t.to, d.options)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, conn.Abort)
	err = d.greet(conn)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		conn.Abort()
		return nil, err
	}
	return conn, nil
}

func (d *dialler) greet(conn *greet.Conn) error {
	d.epoch++
	err := conn.WriteGreeting(framing.Greeting{Kind: framing.KindCM, Session: d.s.name, PeerSession: d.peerName, Epoch: d.epoch})
	if err != nil {
		return err
	}
	if _, err := conn.Write(appendFrame(nil, 0, d.request)); err != nil {
		return err
	}
	answer, err := conn.ReadGreeting()
	switch {
	case err != nil:
		return err
	case answer.Verdict == framing.NotYet:
		return errBusy
	case answer.Verdict != framing.Accepted || answer.Kind != framing.KindCM || answer.Session == 0:
		return errPeerGone
	}
	d.peerName = answer.Session
	return nil
}

func pause(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
