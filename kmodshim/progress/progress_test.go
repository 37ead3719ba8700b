package progress_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	depth, slot = 64, 100 << 10
	patience    = 20 * time.Second
)

// choppy is a second kind of link, which often moves fewer bytes than it could.
type choppy struct {
	*tcpbind.Link
	random *rand.Rand
}

func (c choppy) some(p []byte) []byte {
	if c.random.IntN(2) == 0 {
		return p
	}
	return p[:1+c.random.IntN(len(p))]
}

func (c choppy) Send(p []byte) (int, unix.Errno)    { return sockio.Send(c.FD(), c.some(p)) }
func (c choppy) Receive(p []byte) (int, unix.Errno) { return sockio.Receive(c.FD(), c.some(p)) }

func (c choppy) Gather(parts [][]byte) (int, unix.Errno)  { return c.Send(parts[0]) }
func (c choppy) Scatter(parts [][]byte) (int, unix.Errno) { return c.Receive(parts[0]) }

// end is an RC queue pair with a group to itself, and no session.
type end struct {
	progress.QP
	t      *testing.T
	cq     *progress.CQ
	stream *stream.Connected
	conn   progress.Conn
	memory []byte
	region verbs.SGE
	broken chan error
}

func (e *end) String() string                                           { return "the QP" }
func (e *end) Posted(g *progress.Group)                                 { g.Note(e.Conn) }
func (e *end) Ended(g *progress.Group)                                  { g.Abort(e.Conn) }
func (e *end) Check(*progress.Group, time.Duration, time.Duration) bool { return false }

// strict fails the test on anything that its QP reports.
type strict struct{ t *testing.T }

func (s strict) Raise(e verbs.EventType) { s.t.Errorf("event %v", e) }
func (s strict) Failed(err error)        { s.t.Error(err) }
func (s strict) Now() time.Duration      { return progress.Now() }
func (s strict) Warn(why error)          { s.t.Error(why) }
func (s strict) Ended()                  { s.t.Error("the QP ended") }
func (s strict) SetTimer(time.Duration)  { s.t.Error("a request was refused") }
func (s strict) Background(_, _ func())  { s.t.Error("a request blocked") }

func newEngine() *progress.Engine {
	return progress.New(progress.Config{Log: diag.New(diag.Error), CheckEvery: time.Second})
}

func newEnd(t *testing.T, engine *progress.Engine, memory []byte, carrier link.Link) *end {
	e := &end{t: t, memory: memory, broken: make(chan error, 2)}
	domain, span := new(mem.Table).NewDomain(nil), mem.RangeOf(e.memory)
	region, err := domain.Register(span, verbs.AccessRemote)
	require.NoError(t, err)
	e.region = verbs.SGE{Addr: span.IOVA, LKey: region.Key()}
	e.cq, err = engine.NewCQ(queue.CQConfig{Size: 2 * depth}, nil, nil)
	require.NoError(t, err)
	e.Machine, err = qp.New(qp.Config{
		Sources: func(uint8) verbs.GID { return verbs.GID{15: 1} },
		Num:     2, Type: verbs.RC, SignalAll: true, SendCQ: e.cq.Queue(), RecvCQ: e.cq.Queue(), Domain: domain,
		Cap: verbs.QPCap{MaxSendWR: depth, MaxRecvWR: depth},
	}, strict{t})
	require.NoError(t, err)
	e.stream = stream.NewConnected(e.Machine)
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		next, err := e.Machine.Check(verbs.QPAttr{
			State: state, Port: 1, Access: verbs.AccessRemote, PathMTU: verbs.MTU1024, MaxRdAtomic: framing.MaxReads,
			AH: verbs.AHAttr{Global: true, GID: verbs.GID{0: 0x20, 15: 1}}, DestQPN: 2,
		}, qp.Needs(verbs.RC, state))
		require.NoError(t, err)
		e.Machine.Apply(next)
	}
	require.NoError(t, engine.Add(&e.QP, e, e.cq, e.cq))
	e.conn = progress.Conn{Link: carrier, QP: &e.QP, Protocol: e.stream, Broken: func(why error) { e.broken <- why }}
	g := e.Lock()
	defer g.Unlock()
	e.Conn = &e.conn
	g.Attach(e.Conn, nil)
	t.Cleanup(func() {
		g := e.Lock()
		g.Abort(e.Conn)
		g.Leave(&e.QP)
		g.Unlock()
		e.cq.Close()
	})
	return e
}

