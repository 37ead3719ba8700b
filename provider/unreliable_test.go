package provider_test

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestRouteHeaderIsRoCEv2s(t *testing.T) {
	for addr, want := range map[string]string{
		"127.0.0.1": "0000000000000000000000000000000000000000" + "4568003c0000400040113c477f0000017f000001",
		"::1":       "6680000000281140" + "00000000000000000000000000000001" + "00000000000000000000000000000001",
	} {
		a, b := pair.New(t, pair.Config{Type: verbs.UD, Options: []provider.Option{provider.WithAddr(addr)}})
		pair.Fill(b.Buf, 1)
		b.PostRecv(1, 0, 100)
		wr := a.Request(verbs.OpSend, b, 7)
		wr.Dest.TrafficClass = 0x68
		a.Do(wr)
		b.Received(verbs.Success)
		assert.Equal(t, want, hex.EncodeToString(b.Buf[:verbs.GRHSize]))
		assert.Equal(t, verbs.GRH{Source: a.Device.GID(), Destination: b.Device.GID(), TrafficClass: 0x68}, verbs.ParseGRH(b.Buf))
	}
}

// A peer's mistake never ends an unreliable QP. It costs a receive only if that is an SRQ's.
func TestUnreliableResponderRules(t *testing.T) {
	const room = 100
	for name, c := range map[string]struct {
		kind   verbs.QPType
		op     verbs.Opcode
		size   int
		status verbs.Status
	}{
		"a long datagram":      {verbs.UD, verbs.OpSend, room - verbs.GRHSize + 1, verbs.LocLenErr},
		"a long send":          {verbs.UC, verbs.OpSend, room + 1, verbs.LocLenErr},
		"a very long send":     {verbs.UC, verbs.OpSend, 3 << 20, verbs.LocLenErr},
		"a write with bad key": {verbs.UC, verbs.OpWriteImm, 8, verbs.LocAccessErr},
		"a bad invalidation":   {verbs.UC, verbs.OpSendInv, 0, verbs.LocAccessErr},
	} {
		for _, shared := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				a := pair.Open(t, pair.Config{Type: c.kind, Size: 4 << 20})
				b := pair.Open(t, a.Config)
				post := b.QP.PostRecv
				if shared {
					srq := must(b.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 2}))
					b, post = b.Sibling(provider.QPInitAttr{SRQ: srq}), srq.PostRecv
				}
				pair.Connect(a, b)
				require.NoError(t, post(verbs.RecvWR{ID: 1, SGList: b.Range(0, room)}, verbs.RecvWR{ID: 2, SGList: b.Range(0, room)}))
				pair.Fill(a.Buf, 1)
				bad, next := a.Request(c.op, b, c.size), uint64(1)
				bad.RKey++
				a.Do(bad)
				awaitDropped(t, b, 1)
				requireZero(t, b.Buf)
				a.Do(a.Request(verbs.OpSend, b, 8))
				if shared {
					assert.Equal(t, next, b.Received(c.status).ID)
					next++
				}
				assert.Equal(t, next, b.Received(verbs.Success).ID)
				assert.Equal(t, verbs.StateRTS, b.QP.State())
			})
		}
	}
}

func TestBadReceiveEndsAnUnreliableQP(t *testing.T) {
	for _, c := range []pair.Config{ud, uc} {
		a, b := pair.New(t, c)
		require.NoError(t, b.QP.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{{Addr: b.MR.Addr(), Length: 100, LKey: b.MR.LKey() + 1}}}))
		a.Do(a.Request(verbs.OpSend, b, 8))
		b.Received(verbs.LocProtErr)
		assert.Equal(t, verbs.StateErr, b.QP.State())
	}
}
