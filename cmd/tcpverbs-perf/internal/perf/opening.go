package perf

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/secure"
)

// openingTime is how long the other end has for its first message, and for TLS.
const openingTime = 10 * time.Second

// Both ends print these, so they say which is which.
var (
	errServerHasNoKey = errors.New("wrong or missing key: the client has a key, and the server has none")
	errClientHasNoKey = errors.New("wrong or missing key: the server has a key, and the client has none, or is too old to use it for this connection")
)

// Admit reports whether the device would let in the caller at conn. If not, it
// tells the caller so and closes conn.
func (s Side) Admit(conn *net.TCPConn) bool {
	from := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
	if s.host().Admit(from) {
		return true
	}
	_ = control{conn, conn}.send(message{Error: fmt.Sprintf("%v is not let in; give both ends a key, or add it to the server's --allow", from)})
	_ = conn.Close()
	return false
}

// accept opens the server's end of a control connection.
func (s Side) accept(conn *net.TCPConn) (control, error) {
	c, key := control{conn, conn}, s.host().Key
	if key == nil {
		return c, nil
	}
	_ = c.SetDeadline(time.Now().Add(openingTime))
	m, err := c.receive()
	if err == nil && !m.TLS {
		err = errClientHasNoKey
	}
	if err != nil {
		_ = c.send(message{Error: err.Error()})
		return c, err
	}
	if err := c.send(message{}); err != nil {
		return c, err
	}
	return c.protect(key.Server)
}

// NewClient opens the client's end of a control connection. With a key it waits
// until the server has finished with earlier clients.
func (s Side) NewClient(conn *net.TCPConn) (*Client, error) {
	c, key := control{conn, conn}, s.host().Key
	if key == nil {
		return &Client{Side: s, control: c}, nil
	}
	if _, err := c.ask(message{TLS: true}); err != nil {
		return nil, fmt.Errorf("the server must have the key, and be new enough to use it for this connection: %w", err)
	}
	_ = c.SetDeadline(time.Now().Add(openingTime))
	c, err := c.protect(key.Client)
	if err != nil {
		return nil, err
	}
	return &Client{Side: s, control: c}, nil
}

// protect puts the messages under TLS, and lifts the deadline.
func (c control) protect(handshake func(io.ReadWriter) (*secure.Stream, error)) (control, error) {
	stream, err := handshake(c.TCPConn)
	if errors.Is(err, secure.ErrWrongKey) {
		return c, fmt.Errorf("wrong or missing key: %w", err)
	} else if err != nil {
		return c, fmt.Errorf("TLS handshake: %w", err)
	}
	return control{c.TCPConn, stream}, c.SetDeadline(time.Time{})
}
