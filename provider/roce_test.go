package provider_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func roceConfig(t *testing.T, c pair.Config) pair.Config {
	testenv.NeedNamespaces(t) // for the port
	return pair.OnRoCE(c)
}

func TestSixteenSendersToOneRoCESocketAllFinish(t *testing.T) {
	const senders, size, rounds = 16, 1 << 20, 3
	hub := pair.Open(t, roceConfig(t, pair.Config{Size: 2 * senders * size}))
	var spokes, ends []*pair.End
	for i := range senders {
		spokes, ends = append(spokes, pair.Open(t, roceConfig(t, pair.Config{Size: size}))), append(ends, hub.Sibling(provider.QPInitAttr{}))
		pair.Connect(spokes[i], ends[i])
		pair.Fill(spokes[i].Buf, byte(i))
	}
	for range rounds {
		for i, spoke := range spokes {
			write, read := spoke.Request(verbs.OpWrite, hub, size), ends[i].Request(verbs.OpRead, spoke, size)
			write.RemoteAddr, read.SGList = write.RemoteAddr+uint64(2*i*size), hub.Range((2*i+1)*size, size)
			spoke.Post(write)
			ends[i].Post(read)
		}
	}
	for i, spoke := range spokes {
		for range rounds {
			spoke.Sent(verbs.Success)
			ends[i].Sent(verbs.Success)
		}
		requireSame(t, spoke.Buf, hub.Buf[2*i*size:][:size])
		requireSame(t, spoke.Buf, hub.Buf[(2*i+1)*size:][:size])
	}
}

func TestEveryTransportOnRoCE(t *testing.T) {
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
		a, b := pair.New(t, roceConfig(t, pair.Config{Type: kind}))
		exchange(t, a, b, 1)
		moveTo(t, a, verbs.StateReset)
		moveTo(t, b, verbs.StateReset)
		pair.Connect(a, b)
		exchange(t, b, a, 2)
		assert.Equal(t, verbs.LinkRoCE, a.QP.Stats().Link)
	}
}

func TestANAKLeavesAQPThatHasEnded(t *testing.T) {
	a, b := pair.New(t, roceConfig(t, pair.Config{Options: []provider.Option{provider.WithTimeout(time.Hour)}}))
	b.PostRecv(0, 0, 100)
	invalidate := a.Request(verbs.OpSendInv, b, 8)
	invalidate.InvalidateRKey = b.MR.RKey() // which is no window's
	a.Post(invalidate)
	a.Sent(verbs.RemAccessErr)
	b.Received(verbs.LocAccessErr)
}

func TestWhatRoCERefuses(t *testing.T) {
	for name, option := range map[string]provider.Option{
		"TCPVERBS_CC": provider.WithCongestionControl("reno"), "TCPVERBS_MULTIPATH": provider.WithMultipath(true), "TCPVERBS_LOCAL": provider.WithLocal("shm"),
		"TCPVERBS_PORTS": provider.WithPorts(1, 2), "TCPVERBS_TCP_OPTION": provider.WithTCPOption(true), "no encryption": provider.WithKeyFile("job.key"),
	} {
		_, err := provider.Open(pair.OnRoCE(pair.Config{Options: []provider.Option{option}}).Options...)
		assert.ErrorContains(t, err, name)
	}
	a, b := pair.New(t, roceConfig(t, pair.Config{Type: verbs.UD}))
	assert.ErrorIs(t, a.QP.AttachMcast(verbs.GID{0: 0xFF, 15: 1}), syscall.EOPNOTSUPP)
	assert.ErrorIs(t, a.QP.SetCongestionControl("reno"), syscall.EOPNOTSUPP)
	_, err := a.PD.CreateQP(provider.QPInitAttr{Type: verbs.XRCSend, SendCQ: a.SendCQ, RecvCQ: a.RecvCQ})
	require.ErrorIs(t, err, syscall.EOPNOTSUPP)
	a.Post(a.Request(verbs.OpSend, b, 4097))
	a.Sent(verbs.LocLenErr)
}

// A card drops what comes for a QP in ERR. If it waited in our socket, a stale NAK would fail the next request with its PSN.
func TestRoCEQPsThatAreResetHearNothingOld(t *testing.T) {
	a, b := tuned(t, roceConfig(t, pair.Config{}), func(_, _ *verbs.QPAttr) {})
	for i := range 300 {
		b.PostRecv(0, 0, 1)
		a.Post(a.Request(verbs.OpSend, b, 2))
		for a.SendCQ.Poll(make([]verbs.WC, 1)) == 0 { // spinning keeps the background thread from reading
			b.RecvCQ.Poll(nil)
		}
		for _, ends := range [][2]*pair.End{{b, a}, {a, b}} {
			require.NoError(t, ends[0].QP.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState))
			climb(t, ends[0], towards(ends[1]), verbs.StateRTS)
		}
		exchange(t, a, b, byte(i))
		for _, ends := range [][2]*pair.End{{b, a}, {a, b}} {
			require.NoError(t, ends[0].QP.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState))
		}
		climb(t, a, towards(b), verbs.StateRTS)
		climb(t, b, towards(a), verbs.StateRTS)
	}
}
