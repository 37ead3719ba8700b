package cm

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// Pauses between rounds of offers double from the first to the last. A listener
// that is busy is left alone for longer, since many others are asking too.
const (
	firstPause    = 20 * time.Millisecond
	lastPause     = 500 * time.Millisecond
	lastBusyPause = 2 * time.Second
)

// dialler finds the listener for an active session, and dials again whenever
// its stream breaks. It is a goroutine's own.
type dialler struct {
	s        *session
	request  framing.CMMessage
	options  tcpbind.Options
	patience time.Duration
	epoch    uint32
	peerName uint64

	slow   map[target]*opening // streams whose handshakes outlasted headStart
	opened chan struct{}       // tells of the end of a handshake
}

func startActive(id *ID, request framing.CMMessage) *session {
	ctx, cancel := context.WithCancel(context.Background())
	s := newSession(id, newActive(request), cancel)
	s.injectIntoRequest()
	if s.sync(); !s.needsStream() {
		return s
	}
	d := &dialler{
		s: s, request: request, options: id.m.streamOptions(id.tos), patience: id.m.patience(),
		slow: map[target]*opening{}, opened: make(chan struct{}, 1),
	}
	go d.run(ctx, id.m.targets(request))
	return s
}

// streamOptions tunes a CM stream, which has no use for pacing or more paths.
func (m *Manager) streamOptions(tos uint8) tcpbind.Options {
	return tcpbind.Options{CC: m.host.Options().CC, TrafficClass: tos}
}

func (m *Manager) targets(request framing.CMMessage) []target {
	source, to := plain(request.Source.Addr()), request.Destination.Addr().Unmap()
	from := m.deviceOf(source).From(source)
	var targets []target
	for _, port := range candidates(m.host.CMPorts(), request.Space, request.Destination.Port()) {
		targets = append(targets, target{from, netip.AddrPortFrom(to, port)})
		if device := m.host.Addr; device.IsLoopback() && len(m.devices) == 1 && to != device {
			// On such a device, a wildcard listener's acceptor is on that address alone.
			targets = append(targets, target{m.host, netip.AddrPortFrom(device, port)})
		}
	}
	return targets
}

func (d *dialler) run(ctx context.Context, targets []target) {
	s, m := d.s, d.s.id.m
	conn, found, err := d.find(ctx, targets, listenGrace)
	for err == nil {
		m.mu.Lock()
		if !s.needsStream() {
			m.unlock()
			_ = conn.Close()
			return
		}
		s.peerName = d.peerName
		st := &stream{conn: conn, queuedMessages: 1, probeEvery: eagerProbes}
		s.attach(st)
		s.nudge(st, firstNudge)
		m.unlock()

		since := time.Now()
		lost, why := s.read(st, 0)
		if !lost {
			return
		}
		m.host.Log.Debugf("rdma_cm: the stream to %v broke (%v); dialling again", found.to, why)
		d.pause(ctx, firstPause-time.Since(since))
		if conn, _, err = d.find(ctx, []target{found}, 0); errors.Is(err, errNoListener) || errors.Is(err, greet.ErrKey) {
			err = errPeerGone
		}
	}
	s.giveUp(0, err)
}

// find offers the request at each target in turn, round after round, until one
// takes it, all have refused it for grace, or the vigil is over.
func (d *dialler) find(ctx context.Context, targets []target, grace time.Duration) (*greet.Conn, target, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer clear(d.slow)
	start, v := time.Now(), vigil{patience: d.patience}
	last := start
	for wait := firstPause; ; wait = min(2*wait, lastBusyPause) {
		var (
			wrongKey    error
			busy, doubt bool // why a refusal from all the rest would not settle it
		)
		late := time.Since(start) >= grace
		for _, t := range targets {
			conn, err := d.offer(ctx, t)
			switch {
			case err == nil:
				return conn, t, nil
			case ctx.Err() != nil:
				return nil, target{}, ctx.Err()
			case v.over(err, time.Since(last)):
				return nil, target{}, unreachable(t, err)
			case errors.Is(err, greet.ErrKey):
				wrongKey = fmt.Errorf("%w: %w", err, syscall.EACCES)
			case !refusal(err):
				last, busy, doubt = time.Now(), errors.Is(err, errBusy), doubt || !alive(err)
			}
			if busy || shortage(err) || errors.Is(err, syscall.EHOSTUNREACH) {
				break
			}
		}
		switch {
		case busy:
			d.pause(ctx, wait/2+rand.N(wait/2))
		case doubt:
			d.pause(ctx, min(wait, lastPause))
		case len(d.slow) > 0:
			d.pause(ctx, time.Since(start)) // in case the listener turns up at another port
		case wrongKey != nil:
			return nil, target{}, wrongKey
		case late:
			return nil, target{}, errNoListener
		default:
			d.pause(ctx, min(wait, grace-time.Since(start)))
		}
	}
}

// unreachable explains giving up. Only a shortage here gives the event its errno.
func unreachable(t target, err error) error {
	if cure, short := tcpbind.Shortage(err); short {
		return fmt.Errorf("cannot make a connection: %w; %s", err, cure)
	}
	return fmt.Errorf("%w (TCP port %v: %v)", errSilent, t.to, err) //nolint:errorlint // see above
}

// pause waits for that long, or until a slow stream's handshake has ended.
func (d *dialler) pause(ctx context.Context, limit time.Duration) {
	over := time.After(limit)
	for {
		select {
		case <-over:
			return
		case <-ctx.Done():
			return
		case <-d.opened:
		}
		for _, o := range d.slow {
			if len(o.done) > 0 {
				return
			}
		}
	}
}
