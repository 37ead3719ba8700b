package provider_test

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const smallCard = `hca_id: small_0
max_mr_size: 0x100000
max_qp: 3
max_qp_wr: 100
device_cap_flags: 0x00000000
max_sge: 3
max_sge_rd: 2
max_cq: 7
max_cqe: 65536
max_mr: 2
max_pd: 2
max_qp_rd_atom: 2
max_qp_init_rd_atom: 4
atomic_cap: ATOMIC_NONE (0)
max_mcast_grp: 2
max_ah: 1
max_srq: 1
max_srq_wr: 50
max_srq_sge: 2
general_odp_caps:
rc_odp_caps:
maximum available device memory: 128Bytes
active_mtu: 1024 (3)
max_msg_sz: 0x8000
GID[  0]: fe80::1, RoCE v1
GID[  3]: ::ffff:192.0.2.1, RoCE v2
`

func like(t *testing.T, c pair.Config, text string) pair.Config {
	path := filepath.Join(t.TempDir(), "card")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	c.Options = append(c.Options, provider.WithLike(path))
	return c
}

func TestACardsSizesAreEnforced(t *testing.T) {
	e := pair.Open(t, like(t, pair.Config{}, smallCard))
	big := pair.Memory(t, 1<<20+1)
	makeQP := func(c verbs.QPCap) (io.Closer, error) {
		return e.PD.CreateQP(provider.QPInitAttr{Cap: c, SendCQ: e.SendCQ, RecvCQ: e.RecvCQ})
	}
	connect := func(attr verbs.QPAttr) (io.Closer, error) {
		q := must(e.PD.CreateQP(provider.QPInitAttr{SendCQ: e.SendCQ, RecvCQ: e.RecvCQ}))
		attr.Port, attr.AH, attr.PathMTU = 1, verbs.AHAttr{Global: true, GID: e.Device.GID(), SGIDIndex: 3}, max(attr.PathMTU, verbs.MTU256)
		for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
			if err := q.Modify(attr, qp.Needs(verbs.RC, attr.State)); err != nil {
				return nil, errors.Join(err, q.Close())
			}
		}
		return q, nil
	}
	for name, c := range map[string]struct {
		most uint32
		make func(n uint32) (io.Closer, error)
	}{
		"max_send_wr":        {100, func(n uint32) (io.Closer, error) { return makeQP(verbs.QPCap{MaxSendWR: n}) }},
		"max_recv_wr":        {100, func(n uint32) (io.Closer, error) { return makeQP(verbs.QPCap{MaxRecvWR: n}) }},
		"max_send_sge":       {3, func(n uint32) (io.Closer, error) { return makeQP(verbs.QPCap{MaxSendSGE: n}) }},
		"max_recv_sge":       {3, func(n uint32) (io.Closer, error) { return makeQP(verbs.QPCap{MaxRecvSGE: n}) }},
		"max_cqe":            {65536, func(n uint32) (io.Closer, error) { return e.Device.CreateCQ(int(n)) }},
		"cqe is":             {65536, func(n uint32) (io.Closer, error) { return io.NopCloser(nil), e.SendCQ.Resize(int(n)) }},
		"max_srq_wr":         {50, func(n uint32) (io.Closer, error) { return e.PD.CreateSRQ(verbs.SRQAttr{MaxWR: n}) }},
		"max_srq_sge":        {2, func(n uint32) (io.Closer, error) { return e.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 1, MaxSGE: n}) }},
		"max_mr_size":        {1 << 20, func(n uint32) (io.Closer, error) { return e.PD.RegMR(big[:n], 0) }},
		"the length":         {1 << 20, func(n uint32) (io.Closer, error) { return io.NopCloser(nil), e.MR.Rereg(nil, big[:n], 0) }},
		"device memory":      {128, func(n uint32) (io.Closer, error) { return e.Device.AllocDM(int(n)) }},
		"max_rd_atomic":      {4, func(n uint32) (io.Closer, error) { return connect(verbs.QPAttr{MaxRdAtomic: uint8(n)}) }},
		"max_dest_rd_atomic": {2, func(n uint32) (io.Closer, error) { return connect(verbs.QPAttr{MaxDestRdAtomic: uint8(n)}) }},
		"active_mtu":         {uint32(verbs.MTU1024), func(n uint32) (io.Closer, error) { return connect(verbs.QPAttr{PathMTU: verbs.MTU(n)}) }},
	} {
		_, err := c.make(c.most + 1)
		assert.ErrorIs(t, err, syscall.EINVAL, name)
		assert.ErrorContains(t, err, name)
		made, err := c.make(c.most)
		require.NoError(t, err, name)
		require.NoError(t, made.Close())
	}
}

