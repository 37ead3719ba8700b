package framing_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
)

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		panic(err)
	}
	return b
}

const (
	addr    = 0xA0A1A2A3A4A5A6A7
	key     = 0xB0B1B2B3
	imm     = 0xC0C1C2C3
	value   = 0xD0D1D2D3D4D5D6D7
	compare = 0xE0E1E2E3E4E5E6E7
)

// layouts has a frame of every opcode, with its bytes written out from docs/wire.md: opcode,
// flags, MSN, offset, length, acknowledgement, extension length, reserved, and the extension.
var layouts = []struct {
	header framing.Header
	bytes  string
}{
	{framing.Header{Opcode: framing.OpSendFirst, MSN: 0x0102, Ack: 0x0304, Length: 3, Total: 1 << 31}, "00 00 0102 00000000 00000003 0304 04 00 80000000"},
	{framing.Header{Opcode: framing.OpSendMiddle, Offset: 0x01020304, Length: 3}, "01 00 0000 01020304 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpSendLast, Flags: framing.FlagAckWanted, Offset: 1<<31 - 3, Length: 3}, "02 01 0000 7ffffffd 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpSendLastImm, Flags: framing.FlagSolicited, Offset: 9, Length: 3, Imm: imm}, "03 02 0000 00000009 00000003 0000 04 00 c0c1c2c3"},
	{framing.Header{Opcode: framing.OpSendOnly}, "04 00 0000 00000000 00000000 0000 00 00"},
	{framing.Header{Opcode: framing.OpSendOnlyImm, Length: 3, Total: 3, Imm: imm}, "05 00 0000 00000000 00000003 0000 04 00 c0c1c2c3"},
	{framing.Header{Opcode: framing.OpWriteFirst, Flags: framing.FlagTakesReceive, Length: 3, Addr: addr, Key: key, Total: 9}, "06 04 0000 00000000 00000003 0000 10 00 a0a1a2a3a4a5a6a7 b0b1b2b3 00000009"},
	{framing.Header{Opcode: framing.OpWriteMiddle, Offset: 3, Length: 3}, "07 00 0000 00000003 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpWriteLast, Offset: 6, Length: 3}, "08 00 0000 00000006 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpWriteLastImm, Offset: 6, Length: 3, Imm: imm}, "09 00 0000 00000006 00000003 0000 04 00 c0c1c2c3"},
	{framing.Header{Opcode: framing.OpWriteOnly, Length: 3, Addr: addr, Key: key, Total: 3}, "0a 00 0000 00000000 00000003 0000 10 00 a0a1a2a3a4a5a6a7 b0b1b2b3 00000003"},
	{framing.Header{Opcode: framing.OpWriteOnlyImm, Addr: addr, Key: key, Imm: imm}, "0b 00 0000 00000000 00000000 0000 14 00 a0a1a2a3a4a5a6a7 b0b1b2b3 00000000 c0c1c2c3"},
	{framing.Header{Opcode: framing.OpRead, Addr: addr, Key: key, Total: 9}, "0c 00 0000 00000000 00000000 0000 10 00 a0a1a2a3a4a5a6a7 b0b1b2b3 00000009"},
	{framing.Header{Opcode: framing.OpReadRespFirst, Length: 3}, "0d 00 0000 00000000 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpReadRespMid, Offset: 3, Length: 3}, "0e 00 0000 00000003 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpReadRespLast, Offset: 6, Length: 3}, "0f 00 0000 00000006 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpReadRespOnly, Length: 3}, "10 00 0000 00000000 00000003 0000 00 00"},
	{framing.Header{Opcode: framing.OpAck, Ack: 0xFFFF}, "11 00 0000 00000000 00000000 ffff 00 00"},
	{framing.Header{Opcode: framing.OpAtomicAck, Value: value}, "12 00 0000 00000000 00000000 0000 08 00 d0d1d2d3d4d5d6d7"},
	{framing.Header{Opcode: framing.OpCompareSwap, Addr: addr, Key: key, Value: value, Compare: compare}, "13 00 0000 00000000 00000000 0000 1c 00 a0a1a2a3a4a5a6a7 b0b1b2b3 d0d1d2d3d4d5d6d7 e0e1e2e3e4e5e6e7"},
	{framing.Header{Opcode: framing.OpFetchAdd, Addr: addr, Key: key, Value: value}, "14 00 0000 00000000 00000000 0000 1c 00 a0a1a2a3a4a5a6a7 b0b1b2b3 d0d1d2d3d4d5d6d7 0000000000000000"},
	{framing.Header{Opcode: framing.OpSendLastInv, Offset: 3, Length: 3, Key: key}, "16 00 0000 00000003 00000003 0000 04 00 b0b1b2b3"},
	{framing.Header{Opcode: framing.OpSendOnlyInv, Length: 3, Total: 3, Key: key}, "17 00 0000 00000000 00000003 0000 04 00 b0b1b2b3"},
	{framing.Header{Opcode: framing.OpAtomicWrite, Addr: addr, Key: key, Value: value}, "1d 00 0000 00000000 00000000 0000 14 00 a0a1a2a3a4a5a6a7 b0b1b2b3 d0d1d2d3d4d5d6d7"},
	{framing.Header{Opcode: framing.OpDatagram, Length: 3, QKey: key, SrcQPN: 0x010203}, "64 00 0000 00000000 00000003 0000 08 00 b0b1b2b3 00010203"},
	{framing.Header{Opcode: framing.OpDatagramImm, QKey: key, SrcQPN: 2, Imm: imm}, "65 00 0000 00000000 00000000 0000 0c 00 b0b1b2b3 00000002 c0c1c2c3"},
	{framing.Header{Opcode: framing.OpNak, MSN: 5, Ack: 5, Nak: framing.NakAccess, RNRTimer: 31}, "c0 00 0005 00000000 00000000 0005 04 00 02 1f 0000"},
	{framing.Header{Opcode: framing.OpReady, MSN: 5}, "c1 00 0005 00000000 00000000 0000 00 00"},
	{framing.Header{Opcode: framing.OpStart, PSN: 0xFFFFFF}, "c2 00 0000 00000000 00000000 0000 04 00 00ffffff"},
	{framing.Header{Opcode: framing.OpSelect, PSN: 0x010203}, "c5 00 0000 00000000 00000000 0000 04 00 00010203"},
	{framing.Header{Opcode: framing.OpFlush, Addr: addr, Key: key, Value: 0x102, Compare: 9}, "1c 00 0000 00000000 00000000 0000 1c 00 a0a1a2a3a4a5a6a7 b0b1b2b3 0000000000000102 0000000000000009"},
	{framing.Header{Opcode: framing.OpProbe, Ack: 5}, "c6 00 0000 00000000 00000000 0005 00 00"},
	{framing.Header{Opcode: framing.OpGap, Ack: 5}, "c7 00 0000 00000000 00000000 0005 00 00"},
	{framing.Header{Opcode: framing.OpPiece, MSN: 5, Offset: 8, Length: 3, Ack: 2, Addr: addr, Key: key, PSN: 7}, "c8 00 0005 00000008 00000003 0002 10 00 a0a1a2a3a4a5a6a7 b0b1b2b3 00000007"},
	{framing.Header{Opcode: framing.OpReadRespPiece, MSN: 5, Offset: 8, Length: 3, PSN: 7}, "c9 00 0005 00000008 00000003 0000 10 00 0000000000000000 00000000 00000007"},
	{framing.Header{Opcode: framing.OpGoodbye}, "c3 00 0000 00000000 00000000 0000 00 00"},
	{framing.Header{Opcode: framing.OpCM, Length: 3}, "c4 00 0000 00000000 00000003 0000 00 00"},
}

