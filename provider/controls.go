package provider

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// SetCongestionControl names the TCP congestion control of the QP's connections,
// open or not. The error for an unknown name lists those available.
func (q *QP) SetCongestionControl(name string) error {
	if err := tcpbind.CheckCC(name); err != nil {
		return fault.Invalid("%v", err)
	}
	return q.shim.Tune(func(o *tcpbind.Options) { o.CC = name })
}

// SetRate paces what the QP sends to at most bitsPerSecond, or lifts the limit if
// that is 0. A UD queue pair is paced to that for each destination. The
// attribute RateLimit, where it is set, comes first.
func (q *QP) SetRate(bitsPerSecond uint64) error {
	return q.shim.Tune(func(o *tcpbind.Options) { o.Rate = bitsPerSecond })
}

// SetTrafficClass sets the IP traffic class, whose upper six bits are the DSCP, in
// place of the one in the QP's address.
func (q *QP) SetTrafficClass(class uint8) error { return q.shim.SetTrafficClass(class) }

// SetMultipath says whether the connections that the QP dials from now on use
// Multipath TCP. The peer's device must have been opened WithMultipath.
func (q *QP) SetMultipath(on bool) error {
	if on && q.dev.shim.Host().Settings.TCPOption {
		return fault.Invalid("Multipath TCP leaves no room for the TCP option")
	}
	if err := tcpbind.CheckMultipath(); on && err != nil {
		return fmt.Errorf("%w: Multipath TCP is not available: %w", ErrUnsupported, err)
	}
	return q.shim.Tune(func(o *tcpbind.Options) { o.Multipath = on })
}
