package provider_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// failsWith posts wr, unsignalled, and a good request behind it, and checks that the first fails
// with want, the second is flushed, and the queue pair keeps the cause.
func failsWith(t *testing.T, a *pair.End, wr verbs.SendWR, want verbs.Status) {
	t.Helper()
	wr.ID, wr.Flags = 1, 0
	a.Post(wr, verbs.SendWR{ID: 2, Opcode: verbs.OpWrite})
	assert.EqualValues(t, 1, a.Sent(want).ID)
	assert.EqualValues(t, 2, a.Sent(verbs.WRFlushErr).ID)
	assert.Equal(t, verbs.StateErr, a.QP.State())
	assert.ErrorIs(t, a.QP.Err(), want)
}

func TestRemoteAccessFaults(t *testing.T) {
	const size = 4096
	other := func(pd *provider.PD, b *pair.End, access verbs.Access) uint32 {
		return must(pd.RegMR(b.Buf, access)).RKey()
	}
	spoilers := map[string]func(wr *verbs.SendWR, b *pair.End){
		"wrong key":        func(wr *verbs.SendWR, _ *pair.End) { wr.RKey ^= 0x5500 },
		"wrong low byte":   func(wr *verbs.SendWR, _ *pair.End) { wr.RKey ^= 1 },
		"key 0":            func(wr *verbs.SendWR, _ *pair.End) { wr.RKey = 0 },
		"before the start": func(wr *verbs.SendWR, _ *pair.End) { wr.RemoteAddr -= 8 },
		"past the end":     func(wr *verbs.SendWR, _ *pair.End) { wr.RemoteAddr += size - uint64(wr.SGList[0].Length) + 8 },
		"wrapping address": func(wr *verbs.SendWR, _ *pair.End) { wr.RemoteAddr = 1<<64 - 8 },
		"deregistered":     func(_ *verbs.SendWR, b *pair.End) { _ = b.MR.Close() },
		"no right":         func(wr *verbs.SendWR, b *pair.End) { wr.RKey = other(b.PD, b, verbs.AccessLocalWrite) },
		"other domain": func(wr *verbs.SendWR, b *pair.End) {
			wr.RKey = other(must(b.Device.AllocPD()), b, verbs.AccessRemote)
		},
	}
	for name, spoil := range spoilers {
		for op, length := range map[verbs.Opcode]int{verbs.OpWrite: size, verbs.OpRead: size, verbs.OpFetchAdd: 8} {
			t.Run(name+"/"+op.String(), func(t *testing.T) {
				onPairs(t, pair.Config{Size: size}, func(t *testing.T, a, b *pair.End) {
					before := slices.Clone(pair.Fill(a.Buf, 1))
					require.NoError(t, b.QP.PostRecv(verbs.RecvWR{ID: 101}))
					wr := a.Request(op, b, length)
					wr.CompareAdd = 1
					spoil(&wr, b)
					failsWith(t, a, wr, verbs.RemAccessErr)
					assert.EqualValues(t, 101, b.Received(verbs.WRFlushErr).ID)
					assert.Same(t, b.QP, b.Event(verbs.EventQPAccessErr).QP)
					assert.Equal(t, verbs.StateErr, b.QP.State())
					requireZero(t, b.Buf)
					requireSame(t, before, a.Buf)
				})
			})
		}
	}
}

func TestInvalidRequests(t *testing.T) {
	for op, right := range map[verbs.Opcode]verbs.Access{
		verbs.OpWrite: verbs.AccessRemoteWrite, verbs.OpRead: verbs.AccessRemoteRead, verbs.OpFetchAdd: verbs.AccessRemoteAtomic,
	} {
		t.Run("QP refuses "+op.String(), func(t *testing.T) {
			a, b := tuned(t, pair.Config{}, func(_, b *verbs.QPAttr) { b.Access &^= right })
			pair.Fill(a.Buf, 1)
			failsWith(t, a, a.Request(op, b, 8), verbs.RemInvReqErr)
			requireZero(t, b.Buf)
		})
	}
	for _, op := range []verbs.Opcode{verbs.OpFetchAdd, verbs.OpCompareSwap, verbs.OpAtomicWrite} {
		t.Run("misaligned "+op.String(), func(t *testing.T) {
			a, b := pair.New(t, pair.Config{})
			wr := a.Request(op, b, 8)
			wr.RemoteAddr += 4
			wr.Swap = 1
			failsWith(t, a, wr, verbs.RemInvReqErr)
			b.Event(verbs.EventQPReqErr)
			requireZero(t, b.Buf)
		})
	}
}

