package ibpacket

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func build(h *Header, payload []byte) []byte {
	return End(append(h.Append(nil, len(payload)), payload...), len(payload))
}

func TestLayout(t *testing.T) {
	h := Header{Opcode: WriteOnlyImm, Solicited: true, AckReq: true, DestQPN: 0x123456, PSN: 0x1ABCDEF, Addr: 0x0102030405060708, Key: 9, Length: 1, Imm: 10}
	assert.Equal(t, []byte{
		0x0B, 0xB0, 0xFF, 0xFF, 0, 0x12, 0x34, 0x56, 0x80, 0xAB, 0xCD, 0xEF,
		1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 9, 0, 0, 0, 1, 0, 0, 0, 10, 'x', 0, 0, 0, 0, 0, 0, 0,
	}, build(&h, []byte("x")))
	for op, size := range map[Opcode]int{
		SendOnly: 12, UC | SendLastImm: 16, Read: 28, Ack: 16, AtomicAck: 24, FetchAdd: 40, SendOnlyInv: 16, Flush: 32, UD | SendOnlyImm: 24, CNP: 28,
	} {
		assert.Len(t, build(&Header{Opcode: op}, nil), size+ICRCSize, "%v", op)
		assert.Equal(t, size+ICRCSize, op.Size(0), "%v", op)
	}
}

func TestPSNsWrap(t *testing.T) {
	assert.EqualValues(t, 3, PSN(1).Sub(0xFFFFFE))
	assert.EqualValues(t, -3, PSN(0xFFFFFE).Sub(0x1000001))
}

// FuzzParse checks that whatever is accepted says the same when it is written again.
func FuzzParse(f *testing.F) {
	for op := range 256 {
		if h := (Header{Opcode: Opcode(op), DestQPN: 1, PSN: 2, QKey: 3, SrcQPN: 4, Flush: 5, Addr: 6, Key: 7, Length: 8, Value: 9, Compare: 10, MSN: 11, Imm: 12}); h.Opcode.Known() {
			f.Add(build(&h, nil))
			f.Add(build(&h, []byte("hello")))
			f.Add(build(&h, nil)[:BTHSize+ICRCSize])
		}
	}
	f.Fuzz(func(t *testing.T, p []byte) {
		flowOf("10.0.0.1", "10.0.0.2", 1).Check(p, 0)
		var h, again Header
		payload, err := h.Parse(p)
		if err != nil {
			return
		}
		written := build(&h, payload)
		require.Len(t, written, len(p))
		same, err := again.Parse(written)
		require.NoError(t, err)
		require.Equal(t, h, again)
		require.Equal(t, payload, same)
	})
}

func flowOf(from, to string, port uint16) *Flow {
	f := new(Flow)
	f.Set(new(netip.MustParseAddr(from).As16()), new(netip.MustParseAddr(to).As16()), port)
	return f
}

func TestICRCHoldsForAnyIdentification(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		payload := make([]byte, rapid.IntRange(0, 4096).Draw(t, "size"))
		packet, id := build(&Header{Opcode: SendOnly, PSN: PSN(rapid.Uint32().Draw(t, "psn"))}, payload), rapid.Uint16().Draw(t, "id")
		n := len(packet)
		covered := append([]byte{
			0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF,
			0x45, 0xFF, byte((n + 28) >> 8), byte(n + 28), byte(id >> 8), byte(id), 0x40, 0, 0xFF, 17, 0xFF, 0xFF, 10, 0, 0, 1, 10, 0, 0, 2,
			0xC0, 0x01, 0x12, 0xB7, byte((n + 8) >> 8), byte(n + 8), 0xFF, 0xFF,
		}, packet[:n-ICRCSize]...)
		covered[36+4] = 0xFF
		want, f := crc32.ChecksumIEEE(covered), flowOf("10.0.0.1", "10.0.0.2", 0xC001)
		if id < MaxSegments {
			f.Seal(packet, int(id))
			require.Equal(t, want, binary.LittleEndian.Uint32(packet[n-ICRCSize:]))
		}
		binary.LittleEndian.PutUint32(packet[n-ICRCSize:], want)
		packet[4] = 0x80 // FECN, which a switch may set
		require.True(t, f.Check(packet, rapid.IntRange(0, 200).Draw(t, "index")))
		require.False(t, flowOf("10.0.0.3", "10.0.0.2", 0xC001).Check(packet, 0))
	})
}

func TestICRCFindsAFlippedBit(t *testing.T) {
	for _, f := range []*Flow{flowOf("10.0.0.1", "10.0.0.2", 1), flowOf("fd00::1", "fd00::2", 1)} {
		packet := build(&Header{Opcode: SendOnly}, make([]byte, 100))
		f.Seal(packet, 3)
		require.True(t, f.Check(packet, 0))
		for bit := range 8 * len(packet) {
			packet[bit/8] ^= 1 << (bit % 8)
			require.Equal(t, bit/8 == 4, f.Check(packet, 3), "bit %d", bit)
			packet[bit/8] ^= 1 << (bit % 8)
		}
	}
}
