package cm

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// Carrier takes a manager's messages to its peers, in a wire format of its own. Finding the listener,
// trying again and judging silence are its work. It answers through a [Listener] and a [Conn].
//
// Its methods, and a Channel's, run under the lock of [Shared], and must neither block nor call back.
type Carrier interface {
	// Scope names its set of rdma_cm ports on the host. Any processes that it connects have the same.
	Scope() uint16
	// ExpectsPSN reports whether the PSN in a message is the first that its sender expects, and not the first that it sends.
	ExpectsPSN() bool
	// Listen brings l the requests that it wants, until stop is called.
	Listen(l *Listener) (stop func(), err error)
	// Connect sends a request.
	Connect(c *Conn, request framing.CMMessage) Channel
}

// Channel is a carrier's end of one connection, or of one datagram lookup.
type Channel interface {
	// Send sees the next message to the peer. A program may exit straight after the call that caused it, so
	// the first try should be made by [Shared.AfterUnlock]. A Disconnect that follows the peer's agrees to it.
	Send(msg framing.CMMessage)
	// Reached reports whether the peer may know of the connection, and so must be told of its end.
	Reached() bool
	// Close says that nothing more will be sent or heard. What has been sent should still leave.
	Close()
}

// ScopeRoCE is the scope of that wire. It is no TCP port, which the other's scopes are.
const ScopeRoCE = 0

// Why a peer will not be heard from, for [Conn.Lose].
var (
	ErrNoListener = errors.New("nobody listens there, on this wire (TCPVERBS_WIRE)")
	ErrPeerGone   = errors.New("the peer has gone")
	ErrSilent     = fault.New(syscall.ETIMEDOUT, "the peer did not answer in time")
)

// Shared is what a manager and its carrier have in common: the devices, and one lock.
type Shared struct {
	Devices []*host.Host
	Host    *host.Host // the main one, for the settings and the log

	mu sync.Mutex
	io []func() // for whoever holds mu to run once it has unlocked
}

// NewShared takes one device or more.
func NewShared(devices []*host.Host) *Shared {
	return &Shared{Devices: devices, Host: host.Main(devices)}
}

// Lock guards every ID, Conn and Channel.
func (s *Shared) Lock() { s.mu.Lock() }

// AfterUnlock puts off f, which may block, until the caller drops the lock.
func (s *Shared) AfterUnlock(f func()) { s.io = append(s.io, f) }

// Unlock drops the lock, and runs what was put off.
func (s *Shared) Unlock() {
	io := s.io
	s.io = nil
	s.mu.Unlock()
	for _, f := range io {
		f()
	}
}

// Timeout is how long a peer's library, as against its program, may take.
func (s *Shared) Timeout() time.Duration { return max(s.Host.Settings.Timeout, time.Second) }

// LoopbackOnly reports whether no other host can reach a device.
func (s *Shared) LoopbackOnly() bool {
	return !slices.ContainsFunc(s.Devices, func(h *host.Host) bool { return !h.Addr.IsLoopback() })
}

// DeviceOf returns the device that has an address of this host, or else the main one.
func (s *Shared) DeviceOf(addr netip.Addr) *host.Host {
	for _, h := range s.Devices {
		if h.Owns(plain(addr)) && !h.Card.IsDown() {
			return h
		}
	}
	return s.Host
}
