package framing

import "io"

// Piece is a part of one frame. A frame comes as one or more pieces.
type Piece struct {
	Start   bool   // the frame's header has just been completed
	End     bool   // nothing more of the frame follows
	Payload []byte // part of the input, not a copy
}

// Decoder splits a stream into frames, wherever the stream was cut. It does
// not allocate. The zero value stands at the start of a frame.
type Decoder struct {
	header    Header
	remaining int // payload bytes of the current frame still to come
	partial   [MaxHeaderSize]byte
	held      int // bytes in partial
	err       error
}

// Next consumes the first n bytes of p, and returns the piece that they make.
// The piece is zero while a header is incomplete. Call it again with the rest
// of p. An error wraps ErrMalformed, and every later call repeats it.
func (d *Decoder) Next(p []byte) (piece Piece, n int, err error) {
	if d.err != nil {
		return Piece{}, 0, d.err
	}
	if d.remaining == 0 {
		if n, piece.Start, d.err = d.readHeader(p); d.err != nil || !piece.Start {
			return Piece{}, n, d.err
		}
		d.remaining = int(d.header.Length)
	}
	size := min(d.remaining, len(p)-n)
	d.remaining -= size
	piece.Payload, piece.End = p[n:n+size], d.remaining == 0
	return piece, n + size, nil
}

func (d *Decoder) readHeader(p []byte) (n int, done bool, err error) {
	if d.held == 0 && len(p) >= HeaderSize {
		size, err := headerSize(p)
		if err != nil {
			return 0, false, err
		}
		if len(p) >= size {
			return size, true, d.header.decode(p[:size])
		}
	}
	if d.held < HeaderSize {
		n = copy(d.partial[d.held:HeaderSize], p)
		if d.held += n; d.held < HeaderSize {
			return n, false, nil
		}
	}
	size, err := headerSize(d.partial[:])
	if err != nil {
		return n, false, err
	}
	more := copy(d.partial[d.held:size], p[n:])
	if d.held += more; d.held < size {
		return n + more, false, nil
	}
	d.held = 0
	return n + more, true, d.header.decode(d.partial[:size])
}

// Header returns the header of the latest piece. Next overwrites it.
func (d *Decoder) Header() *Header { return &d.header }

// Remaining returns how much of the current frame's payload is still to come.
func (d *Decoder) Remaining() int { return d.remaining }

// Skip accounts for n bytes of payload, at most Remaining, that the caller
// took from the stream itself.
func (d *Decoder) Skip(n int) { d.remaining -= min(n, d.remaining) }

// ReadFrame reads exactly one frame, for a peer that can block. It returns
// io.EOF only if the stream ends between frames.
func ReadFrame(r io.Reader) (Header, []byte, error) {
	var b [MaxHeaderSize]byte
	if _, err := io.ReadFull(r, b[:HeaderSize]); err != nil {
		return Header{}, nil, err
	}
	size, err := headerSize(b[:])
	if err != nil {
		return Header{}, nil, err
	}
	if err := readRest(r, b[HeaderSize:size]); err != nil {
		return Header{}, nil, err
	}
	var h Header
	if err := h.decode(b[:size]); err != nil {
		return Header{}, nil, err
	}
	payload := make([]byte, h.Length)
	if err := readRest(r, payload); err != nil {
		return Header{}, nil, err
	}
	return h, payload, nil
}

// readRest fills p with bytes that must be there.
func readRest(r io.Reader, p []byte) error {
	_, err := io.ReadFull(r, p)
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}
