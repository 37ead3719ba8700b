package stream

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// attemptLimit is how long one stream may hear nothing while it is being made.
func attemptLimit(timeout time.Duration) time.Duration { return (timeout + 1) / 2 }

// budget decides, from how a dialler's offers fail, when to give up.
type budget struct {
	timeout   time.Duration
	fruitless time.Duration // spent in doubt since the listener last showed life
	silent    time.Duration // the part of that since its host last answered
	timedOut  bool          // the last offer did
}

// outage returns how long the host had been silent, if an offer that ended so shows that it no longer is.
func (b *budget) outage(err error) time.Duration {
	if b.timedOut && (err == nil || alive(err) || refusal(err)) {
		return b.silent
	}
	return 0
}

// spend records an offer that failed after that long, and reports whether to give up.
// The limit is the timeout, or more while the path is congested.
func (b *budget) spend(err error, took, limit time.Duration) bool {
	b.timedOut = errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT)
	switch {
	case alive(err):
		b.fruitless, b.silent = 0, 0
		return false
	case refusal(err):
		b.silent = 0
		return false
	}
	took = min(took, attemptLimit(b.timeout)) // any more was our own slowness
	b.fruitless += took
	if !shortage(err) {
		b.silent += took
	}
	if shortage(err) || b.timedOut {
		// A port is silent on a host that answers when its TCP backlog is full.
		return b.silent >= limit || b.fruitless/crowdedFactor >= b.timeout
	}
	return b.fruitless >= limit
}

// alive reports whether err shows a process that may yet take the request.
func alive(err error) bool { return errors.Is(err, cm.ErrBusy) || errors.Is(err, errSlow) }

// refusal reports whether err shows that the one we want is not at that port.
func refusal(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, cm.ErrPeerGone) ||
		errors.Is(err, framing.ErrMalformed) || errors.Is(err, greet.ErrKey)
}

// shortage reports whether err is this host's lack of descriptors, ports or memory.
func shortage(err error) bool {
	_, short := tcpbind.Shortage(err)
	return short
}
