package probe

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/framing"
)

// CrowdedRping is stock rping among that many busy processes on each core. Mean is its round.
func CrowdedRping(busy int) Probe {
	// Where docs/rdma-cm.md puts an rdma_cm port, with the default TCPVERBS_PORTS.
	const slots = 1024
	listener := func(port int) int { return framing.DefaultBasePort + slots + (port+int(framing.CMSpaceTCP))%slots }
	return crowded("rping", busy, listener, func(l *lab.Lab, s lab.Side) []string {
		if s.Peer == nil {
			return overVerbs(l, nil, "rping", "-s", "-p", s.Port)
		}
		return overVerbs(l, nil, "rping", "-c", "-v", "-p", s.Port, "-a", s.Peer[0])
	})
}

// CrowdedTCP is blocking TCP making the trips of rping's round, among as many busy processes.
// It has rping's two threads too.
func CrowdedTCP(busy int) Probe {
	// A round has four sends, a read and its response, and a write and its acknowledgement.
	const roundTrips = "4"
	return crowded("TCP relay", busy, func(port int) int { return port }, func(l *lab.Lab, s lab.Side) []string {
		return slices.Concat([]string{l.Built("tcp"), "relay", "64", roundTrips, s.Port}, s.Peer)
	})
}

// crowded makes a probe of a pair that runs for ever, and whose client prints a line for each round.
func crowded(name string, busy int, listener func(int) int, command func(*lab.Lab, lab.Side) []string) Probe {
	work := " among " + strconv.Itoa(busy) + " busy processes"
	return Probe{Name: name + work, Work: work, Run: func(ctx context.Context, l *lab.Lab, _ int) (Figures, error) {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		m, err := l.ServeAt(ctx, lab.Loopback, listener, func(s lab.Side) []string { return command(l, s) })
		if err != nil {
			return nil, err
		}
		disperse, err := l.Crowd(ctx, busy)
		if err != nil {
			return nil, err
		}
		defer disperse()
		meter := lineMeter{span: time.Second, now: time.Now, full: stop}
		m.Tee = &meter
		out, err := m.Sample(ctx)
		if meter.each == 0 {
			return nil, errors.Join(err, noFigures(out[max(0, len(out)-200):]))
		}
		return Figures{Mean: float64(meter.each) / float64(time.Microsecond)}, nil
	}}
}

// A lineMeter times the lines that are written to it for a span after the first write. They may
// come in blocks.
type lineMeter struct {
	span time.Duration
	now  func() time.Time
	// full is called once each is set.
	full func()
	each time.Duration

	start time.Time
	lines int
}

func (m *lineMeter) Write(p []byte) (int, error) {
	now := m.now()
	if m.start.IsZero() {
		m.start = now
		return len(p), nil
	}
	m.lines += bytes.Count(p, []byte("\n"))
	if elapsed := now.Sub(m.start); m.each == 0 && m.lines > 0 && elapsed >= m.span {
		m.each = elapsed / time.Duration(m.lines)
		m.full()
	}
	return len(p), nil
}
