package provider_test

import (
	"bytes"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

var page = os.Getpagesize()

func TestRegistrationChecksTheMapping(t *testing.T) {
	a, buf := pair.Open(t, pair.Config{}), pair.Memory(t, 4*page)
	require.NoError(t, unix.Mprotect(buf[page:2*page], unix.PROT_READ))
	require.NoError(t, unmap(buf[2*page:3*page]))
	for _, c := range []struct {
		pages  int
		access verbs.Access
		want   error
	}{
		{2, 0, nil}, {2, verbs.AccessLocalWrite, syscall.EFAULT}, {4, 0, syscall.EFAULT}, {4, verbs.AccessOnDemand, nil},
		{1, verbs.AccessRemoteWrite, provider.ErrInvalid}, {1, 1 << 15, provider.ErrInvalid}, {1, 1 << 20, nil}, {0, 0, nil},
	} {
		_, err := a.PD.RegMR(buf[:c.pages*page], c.access)
		assert.ErrorIs(t, err, c.want, "%+v", c)
	}
}

func TestRegionsWithTheirOwnAddresses(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	for want, mr := range map[uint64]*provider.MR{
		0:         must(b.PD.RegMR(b.Buf[100:], verbs.AccessRemote|verbs.AccessZeroBased)),
		1<<64 - 8: must(b.PD.RegMRIOVA(b.Buf[100:108], 1<<64-8, verbs.AccessRemote)),
	} {
		require.Equal(t, want, mr.Addr())
		a.Do(verbs.SendWR{Opcode: verbs.OpWrite, Inline: pair.Fill(a.Buf[:8], byte(want)), RemoteAddr: want, RKey: mr.RKey()})
		requireSame(t, a.Buf[:8], b.Buf[100:108])
	}
}

func TestReregistration(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	other, old := pair.Memory(t, page), a.Request(verbs.OpWrite, b, 8)
	require.ErrorIs(t, b.MR.Rereg(nil, other, verbs.AccessRemoteWrite), provider.ErrInvalid)
	a.Do(old)
	require.NoError(t, b.MR.Rereg(nil, other, verbs.AccessRemote))
	pair.Fill(a.Buf, 1)
	a.Do(a.Request(verbs.OpWrite, b, page))
	requireSame(t, a.Buf[:page], other)
	failsWith(t, a, old, verbs.RemAccessErr)
}

func TestOnDemandRegionWithAHole(t *testing.T) {
	for op, size := range map[verbs.Opcode]int{verbs.OpWrite: 3 * page, verbs.OpRead: 3 * page, verbs.OpFetchAdd: 8} {
		onPairs(t, pair.Config{}, func(t *testing.T, a, b *pair.End) {
			buf := pair.Memory(t, 8*page)
			mr := must(b.PD.RegMR(buf, verbs.AccessRemote|verbs.AccessOnDemand))
			require.NoError(t, unix.Mprotect(buf[4*page:5*page], unix.PROT_NONE))
			require.NoError(t, b.PD.Prefetch(true, mr.SGE(0, 4*page)))
			require.ErrorIs(t, b.PD.Prefetch(false, mr.SGE(0, 5*page)), syscall.EFAULT)
			pair.Fill(a.Buf, 1)
			wr := a.Request(op, b, size)
			wr.RemoteAddr, wr.RKey = mr.Addr(), mr.RKey()
			a.Do(wr)
			requireSame(t, a.Buf[:size], buf[:size])
			wr.RemoteAddr += uint64(4*page - size + 8)
			failsWith(t, a, wr, verbs.RemAccessErr)
		})
	}
}

func TestMemoryWindows(t *testing.T) {
	// bound returns a pair, and a write that fills b's window exactly.
	bound := func(t *testing.T, kind verbs.MWType) (a, b *pair.End, mw *provider.MW, write verbs.SendWR) {
		a, b = pair.New(t, pair.Config{})
		mw = must(b.PD.AllocMW(kind))
		bind := mw.Binding(b.MR, 100, 30000, verbs.AccessRemoteWrite)
		require.Equal(t, verbs.WCBindMW, b.Do(verbs.SendWR{Opcode: verbs.OpBindMW, Bind: bind}).Opcode)
		require.Equal(t, bind.NewKey, mw.RKey())
		write = a.Request(verbs.OpWrite, b, 30000)
		write.RemoteAddr, write.RKey = bind.Addr, bind.NewKey
		pair.Fill(a.Buf, 1)
		a.Do(write)
		requireSame(t, a.Buf[:30000], b.Buf[100:30100])
		require.ErrorIs(t, b.MR.Close(), provider.ErrBusy)
		return a, b, mw, write
	}
	for name, c := range map[string]struct {
		kind  verbs.MWType
		spoil func(a, b *pair.End, mw *provider.MW, write *verbs.SendWR)
	}{
		"past its end":    {verbs.MWType1, func(_, _ *pair.End, _ *provider.MW, w *verbs.SendWR) { w.RemoteAddr++ }},
		"before it":       {verbs.MWType2, func(_, _ *pair.End, _ *provider.MW, w *verbs.SendWR) { w.RemoteAddr-- }},
		"with no right":   {verbs.MWType1, func(_, _ *pair.End, _ *provider.MW, w *verbs.SendWR) { w.Opcode = verbs.OpRead }},
		"once it is gone": {verbs.MWType2, func(_, _ *pair.End, mw *provider.MW, _ *verbs.SendWR) { _ = mw.Close() }},
		"once bound again": {verbs.MWType1, func(_, b *pair.End, mw *provider.MW, _ *verbs.SendWR) {
			b.Do(verbs.SendWR{Opcode: verbs.OpBindMW, Bind: mw.Binding(b.MR, 100, 30000, verbs.AccessRemoteWrite)})
		}},
		"once invalidated here": {verbs.MWType2, func(_, b *pair.End, mw *provider.MW, _ *verbs.SendWR) {
			b.Do(verbs.SendWR{Opcode: verbs.OpLocalInv, InvalidateRKey: mw.RKey()})
		}},
		"once invalidated by the peer": {verbs.MWType2, func(a, b *pair.End, mw *provider.MW, _ *verbs.SendWR) {
			b.PostRecv(0, 0, 0)
			a.Do(verbs.SendWR{Opcode: verbs.OpSendInv, InvalidateRKey: mw.RKey()})
			assert.Equal(t, mw.RKey(), b.Received(verbs.Success).InvalidatedRKey)
		}},
		"through another QP": {verbs.MWType2, func(a, b *pair.End, _ *provider.MW, _ *verbs.SendWR) {
			*a = *a.Sibling(provider.QPInitAttr{})
			pair.Connect(a, b.Sibling(provider.QPInitAttr{}))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			a, b, mw, write := bound(t, c.kind)
			c.spoil(a, b, mw, &write)
			failsWith(t, a, write, verbs.RemAccessErr)
		})
	}
	t.Run("a binding beyond the region", func(t *testing.T) {
		_, b, mw, _ := bound(t, verbs.MWType1)
		failsWith(t, b, verbs.SendWR{Opcode: verbs.OpBindMW, Bind: mw.Binding(b.MR, 1, len(b.Buf), verbs.AccessRemoteRead)}, verbs.MWBindErr)
	})
}

// The memory is made inaccessible once Close returns, so touching it would end the
// test, or fail the QP with another error.
func TestDeregisteringInMidTransfer(t *testing.T) {
	const size = 256 << 20
	for _, c := range []struct {
		op     verbs.Opcode
		closer int
		want   verbs.Status
	}{{verbs.OpWrite, 0, verbs.LocProtErr}, {verbs.OpWrite, 1, verbs.RemAccessErr}, {verbs.OpRead, 0, verbs.LocProtErr}, {verbs.OpRead, 1, verbs.RemAccessErr}} {
		slow := pair.Config{Size: size, Options: []provider.Option{provider.WithRate(400e6)}}
		onPairs(t, slow, func(t *testing.T, a, b *pair.End) {
			from, to, closer := a, b, []*pair.End{a, b}[c.closer]
			if c.op == verbs.OpRead {
				from, to = b, a
			}
			from.Buf[0] = 1
			a.Post(a.Request(c.op, b, size))
			testenv.Eventually(t, "the first byte", func() bool { return to.Buf[0] == 1 })
			require.NoError(t, closer.MR.Close())
			require.NoError(t, unix.Mprotect(closer.Buf, unix.PROT_NONE))
			a.Sent(c.want)
		})
	}
}

func TestClosingAQPLeavesItsMemoryAlone(t *testing.T) {
	onPairs(t, pair.Config{Size: 64 << 20}, func(t *testing.T, a, b *pair.End) {
		copy(a.Buf, bytes.Repeat([]byte{1}, len(a.Buf)))
		a.Post(a.Request(verbs.OpWrite, b, len(a.Buf)))
		testenv.Eventually(t, "the first byte", func() bool { return b.Buf[0] == 1 })
		require.NoError(t, a.QP.Close())
		copy(a.Buf, bytes.Repeat([]byte{2}, len(a.Buf)))
		testenv.Eventually(t, "the goodbye", func() bool { return b.QP.Stats().Connections == 0 })
		assert.Equal(t, -1, bytes.IndexByte(b.Buf, 2))
	})
}

func TestLifetimes(t *testing.T) {
	a, b := pair.New(t, pair.Config{})
	assert.ErrorIs(t, a.PD.Close(), provider.ErrBusy)
	assert.ErrorIs(t, a.SendCQ.Close(), provider.ErrBusy)
	_, err := a.PD.CreateQP(provider.QPInitAttr{SendCQ: b.SendCQ})
	assert.ErrorIs(t, err, provider.ErrInvalid)
	for _, tooBig := range []verbs.QPCap{{MaxSendWR: 32769}, {MaxRecvSGE: 33}, {MaxInline: 829}} {
		_, err = a.PD.CreateQP(provider.QPInitAttr{Cap: tooBig})
		assert.ErrorIs(t, err, provider.ErrInvalid)
	}
	exchange(t, a, b, 1)

	waiter := make(chan error)
	go func() { waiter <- second(a.RecvCQ.Next(t.Context())) }()
	require.NoError(t, a.Device.Close())
	for _, err := range []error{<-waiter, a.Device.Close(), a.QP.Close(), a.QP.PostRecv(verbs.RecvWR{}), second(a.Device.AllocPD())} {
		assert.ErrorIs(t, err, provider.ErrClosed)
	}
}

func second[T any](_ T, err error) error { return err }

func TestNullRegionServesThePeer(t *testing.T) {
	for _, size := range []int{8, 300 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			onPairs(t, pair.Config{Size: size}, func(t *testing.T, a, b *pair.End) {
				null := must(b.PD.AllocNullMR())
				request := func(op verbs.Opcode, size int) verbs.SendWR {
					wr := a.Request(op, b, size)
					wr.RKey = null.LKey()
					return wr
				}
				pair.Fill(a.Buf, 1)
				a.Do(request(verbs.OpWrite, size))
				requireZero(t, b.Buf)
				pair.Fill(b.Buf, 2)
				a.Do(request(verbs.OpRead, size))
				requireZero(t, a.Buf)
				a.Post(request(verbs.OpFetchAdd, 8))
				a.Sent(verbs.RemAccessErr)
			})
		})
	}
}

// perftest never deregisters its null region.
func TestNullRegionLetsItsDomainClose(t *testing.T) {
	pd := must(pair.Open(t, pair.Config{}).Device.AllocPD())
	null := must(pd.AllocNullMR())
	assert.NoError(t, pd.Close())
	assert.ErrorIs(t, second(pd.AllocNullMR()), provider.ErrClosed)
	assert.NoError(t, null.Close())
}
