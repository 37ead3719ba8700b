package roce

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func drawWorld(t *rapid.T, kind verbs.QPType) *world {
	w := newWorld(t, kind, func(a *verbs.QPAttr) {
		a.SQPSN = 1<<24 - rapid.Uint32Range(1, 600).Draw(t, "packets before the PSN wraps")
		a.RQPSN, a.MaxRdAtomic = a.SQPSN, rapid.SampledFrom([]uint8{1, 2, 16}).Draw(t, "max_rd_atomic")
	})
	w.dice = rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
	odds := rapid.SampledFrom([]float64{0, 0.01, 0.2})
	w.loss, w.duplicates, w.reordering, w.marks = odds.Draw(t, "loss"), odds.Draw(t, "duplicates"), odds.Draw(t, "reordering"), odds.Draw(t, "marks")
	return w
}

var sizes = rapid.OneOf(rapid.SampledFrom([]int{0, 1, 8, 255, 256, 257, 512, 1025, 32 * 256, 32*256 + 1}), rapid.IntRange(0, 30_000))

// program is what one side posts, and what must hold as each completion appears.
type program struct {
	*node
	far         bool // some of its memory is a GPU's
	counter     buffer
	adds        uint64
	sent, heard []func(verbs.WC)
	receives    [][]verbs.SGE // not yet posted
}

func (p *program) memory(size int) buffer { return p.buffer(size, p.far && p.dice.IntN(2) == 0) }

func (p *program) request(t *rapid.T, peer *program) {
	op := rapid.SampledFrom([]verbs.Opcode{
		verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap, verbs.OpAtomicWrite, verbs.OpFlush,
	}).Draw(t, "op")
	size := 8
	if op <= verbs.OpRead {
		size = sizes.Draw(t, "size")
	}
	local, remote := p.memory(size), peer.memory(size)
	wr := verbs.SendWR{Opcode: op, SGList: []verbs.SGE{local.SGE}, RemoteAddr: remote.Addr, RKey: remote.LKey, Imm: p.dice.Uint32()}
	want, got := slices.Clone(local.bytes), func() []byte { return remote.bytes }
	switch op {
	case verbs.OpSend, verbs.OpSendImm:
		cut := p.dice.IntN(size + 1)
		first, second := peer.memory(cut), peer.memory(size-cut+p.dice.IntN(2)*300)
		peer.receives = append(peer.receives, []verbs.SGE{first.SGE, second.SGE})
		got = func() []byte { return slices.Concat(first.bytes, second.bytes[:size-cut]) }
	case verbs.OpWriteImm:
		peer.receives = append(peer.receives, nil)
	case verbs.OpRead:
		want, got = slices.Clone(remote.bytes), func() []byte { return local.bytes }
	case verbs.OpFetchAdd, verbs.OpCompareSwap: // either adds one, and finds a wrong count if one before it was done twice
		wr.RemoteAddr, wr.RKey, wr.CompareAdd, wr.Swap = peer.counter.Addr, peer.counter.LKey, p.adds, p.adds+1
		if op == verbs.OpFetchAdd {
			wr.CompareAdd = 1
		}
		want, got = binary.NativeEndian.AppendUint64(nil, p.adds), func() []byte { return local.bytes }
		p.adds++
	case verbs.OpAtomicWrite:
		wr.Swap = binary.NativeEndian.Uint64(want)
	case verbs.OpFlush:
		wr.Flush, want = verbs.Flush{Length: 8, Placement: verbs.AccessFlushGlobal}, slices.Clone(remote.bytes)
	}
	check := func(wc verbs.WC) {
		require.Equal(t, verbs.Success, wc.Status, "%v: %v; at the peer: %v", op, p.qp.Err(), peer.qp.Err())
		require.True(t, bytes.Equal(want, got()), "%v of %d bytes", op, size)
	}
	p.sent = append(p.sent, check)
	if op == verbs.OpSend || op == verbs.OpSendImm || op == verbs.OpWriteImm {
		peer.heard = append(peer.heard, func(wc verbs.WC) {
			check(wc)
			require.EqualValues(t, size, wc.ByteLen)
			require.True(t, op == verbs.OpSend || wc.Imm == wr.Imm)
		})
	}
	p.postWR(wr)
}

// attend sees to the completions, and now and then posts a receive.
func (p *program) attend() {
	for _, wc := range poll(p.sends) {
		p.sent[0](wc)
		p.sent = p.sent[1:]
	}
	for _, wc := range poll(p.recvs) {
		p.heard[0](wc)
		p.heard = p.heard[1:]
	}
	if len(p.receives) > 0 && p.dice.IntN(8) == 0 {
		p.postRecv(p.receives[0]...)
		p.receives = p.receives[1:]
	}
}

func TestEveryRequestIsCarriedOutOnceAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := drawWorld(t, verbs.RC)
		sides := []*program{{node: w.a}, {node: w.b}}
		for _, p := range sides {
			p.far = rapid.Bool().Draw(t, "GPU")
			p.counter = p.memory(8)
			clear(p.counter.bytes)
		}
		step := func() bool {
			busy := w.step()
			sides[0].attend()
			sides[1].attend()
			return busy
		}
		for range rapid.IntRange(1, 60).Draw(t, "requests") {
			i := rapid.IntRange(0, 1).Draw(t, "side")
			sides[i].request(t, sides[1-i])
			for range rapid.IntRange(0, 3).Draw(t, "steps") {
				step()
			}
		}
		for steps := 0; step(); steps++ {
			require.Less(t, steps, 1_000_000, "it never ends")
		}
		for i, p := range sides {
			require.Zero(t, len(p.sent)+len(p.heard), "completions are missing")
			require.Equal(t, p.adds, binary.NativeEndian.Uint64(sides[1-i].counter.bytes))
			if w.loss+w.duplicates+w.reordering == 0 {
				require.Zero(t, p.roce.Stats.Timeouts+p.roce.Stats.BadPackets)
			}
		}
	})
}

func TestUCDeliversOnlyWholeMessages(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := drawWorld(t, verbs.UC)
		w.duplicates = 0 // UC cannot tell one
		var sent, received []buffer
		for i := range rapid.IntRange(1, 30).Draw(t, "messages") {
			sent, received = append(sent, w.a.buffer(sizes.Draw(t, "size")%3000, false)), append(received, w.b.buffer(3000, i%2 == 0))
			w.b.postRecv(received[i].SGE)
			w.a.postWR(verbs.SendWR{Opcode: verbs.OpSendImm, SGList: []verbs.SGE{sent[i].SGE}, Imm: uint32(i)})
		}
		w.run()
		require.Equal(t, make([]verbs.Status, len(sent)), statuses(w.a.sends))
		wcs := poll(w.b.recvs)
		for i, wc := range wcs {
			require.Equal(t, verbs.Success, wc.Status)
			require.True(t, bytes.Equal(sent[wc.Imm].bytes, received[i].bytes[:wc.ByteLen]))
		}
		require.True(t, w.loss+w.reordering > 0 || len(wcs) == len(sent))
	})
}

// TestNoPacketDoesHarm has a peer send packets that are well formed, near the right PSN, and otherwise arbitrary.
func TestNoPacketDoesHarm(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom([]verbs.QPType{verbs.RC, verbs.RC, verbs.UC}).Draw(t, "type")
		w, service := newWorld(t, kind, nil), ibpacket.UC
		w.watch = func(*node, *ibpacket.Header) bool { return true }
		w.a.patience = 0
		open := w.a.buffer(2000, rapid.Bool().Draw(t, "GPU"))
		w.a.postRecv(open.SGE)
		if kind == verbs.RC {
			service = ibpacket.RC
			for _, op := range rapid.SliceOfN(rapid.SampledFrom([]verbs.Opcode{verbs.OpSend, verbs.OpRead, verbs.OpFetchAdd}), 0, 4).Draw(t, "ours") {
				w.a.post(op, w.a.buffer(map[bool]int{true: 8, false: 600}[op == verbs.OpFetchAdd], false), open)
			}
		}
		for range 20 {
			h := ibpacket.Header{
				Opcode: service | ibpacket.Opcode(rapid.IntRange(0, 31).Draw(t, "op")), Addr: open.Addr + rapid.Uint64Range(0, 2100).Draw(t, "offset"), Key: open.LKey,
				Length:   rapid.SampledFrom([]uint32{0, 8, 256, 300, 512, 1 << 31, 1<<32 - 1}).Draw(t, "length"),
				Syndrome: rapid.SampledFrom([]ibpacket.Syndrome{ibpacket.Acked, ibpacket.Acked, ibpacket.RNR + 1, ibpacket.NakSequence, ibpacket.NakAccess, 0x7F}).Draw(t, "syndrome"),
			}
			near := w.a.roce.expected
			if h.Opcode.IsResponse() {
				near = w.a.roce.oldest
			}
			h.PSN = (near + rapid.SampledFrom([]seq{0, 0, 0, -2, -1, 1, 3}).Draw(t, "PSN")).psn(77)
			w.b.forge(h, make([]byte, rapid.SampledFrom([]int{0, 8, 44, 88, 256, 260}).Draw(t, "payload")))
			w.runFor(2 * latency)
		}
		w.b.roce.q.Abort(errSequence)
		w.a.qp.Abort(errSequence)
		require.Zero(t, w.a.qp.Stats().SendQueued)
	})
}
