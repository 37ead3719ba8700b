package secure

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
)

// maxRecord is the most plain text that one TLS record holds.
const maxRecord = 16 << 10

// Stream is one end of a TLS connection.
//
// It starts attached to a socket, where Read and Write block and may run
// together. After Detach the caller moves the cipher text itself, with Seal, Feed
// and Open, which never block and must not run together.
type Stream struct {
	conn *tls.Conn
	pipe pipe
	held bool // conn may hold plain text that Open has not returned
}

// Client shakes hands as the end that dialled. It reads nothing past the handshake.
func (k *Key) Client(socket io.ReadWriter) (*Stream, error) { return k.handshake(socket, tls.Client) }

// Server shakes hands as the end that accepted. It reads nothing past the handshake.
func (k *Key) Server(socket io.ReadWriter) (*Stream, error) { return k.handshake(socket, tls.Server) }

func (k *Key) handshake(socket io.ReadWriter, side func(net.Conn, *tls.Config) *tls.Conn) (*Stream, error) {
	s := &Stream{pipe: pipe{socket: socket, allowance: maxHandshake}}
	s.conn = side(&s.pipe, k.config)
	if err := s.conn.Handshake(); err != nil {
		if refusedOurKey(err) {
			return nil, ErrWrongKey
		}
		return nil, err
	}
	s.pipe.trusted = true
	return s, nil
}

// refusedOurKey recognises the alert that a failed verify sends. crypto/tls has
// no exported type for a received alert.
func refusedOurKey(err error) bool {
	const badCertificate = tls.AlertError(42)
	var remote *net.OpError
	return errors.As(err, &remote) && remote.Err.Error() == badCertificate.Error()
}

// Read waits for plain text from the socket.
func (s *Stream) Read(p []byte) (int, error) { return s.conn.Read(p) }

// Write sends plain text on the socket.
func (s *Stream) Write(p []byte) (int, error) { return s.conn.Write(p) }

// Detach lets go of the socket. Call Open before waiting for input: the last
// record that Read took may have more in it.
func (s *Stream) Detach() {
	s.pipe.socket = nil
	s.held = true
}

// staging joins pieces that would otherwise each make a short record.
var staging = sync.Pool{New: func() any { return new([maxRecord]byte) }}

// Seal encrypts the concatenation of plain and appends the records to dst. Every
// record but the last is full.
func (s *Stream) Seal(dst []byte, plain [][]byte) ([]byte, error) {
	s.pipe.out = append(dst, s.pipe.out...) // anything that Open caused goes first
	err := s.seal(plain)
	dst, s.pipe.out = s.pipe.out, nil
	return dst, err
}

func (s *Stream) seal(plain [][]byte) error {
	stage := staging.Get().(*[maxRecord]byte)
	defer staging.Put(stage)

	staged := 0
	for i, piece := range plain {
		for len(piece) > 0 {
			var records []byte
			switch {
			case staged == 0 && i == len(plain)-1:
				records, piece = piece, nil
			case staged == 0 && len(piece) >= maxRecord:
				whole := len(piece) - len(piece)%maxRecord
				records, piece = piece[:whole], piece[whole:]
			default:
				n := copy(stage[staged:], piece)
				if piece, staged = piece[n:], staged+n; staged < maxRecord {
					continue
				}
				records, staged = stage[:], 0
			}
			if _, err := s.conn.Write(records); err != nil {
				return err
			}
		}
	}
	if staged == 0 {
		return nil
	}
	_, err := s.conn.Write(stage[:staged])
	return err
}

// Feed supplies bytes from the socket, which may stop anywhere in a record. The
// caller leaves cipher alone, and feeds no more, until Open has returned 0.
func (s *Stream) Feed(cipher []byte) { s.pipe.in = cipher }

// Open fills as much of p as it can with authenticated plain text. It returns
// 0, nil when it needs more input. An error comes with no bytes and is final.
//
// crypto/tls allocates 24 bytes for each record that it reads; Open adds nothing.
func (s *Stream) Open(p []byte) (int, error) {
	total := 0
	for total < len(p) && (s.held || len(s.pipe.in) > 0) {
		n, err := s.conn.Read(p[total:])
		total += n
		// The pipe gives one record at a time, so a short read leaves nothing behind.
		s.held = total == len(p)
		if err != nil && !errors.Is(err, errEmpty) {
			s.held = true // conn repeats the error
			if total == 0 {
				return 0, err
			}
			break
		}
	}
	if len(s.pipe.out) > maxUnsent {
		return 0, errUnsent
	}
	return total, nil
}
