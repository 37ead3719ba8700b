package provider

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// ConnAttr describes one end of a connection. The zero value will do.
type ConnAttr struct {
	QP QPInitAttr // its Type must be RC or zero
	// PrivateData goes to the peer: up to 56 bytes from Dial, or 196 from Accept.
	PrivateData []byte
	// Prepare, if not nil, is called with the QP in INIT. Receives that it posts
	// are there for the peer's first message, as some C programs require.
	Prepare func(*QP) error
	// Blocking sizes the receives of the blocking calls. If it is not zero, they are
	// posted while connecting, and otherwise by the first such call.
	Blocking BlockingAttr
}

// Conn is an RC queue pair that the connection manager has connected. When either
// end closes or dies, the other's QP enters ERR and its work is flushed.
//
// Use either the calls of [Blocking], such as Send, Recv, Read and Write, or those of [QP] to post and poll.
type Conn struct {
	*QP
	*Blocking
	life     object
	id       *cm.ID
	peerData []byte

	events chan cm.Event
	done   chan struct{}
	end    sync.Once
	ending atomic.Pointer[error] // set before the QP is flushed
}

// RejectError is the error of a connection that the other end refused. It matches
// syscall.ECONNREFUSED.
type RejectError struct {
	Reason      int // as rdma_cm gives it: 8 if nobody listens, 28 if the program refused
	PrivateData []byte
}

