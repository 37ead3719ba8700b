package provider_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// sizes straddles each size at which the engine changes its method.
var sizes = []int{
	0, 1, 7, 8, 9, 1023, 1024, 1025, 4096, 16<<10 - 1, 16 << 10, 16<<10 + 9, 65535, 65537,
	256<<10 - 1, 256 << 10, 256<<10 + 1, 256<<10 + 8, 1<<20 + 3, 3<<20 + 5,
}

func TestEveryOpcodeAtEverySize(t *testing.T) {
	const guard = 64
	for _, c := range []struct {
		op       verbs.Opcode
		sent     verbs.WCOpcode
		received verbs.WCOpcode // zero if it takes no receive
		flags    verbs.WCFlags
	}{
		{verbs.OpSend, verbs.WCSend, verbs.WCRecv, 0},
		{verbs.OpSendImm, verbs.WCSend, verbs.WCRecv, verbs.WCWithImm},
		{verbs.OpWrite, verbs.WCWrite, 0, 0},
		{verbs.OpWriteImm, verbs.WCWrite, verbs.WCRecvWriteImm, verbs.WCWithImm},
		{verbs.OpRead, verbs.WCRead, 0, 0},
	} {
		t.Run(c.op.String(), func(t *testing.T) {
			onPairs(t, pair.Config{Size: slices.Max(sizes) + guard}, func(t *testing.T, a, b *pair.End) {
				from, to := a, b
				if c.op == verbs.OpRead {
					from, to = b, a
				}
				for i, size := range sizes {
					pair.Fill(from.Buf[:size+guard], byte(i))
					if c.received != 0 {
						b.PostRecv(7, 0, size+guard)
					}
					wr := a.Request(c.op, b, size)
					wr.ID, wr.Imm = uint64(i), 0x01020304
					wc := a.Do(wr)
					require.Equal(t, []any{wr.ID, c.sent, a.QP.Num()}, []any{wc.ID, wc.Opcode, wc.QPN})
					if c.op == verbs.OpRead {
						require.EqualValues(t, size, wc.ByteLen)
					}
					if c.received != 0 {
						wc = b.Received(verbs.Success)
						require.Equal(t, []any{uint64(7), c.received, c.flags, uint32(size), b.QP.Num()},
							[]any{wc.ID, wc.Opcode, wc.Flags, wc.ByteLen, wc.QPN})
						require.True(t, c.flags == 0 || wc.Imm == wr.Imm)
					}
					requireSame(t, from.Buf[:size], to.Buf[:size])
					requireZero(t, to.Buf[size:size+guard])
				}
				assertNoCompletion(t, b.RecvCQ)
			})
		})
	}
}

// TestLargestMessage moves 2 GiB in one request. To need little memory it lists one range many
// times on the gathering side, and maps one file many times on the other.
func TestLargestMessage(t *testing.T) {
	const parts, part = 32, 64 << 20
	c := pair.Config{Size: part + parts, Cap: verbs.QPCap{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: parts, MaxRecvSGE: 1}}
	a, b := pair.New(t, c)
	pair.Fill(a.Buf, 1)
	huge := aliased(t, parts, part)
	mr := must(b.PD.RegMR(huge, verbs.AccessRemote))
	defer mr.Close()
	wr := verbs.SendWR{Opcode: verbs.OpSend, RemoteAddr: mr.Addr(), RKey: mr.RKey()}
	for i := range parts {
		wr.SGList = append(wr.SGList, a.MR.SGE(i, part))
	}
	first, last := slices.Clone(a.Buf[:part]), slices.Clone(a.Buf[parts-1:][:part])

	require.NoError(t, b.QP.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{mr.SGE(0, len(huge))}}))
	a.Do(wr)
	assert.EqualValues(t, 1<<31, b.Received(verbs.Success).ByteLen)
	requireSame(t, first, huge[:part])
	requireSame(t, last, huge[len(huge)-part:])

	clear(a.Buf)
	wr.Opcode = verbs.OpRead
	assert.EqualValues(t, 1<<31, a.Do(wr).ByteLen)
	requireSame(t, last, a.Buf[parts-1:][:part])

	wr.Opcode = verbs.OpWrite
	wr.SGList[0].Length++
	if err := a.QP.PostSend(wr); err == nil {
		a.Sent(verbs.LocLenErr)
	} else {
		assert.ErrorIs(t, err, provider.ErrInvalid)
	}
}

