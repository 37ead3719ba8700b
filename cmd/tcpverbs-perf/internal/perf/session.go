package perf

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// runner is one end of a measurement.
type runner interface {
	place() *place
	connect(*place) error
	// run does n iterations on each QP. The client's gives each latency to sample.
	run(ctx context.Context, n int, sample func(time.Duration)) error
	link() verbs.Link
	close()
}

// Side is what an end measures with.
type Side struct{ Device *provider.Device }

func (s Side) host() *host.Host { return bridge.Device(s.Device).Host() }

func (s Side) open(spec *Spec, c control, client bool) (runner, error) {
	if err := spec.Check(); err != nil {
		return nil, err
	}
	if spec.Baseline {
		err := c.raw(func(fd int) error { return tcpbind.Tune(fd, tcpbind.Options{CC: s.host().Settings.CC}) })
		return &bareEnd{spec: spec, control: c, client: client, buf: make([]byte, 2*max(spec.Size, requestSize))}, err
	}
	return newEnd(s.Device, spec, client)
}

// Serve answers one client until it hangs up.
func (s Side) Serve(ctx context.Context, conn *net.TCPConn) error {
	defer conn.Close()
	c, err := s.accept(conn)
	if err != nil {
		return err
	}
	ctx, cancel := c.watch(ctx)
	defer cancel()
	var r runner
	defer func() {
		if r != nil {
			r.close()
		}
	}()
	for {
		_ = c.SetReadDeadline(time.Time{})
		if r == nil { // a silent stranger must not keep the server from others
			_ = c.SetReadDeadline(time.Now().Add(openingTime))
		}
		m, err := c.receive()
		if errors.Is(err, errPeerGone) && r != nil {
			return nil
		}
		if err == nil {
			r, err = s.answer(ctx, c, r, &m)
		}
		if err != nil {
			_ = c.send(message{Error: err.Error()})
			return err
		}
	}
}

func (s Side) answer(ctx context.Context, c control, r runner, m *message) (runner, error) {
	switch {
	case m.TLS:
		return r, errServerHasNoKey
	case m.Spec != nil && m.Place != nil:
		if r != nil {
			r.close()
		}
		next, err := s.open(m.Spec, c, false)
		if err != nil {
			return nil, err
		}
		return next, errors.Join(next.connect(m.Place), c.send(message{Place: next.place()}))
	case r == nil || m.Batch < 1:
		return r, errors.New("the client's request makes no sense")
	}
	if err := c.send(message{}); err != nil {
		return r, err
	}
	before := cpuTime()
	if err := r.run(ctx, m.Batch, nil); err != nil {
		return r, err
	}
	if _, err := c.receive(); err != nil { // one-sided traffic goes on until the client says
		return r, err
	}
	return r, c.send(message{CPU: cpuTime() - before})
}

// Length is how long to measure: Duration if that is set, else Iterations on each QP.
type Length struct {
	Iterations int
	Duration   time.Duration
}

// Client is the end that asks for measurements.
type Client struct {
	Side
	control control
	// Progress, if not nil, hears between batches what share is done.
	Progress func(float64)
}

// Measure makes one measurement.
func (cl *Client) Measure(ctx context.Context, spec Spec, length Length) (Result, error) {
	c := cl.control
	ctx, cancel := c.watch(ctx)
	defer cancel()
	r, err := cl.open(&spec, c, true)
	if err != nil {
		return Result{}, err
	}
	defer r.close()
	answer, err := c.ask(message{Spec: &spec, Place: r.place()})
	if err == nil && answer.Place == nil {
		err = errors.New("the server did not say where it is")
	}
	if err == nil {
		err = r.connect(answer.Place)
	}
	var total tally
	if err == nil {
		err = cl.batches(ctx, c, r, &spec, length, &total)
	}
	if err != nil {
		return Result{}, fmt.Errorf("%s at %d bytes: %w", spec.Test, spec.Size, err)
	}
	return total.result(&spec, r.link()), nil
}

// batches measures in stretches of about a quarter of a second, after two short
// ones that connect and gauge the pace.
func (cl *Client) batches(ctx context.Context, c control, r runner, spec *Spec, length Length, total *tally) error {
	const stretch = 250 * time.Millisecond
	var gauge tally
	for _, n := range []int{1, max(1, min(256, (16<<20)/(spec.Size*spec.QPs)))} {
		gauge = tally{}
		if err := gauge.batch(ctx, c, r, n); err != nil {
			return err
		}
	}
	for pace := &gauge; ; pace = total {
		done := float64(total.iterations) / float64(length.Iterations)
		each := max(pace.elapsed/time.Duration(pace.iterations), 1)
		n := min(int(stretch/each), length.Iterations-total.iterations)
		if length.Duration > 0 {
			done, n = float64(total.elapsed)/float64(length.Duration), int(min(stretch, length.Duration-total.elapsed)/each)
		}
		if done >= 1 {
			return nil
		}
		if cl.Progress != nil {
			cl.Progress(done)
		}
		if err := total.batch(ctx, c, r, max(n, 1)); err != nil {
			return err
		}
	}
}

func (t *tally) batch(ctx context.Context, c control, r runner, n int) error {
	if _, err := c.ask(message{Batch: n}); err != nil {
		return err
	}
	cpu, start := cpuTime(), time.Now()
	err := r.run(ctx, n, t.sample)
	t.elapsed += time.Since(start)
	t.cpu += cpuTime() - cpu
	t.iterations += n
	if err != nil {
		// The server may have said why.
		_ = c.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		if _, theirs := c.receive(); theirs != nil && !errors.Is(theirs, errPeerGone) {
			return theirs
		}
		return err
	}
	done, err := c.ask(message{})
	t.cpu += done.CPU
	return err
}