func (e *RejectError) Error() string {
	if e.Reason == cm.ReasonNoListener {
		return cm.ErrNoListener.Error()
	}
	return fmt.Sprintf("the peer rejected the connection, with reason %d", e.Reason)
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

func newConn() *Conn {
	const mostEvents = 8 // more than one ID can have
	return &Conn{events: make(chan cm.Event, mostEvents), done: make(chan struct{})}
}

// hear passes over a lost address, which may come back before the connection's time limit.
func (c *Conn) hear(e cm.Event) {
	if e.Type != cm.AddrChange {
		c.events <- e
	}
}

// Dial connects to a listener, in Go or C, at "host:port". The port is one of
// rdma_cm's, and no TCP port. The context bounds the connecting alone.
func (pd *PD) Dial(ctx context.Context, address string, attr ConnAttr) (*Conn, error) {
	c := newConn()
	c.id = pd.dev.manager.NewID(framing.CMSpaceTCP, c.hear)
	if err := c.finish(pd, c.dial(ctx, pd, address, attr)); err != nil {
		return nil, fmt.Errorf("dial %s: %w", address, err)
	}
	return c, nil
}

func (c *Conn) dial(ctx context.Context, pd *PD, address string, attr ConnAttr) error {
	to, err := pd.dev.lookup(ctx, address)
	if err != nil {
		return err
	}
	return firstError(
		func() error { return c.id.ResolveAddr(netip.AddrPort{}, to, pd.dev.shim.Host().Settings.Timeout) },
		c.expect(ctx, cm.AddrResolved),
		c.id.ResolveRoute,
		c.expect(ctx, cm.RouteResolved),
		func() error { return c.createQP(pd, attr) },
		func() error { return c.id.Connect(c.params(attr)) },
		c.expect(ctx, cm.ConnectResponse),
		c.ready,
		c.id.Establish,
	)
}

func firstError(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// lookup turns "host:port" into an address, preferring the device's family. No host is the wildcard.
func (d *Device) lookup(ctx context.Context, address string) (netip.AddrPort, error) {
	name, service, err := net.SplitHostPort(address)
	if err != nil {
		return netip.AddrPort{}, fault.Invalid("%v", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return netip.AddrPort{}, fault.Invalid("%v", err)
	}
	addrs := []netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()}
	if name != "" {
		if addrs, err = net.DefaultResolver.LookupNetIP(ctx, "ip", name); err != nil {
			return netip.AddrPort{}, err
		}
	}
	best := addrs[0]
	for _, addr := range addrs {
		if addr.Unmap().Is4() == d.Addr().Is4() {
			best = addr
			break
		}
	}
	return netip.AddrPortFrom(best.Unmap(), uint16(port)), nil
}

// expect returns the step that waits for an event.
func (c *Conn) expect(ctx context.Context, want cm.EventType) func() error {
	return func() error {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case e := <-c.events:
			switch {
			case e.Type == cm.ConnectResponse:
				c.peerData = e.Peer.PrivateData
			case e.Type == cm.Rejected:
				return &RejectError{Reason: int(e.Status), PrivateData: e.Peer.PrivateData}
			case e.Cause != nil:
				return e.Cause
			}
			if e.Type != want {
				return errors.New("the peer went away")
			}
			return nil
		}
	}
}

func (c *Conn) createQP(pd *PD, attr ConnAttr) (err error) {
	if t := attr.QP.Type; t != 0 && t != verbs.RC {
		return fault.Invalid("the connection manager connects RC queue pairs, not %v", t)
	}
	if c.QP, err = pd.CreateQP(attr.QP); err != nil {
		return err
	}
	c.Blocking = newBlocking(c.QP, attr.Blocking, c.Cause)
	err = c.moveTo(verbs.StateInit)
	if err == nil && attr.Blocking != (BlockingAttr{}) {
		err = c.start()
	}
	if err == nil && attr.Prepare != nil {
		err = attr.Prepare(c.QP)
	}
	return err
}

func (c *Conn) params(attr ConnAttr) cm.Params {
	return cm.Params{
		QPN: c.Num(), ResponderResources: uint8(c.dev.limit(like.MaxServed)), InitiatorDepth: uint8(c.dev.limit(like.MaxIssued)), RetryCount: 7, RNRRetryCount: 7,
		SRQ: attr.QP.SRQ != nil, PrivateData: attr.PrivateData,
	}
}

func (c *Conn) moveTo(states ...verbs.QPState) error {
	for _, state := range states {
		attr, mask, err := c.id.QPAttr(state)
		if err == nil {
			attr.MinRNRTimer = minRNRTimer // with rdma_cm's own, a peer on RoCE waits 655 ms whenever the receives run out
			err = c.Modify(attr, mask)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// ready passes through INIT again, for the rights that the peer's answer allows.
func (c *Conn) ready() error { return c.moveTo(verbs.StateInit, verbs.StateRTR, verbs.StateRTS) }

// finish gives the connection to the device, or after an error undoes it.
func (c *Conn) finish(pd *PD, err error) error {
	if err == nil {
		err = pd.dev.create(&c.life, kindConn, nil, func() (func() error, error) { return always(c.hangUp), nil })
	}
	if err != nil {
		c.id.Close()
		if c.QP != nil {
			_ = c.QP.Close()
		}
		return err
	}
	go func() {
		select {
		case e := <-c.events: // only the end is left to happen
			c.flush(causeOf(e))
		case <-c.done:
		}
	}()
	return nil
}

func causeOf(end cm.Event) error {
	switch {
	case end.Cause != nil:
		return peerLost(end.Cause)
	case end.Type == cm.Disconnected:
		return io.EOF
	}
	return fmt.Errorf("the connection ended with the event %v", end.Type)
}

func (c *Conn) flush(cause error) {
	c.end.Do(func() {
		c.ending.Store(&cause)
		_ = c.shim.Modify(verbs.QPAttr{State: verbs.StateErr}, verbs.AttrState) // unless it is closed
		close(c.done)
	})
}

func (c *Conn) hangUp() {
	c.id.Close()
	c.flush(ErrClosed)
}

// PeerData returns the private data that the other end sent.
func (c *Conn) PeerData() []byte { return c.peerData }

// LocalAddr returns this end's address and rdma_cm port.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.Route().Local }

// RemoteAddr returns the other end's.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.Route().Remote }

// Done is closed once the connection has ended and the QP is in ERR.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Cause is nil until the connection ends. Then it is io.EOF if the peer closed it, [ErrClosed] if
// this end did, and otherwise a fault, such as [ErrPeerLost].
func (c *Conn) Cause() error {
	if cause := c.ending.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Close disconnects, and closes the QP. Wait first for the requests that matter. Blocking
// calls that still wait fail with [ErrClosed].
func (c *Conn) Close() error {
	if err := c.life.close(); err != nil {
		return err
	}
	return c.QP.Close()
}
