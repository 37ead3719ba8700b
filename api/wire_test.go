package api

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
)

// stream is one direction of a connection.
type stream struct {
	greeting framing.Greeting
	frames   []framing.Header
	messages []framing.CMMessage
}

var (
	here, there = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::2")

	streams = map[string]stream{
		"plain": {greeting: framing.Greeting{Kind: framing.KindRC, SrcQPN: 0x4002, DstQPN: 0x8003, Session: 0x1122334455667788, Epoch: 1}, frames: []framing.Header{
			{Opcode: framing.OpStart, PSN: 0xABCDEF},
			{Opcode: framing.OpSendOnly, Flags: framing.FlagAckWanted | framing.FlagSolicited, Length: 3, Total: 3},
			{Opcode: framing.OpSendOnlyImm, MSN: 1, Imm: 0x01020304},
			{Opcode: framing.OpSendOnlyInv, MSN: 2, Key: 0x0A0B0C0D},
			{Opcode: framing.OpSendFirst, MSN: 3, Length: 1, Total: 3},
			{Opcode: framing.OpSendMiddle, MSN: 3, Offset: 1, Length: 1},
			{Opcode: framing.OpSendLast, MSN: 3, Offset: 2, Length: 1},
			{Opcode: framing.OpWriteOnly, MSN: 4, Addr: 0x7F0000001000, Key: 0x0A0B0C0D, Length: 2, Total: 2},
			{Opcode: framing.OpWriteOnlyImm, MSN: 5, Addr: 8, Key: 9, Length: 2, Total: 2, Imm: 10},
			{Opcode: framing.OpWriteFirst, Flags: framing.FlagTakesReceive, MSN: 6, Addr: 8, Key: 9, Length: 1, Total: 3},
			{Opcode: framing.OpWriteMiddle, MSN: 6, Offset: 1, Length: 1},
			{Opcode: framing.OpWriteLastImm, MSN: 6, Offset: 2, Length: 1, Imm: 11},
			{Opcode: framing.OpRead, MSN: 7, Addr: 8, Key: 9, Total: 1 << 31},
			{Opcode: framing.OpCompareSwap, MSN: 8, Addr: 8, Key: 9, Value: 12, Compare: 13},
			{Opcode: framing.OpFetchAdd, MSN: 9, Addr: 8, Key: 9, Value: 14},
			{Opcode: framing.OpAtomicWrite, MSN: 10, Addr: 8, Key: 9, Value: 15},
			{Opcode: framing.OpReadRespOnly, Length: 2},
			{Opcode: framing.OpAtomicAck, MSN: 1, Ack: 1, Value: 16},
			{Opcode: framing.OpAck, Ack: 3},
			{Opcode: framing.OpNak, MSN: 3, Ack: 3, Nak: framing.NakRNR, RNRTimer: 12},
			{Opcode: framing.OpReady, MSN: 3, Ack: 3},
			{Opcode: framing.OpNak, MSN: 3, Ack: 3, Nak: framing.NakAccess},
			{Opcode: framing.OpGoodbye, Ack: 3},
		}},
		"resumed": {greeting: framing.Greeting{
			Kind: framing.KindRC, Verdict: framing.Accepted, SrcQPN: 0x8003, DstQPN: 0x4002, Session: 5, PeerSession: 6, Epoch: 7,
			Requests: framing.Position{MSN: 0xFFFF, Offset: 100}, Responses: framing.Position{MSN: 20, Offset: 200},
		}, frames: []framing.Header{
			{Opcode: framing.OpReadRespMid, MSN: 0xFFFD, Ack: 0xFFFD, Offset: 300, Length: 2},
			{Opcode: framing.OpReadRespLast, MSN: 0xFFFD, Ack: 0xFFFD, Offset: 302, Length: 2},
			{Opcode: framing.OpReadRespFirst, MSN: 0xFFFE, Ack: 0xFFFE, Length: 2},
			{Opcode: framing.OpStart, Ack: 0xFFFE, PSN: 1},
			{Opcode: framing.OpWriteLast, MSN: 21, Ack: 0xFFFE, Offset: 400, Length: 2},
			{Opcode: framing.OpSendFirst, MSN: 22, Ack: 0xFFFE, Length: 1, Total: 2},
			{Opcode: framing.OpSendLastImm, MSN: 22, Ack: 0xFFFE, Offset: 1, Length: 1, Imm: 1},
			{Opcode: framing.OpSendFirst, MSN: 23, Ack: 0xFFFE, Length: 1, Total: 2},
			{Opcode: framing.OpSendLastInv, MSN: 23, Ack: 0xFFFE, Offset: 1, Length: 1, Key: 2},
		}},
		"datagram": {greeting: framing.Greeting{Kind: framing.KindUD, SrcQPN: 2, DstQPN: 3}, frames: []framing.Header{
			{Opcode: framing.OpDatagram, Length: 4, QKey: 0x01234567, SrcQPN: 2},
			{Opcode: framing.OpDatagramImm, Flags: framing.FlagSolicited, QKey: 1, SrcQPN: 2, Imm: 3},
		}},
		"cm": {greeting: framing.Greeting{Kind: framing.KindCM, Session: 9, Epoch: 1}, messages: []framing.CMMessage{
			{
				Type: framing.CMRequest, Space: framing.CMSpaceTCP, GID: here, QPN: 1, PSN: 2, ResponderResources: 3, InitiatorDepth: 4,
				RetryCount: 5, RNRRetryCount: 6, TrafficClass: 7, SRQ: true, FlowControl: true,
				Source: netip.AddrPortFrom(here, 8), Destination: netip.AddrPortFrom(there, 9), PrivateData: []byte("hello"),
			},
			{Type: framing.CMReply, Space: framing.CMSpaceUDP, GID: there, QPN: 1, QKey: 2},
			{Type: framing.CMReady, Space: framing.CMSpaceTCP},
			{Type: framing.CMReject, Space: framing.CMSpaceTCP, Reason: 28, PrivateData: []byte("no")},
			{Type: framing.CMDisconnect, Space: framing.CMSpaceTCP},
		}},
	}
)

