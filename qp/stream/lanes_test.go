package stream

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const all = 1 << 30

// threeLanes returns a world whose messages of 1,000 bytes are cut in 10, 384, 384, 212 and 10.
func threeLanes(t require.TestingT, relaxed bool) (a, b *node) {
	a, b = newWorld(t, 1<<16-2, nil)
	b.relaxed = relaxed
	a.spread(Sizes{Edge: 10, Least: 50, Most: 400})
	a.addLane()
	a.addLane()
	return a, b
}

func (n *node) write(id uint64, payload []byte, target verbs.SGE, offset int) {
	_, source := n.register(payload)
	n.post(verbs.SendWR{
		ID: id, Opcode: verbs.OpWrite, Flags: verbs.SendSignaled, SGList: []verbs.SGE{source}, RemoteAddr: target.Addr + uint64(offset), RKey: target.LKey,
	})
}

func TestPiecesArePlacedAsTheyCome(t *testing.T) {
	a, b := threeLanes(t, false)
	memory, payload := make([]byte, 1000), noise(1000, 1)
	_, target := b.register(memory)
	a.write(0, payload, target, 0)
	a.transmitOn(1, all, all)
	a.transmitOn(2, all, all)
	a.deliverOn(2, all, true)
	require.Equal(t, make([]byte, 1000), memory, "a piece was placed before its header was checked")
	a.transmit(all, all)
	a.deliver(all, true)
	a.deliverOn(2, all, true)
	require.Equal(t, payload[400:776], memory[400:776])
	require.Equal(t, make([]byte, 384), memory[16:400], "a word was torn, or the first piece has come")
	require.Equal(t, make([]byte, 224), memory[776:])
	a.run(all, all)
	require.Equal(t, payload, memory)
}

func TestOnlyRelaxedOrderingLetsAWritePassAnother(t *testing.T) {
	for _, c := range []struct{ relaxed, between, passes bool }{{true, false, true}, {false, false, false}, {true, true, false}} {
		a, b := threeLanes(t, c.relaxed)
		memory, payload := make([]byte, 2000), noise(2000, 1)
		_, target := b.register(memory)
		a.write(0, payload[:1000], target, 0)
		for range 3 {
			a.transmitOn(1, all, all)
		}
		if c.between {
			a.write(1, payload[:8], target, 0)
		}
		a.transmit(all, all)
		a.deliver(all, true)
		a.write(2, payload[1000:], target, 1000)
		a.transmitOn(2, all, all)
		a.deliverOn(2, all, true)
		require.Equal(t, c.passes, bytes.Equal(payload[1016:1392], memory[1016:1392]), "%+v", c)
		require.Equal(t, make([]byte, 8), memory[992:1000])
		require.Empty(t, drain(a.sends))
		a.run(all, all)
		require.Equal(t, payload, memory)
	}
}

// Whatever the order of their pieces, a write's last word shows that it and all before it are whole.
func TestRelaxedWritesEndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := threeLanes(t, true)
		memory, payload := make([]byte, 20000), bytes.ReplaceAll(noise(20000, 1), []byte{0}, []byte{1})
		_, target := b.register(memory)
		var ends []int
		for at := 0; at < len(memory); at = ends[len(ends)-1] {
			ends = append(ends, min(at+rapid.IntRange(90, 2000).Draw(t, "size"), len(memory)))
			a.write(0, payload[at:ends[len(ends)-1]], target, at)
		}
		for step := range uint64(400) {
			dice := (rapid.Uint64().Draw(t, "action") + step) * 0x9E3779B97F4A7C15 >> 32
			switch lane, size := int(dice)%(len(a.further)+1), int(dice>>8%900); {
			case dice>>20%100 == 0:
				a.reconnect()
				a.addLane()
				a.addLane()
			case dice>>20%2 == 0:
				a.transmitOn(lane, all, all)
			default:
				a.deliverOn(lane, size>>(2-lane), size%2 == 0)
			}
			for _, end := range ends {
				require.True(t, memory[end-1] == 0 || bytes.Equal(payload[:end], memory[:end]))
			}
		}
		a.run(all, all)
		require.Equal(t, payload, memory)
		require.Len(t, drain(a.sends), len(ends))
	})
}

// A peer's pieces, however wrong, reach no memory outside the message that was checked.
func TestWrongPieces(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := threeLanes(t, false)
		memory := make([]byte, 3000)
		_, target := b.register(memory)
		a.write(0, noise(1000, 1), target, 1000)
		a.transmitOn(1, all, all)
		a.wire = slices.Clone(a.lanes.ahead.Buf)
		a.deliver(all, true)
		ones := bytes.Repeat([]byte{1}, 2000)
		for range 12 {
			h := framing.Header{
				Opcode: rapid.SampledFrom([]framing.Opcode{framing.OpPiece, framing.OpPiece, framing.OpReadRespPiece, framing.OpGap}).Draw(t, "op"),
				MSN:    framing.MSN(1<<16 - 2 + rapid.IntRange(0, 1).Draw(t, "MSN")), PSN: rapid.Uint32Range(0, 4).Draw(t, "serial"), Ack: 3,
				Addr: target.Addr, Key: target.LKey,
			}
			lane := 0
			if h.Opcode != framing.OpGap {
				lane = rapid.IntRange(1, 2).Draw(t, "lane")
				h.Offset = rapid.SampledFrom([]uint32{10, 110, 210, 900, 995, 1 << 30}).Draw(t, "offset")
				h.Length = rapid.SampledFrom([]uint32{100, 1, 90, 990, 2000}).Draw(t, "length")
			} else {
				h.Ack = 1<<16 - 2
			}
			s := a.sockets()[lane]
			s.wire = append(h.Append(s.wire), ones[:h.Length]...)
			n, err := b.sockets()[lane].protocol.Receive(s.wire)
			if s.wire = s.wire[n:]; err != nil {
				require.ErrorIs(t, err, framing.ErrMalformed)
				break
			}
		}
		require.Equal(t, make([]byte, 1000), memory[:1000])
		require.Equal(t, make([]byte, 1008), memory[1992:])
	})
}
