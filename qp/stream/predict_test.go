package stream

import (
	"testing"
	"testing/cryptotest"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// outcome is all that a program or its peer could see of a QP.
type outcome struct {
	Broken       bool
	Memory, Sent []byte
	Completions  []verbs.WC
	State        verbs.QPState
}

// Two QPs post the same requests and hear the same frames, of which one bit may be wrong.
func TestPredictionChangesNothing(test *testing.T) {
	const iova, room = 0x1000, 128
	for range 20 {
		rapid.Check(test, func(t *rapid.T) {
			ops := rapid.SliceOfN(rapid.SampledFrom(simulatedOps), 1, 8).Draw(t, "operations")
			offsets := rapid.SliceOfN(rapid.SampledFrom([]uint64{0, 8, 8, 16, 16, 64, 20, room}), len(ops), len(ops)).Draw(t, "offsets")
			forms := rapid.SliceOfN(rapid.SampledFrom([]int{0, 2, 2, 2, 3, 4, 6, 8, 10, 14, 18}), len(ops), len(ops)).Draw(t, "flags, and inline bytes")
			wrong := rapid.Uint32().Draw(t, "wrong bit") * 0x9E3779B9 >> 8
			play := func(general bool) (o outcome) {
				cryptotest.SetGlobalRandom(test, 1) // for the same key
				n := newNode(t, verbs.RC, nil)
				o.Memory = make([]byte, room)
				if general {
					n.qp.Faulted() // after which it takes no shortcut
				}
				key := n.registerAt(o.Memory, iova).LKey
				n.post(verbs.SendWR{Opcode: verbs.OpWrite})
				stream := []framing.Header{start, {Opcode: framing.OpWriteOnly}}
				for i, op := range ops {
					msn, addr := framing.MSN(i+1), iova+offsets[i]
					sge := verbs.SGE{Addr: iova + offsets[i]%room, Length: 8, LKey: key}
					n.receive(uint64(i), sge)
					wr := verbs.SendWR{
						ID: uint64(i), Opcode: op, Flags: verbs.SendFlags(forms[i] % 8), SGList: []verbs.SGE{sge}, RemoteAddr: addr, RKey: 5, CompareAdd: 6, Swap: 7, Imm: 8,
					}
					if forms[i] >= 8 && requestForms[op].last != 0 {
						wr.Inline = []byte("inline data")[:forms[i]-8]
					}
					n.post(wr)
					request := framing.Header{Opcode: requestForms[op].only, MSN: msn, Ack: msn, Addr: addr, Key: key, Total: 8, Value: uint64(msn), Imm: 9}
					answer := framing.Header{Opcode: framing.OpAtomicAck, MSN: msn, Ack: msn, Value: 0x0102030405060708}
					if requestForms[op].last != 0 {
						request.Length, answer = 8, framing.Header{Opcode: framing.OpAck, Ack: msn + 1}
					} else if op == verbs.OpRead {
						answer.Opcode, answer.Length = framing.OpReadRespOnly, 8
					}
					stream = append(stream, request, answer)
				}
				n.transmit(1<<20, 1<<20)
				heard := frames(stream...)
				if at := int(wrong / 8 % uint32(2*len(heard))); at < len(heard) {
					heard[at] ^= 1 << (wrong % 8)
				}
				if _, err := n.stream.Receive(heard); err != nil {
					return outcome{Broken: true, Memory: o.Memory}
				}
				n.transmit(1<<20, 1<<20)
				o.Sent, o.Completions, o.State = n.wire, append(drain(n.sends), drain(n.recvs)...), n.qp.State()
				return o
			}
			require.Equal(t, play(true), play(false))
		})
	}
}
