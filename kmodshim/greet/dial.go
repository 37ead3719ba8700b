package greet

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// Dial is Connect and then Handshake. The context bounds those two alone.
//
// An error names the address. It matches an errno such as ECONNREFUSED, the
// context's error, [ErrKey] or [ErrForeign].
func Dial(ctx context.Context, h *host.Host, to netip.AddrPort, o tcpbind.Options) (*Conn, error) {
	c, err := Connect(ctx, h, to, o)
	if err != nil {
		return nil, err
	}
	if err := c.Handshake(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

// Connect makes the TCP connection, from h.Addr if that is of the same family.
// Call Handshake before reading or writing.
func Connect(ctx context.Context, h *host.Host, to netip.AddrPort, o tcpbind.Options) (*Conn, error) {
	to = netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())
	if h.Addr.IsLoopback() && !h.IsLocal(to.Addr()) {
		return nil, fmt.Errorf("connect to %s: %w from the device's address, %s", to, unix.ENETUNREACH, h.Addr)
	}
	h.Invite(to.Addr()) // its answers may come on a connection of their own
	var from netip.Addr
	if h.Addr.Is4() == to.Addr().Is4() {
		from = scoped(h, h.Addr)
	}
	began := time.Now()
	socket, err := tcpbind.Dial(ctx, from, netip.AddrPortFrom(scoped(h, to.Addr()), to.Port()), o)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", to, err)
	}
	congestion.Answered(to.Addr(), time.Since(began))
	return &Conn{socket: socket, peer: to, key: h.Key}, nil
}

// Handshake exchanges preambles and, with a key, runs TLS. On an error the
// connection is closed.
func (c *Conn) Handshake(ctx context.Context) error {
	return c.during(ctx, func() error { return c.open((*secure.Key).Client) })
}

// during runs a step that ctx can interrupt, and closes c unless it succeeds.
func (c *Conn) during(ctx context.Context, step func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	err := step()
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return fmt.Errorf("greet %s: %w", c.peer, err)
	}
	return nil
}

// Probe checks that a listener at the address can be reached, speaks tcpverbs and
// agrees with h about the key. Its errors are those of Dial.
func Probe(ctx context.Context, h *host.Host, to netip.AddrPort) (seen Echo, err error) {
	c, err := Dial(ctx, h, to, h.Options())
	if err != nil {
		return seen, err
	}
	defer c.Close()
	err = c.during(ctx, func() error {
		if err := c.WriteGreeting(framing.Greeting{Kind: framing.KindProbe, Features: framing.FeatureEcho}); err != nil {
			return err
		}
		answer, err := c.ReadGreeting()
		if err == nil && (answer.Kind != framing.KindProbe || answer.Verdict != framing.Accepted) {
			err = fmt.Errorf("%w: it did not accept a probe", ErrForeign)
		}
		if answer.Features&framing.FeatureEcho != 0 {
			seen = Echo{netip.AddrFrom16(answer.SeenFrom).Unmap(), netip.AddrFrom16(answer.SeenAt).Unmap()}
		}
		return err
	})
	return seen, err
}

// Echo is a probe's addresses as the other end saw them. They are invalid if it is too old to say.
type Echo struct{ From, At netip.Addr }

// scoped ties a link-local IPv6 address to the device's interface, since a GID names none.
func scoped(h *host.Host, addr netip.Addr) netip.Addr {
	if addr.IsLinkLocalUnicast() {
		return addr.WithZone(strconv.Itoa(h.Iface.Index))
	}
	return addr
}