// aliased returns parts*size bytes in which every part but the first and last is the same memory.
func aliased(t *testing.T, parts, size int) []byte {
	t.Helper()
	buf := pair.Memory(t, parts*size)
	fd := must(unix.MemfdCreate("part", unix.MFD_CLOEXEC))
	defer unix.Close(fd)
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	for i := 1; i < parts-1; i++ {
		require.NoError(t, mapOver(buf[i*size:][:size], fd))
	}
	return buf
}

func TestScatterGather(t *testing.T) {
	c := pair.Config{Size: 2 << 20, Cap: verbs.QPCap{MaxSendWR: 4, MaxRecvWR: 4, MaxSendSGE: 32, MaxRecvSGE: 32}}
	// spread lays the lengths out backwards, with gaps, so that no two elements join up.
	spread := func(e *pair.End, lengths []int) (list []verbs.SGE, contents func() []byte) {
		var parts [][]byte
		at := len(e.Buf)
		for _, n := range lengths {
			at -= n + 3
			list, parts = append(list, e.MR.SGE(at, n)), append(parts, e.Buf[at:at+n])
		}
		return list, func() []byte { return slices.Concat(parts...) }
	}
	onPairs(t, c, func(t *testing.T, a, b *pair.End) {
		for i, lengths := range [][]int{
			{1, 0, 2, 3},
			{0, 0, 5, 0},
			{20000, 3, 1, 1, 1, 1}, // the last eight bytes span elements
			{300000, 1, 70000, 0, 262144, 7},
			slices.Repeat([]int{17001}, 32),
		} {
			pair.Fill(a.Buf, byte(i))
			gather, sent := spread(a, lengths)
			slices.Reverse(lengths)
			scatter, received := spread(b, lengths)
			want := sent()

			require.NoError(t, b.QP.PostRecv(verbs.RecvWR{SGList: scatter}))
			wr := a.Request(verbs.OpSend, b, 0)
			wr.SGList = gather
			a.Do(wr)
			assert.EqualValues(t, len(want), b.Received(verbs.Success).ByteLen)
			requireSame(t, want, received())

			wr.Opcode = verbs.OpWrite
			a.Do(wr)
			requireSame(t, want, b.Buf[:len(want)])

			clear(a.Buf)
			wr.Opcode = verbs.OpRead
			a.Do(wr)
			requireSame(t, want, sent())
		}
	})
}

func TestInlineDataIsCopiedByThePost(t *testing.T) {
	c := pair.Config{Cap: verbs.QPCap{MaxSendWR: 8, MaxRecvWR: 8, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInline: 828}}
	onPairs(t, c, func(t *testing.T, a, b *pair.End) {
		data := make([]byte, 829)
		for i, size := range []int{828, 1, 0, 100} { // no receive is posted, so each is sent again later
			a.Post(verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled, Inline: pair.Fill(data[:size], byte(i))})
			clear(data)
		}
		for i, size := range []int{828, 1, 0, 100} {
			b.PostRecv(0, 0, 828)
			requireSame(t, pair.Fill(data[:size], byte(i)), b.Buf[:b.Received(verbs.Success).ByteLen])
			a.Sent(verbs.Success)
		}
		assert.ErrorIs(t, a.QP.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Inline: data}), provider.ErrInvalid)
	})
}

// Three rounds take the MSN past its wrap. In the second the receives come late, so a full wire is sent again.
func TestFullestQueues(t *testing.T) {
	const depth = 32768
	test := func(t *testing.T, c pair.Config) {
		a, b := pair.New(t, c)
		sends, receives := make([]verbs.SendWR, depth), make([]verbs.RecvWR, depth)
		for round := range uint32(3) {
			for i := range sends {
				sends[i] = a.Request(verbs.OpSendImm, b, 0)
				sends[i].Flags, sends[i].Imm = 0, round*depth+uint32(i)
			}
			sends[depth-1].Flags = verbs.SendSignaled
			if round != 1 {
				require.NoError(t, b.QP.PostRecv(receives...))
			}
			a.Post(sends...)
			if round == 1 {
				testenv.Eventually(t, "a refusal", func() bool { return a.QP.Stats().RNRWaits > 0 })
				require.NoError(t, b.QP.PostRecv(receives...))
			}
			a.Sent(verbs.Success)
			for i := range sends {
				require.Equal(t, sends[i].Imm, b.Received(verbs.Success).Imm)
			}
		}
	}
	c := pair.Config{Cap: verbs.QPCap{MaxSendWR: depth, MaxRecvWR: depth}}
	t.Run("tcp", func(t *testing.T) { test(t, c) })
	t.Run("roce", func(t *testing.T) { test(t, roceConfig(t, c)) })
}

