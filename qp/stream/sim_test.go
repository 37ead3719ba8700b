package stream

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

var simulatedOps = []verbs.Opcode{
	verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap,
}

// finish lets both programs run to their ends, and checks them.
func finish(step, frame int, programs ...*program) {
	for _, p := range programs {
		if p.qp.State() == verbs.StateSQD {
			p.modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState)
		}
		p.issue(verbs.OpWrite, 0, 0, verbs.SendSignaled, false)
		for len(p.inboxes) < len(p.messages) {
			p.offer()
		}
	}
	programs[0].run(step, frame) // no timer fires: a posted receive must be enough
	for _, p := range programs {
		p.conclude()
	}
}

// TestSimulation runs random programs both ways at once, while the stream is cut at
// any byte and the connection is lost at any moment. -rapid.checks makes it longer.
func TestSimulation(t *testing.T) {
	const worlds = 8 // for each of rapid's checks
	for range worlds {
		rapid.Check(t, func(t *rapid.T) { simulate(t, 1) })
	}
}

// TestSimulationOfLanes has lanes join at any moment, each with a pace of its own.
func TestSimulationOfLanes(t *testing.T) {
	for lanes := 2; lanes <= 5; lanes++ {
		rapid.Check(t, func(t *rapid.T) { simulate(t, lanes) })
	}
}

func simulate(t *rapid.T, lanes int) {
	memory := rapid.SampledFrom([]int{64, 64, 3000, 3000, 3 * DirectFrom, 3 * DirectFrom, mem.BufferSize + 5}).Draw(t, "memory")
	first := rapid.SampledFrom([]uint64{0, 1<<15 - 5, 1<<16 - 5, 1<<32 - 5}).Draw(t, "first MSN")
	reads := rapid.Uint8Range(0, framing.MaxReads).Draw(t, "max_rd_atomic")
	deep := rapid.Bool().Draw(t, "deep reads")
	if deep {
		reads = framing.MaxReads
	}
	faulty := rapid.Bool().Draw(t, "faulty")
	a, b := newWorld(t, first, func(attr *verbs.QPAttr) { attr.MaxRdAtomic = reads })
	if deep {
		a.stream.Agree(&framing.Greeting{Features: framing.FeatureDeepReads})
		b.stream.Agree(&framing.Greeting{Features: framing.FeatureDeepReads})
	}
	for _, n := range []*node{a, b} {
		one, other := new(engine), new(engine)
		n.engines = rapid.SampledFrom([][]*engine{nil, nil, {one}, {nil, one}, {one, nil, other}}).Draw(t, "GPUs")
	}
	if lanes > 1 {
		least := uint32(memory/40 + 5)
		a.spread(Sizes{Edge: uint32(rapid.IntRange(8, 20).Draw(t, "edge")), Least: least, Most: least * uint32(rapid.IntRange(1, 6).Draw(t, "most"))})
	}
	programs := []*program{newProgram(a, memory), newProgram(b, memory)}
	amount := rapid.OneOf(rapid.IntRange(0, 50), rapid.IntRange(0, memory), rapid.Just(2*memory))
	frame := rapid.SampledFrom([]int{memory/9 + 1, memory / 2, framing.MaxPayload})

	for range rapid.IntRange(20, 300).Draw(t, "steps") {
		p := programs[rapid.IntRange(0, 1).Draw(t, "side")]
		lane := rapid.IntRange(0, lanes-1).Draw(t, "lane")
		for lane > len(p.further) && !a.closed && !b.closed {
			p.addLane()
		}
		lane = min(lane, len(p.further))
		switch action := rapid.Uint64().Draw(t, "action") * 0x9E3779B97F4A7C15 >> 32 % 100; {
		case action == 1 && p.qp.Stats().SendQueued < 100 && p.sends.Len() < 100:
			for range framing.MaxDeepReads + 5 {
				p.issue(verbs.OpFetchAdd, 0, 8, 0, false)
			}
		case action < 22:
			p.issue(rapid.SampledFrom(simulatedOps).Draw(t, "op"), rapid.IntRange(0, memory/2).Draw(t, "offset"), amount.Draw(t, "size"),
				verbs.SendFlags(rapid.IntRange(0, 3).Draw(t, "flags")), faulty && action == 21)
		case action < 28 && len(p.engines) > 0:
			p.copy(rapid.IntRange(1, 5).Draw(t, "copies"))
		case action < 48:
			for i := range len(p.further) + 1 {
				p.transmitOn((lane+i)%(len(p.further)+1), amount.Draw(t, "bytes"), frame.Draw(t, "frame"))
			}
		case action < 74:
			for i := range len(p.further) + 1 {
				p.deliverOn((lane+i)%(len(p.further)+1), amount.Draw(t, "bytes"), action%2 == 0)
			}
		case action < 81:
			p.offer()
		case action < 86:
			p.poll()
		case action < 89:
			p.expire()
		case action < 94:
			p.reconnect()
		case action < 96:
			p.run(2*memory, frame.Draw(t, "frame"))
		case action < 98 && p.qp.State() != verbs.StateErr:
			p.modify(verbs.QPAttr{State: verbs.StateRTS + verbs.StateSQD - p.qp.State()}, verbs.AttrState)
		case action == 98 && faulty:
			p.transmit(amount.Draw(t, "bytes")%100, frame.Draw(t, "frame")) // so that some of it is likely to be queued
			p.poll()
			for _, o := range p.ops[min(p.finished+rapid.IntRange(0, 2).Draw(t, "spared"), len(p.ops)):] {
				p.deregister(o)
			}
		case action == 99 && faulty:
			p.modify(verbs.QPAttr{State: verbs.StateErr}, verbs.AttrState)
		}
	}
	finish(2*memory, frame.Draw(t, "frame"), programs...)
}

// everything returns a world in which each side has posted every operation.
func everything(t *testing.T) []*program {
	a, b := newWorld(t, 1<<16-3, nil)
	programs := []*program{newProgram(a, 64), newProgram(b, 64)}
	for _, p := range programs {
		for i, code := range simulatedOps {
			p.issue(code, i, 41, verbs.SendSignaled, false)
			p.offer()
		}
	}
	return programs
}

func TestStreamCutAtEveryByte(t *testing.T) {
	finish(1, 17, everything(t)...)
}

func TestConnectionLostAfterEveryByte(t *testing.T) {
	for lostAt, whole := 0, false; !whole; lostAt++ {
		programs := everything(t)
		for i := range lostAt {
			p := programs[i%2]
			p.transmit(1<<20, 17)
			p.deliver(1, false)
		}
		whole = !programs[0].qp.Requester.Outstanding() && !programs[1].qp.Requester.Outstanding()
		require.Less(t, lostAt, 10000)
		programs[0].reconnect()
		finish(1<<20, 17, programs...)
	}
}
