package stream

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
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
	timeout  time.Duration
	epoch    uint32
	peerName uint64

	slow   map[target]*opening // streams whose handshakes outlasted headStart
	opened chan struct{}       // tells of the end of a handshake
}

func (m *carrier) Connect(c *cm.Conn, request framing.CMMessage) cm.Channel {
	ctx, cancel := context.WithCancel(context.Background())
	s := m.newSession(cancel)
	s.conn, s.dialled = c, true
	s.Send(request)
	d := &dialler{
		s: s, request: request, timeout: m.Timeout(), slow: map[target]*opening{}, opened: make(chan struct{}, 1),
		options: tcpbind.Options{CC: m.Host.Options().CC, TrafficClass: request.TrafficClass}, // it has no use for pacing or more paths
	}
	go d.run(ctx, m.targets(request))
	return s
}

func (m *carrier) targets(request framing.CMMessage) []target {
	source, to := request.Source.Addr().Unmap().WithZone(""), request.Destination.Addr().Unmap()
	from := m.DeviceOf(source).From(source)
	var targets []target
	for _, port := range candidates(m.Host.CMPorts(), request.Space, request.Destination.Port()) {
		targets = append(targets, target{from, netip.AddrPortFrom(to, port)})
		if device := m.Host.Addr; m.LoopbackOnly() && to != device {
			// On such a device, a wildcard listener's acceptor is on that address alone.
			targets = append(targets, target{m.Host, netip.AddrPortFrom(device, port)})
		}
	}
	return targets
}

func (d *dialler) run(ctx context.Context, targets []target) {
	s, m := d.s, d.s.m
	st, found, err := d.find(ctx, targets, listenGrace)
	for err == nil {
		m.Lock()
		if s.closed {
			m.Unlock()
			_ = st.conn.Close()
			return
		}
		s.peerName = d.peerName
		s.attach(st)
		s.probeWithBytes(st, firstByte)
		m.Unlock()

		since := time.Now()
		lost, why := s.read(st, 0)
		if !lost {
			return
		}
		m.Host.Log.Debugf("rdma_cm: the stream to %v broke (%v); dialling again", found.to, why)
		d.pause(ctx, firstPause-time.Since(since))
		st, _, err = d.find(ctx, []target{found}, 0)
		if errors.Is(err, cm.ErrNoListener) || errors.Is(err, greet.ErrKey) {
			err = cm.ErrPeerGone
		}
	}
	s.giveUp(0, err)
}

// find offers the request at each target in turn, round after round, until one
// takes it, all have refused it for grace, or the budget is spent.
func (d *dialler) find(ctx context.Context, targets []target, grace time.Duration) (*socket, target, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer clear(d.slow)
	start, b := time.Now(), budget{timeout: d.timeout}
	last := start
	for wait := firstPause; ; wait = min(2*wait, lastBusyPause) {
		var (
			wrongKey    error
			busy, doubt bool // why a refusal from all the rest would not settle it
		)
		late := time.Since(start) >= grace
		for _, t := range targets {
			st, err := d.offer(ctx, t)
			congestion.Answered(t.host(), b.outage(err))
			switch {
			case err == nil:
				return st, t, nil
			case ctx.Err() != nil:
				return nil, target{}, ctx.Err()
			case b.spend(err, time.Since(last), congestion.Stretch(t.host(), d.timeout)):
				return nil, target{}, unreachable(t, err)
			case errors.Is(err, greet.ErrKey):
				wrongKey = fmt.Errorf("%w: %w", err, syscall.EACCES)
			case !refusal(err):
				last, busy, doubt = time.Now(), errors.Is(err, cm.ErrBusy), doubt || !alive(err)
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
			return nil, target{}, cm.ErrNoListener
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
	return fmt.Errorf("%w (TCP port %v: %v)", cm.ErrSilent, t.to, err) //nolint:errorlint // see above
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
