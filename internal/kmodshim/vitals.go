package kmodshim

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/greet"
	"github.com/tcpverbs/tcpverbs/internal/pace"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
)

const (
	// redialAfter is how long a connection may be silent before a new one is
	// tried. TCP's own waits double, and would outlast a partition that has healed.
	redialAfter = 2 * time.Second
	// probeEvery is how often a quiet connection is tested while something waits on it.
	probeEvery = time.Second
)

// vitals is what the kernel knows of whether a connection's other end is alive.
type vitals struct {
	tcpbind.Info
	known bool
}

func readVitals(fd int) vitals {
	info, err := tcpbind.ReadInfo(fd)
	return vitals{info, err == nil}
}

// aliveAt returns when the peer's kernel last had nothing to answer, or answered.
func (v *vitals) aliveAt(at pace.Instant) pace.Instant {
	switch {
	case !v.known:
		return 0
	case v.Unacked == 0 && v.Probes == 0:
		return at
	}
	return at - v.SinceHeard
}

// settled reports whether the peer's kernel has all that was written.
func (v *vitals) settled() bool { return v.Unacked == 0 && v.Unsent == 0 }

// stuck reports whether TCP has retried in vain for a while.
func (v *vitals) stuck() bool {
	return v.SinceHeard > redialAfter && (v.Unacked > 0 && v.Backoff > 1 || v.Probes > 1)
}

// prober has the kernel test a quiet connection. Before Linux 6.10 it will not test an MPTCP one.
type prober struct{ asked, refused bool }

// start reports whether the kernel is testing.
func (p *prober) start(fd int) bool {
	if !p.asked {
		p.asked, p.refused = true, tcpbind.SetKeepalive(fd, probeEvery) != nil
	}
	return !p.refused
}

func (p *prober) stop(fd int) {
	if p.asked {
		p.asked = false
		_ = tcpbind.SetKeepalive(fd, 0)
	}
}

// keepVigil watches a connection that awaits its answer, for as long as that takes:
// a stopped peer whose kernel answers is alive. It aborts one that has fallen silent,
// or that the kernel cannot probe, which stop then reports as blind.
func (d *dial) keepVigil(conn *greet.Conn) (stop func() (blind bool)) {
	stopped, outcome := make(chan struct{}), make(chan bool)
	var probe prober
	began, every := now(), d.dev.patrolInterval()
	look := func(fd int) (abort, blind bool) {
		v, at := readVitals(fd), now()
		d.gate.excuse(max(d.gate.lastExcused(), v.aliveAt(at)))
		blind = !probe.start(fd) && at-began > redialAfter
		return blind || v.stuck(), blind
	}
	timer := time.AfterFunc(every, func() {
		var abort, blind bool
		for waiting := true; waiting; {
			if _ = conn.Control(func(fd int) { abort, blind = look(fd) }); abort {
				conn.Abort()
			}
			select {
			case <-time.After(every):
			case <-stopped:
				waiting = false
			}
		}
		_ = conn.Control(probe.stop)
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