func TestAtomics(t *testing.T) {
	host := binary.NativeEndian
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		host.PutUint64(b.Buf, 0x0102030405060708)
		for _, c := range []struct {
			op               verbs.Opcode
			done             verbs.WCOpcode
			compareAdd, swap uint64
			want             uint64
		}{
			{verbs.OpFetchAdd, verbs.WCFetchAdd, 0xF8, 0, 0x0102030405060800},
			{verbs.OpCompareSwap, verbs.WCCompareSwap, 1, 2, 0x0102030405060800},
			{verbs.OpCompareSwap, verbs.WCCompareSwap, 0x0102030405060800, 5, 5},
			{verbs.OpFetchAdd, verbs.WCFetchAdd, 1<<64 - 6, 0, 1<<64 - 1},
		} {
			old := host.Uint64(b.Buf)
			wr := a.Request(c.op, b, 8)
			wr.CompareAdd, wr.Swap = c.compareAdd, c.swap
			wr.SGList = a.Range(3, 8) // only the remote word need be aligned
			wc := a.Do(wr)
			assert.Equal(t, c.done, wc.Opcode)
			assert.EqualValues(t, 8, wc.ByteLen)
			assert.Equal(t, old, host.Uint64(a.Buf[3:]))
			assert.Equal(t, c.want, host.Uint64(b.Buf))
		}
		wr := verbs.SendWR{Opcode: verbs.OpAtomicWrite, RemoteAddr: b.MR.Addr() + 8, RKey: b.MR.RKey(), Swap: 0x1122334455667788}
		assert.Equal(t, verbs.WCAtomicWrite, a.Do(wr).Opcode)
		assert.Equal(t, wr.Swap, host.Uint64(b.Buf[8:]))
	})
}

func TestZeroLengthNeedsNoKeyAndNoBuffer(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		a.Do(verbs.SendWR{Opcode: verbs.OpWrite})
		a.Do(verbs.SendWR{Opcode: verbs.OpRead})
		require.NoError(t, b.QP.PostRecv(verbs.RecvWR{}, verbs.RecvWR{}, verbs.RecvWR{}))
		a.Do(verbs.SendWR{Opcode: verbs.OpSend})
		assert.Zero(t, b.Received(verbs.Success).ByteLen)
		a.Do(verbs.SendWR{Opcode: verbs.OpWriteImm, Imm: 4})
		assert.EqualValues(t, 4, b.Received(verbs.Success).Imm)

		wr := a.Request(verbs.OpWriteImm, b, 5000)
		wr.Imm = 9
		a.Do(wr)
		wc := b.Received(verbs.Success)
		assert.Equal(t, []uint32{5000, 9}, []uint32{wc.ByteLen, wc.Imm})
	})
}

func TestOnlySignalledRequestsComplete(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		for id, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd} {
			wr := a.Request(op, b, 8)
			wr.ID, wr.Flags = uint64(id+1), 0
			a.Post(wr)
		}
		assert.Zero(t, a.Do(a.Request(verbs.OpWrite, b, 8)).ID)
		assertNoCompletion(t, a.SendCQ)

		all, peer := a.Sibling(provider.QPInitAttr{SignalAll: true}), b.Sibling(provider.QPInitAttr{})
		pair.Connect(all, peer)
		all.Post(verbs.SendWR{ID: 5, Opcode: verbs.OpWrite})
		assert.EqualValues(t, 5, all.Sent(verbs.Success).ID)
	})
}

