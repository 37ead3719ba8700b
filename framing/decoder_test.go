package framing_test

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
)

type frame struct {
	header  framing.Header
	payload string
	ended   bool
}

// decodeAll feeds the chunks to one decoder, and returns the frames that it began.
func decodeAll(chunks ...[]byte) ([]frame, error) {
	var (
		decoder framing.Decoder
		frames  []frame
	)
	for _, p := range chunks {
		for len(p) > 0 {
			piece, n, err := decoder.Next(p)
			if err != nil {
				return frames, err
			}
			if n == 0 {
				return frames, errors.New("the decoder made no progress")
			}
			p = p[n:]
			if piece.Start {
				frames = append(frames, frame{header: *decoder.Header()})
			}
			if len(piece.Payload) > 0 || piece.End {
				last := &frames[len(frames)-1]
				last.payload, last.ended = last.payload+string(piece.Payload), piece.End
			}
		}
	}
	return frames, nil
}

// readAll is decodeAll by way of ReadFrame. It returns whole frames only.
func readAll(r io.Reader) ([]frame, error) {
	var frames []frame
	for {
		header, payload, err := framing.ReadFrame(r)
		if err != nil {
			return frames, err
		}
		frames = append(frames, frame{header, string(payload), true})
	}
}

// everyFrame returns a stream with a frame of each opcode, and the offsets between its frames.
func everyFrame() (stream []byte, frames []frame, boundaries []int) {
	for _, l := range layouts {
		payload := "xyz"[:l.header.Length]
		boundaries = append(boundaries, len(stream))
		stream = append(append(stream, unhex(l.bytes)...), payload...)
		frames = append(frames, frame{l.header, payload, true})
	}
	return stream, frames, boundaries
}

func TestDecoderCutAtEveryByte(t *testing.T) {
	stream, want, _ := everyFrame()
	for first := range stream {
		// A second cut nearby splits one header into three.
		for _, gap := range []int{0, 1, 2, 15, 16, 17} {
			second := min(first+gap, len(stream))
			got, err := decodeAll(stream[:first], stream[first:second], stream[second:])
			require.NoError(t, err)
			require.True(t, slices.Equal(want, got), "cut at %d and %d", first, second)
		}
	}
	got, err := decodeAll(slices.Collect(slices.Chunk(stream, 1))...)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestReadFrameTellsTruncationFromTheEnd(t *testing.T) {
	stream, want, boundaries := everyFrame()
	for cut := range stream {
		got, err := readAll(iotest.OneByteReader(bytes.NewReader(stream[:cut])))
		require.True(t, slices.Equal(want[:len(got)], got))
		if slices.Contains(boundaries, cut) {
			require.Equal(t, io.EOF, err, "cut at %d", cut)
		} else {
			require.Equal(t, io.ErrUnexpectedEOF, err, "cut at %d", cut)
		}
	}
}

func TestDecoderSkipsPayloadPlacedDirectly(t *testing.T) {
	var decoder framing.Decoder
	head := (&framing.Header{Opcode: framing.OpSendOnly, Length: framing.MaxPayload}).Append(nil)
	piece, _, err := decoder.Next(append(head, "ab"...))
	require.NoError(t, err)
	assert.Equal(t, framing.Piece{Start: true, Payload: []byte("ab")}, piece)

	decoder.Skip(framing.MaxPayload - 3)
	assert.Equal(t, 1, decoder.Remaining())
	piece, n, err := decoder.Next(append([]byte("z"), head...))
	require.NoError(t, err)
	assert.Equal(t, framing.Piece{End: true, Payload: []byte("z")}, piece)
	assert.Equal(t, 1, n)
}

func TestDecoderStaysFailed(t *testing.T) {
	var decoder framing.Decoder
	_, _, first := decoder.Next(unhex(malformedHeaders["unknown flag"]))
	require.ErrorIs(t, first, framing.ErrMalformed)
	piece, n, err := decoder.Next(unhex(layouts[0].bytes))
	assert.Equal(t, first, err)
	assert.Zero(t, piece)
	assert.Zero(t, n)
}

func TestFramesCostNoAllocation(t *testing.T) {
	stream, frames, _ := everyFrame()
	var decoder framing.Decoder
	buf := make([]byte, 0, framing.MaxHeaderSize)
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		for p := stream; len(p) > 0; {
			_, n, err := decoder.Next(p[:min(len(p), 23)])
			if err != nil {
				t.Fatal(err)
			}
			p = p[n:]
		}
		for i := range frames {
			buf = frames[i].header.Append(buf[:0])
		}
	}))
}

// FuzzDecoder holds the two readers to one result however the stream is cut, and whatever they
// accept to the bounds that the engine relies on.
func FuzzDecoder(f *testing.F) {
	stream, _, _ := everyFrame()
	f.Add(stream, uint8(7))
	for _, l := range layouts {
		f.Add(append(unhex(l.bytes), "xyz"...), uint8(0))
	}
	for _, text := range malformedHeaders {
		f.Add(unhex(text), uint8(3))
	}
	f.Fuzz(func(t *testing.T, stream []byte, chunk uint8) {
		whole, wholeErr := decodeAll(stream)
		cut, cutErr := decodeAll(slices.Collect(slices.Chunk(stream, int(chunk)+1))...)
		require.Equal(t, whole, cut)
		require.Equal(t, wholeErr, cutErr)

		read, readErr := readAll(bytes.NewReader(stream))
		require.Equal(t, errors.Is(readErr, framing.ErrMalformed), wholeErr != nil)
		require.True(t, slices.Equal(read, slices.DeleteFunc(cut, func(f frame) bool { return !f.ended })))

		for _, f := range read {
			h := f.header
			require.LessOrEqual(t, h.Length, uint32(framing.MaxPayload))
			require.LessOrEqual(t, uint64(h.Offset)+uint64(h.Length), uint64(framing.MaxMessage))
			require.LessOrEqual(t, h.Total, uint32(framing.MaxMessage))
			again, err := decodeAll(h.Append(nil), []byte(f.payload))
			require.NoError(t, err)
			require.Equal(t, []frame{f}, again)
		}
	})
}
