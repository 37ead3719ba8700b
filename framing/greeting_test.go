package framing_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
)

var greeting = framing.Greeting{
	Kind: framing.KindUC, Verdict: framing.Gone, Features: 0x01020304, SrcQPN: 0x111213, DstQPN: 0x212223,
	Epoch: 0x31323334, Session: 0x4142434445464748, PeerSession: 0x5152535455565758,
	Requests:  framing.Position{MSN: 0x6162, Offset: 0x63646566},
	Responses: framing.Position{MSN: 0x7172, Offset: 0x73747576},
}

const greetingBytes = `0038 01 02 03 000000 01020304 00111213 00212223 31323334
	4142434445464748 5152535455565758 6162 7172 63646566 73747576 00000000`

func TestPreamble(t *testing.T) {
	assert.Equal(t, "TCPV\x01\x00\x00\x00", string(framing.Preamble{}.Append(nil)))
	assert.Equal(t, "TCPV\x01\x01\x00\x00", string(framing.Preamble{TLS: true}.Append(nil)))
	for _, c := range []struct {
		bytes string
		tls   bool
		err   error
	}{
		{"TCPV\x01\x00\x00\x00", false, nil},
		{"TCPV\x01\x01\x00\x00", true, nil},
		{"TCPV\x09\xfe\xff\xff", false, nil}, // a later version, which will come down to ours
		{"TCPV\x00\x00\x00\x00", false, framing.ErrVersion},
		{"GET / HTTP/1.1\r\n", false, framing.ErrMalformed},
		{"TCPV", false, io.ErrUnexpectedEOF},
		{"", false, io.EOF},
	} {
		got, err := framing.ReadPreamble(iotest.OneByteReader(strings.NewReader(c.bytes)))
		assert.ErrorIs(t, err, c.err, "%q", c.bytes)
		assert.Equal(t, c.tls, got.TLS, "%q", c.bytes)
	}
}

func TestStrangersBytesAreQuoted(t *testing.T) {
	_, err := framing.ReadPreamble(strings.NewReader("\x1b[2J\r\n\x00\x00"))
	assert.ErrorContains(t, err, `"\x1b[2J\r\n\x00\x00"`)
}

func TestGreetingLayout(t *testing.T) {
	assert.Equal(t, unhex(greetingBytes), greeting.Append(nil))
	got, err := framing.ReadGreeting(iotest.OneByteReader(bytes.NewReader(unhex(greetingBytes))))
	require.NoError(t, err)
	assert.Equal(t, greeting, got)
}

// A release that offers the earlier shared memory puts its ticket before the token.
func TestExtrasAreInTheOrderOfTheirBits(t *testing.T) {
	ticket := framing.Ticket{Name: [16]byte{1}, Claim: [16]byte{2}, Proof: [16]byte{3}}
	for feature, want := range map[uint32][]byte{framing.FeatureSharedMemory: {1, 2, 3, 4}, framing.FeatureRings: {4, 1, 2, 3}} {
		offer := framing.Greeting{Features: feature | framing.FeatureToken, Ticket: ticket, Token: framing.Token{4}}
		b := offer.Append(nil)
		assert.Equal(t, want, bytes.ReplaceAll(b[framing.GreetingSize:], []byte{0}, nil))
		got, err := framing.ReadGreeting(bytes.NewReader(b))
		require.NoError(t, err)
		assert.Equal(t, offer, got)
	}
}

func TestLongerGreetingIsReadToItsEndAndNoFurther(t *testing.T) {
	for _, size := range []int{framing.GreetingSize, framing.GreetingSize + 1, framing.MaxGreetingSize} {
		b := append(greeting.Append(nil), bytes.Repeat([]byte{0xFF}, size-framing.GreetingSize)...)
		binary.BigEndian.PutUint16(b, uint16(size))
		stream := bytes.NewBuffer(append(b, "frames"...))
		got, err := framing.ReadGreeting(stream)
		require.NoError(t, err)
		assert.Equal(t, greeting, got)
		assert.Equal(t, "frames", stream.String())
	}
}

func TestBadGreetings(t *testing.T) {
	for name, c := range map[string]struct {
		at    int
		patch string
		want  error
	}{
		"empty":             {0, "0000", framing.ErrMalformed},
		"too short":         {0, "0037", framing.ErrMalformed},
		"too long":          {0, "0401", framing.ErrMalformed},
		"version 0":         {2, "00", framing.ErrVersion},
		"wide source":       {12, "01", framing.ErrMalformed},
		"wide destination":  {16, "01", framing.ErrMalformed},
		"longer than given": {0, "0039", io.ErrUnexpectedEOF},
	} {
		b := greeting.Append(nil)
		copy(b[c.at:], unhex(c.patch))
		_, err := framing.ReadGreeting(bytes.NewReader(b))
		assert.ErrorIs(t, err, c.want, name)
	}
	for cut := 1; cut < framing.GreetingSize; cut++ {
		_, err := framing.ReadGreeting(bytes.NewReader(greeting.Append(nil)[:cut]))
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF, "cut at %d", cut)
	}
}

func TestSlot(t *testing.T) {
	assert.Equal(t, 0, framing.Slot(0x3FFF))
	assert.Equal(t, 1, framing.Slot(0x4000))
	assert.Equal(t, 1023, framing.Slot(0xFFFFFE))
}

func FuzzGreeting(f *testing.F) {
	f.Add(greeting.Append(framing.Preamble{}.Append(nil)))
	f.Add(framing.Greeting{Kind: framing.KindProbe}.Append(framing.Preamble{TLS: true}.Append(nil)))
	f.Fuzz(func(t *testing.T, stream []byte) {
		r := bytes.NewReader(stream)
		if _, err := framing.ReadPreamble(r); err != nil {
			return
		}
		g, err := framing.ReadGreeting(r)
		require.LessOrEqual(t, len(stream)-r.Len(), framing.PreambleSize+framing.MaxGreetingSize)
		if err != nil {
			return
		}
		require.Less(t, framing.Slot(g.DstQPN), 1024)
		require.NotEmpty(t, g.Kind.String())
		again, err := framing.ReadGreeting(bytes.NewReader(g.Append(nil)))
		require.NoError(t, err)
		require.Equal(t, g, again)
	})
}
