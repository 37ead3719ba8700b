package secure

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"
)

const (
	recordHeader = 5
	// maxHandshake bounds what a stranger can make crypto/tls buffer, which is
	// otherwise over 256 KiB. Our own handshake takes 2 KiB each way.
	maxHandshake = 8 << 10
	// maxUnsent bounds the answers to key updates that wait for the next Seal.
	maxUnsent = 4 << 10
)

var (
	errLongHandshake       = errors.New("the TLS handshake is too long")
	errUnsent              = errors.New("the peer asks for TLS key updates without pause")
	errEmpty         error = emptyError{}
)

// emptyError is temporary, which makes crypto/tls keep its state and a partial record.
type emptyError struct{}

func (emptyError) Error() string   { return "no input yet" }
func (emptyError) Timeout() bool   { return true }
func (emptyError) Temporary() bool { return true }

// pipe is the net.Conn under a tls.Conn: first a socket, then memory. A read never
// passes the end of a record, so no cipher text hides in the tls.Conn, and that
// never has to move a partial record to the front of its buffer.
type pipe struct {
	socket  io.ReadWriter // nil once detached
	in, out []byte

	header    [recordHeader]byte
	headerLen int // bytes of the next header that have been read
	body      int // bytes left in the current record

	trusted   bool
	allowance int // bytes that an untrusted peer may still send
}

func (p *pipe) Read(b []byte) (int, error) {
	if p.body > 0 {
		return p.readBody(b)
	}
	n, err := p.take(b[:min(len(b), recordHeader-p.headerLen)])
	if p.headerLen += copy(p.header[p.headerLen:], b[:n]); p.headerLen < recordHeader {
		return n, err
	}
	p.headerLen, p.body = 0, int(binary.BigEndian.Uint16(p.header[3:]))
	if !p.trusted {
		if p.allowance -= recordHeader + p.body; p.allowance < 0 {
			return 0, errLongHandshake
		}
	}
	if len(p.in) > 0 {
		more, _ := p.readBody(b[n:])
		n += more
	}
	return n, err
}

func (p *pipe) readBody(b []byte) (int, error) {
	n, err := p.take(b[:min(len(b), p.body)])
	p.body -= n
	return n, err
}

func (p *pipe) take(b []byte) (int, error) {
	if p.socket != nil {
		return p.socket.Read(b)
	}
	if len(p.in) == 0 {
		return 0, errEmpty
	}
	n := copy(b, p.in)
	if p.in = p.in[n:]; len(p.in) == 0 {
		p.in = nil // an idle stream must not keep the caller's buffer alive
	}
	return n, nil
}

func (p *pipe) Write(b []byte) (int, error) {
	if p.socket != nil {
		return p.socket.Write(b)
	}
	p.out = append(p.out, b...)
	return len(b), nil
}

// The socket's owner closes it and sets its deadlines.

func (*pipe) Close() error                     { return nil }
func (*pipe) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (*pipe) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*pipe) SetDeadline(time.Time) error      { return nil }
func (*pipe) SetReadDeadline(time.Time) error  { return nil }
func (*pipe) SetWriteDeadline(time.Time) error { return nil }
