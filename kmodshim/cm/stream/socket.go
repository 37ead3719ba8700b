package stream

import (
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/loss"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// socket is a connection that carries a session's messages. They are queued
// under the manager's lock, which fixes their order, and written outside it, so
// that a socket with no room holds up no other ID.
type socket struct {
	m      *carrier
	conn   *greet.Conn
	probes bool // framing.FeatureProbes is agreed; set before it is read from

	// The manager's lock guards these.
	queuedMessages int
	ahead          int // bytes of the next message's header that have been queued already
	probeEvery     time.Duration
	greeting       bool // it is a dialler's, whose greeting has not been answered
	loss           *loss.Watch
	look           *time.Timer // for that

	writing sync.Mutex // held throughout a flush; taken before mu
	reset   bool       // a write took the news of a reset; guarded by writing

	mu  sync.Mutex
	out []byte
}

func (st *socket) queue(p []byte) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.out = append(st.out, p...)
}

// queueMessage queues the next message, which has been checked.
func (st *socket) queueMessage(msg framing.CMMessage) {
	st.queue(appendFrame(nil, st.queuedMessages, msg)[st.ahead:])
	st.queuedMessages, st.ahead = st.queuedMessages+1, 0
	st.watchLoss()
}

// queueByte queues one more byte of the next message, whose header starts the
// same whatever it will say. If the peer's socket has gone, that draws a reset.
// It reports whether there was such a byte left.
func (st *socket) queueByte() bool {
	next := frameHeader(st.queuedMessages, 0).Append(nil)[st.ahead]
	if next != frameHeader(st.queuedMessages, math.MaxUint32).Append(nil)[st.ahead] { // the length starts here
		return false
	}
	st.queue([]byte{next})
	st.ahead++
	return true
}

// flush returns once all that was queued is with the kernel, or the stream is broken.
func (st *socket) flush() {
	st.writing.Lock()
	defer st.writing.Unlock()
	st.mu.Lock()
	out := st.out
	st.out = nil
	st.mu.Unlock()
	if len(out) == 0 {
		return
	}
	_ = st.conn.SetWriteDeadline(time.Now().Add(writeLimit))
	// The reader finds out, and takes it from there. What came before the peer's
	// end is still its to read.
	switch _, err := st.conn.Write(out); {
	case errors.Is(err, syscall.ECONNRESET):
		st.reset = true
	case err != nil && !errors.Is(err, syscall.EPIPE):
		st.conn.Abort()
	}
}

// read returns message number n. The error is io.EOF if the peer closed the
// stream, even within a frame.
func (st *socket) read(n int) (framing.CMMessage, error) {
	msg, err := readFrame(st.conn, n)
	for st.probes && errors.Is(err, errEmpty) {
		st.acknowledge()
		msg, err = readFrame(st.conn, n)
	}
	if st.probes && err == nil && msg.Type == framing.CMReady {
		st.acknowledge()
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, syscall.EPIPE) {
		return msg, err
	}
	st.writing.Lock()
	defer st.writing.Unlock()
	if st.reset {
		return msg, syscall.ECONNRESET
	}
	return msg, io.EOF
}

// probe has the kernel probe the stream whenever it has been quiet for that long.
func (st *socket) probe(every time.Duration) {
	if st.probeEvery != every {
		st.probeEvery = every
		_ = st.conn.Control(func(fd int) { _ = tcpbind.SetKeepalive(fd, every) }) // without probes it mends later
	}
}

// close ends the stream after its last message.
func (st *socket) close() {
	st.flush()
	st.discardProbes()
	_ = st.conn.Close() // the peer needs nothing more from us
}

// closeSecond is close, but gives the peer until limit to close first.
func (st *socket) closeSecond(limit time.Duration) {
	st.flush()
	_ = st.conn.SetReadDeadline(time.Now().Add(limit))
	go func() {
		_, _ = io.Copy(io.Discard, st.conn) // only probes and the end are left to come
		_ = st.conn.Close()
	}()
}

func frameHeader(n, length int) *framing.Header {
	return &framing.Header{Opcode: framing.OpCM, MSN: framing.MSN(n), Length: uint32(length)}
}

// appendFrame appends message number n, which has been checked.
func appendFrame(b []byte, n int, msg framing.CMMessage) []byte {
	payload, _ := msg.AppendBinary(nil)
	return append(frameHeader(n, len(payload)).Append(b), payload...)
}

// errEmpty is a probe, where those are agreed.
var errEmpty = fmt.Errorf("%w: an empty CM message", framing.ErrMalformed)

// readFrame reads message number n. It judges the header before it makes room
// for the payload.
func readFrame(r io.Reader, n int) (msg framing.CMMessage, err error) {
	var (
		head    [framing.HeaderSize]byte
		decoder framing.Decoder
	)
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return msg, err
	}
	piece, _, err := decoder.Next(head[:])
	if err != nil {
		return msg, err
	}
	h := decoder.Header()
	if !piece.Start || h.Opcode != framing.OpCM || h.Length > maxPayload || h.MSN != framing.MSN(n) {
		return msg, fmt.Errorf("%w: header %x where CM message %d should be", framing.ErrMalformed, head, n)
	}
	if h.Length == 0 {
		return msg, errEmpty
	}
	payload := make([]byte, h.Length)
	if _, err := io.ReadFull(r, payload); err != nil {
		return msg, err
	}
	err = msg.UnmarshalBinary(payload)
	return msg, err
}