func TestFenceWaitsForTheRead(t *testing.T) {
	const size = 2 << 20
	onPairs(t, pair.Config{Size: 2 * size}, func(t *testing.T, a, b *pair.End) {
		pair.Fill(b.Buf[:size], 1)
		read, writeBack := a.Request(verbs.OpRead, b, size), a.Request(verbs.OpWrite, b, size)
		writeBack.Flags |= verbs.SendFence
		writeBack.RemoteAddr += size
		a.Post(read, writeBack)
		a.Sent(verbs.Success)
		a.Sent(verbs.Success)
		requireSame(t, b.Buf[:size], b.Buf[size:])
	})
}

func TestMoreReadsThanMayBeInFlight(t *testing.T) {
	const reads, size = 100, 20000
	onEngines(t, pair.Config{Size: reads * size}, func(t *testing.T, c pair.Config) {
		a, b := tuned(t, c, func(a, b *verbs.QPAttr) { a.MaxRdAtomic, b.MaxDestRdAtomic = 2, 2 })
		pair.Fill(b.Buf, 1)
		for i := range reads {
			wr := a.Request(verbs.OpRead, b, 0)
			wr.ID, wr.SGList, wr.RemoteAddr = uint64(i), a.Range(i*size, size), wr.RemoteAddr+uint64(i*size)
			a.Post(wr)
		}
		for i := range reads {
			require.EqualValues(t, i, a.Sent(verbs.Success).ID)
		}
		requireSame(t, b.Buf, a.Buf)
	})
}

func TestLastByteOfAWriteLandsLast(t *testing.T) {
	onPairs(t, pair.Config{Size: 8 << 20}, func(t *testing.T, a, b *pair.End) {
		for i, size := range []int{1, 1025, 65537, 8 << 20} {
			clear(b.Buf[:size])
			pair.Fill(a.Buf[:size], byte(i))[size-1] = 1
			a.Post(a.Request(verbs.OpWrite, b, size))
			// Neither side makes a call from here on. Compare backwards, towards the oldest bytes.
			for ctx := pair.Context(t); b.Buf[size-1] == 0; {
				require.NoError(t, ctx.Err())
			}
			tail := max(0, size-4096)
			requireSame(t, a.Buf[tail:size], b.Buf[tail:size])
			requireSame(t, a.Buf[:size], b.Buf[:size])
			a.Sent(verbs.Success)
		}
	})
}

func TestLargeTransfersBothWaysAtOnce(t *testing.T) {
	const size = 12 << 20 // more than the sockets hold, so a side that stopped reading would hang
	onPairs(t, pair.Config{Size: 3 * size}, func(t *testing.T, a, b *pair.End) {
		ends := [][2]*pair.End{{a, b}, {b, a}}
		for i, e := range ends {
			pair.Fill(e[0].Buf[:size], byte(i))
		}
		for _, e := range ends {
			read, write := e[0].Request(verbs.OpRead, e[1], 0), e[0].Request(verbs.OpWrite, e[1], size)
			read.SGList = e[0].Range(size, size)
			write.RemoteAddr += 2 * size
			e[0].Post(read, write)
		}
		for _, e := range ends {
			e[0].Sent(verbs.Success)
			e[0].Sent(verbs.Success)
			requireSame(t, e[1].Buf[:size], e[0].Buf[size:2*size])
			requireSame(t, e[0].Buf[:size], e[1].Buf[2*size:])
		}
	})
}

func TestStatsCountWhatMoved(t *testing.T) {
	onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
		exchange(t, a, b, 1)
		a.Do(a.Request(verbs.OpWrite, b, 5000))
		b.PostRecv(0, 0, 8)
		testenv.Eventually(t, "b's counters", func() bool { return b.QP.Stats().ReceivedMessages == 2 })
		sa, sb := a.QP.Stats(), b.QP.Stats()
		assert.Equal(t, []uint64{2, 5100, 0, 5100}, []uint64{sa.SentMessages, sa.SentBytes, sa.ReceivedBytes, sb.ReceivedBytes})
		assert.Equal(t, []int{1, 0, 1}, []int{sa.Connections, sa.SendQueued, sb.RecvQueued})
		assert.Equal(t, []any{verbs.StateRTS, b.QP.Num(), b.Device.GID()}, []any{sa.State, sa.PeerQPN, sa.PeerGID})
		assert.Equal(t, sa.Link == verbs.LinkTCP, sa.TCP.CongestionControl != "")
		assert.Len(t, a.Device.Stats(), 1)
	})
}