// TestWireVersion1 encodes each stream as it was recorded, and decodes it as it was meant.
func TestWireVersion1(t *testing.T) {
	for name, s := range streams {
		var lines []string
		var wire bytes.Buffer
		add := func(what any, b []byte) {
			lines = append(lines, fmt.Sprintf("%02d %v %x", len(lines), what, b))
			wire.Write(b)
		}
		add("preamble", framing.Preamble{}.Append(nil))
		add("greeting", s.greeting.Append(nil))
		for _, h := range s.frames {
			add(h.Opcode, append(h.Append(nil), "data"[:h.Length]...))
		}
		for i, m := range s.messages {
			payload, err := m.AppendBinary(nil)
			require.NoError(t, err)
			add("CM", append((&framing.Header{Opcode: framing.OpCM, MSN: framing.MSN(i), Length: uint32(len(payload))}).Append(nil), payload...))
		}
		keep(t, "wire-v1-"+name+".txt", lines)

		_, err := framing.ReadPreamble(&wire)
		require.NoError(t, err)
		greeting, err := framing.ReadGreeting(&wire)
		require.NoError(t, err)
		assert.Equal(t, s.greeting, greeting)
		for _, want := range s.frames {
			h, _, err := framing.ReadFrame(&wire)
			require.NoError(t, err)
			assert.Equal(t, want, h)
		}
		for _, want := range s.messages {
			var m framing.CMMessage
			_, payload, err := framing.ReadFrame(&wire)
			require.NoError(t, err)
			require.NoError(t, m.UnmarshalBinary(payload))
			assert.Equal(t, want, m)
		}
	}
}