func connect(t *testing.T, seed uint64) (a, b *end) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	side := func(i int) link.Link {
		return choppy{tcpbind.NewLink(fds[i]), rand.New(rand.NewPCG(seed, uint64(i)))}
	}
	return newEnd(t, newEngine(), make([]byte, depth*slot), side(0)), newEnd(t, newEngine(), make([]byte, depth*slot), side(1))
}

func (e *end) list(i, size int) []verbs.SGE {
	return []verbs.SGE{{Addr: e.region.Addr + uint64(i*slot), Length: uint32(size), LKey: e.region.LKey}}
}

// post moves the start of slot i to or from the same slot of the peer.
func (e *end) post(op verbs.Opcode, peer *end, i, size int) {
	_, err := e.PostSend([]verbs.SendWR{{
		ID: uint64(i), Opcode: op, SGList: e.list(i, size), RemoteAddr: peer.list(i, size)[0].Addr, RKey: peer.region.LKey,
	}})
	require.NoError(e.t, err)
}

func (e *end) expect(i int) {
	_, err := e.PostRecv([]verbs.RecvWR{{ID: uint64(i), SGList: e.list(i, slot)}})
	require.NoError(e.t, err)
}

// await waits for the next completion, which must be that of slot i.
func (e *end) await(i int) {
	ctx, cancel := context.WithTimeout(e.t.Context(), patience)
	defer cancel()
	var wc [1]verbs.WC
	_, err := e.cq.Wait(ctx, wc[:])
	require.NoError(e.t, err)
	require.Equal(e.t, verbs.Success, wc[0].Status)
	require.EqualValues(e.t, i, wc[0].ID)
}

// snapshot copies the start of a slot, under the lock that the background thread writes with.
func (e *end) snapshot(i, size int) []byte {
	defer e.Lock().Unlock()
	return bytes.Clone(e.memory[i*slot:][:size])
}

func TestRequestsCrossALinkThatIsNoSocket(t *testing.T) {
	for seed := range uint64(10) {
		a, b := connect(t, seed)
		noise := rand.NewChaCha8([32]byte{byte(seed)})
		random := rand.New(noise)
		_, _ = noise.Read(a.memory)
		_, _ = noise.Read(b.memory)
		var sends []int
		var wanted [depth][]byte
		for i := range depth {
			size, op := 1+random.IntN([]int{64, 2000, slot}[random.IntN(3)]), []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead}[random.IntN(3)]
			if wanted[i] = a.snapshot(i, size); op == verbs.OpRead {
				wanted[i] = b.snapshot(i, size)
			} else if op == verbs.OpSend {
				b.expect(i)
				sends = append(sends, i)
			}
			a.post(op, b, i, size)
		}
		for i, want := range wanted { // while only the background thread serves b
			a.await(i)
			require.True(t, bytes.Equal(want, a.snapshot(i, len(want))) && bytes.Equal(want, b.snapshot(i, len(want))), "seed %d, slot %d", seed, i)
		}
		for _, i := range sends {
			b.await(i)
		}
	}
}

func TestDeferredPostsLeaveWhenThePollerDoes(t *testing.T) {
	a, b := connect(t, 0)
	burst := func() {
		for i := range depth {
			b.expect(i)
		}
		for i := range depth {
			a.post(verbs.OpSend, b, i, 8)
		}
	}
	drain := func(e *end) {
		for i := range depth {
			e.await(i)
		}
	}
	for start := time.Now(); ; {
		require.Less(t, time.Since(start), patience, "no post was ever deferred")
		burst()
		g := a.Lock()
		deferred, _ := a.Machine.Fresh()
		g.Unlock()
		if deferred > 0 {
			drain(b) // with no call on a
			return
		}
		var wcs [depth]verbs.WC
		for n := 0; n < depth; {
			n += a.cq.Poll(wcs[:])
		}
		drain(b)
		for range 10 { // empty polls earn the lease
			a.cq.Poll(wcs[:])
		}
	}
}

func TestOwnerHearsOnceThatItsLinkHasEnded(t *testing.T) {
	a, b := connect(t, 0)
	g := b.Lock()
	g.HangUp(b.Conn, b.stream.Farewell)
	g.Unlock()
	select {
	case why := <-a.broken:
		require.ErrorIs(t, why, stream.ErrGoodbye)
	case <-time.After(patience):
		t.Fatal("the goodbye did not arrive")
	}
	a.post(verbs.OpSend, b, 0, 8)
	require.Zero(t, a.cq.Poll(make([]verbs.WC, 1)))
	require.Empty(t, a.broken)
	require.Empty(t, b.broken)
}