func TestHeaderLayouts(t *testing.T) {
	for _, l := range layouts {
		t.Run(l.header.Opcode.String(), func(t *testing.T) {
			want := unhex(l.bytes)
			assert.Equal(t, append([]byte("kept"), want...), l.header.Append([]byte("kept")))
			header, _, err := framing.ReadFrame(bytes.NewReader(append(want, make([]byte, l.header.Length)...)))
			require.NoError(t, err)
			assert.Equal(t, l.header, header)
		})
	}
}

func TestEveryOtherOpcodeIsRefused(t *testing.T) {
	var known []framing.Opcode
	for _, l := range layouts {
		known = append(known, l.header.Opcode)
	}
	for n := range 256 {
		if op := framing.Opcode(n); !slices.Contains(known, op) {
			_, _, err := framing.ReadFrame(bytes.NewReader((&framing.Header{Opcode: op}).Append(nil)))
			assert.ErrorContains(t, err, "unknown opcode")
			assert.Equal(t, fmt.Sprintf("Opcode(%#02x)", n), op.String())
		}
	}
}

var malformedHeaders = map[string]string{
	"extension too long":          "04 00 0000 00000000 00000000 0000 ff 00",
	"extension missing":           "0c 00 0000 00000000 00000000 0000 00 00",
	"unknown flag":                "04 08 0000 00000000 00000000 0000 00 00",
	"reserved byte":               "04 00 0000 00000000 00000000 0000 00 01",
	"frame too long":              "04 00 0000 00000000 00100001 0000 00 00",
	"length of 4 GiB":             "04 00 0000 00000000 ffffffff 0000 00 00",
	"acknowledgement with data":   "11 00 0000 00000000 00000001 0000 00 00",
	"empty middle":                "01 00 0000 00000001 00000000 0000 00 00",
	"empty first":                 "00 00 0000 00000000 00000000 0000 04 00 00000009",
	"only at an offset":           "04 00 0000 00000001 00000001 0000 00 00",
	"last at offset 0":            "02 00 0000 00000000 00000001 0000 00 00",
	"past 2 GiB":                  "02 00 0000 7fffffff 00000002 0000 00 00",
	"offset that wraps":           "02 00 0000 ffffffff 00000002 0000 00 00",
	"message too long":            "00 00 0000 00000000 00000001 0000 04 00 80000001",
	"read too long":               "0c 00 0000 00000000 00000000 0000 10 00 0000000000000000 00000000 80000001",
	"first that is all":           "00 00 0000 00000000 00000002 0000 04 00 00000002",
	"first longer than all":       "00 00 0000 00000000 00000003 0000 04 00 00000002",
	"only shorter than its range": "0a 00 0000 00000000 00000001 0000 10 00 0000000000000000 00000000 00000002",
	"only longer than its range":  "0a 00 0000 00000000 00000003 0000 10 00 0000000000000000 00000000 00000002",
	"datagram too long":           "64 00 0000 00000000 00001001 0000 08 00 00000000 00000002",
	"QP number of 25 bits":        "64 00 0000 00000000 00000000 0000 08 00 00000000 01000000",
	"PSN of 25 bits":              "c2 00 0000 00000000 00000000 0000 04 00 01000000",
	"unknown refusal":             "c0 00 0000 00000000 00000000 0000 04 00 05 00 0000",
	"RNR timer of 6 bits":         "c0 00 0000 00000000 00000000 0000 04 00 00 20 0000",
}

