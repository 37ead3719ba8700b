package stream

import (
	"bytes"
	"crypto/rand"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestLongPayloadsAvoidTheSlowDistanceFromTheirSource(t *testing.T) {
	memory := make([]byte, 3*framing.MaxPayload+2*page)
	_, _ = rand.Read(memory)
	memory = memory[-mem.RangeOf(memory).Addr%page:]
	rapid.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom([]verbs.QPType{verbs.RC, verbs.UC}).Draw(t, "transport")
		a, b := newNode(t, kind, nil), newNode(t, kind, nil)
		a.peer, b.peer = b, a
		a.post(verbs.SendWR{Opcode: verbs.OpWrite}) // takes START out of the way
		a.run(page, page)

		op := rapid.SampledFrom([]verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead}).
			Filter(func(op verbs.Opcode) bool { return kind == verbs.RC || op != verbs.OpRead }).Draw(t, "opcode")
		size := rapid.SampledFrom([]int{2 * DirectFrom, framing.MaxPayload, 3 * framing.MaxPayload}).Draw(t, "size")
		source, sink := memory[rapid.IntRange(0, 48).Draw(t, "offset"):][:size], make([]byte, size)
		sender, receiver := a, b
		if op == verbs.OpRead {
			sender, receiver = b, a
		}
		_, from := sender.register(source)
		_, to := receiver.register(sink)
		local, remote := from, to
		b.receive(0, to)
		if op == verbs.OpRead {
			local, remote = to, from
		}
		a.post(verbs.SendWR{Opcode: op, Flags: verbs.SendSignaled, SGList: []verbs.SGE{local}, RemoteAddr: remote.Addr, RKey: remote.LKey})
		if op == verbs.OpRead {
			a.transmit(page, page)
			a.deliver(page, false)
		}

		sender.transmit(0, 2*size)
		var position uintptr
		payloads := 0
		for _, part := range sender.out.Parts() {
			if distance := (position - mem.RangeOf(part).Addr) % page; len(part) >= DirectFrom/2 {
				require.False(t, distance > 0 && distance < 32, "payload %d lands %d bytes on", payloads, distance)
				require.False(t, kind == verbs.RC && len(part) == framing.MaxPayload && distance%32 == 16, "one ACK would align payload %d", payloads)
				payloads++
			}
			position += uintptr(len(part))
		}
		require.Equal(t, max(1, size/framing.MaxPayload), payloads)
		require.Less(t, int(position)-size, payloads*100, "headers and padding")

		a.run(1<<20, 2*size)
		a.stream.Sent()
		require.Equal(t, verbs.Success, drain(a.sends)[0].Status)
		require.True(t, bytes.Equal(source, sink))
	})
}
