package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
)

const (
	// answerLimit is how long the peer's program may take to answer. Linux
	// allows about as long.
	answerLimit = 20 * time.Minute
	// timewaitDelay separates Disconnected from TimewaitExit, about as on
	// hardware. Programs that destroy their ID at once never see the second.
	timewaitDelay = 500 * time.Millisecond
)

// Conn drives a machine: it gives it a channel and a clock, and delivers its events.
// Its exported methods are for the carrier, and but for Settle need the lock of [Shared].
type Conn struct {
	machine
	id      *ID
	channel Channel // nil once closed
	peer    netip.Addr
	ends    Ends // of the passive end

	timer *time.Timer
	timed phase // the phase that timer limits
}

// Receive takes the peer's messages after its request, each once and in order. A carrier that can lose
// the Ready supplies one before a Disconnect. After an error the carrier must call Lose.
func (c *Conn) Receive(msg framing.CMMessage) error {
	if err := c.receive(msg); err != nil {
		return fmt.Errorf("%w: %w", framing.ErrMalformed, err)
	}
	c.sync()
	return nil
}

// Lose says that the peer will not be heard from again. Any cause but ErrNoListener and ErrPeerGone gives
// the event its errno. After a Reject or a lookup's Reply it raises nothing, and only saves waiting.
func (c *Conn) Lose(cause error) {
	if c.phase == requested && errors.Is(cause, ErrNoListener) {
		c.id.suggestOtherWire()
	}
	c.lose(cause)
	c.sync()
}

// Settle comes before the Receive of a Disconnect, and before the Lose of a peer that may
// have ended. It waits for the QP's last acknowledgements, so the caller must not hold the lock.
func (c *Conn) Settle() { c.id.settle(true) }

// sync carries out whatever the machine has decided since the last call.
func (c *Conn) sync() {
	for _, msg := range c.said {
		c.channel.Send(msg)
	}
	for _, e := range c.events {
		c.deliver(e)
	}
	c.said, c.events = nil, nil
	if c.phase == timewait && c.id.stage == destroyed {
		c.abandon()
	}
	if c.timed != c.phase {
		c.timed = c.phase
		c.limitPhase()
		if c.phase == established && c.id.m.Host.Faults.Armed() {
			c.injectIntoConnection()
		}
	}
	if !c.open() && c.channel != nil {
		c.channel.Close()
		c.channel = nil
	}
}

func (c *Conn) deliver(e Event) {
	switch {
	case e.Type == ConnectRequest:
		e.Listener = c.id.origin.id
	case e.Type == ConnectResponse:
		c.id.passToken(c.ours.QPN, c.theirs.QPN)
	case e.Type == Established && c.lookup():
		e.Path = c.id.path()
	case e.Cause != nil:
		e.Cause = fmt.Errorf("connection with %v: %w", c.id.remote, e.Cause)
	}
	c.id.raise(e)
}

func (c *Conn) dialled() bool { return c.ours.Type == framing.CMRequest }

func (c *Conn) limitPhase() {
	if c.timer != nil {
		c.timer.Stop()
	}
	m, limited := c.id.m, c.phase
	expire := func() {
		m.Lock()
		defer m.Unlock()
		if c.phase == limited {
			c.expire()
			c.sync()
		}
	}
	switch c.phase {
	case requested, accepted:
		c.timer = time.AfterFunc(answerLimit, expire)
	case disconnecting, lastSent:
		c.timer = congestion.AfterFunc(c.peer, m.Timeout(), func(time.Duration) { expire() })
	case timewait:
		c.timer = time.AfterFunc(timewaitDelay, expire)
	}
}

// leave goes on without the ID, for as long as it takes to tell the peer.
func (c *Conn) leave() {
	if c.open() && !c.channel.Reached() {
		c.lose(ErrPeerGone)
	}
	c.abandon()
	c.sync()
}
