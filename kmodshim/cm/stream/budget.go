package cm

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// attemptLimit is how long one stream may hear nothing while it is being made.
func attemptLimit(patience time.Duration) time.Duration { return (patience + 1) / 2 }

// vigil decides, from how a dialler's offers fail, when to give up.
type vigil struct {
	patience  time.Duration
	fruitless time.Duration // spent in doubt since the listener last showed life
	silent    time.Duration // the part of that since its host last answered
}

// over records an offer that failed after that long, and reports whether to give up.
func (v *vigil) over(err error, took time.Duration) bool {
	switch {
	case alive(err):
		v.fruitless, v.silent = 0, 0
		return false
	case refusal(err):
		v.silent = 0
		return false
	}
	took = min(took, attemptLimit(v.patience)) // any more was our own slowness
	v.fruitless += took
	if !shortage(err) {
		v.silent += took
	}
	if shortage(err) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) {
		// A port is silent on a host that answers when its TCP backlog is full.
		return v.silent >= v.patience || v.fruitless/crowdedPatience >= v.patience
	}
	return v.fruitless >= v.patience
}

// alive reports whether err shows a process that may yet take the request.
func alive(err error) bool { return errors.Is(err, errBusy) || errors.Is(err, errSlow) }

// refusal reports whether err shows that the one we want is not at that port.
func refusal(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, errPeerGone) ||
		errors.Is(err, framing.ErrMalformed) || errors.Is(err, greet.ErrKey)
}

// shortage reports whether err is this host's lack of descriptors, ports or memory.
func shortage(err error) bool {
	_, short := tcpbind.Shortage(err)
	return short
}