func TestACardsCountsAndFeaturesAreEnforced(t *testing.T) {
	e := pair.Open(t, like(t, pair.Config{Type: verbs.UD}, smallCard))
	assert.Equal(t, "small_0", e.Device.Name())
	var srq *provider.SRQ
	group := verbs.GID{10: 0xFF, 0xFF, 239, 1, 2}
	for name, c := range map[string]struct {
		left int
		make func() error
	}{
		"QPs":     {2, func() error { return second(e.PD.CreateQP(provider.QPInitAttr{SendCQ: e.SendCQ, RecvCQ: e.RecvCQ})) }},
		"CQs":     {5, func() error { return second(e.Device.CreateCQ(1)) }},
		"PDs":     {1, func() error { return second(e.Device.AllocPD()) }},
		"regions": {1, func() error { return second(e.PD.RegMR(e.Buf, 0)) }},
		"handles": {1, func() error { return second(e.PD.CreateAH(verbs.AHAttr{LID: 1})) }},
		"groups":  {2, func() error { group[15]++; return e.QP.AttachMcast(group) }},
		"SRQs": {1, func() error {
			made, err := e.PD.CreateSRQ(verbs.SRQAttr{MaxWR: 1})
			srq = cmp.Or(made, srq)
			return err
		}},
	} {
		for range c.left {
			require.NoError(t, c.make(), name)
		}
		assert.ErrorIs(t, c.make(), syscall.ENOMEM, name)
	}
	for i, err := range []error{
		srq.Resize(2), second(e.Device.OpenXRCD()), second(e.PD.AllocMW(verbs.MWType2)), e.MR.Rereg(nil, nil, verbs.AccessOnDemand),
	} {
		assert.ErrorIs(t, err, syscall.EOPNOTSUPP, i)
	}
}

func TestRequestsBeyondACardFail(t *testing.T) {
	a, b := pair.New(t, like(t, pair.Config{}, smallCard))
	assert.ErrorIs(t, a.QP.PostSend(a.Request(verbs.OpFetchAdd, b, 8)), provider.ErrInvalid)
	a.Do(a.Request(verbs.OpWrite, b, 0x8000))
	a.Post(a.Request(verbs.OpWrite, b, 0x8001))
	a.Sent(verbs.LocLenErr)

	a, b = pair.New(t, a.Config)
	read := a.Request(verbs.OpRead, b, 1)
	read.SGList = slices.Repeat(read.SGList, 2)
	a.Do(read)
	read.SGList = append(read.SGList, read.SGList[0])
	a.Post(read)
	a.Sent(verbs.LocQPOpErr)

	a, b = pair.Open(t, pair.Config{Ports: a.Config.Ports}), pair.Open(t, a.Config)
	pair.Connect(a, b)
	a.Do(a.Request(verbs.OpWrite, b, 8))
	a.Post(a.Request(verbs.OpFetchAdd, b, 8))
	a.Sent(verbs.RemInvReqErr)

	a, b = pair.New(t, like(t, pair.Config{Type: verbs.UD}, smallCard))
	send := a.Request(verbs.OpSend, b, 1024)
	send.Dest.GID = b.Device.Port().GIDs[0]
	require.True(t, send.Dest.GID.Addr().IsLinkLocalUnicast())
	b.PostRecv(0, 0, 2048)
	a.Do(send)
	b.Received(verbs.Success)
	a.Post(a.Request(verbs.OpSend, b, 1025))
	a.Sent(verbs.LocLenErr)
}

func TestABlockingCallThatTheCardLacksFailsAlone(t *testing.T) {
	ctx := pair.Context(t)
	a, b := callers(t, like(t, pair.Config{}, "hca_id: plain_0\natomic_cap: ATOMIC_NONE\n"), provider.ConnAttr{})
	sent := inBackground(1, func() error { return a.Send(ctx, []byte("waits")) })
	awaitQueued(t, a.QP, 1)
	_, err := a.FetchAdd(ctx, a.there, 1)
	assert.ErrorIs(t, err, provider.ErrInvalid)
	assert.Equal(t, 5, must(b.Recv(ctx, make([]byte, 5))))
	assert.NoError(t, sent()[0])
}