func TestLocalKeyFaults(t *testing.T) {
	for name, c := range map[string]struct {
		op    verbs.Opcode
		spoil func(sge *verbs.SGE, a *pair.End)
	}{
		"send, wrong key":    {verbs.OpSend, func(s *verbs.SGE, _ *pair.End) { s.LKey ^= 0x5500 }},
		"write past the end": {verbs.OpWrite, func(s *verbs.SGE, a *pair.End) { s.Addr += uint64(len(a.Buf)) - 7 }},
		"read, wrong key":    {verbs.OpRead, func(s *verbs.SGE, _ *pair.End) { s.LKey ^= 0x5500 }},
		"read, read-only":    {verbs.OpRead, func(s *verbs.SGE, a *pair.End) { s.LKey = must(a.PD.RegMR(a.Buf, 0)).LKey() }},
		"atomic, wrong key":  {verbs.OpFetchAdd, func(s *verbs.SGE, _ *pair.End) { s.LKey = 0 }},
		"other domain": {verbs.OpWrite, func(s *verbs.SGE, a *pair.End) {
			s.LKey = must(must(a.Device.AllocPD()).RegMR(a.Buf, 0)).LKey()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
				b.PostRecv(101, 0, 64)
				wr := a.Request(c.op, b, 8)
				c.spoil(&wr.SGList[0], a)
				a.Post(a.Request(verbs.OpWrite, b, 8)) // what came before is unharmed
				wr.ID = 1
				a.Post(wr)
				assert.Zero(t, a.Sent(verbs.Success).ID)
				assert.EqualValues(t, 1, a.Sent(verbs.LocProtErr).ID)
				assert.Equal(t, verbs.StateErr, a.QP.State())
				assertNoCompletion(t, b.RecvCQ)
				assert.Equal(t, verbs.StateRTS, b.QP.State())
			})
		})
	}
}

func TestReceiveFaults(t *testing.T) {
	for name, c := range map[string]struct {
		op                   verbs.Opcode
		spoil                func(recv *verbs.SGE, send *verbs.SendWR)
		requester, responder verbs.Status
	}{
		"wrong key": {verbs.OpSend, func(r *verbs.SGE, _ *verbs.SendWR) { r.LKey ^= 0x5500 }, verbs.RemOpErr, verbs.LocProtErr},
		"too short": {verbs.OpSend, func(r *verbs.SGE, _ *verbs.SendWR) { r.Length-- }, verbs.RemInvReqErr, verbs.LocLenErr},
		"write with immediate, wrong key": {
			verbs.OpWriteImm, func(_ *verbs.SGE, s *verbs.SendWR) { s.RKey ^= 0x5500 }, verbs.RemAccessErr, verbs.LocAccessErr,
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEngines(t, pair.Config{Size: 1 << 20}, func(t *testing.T, config pair.Config) {
				for _, size := range []int{64, 1 << 20} {
					a, b := pair.New(t, config)
					pair.Fill(a.Buf, 1)
					list, wr := b.Range(0, size), a.Request(c.op, b, size)
					c.spoil(&list[0], &wr)
					require.NoError(t, b.QP.PostRecv(verbs.RecvWR{ID: 101, SGList: list}, verbs.RecvWR{ID: 102}))
					failsWith(t, a, wr, c.requester)
					assert.EqualValues(t, 101, b.Received(c.responder).ID)
					assert.EqualValues(t, 102, b.Received(verbs.WRFlushErr).ID)
					requireZero(t, b.Buf)
				}
			})
		})
	}
}

func TestRequestsBeforeAFaultSucceed(t *testing.T) {
	const size = 6 << 20
	onPairs(t, pair.Config{Size: size}, func(t *testing.T, a, b *pair.End) {
		pair.Fill(b.Buf, 1)
		bad := a.Request(verbs.OpWrite, b, 8)
		bad.RKey ^= 0x5500
		a.Post(a.Request(verbs.OpRead, b, size), bad)
		assert.Equal(t, verbs.WCRead, a.Sent(verbs.Success).Opcode)
		a.Sent(verbs.RemAccessErr)
		requireSame(t, b.Buf, a.Buf)
	})
}