func TestMalformedHeaders(t *testing.T) {
	for name, text := range malformedHeaders {
		t.Run(name, func(t *testing.T) {
			stream := append(unhex(text), "payload"...)
			_, _, err := framing.ReadFrame(bytes.NewReader(stream))
			require.ErrorIs(t, err, framing.ErrMalformed)
			for size := 1; size <= len(stream); size++ {
				frames, err := decodeAll(slices.Collect(slices.Chunk(stream, size))...)
				require.ErrorIs(t, err, framing.ErrMalformed)
				require.Empty(t, frames, "a piece got out before the error")
			}
		})
	}
}

func TestOpcodeTraitsFollowTheNames(t *testing.T) {
	for _, l := range layouts {
		op, name := l.header.Opcode, l.header.Opcode.String()
		has := func(words ...string) bool {
			return slices.ContainsFunc(strings.Split(name, "_"), func(w string) bool { return slices.Contains(words, w) })
		}
		assert.Equal(t, !has("MIDDLE", "LAST", "PIECE"), op.Begins(), name)
		assert.Equal(t, !has("FIRST", "MIDDLE", "PIECE"), op.Ends(), name)
		assert.Equal(t, has("IMM"), op.HasImm(), name)
		assert.Equal(t, has("SEND", "WRITE", "READ", "SWAP", "ADD", "FLUSH") && !has("RESP"), op.IsRequest(), name)
	}
}

func TestMSNOrderSurvivesTheWrap(t *testing.T) {
	for _, m := range []framing.MSN{0, 1, 0x7FFF, 0x8000, 0xFFFF} {
		assert.False(t, m.Before(m))
		for _, ahead := range []framing.MSN{1, 0x7FFF} {
			assert.True(t, m.Before(m+ahead))
			assert.False(t, (m + ahead).Before(m))
		}
	}
}
