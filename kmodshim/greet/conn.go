// Package greet runs the start of every connection: the TCP connect or accept,
// the preambles, TLS if there is a key, and the greetings. It blocks, on
// goroutines and the Go poller; the data path takes over with [Conn.Detach].
package greet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

var (
	// ErrKey means that one end has no key, or another key. Dialling again will not help.
	ErrKey = errors.New("wrong or missing key")
	// ErrNotAdmitted means that the other end refuses our address. A key stands in
	// for an address, and dialling again helps no more, so it matches [ErrKey] too.
	ErrNotAdmitted error = notAdmitted{}
	// ErrForeign means that the other end answered in some other protocol.
	ErrForeign = errors.New("the other end does not speak tcpverbs")
)

type notAdmitted struct{}

func (notAdmitted) Is(target error) bool { return target == ErrKey }
func (notAdmitted) Error() string {
	return "the peer does not admit this host's address; its log says why, and TCPVERBS_ALLOW there can list it"
}

// Conn is a connection. Read and Write carry plain text, even with a key.
type Conn struct {
	socket *fds.Socket
	peer   netip.AddrPort
	key    *secure.Key
	stream *secure.Stream // nil with no key, and before the handshake
}

var _ net.Conn = (*Conn)(nil)

// Peer returns the other end's address, never IPv4-mapped.
func (c *Conn) Peer() netip.AddrPort { return c.peer }

// Local returns this end's address, never IPv4-mapped.
func (c *Conn) Local() (addr netip.AddrPort) {
	_ = c.Control(func(fd int) { addr = tcpbind.LocalAddr(fd) })
	return addr
}

// Control calls f with the socket, unless it is closed. It may be called at any
// time from any goroutine. f must not keep the descriptor.
func (c *Conn) Control(f func(fd int)) error {
	return c.socket.Control(func(fd int) error {
		f(fd)
		return nil
	})
}

// WriteGreeting sends a greeting.
func (c *Conn) WriteGreeting(g framing.Greeting) error {
	_, err := c.Write(g.Append(nil))
	return err
}

// ReadGreeting waits for a greeting, and consumes nothing after it.
func (c *Conn) ReadGreeting() (framing.Greeting, error) {
	g, err := framing.ReadGreeting(c)
	if err == nil && g.Verdict == framing.NotAdmitted {
		err = ErrNotAdmitted
	}
	return g, err
}

// Detachable reports whether the process has the free descriptor that Detach needs for a moment.
func (c *Conn) Detachable() bool {
	return c.socket.Control(func(fd int) error {
		spare, err := fds.Duplicate(fd)
		if err == nil {
			_ = fds.Close(spare)
		}
		return err
	}) == nil
}

// Detach ends c and hands over its socket, which the caller closes through
// package fds. The stream is nil with no key, and may hold bytes already read.
// On an error the connection is closed.
func (c *Conn) Detach() (fd int, s *secure.Stream, err error) {
	if fd, err = c.socket.Detach(); err != nil {
		return -1, nil, err
	}
	if c.stream != nil {
		c.stream.Detach()
	}
	return fd, c.stream, nil
}

// Read implements [net.Conn].
func (c *Conn) Read(p []byte) (int, error) { return c.text().Read(p) }

// Write implements [net.Conn].
func (c *Conn) Write(p []byte) (int, error) { return c.text().Write(p) }

func (c *Conn) text() io.ReadWriter {
	switch {
	case c.key == nil:
		return c.socket
	case c.stream == nil:
		panic("greet: I/O before the handshake would be in clear")
	}
	return c.stream
}

// Close implements [net.Conn]. After Detach it does nothing.
func (c *Conn) Close() error { return c.socket.Close() }

// Abort closes with a reset.
func (c *Conn) Abort() {
	_ = c.Control(tcpbind.ResetOnClose)
	_ = c.Close()
}

// LocalAddr implements [net.Conn].
func (c *Conn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.Local()) }

// RemoteAddr implements [net.Conn].
func (c *Conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.peer) }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.socket.SetDeadline(t) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.socket.SetReadDeadline(t) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.socket.SetWriteDeadline(t) }

// open exchanges preambles and, with a key, shakes hands. The preambles are not
// authenticated, so they only explain a failure: our own key decides on TLS.
func (c *Conn) open(handshake func(*secure.Key, io.ReadWriter) (*secure.Stream, error)) error {
	if _, err := c.socket.Write(framing.Preamble{TLS: c.key != nil}.Append(nil)); err != nil {
		return err
	}
	theirs, err := framing.ReadPreamble(c.socket)
	switch {
	case errors.Is(err, framing.ErrMalformed):
		return fmt.Errorf("%w: %w", ErrForeign, err)
	case err != nil:
		return err
	case c.key == nil && theirs.TLS:
		return fmt.Errorf("%w: the peer demands a key, and TCPVERBS_KEY_FILE is not set here", ErrKey)
	case c.key == nil:
		return nil
	case !theirs.TLS:
		return fmt.Errorf("%w: TCPVERBS_KEY_FILE is set here, and the peer has no key", ErrKey)
	}
	c.stream, err = handshake(c.key, c.socket)
	if errors.Is(err, secure.ErrWrongKey) {
		return fmt.Errorf("%w: the peer's key differs from the one in TCPVERBS_KEY_FILE here", ErrKey)
	}
	return err
}