func TestLateReceive(t *testing.T) {
	const size = 600 << 10
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWriteImm} {
		t.Run(op.String(), func(t *testing.T) {
			onPairs(t, pair.Config{Size: size + 8}, func(t *testing.T, a, b *pair.End) {
				pair.Fill(a.Buf, 1)
				add := a.Request(verbs.OpFetchAdd, b, 0)
				add.SGList, add.RemoteAddr, add.CompareAdd = a.Range(size, 8), add.RemoteAddr+size, 0x0101010101010101
				a.Post(a.Request(op, b, size), add)
				// More waits than any finite rnr_retry allows.
				testenv.Eventually(t, "ten refusals", func() bool { return a.QP.Stats().RNRWaits >= 10 })
				b.Do(b.Request(verbs.OpWrite, a, 0)) // the other direction is not held up
				requireZero(t, b.Buf)

				b.PostRecv(101, 0, size)
				b.PostRecv(102, 0, size)
				a.Sent(verbs.Success)
				a.Sent(verbs.Success)
				assert.EqualValues(t, 101, b.Received(verbs.Success).ID)
				requireSame(t, a.Buf[:size], b.Buf[:size])
				assert.Equal(t, slices.Repeat([]byte{1}, 8), b.Buf[size:], "the atomic is applied once")
				assertNoCompletion(t, b.RecvCQ)
			})
		})
	}
}

func TestReceiveThatNeverComes(t *testing.T) {
	onEngines(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		for _, retries := range []uint8{0, 3} {
			a, b := tuned(t, c, func(a, _ *verbs.QPAttr) { a.RNRRetry = retries })
			failsWith(t, a, a.Request(verbs.OpSend, b, 64), verbs.RNRRetryExcErr)
			assert.EqualValues(t, retries+2, b.QP.Stats().RNRRefusals, "the first try, the retries, and one of grace")
			assertNoEvent(t, b.Device)
			assert.Equal(t, verbs.StateRTS, b.QP.State())
		}
	})
}

func TestPeerGoes(t *testing.T) {
	for name, leave := range map[string]func(t *testing.T, b *pair.End){
		"QP closed":     func(t *testing.T, b *pair.End) { require.NoError(t, b.QP.Close()) },
		"device closed": func(t *testing.T, b *pair.End) { require.NoError(t, b.Device.Close()) },
		"QP in ERR":     func(t *testing.T, b *pair.End) { moveTo(t, b, verbs.StateErr) },
		"QP in RESET":   func(t *testing.T, b *pair.End) { moveTo(t, b, verbs.StateReset) },
	} {
		t.Run(name+", before any traffic", func(t *testing.T) {
			onPairs(t, impatient, func(t *testing.T, a, b *pair.End) {
				wr := a.Request(verbs.OpWrite, b, 8)
				leave(t, b)
				failsWith(t, a, wr, verbs.RetryExcErr)
			})
		})
		t.Run(name+", with requests out", func(t *testing.T) {
			onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
				exchange(t, a, b, 1)
				for id := range 32 {
					a.Post(verbs.SendWR{ID: uint64(id), Opcode: verbs.OpSend})
				}
				leave(t, b)
				assert.Zero(t, a.Sent(verbs.RetryExcErr).ID)
				for id := 1; id < 32; id++ {
					assert.EqualValues(t, id, a.Sent(verbs.WRFlushErr).ID)
				}
			})
		})
		t.Run(name+", while idle", func(t *testing.T) {
			a, b := pair.New(t, impatient)
			a.PostRecv(1, 0, 8)
			leave(t, b)
			assertNoCompletion(t, a.RecvCQ)
			assert.Equal(t, verbs.StateRTS, a.QP.State())
		})
	}
}

func TestWrongPSN(t *testing.T) {
	for _, psn := range []uint32{900, 1100} {
		a, b := tuned(t, pair.Config{}, func(a, _ *verbs.QPAttr) { a.SQPSN = psn })
		pair.Fill(a.Buf, 1)
		failsWith(t, a, a.Request(verbs.OpWrite, b, 8), verbs.RetryExcErr)
		assert.Equal(t, verbs.StateRTS, b.QP.State())
		requireZero(t, b.Buf)
	}
}
