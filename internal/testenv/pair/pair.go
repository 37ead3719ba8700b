// Package pair gives tests queue pairs on real loopback sockets.
package pair

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// QKey is the Q_Key of every UD queue pair that New makes.
const QKey = 0x11111111

// Config shapes an End. The zero value is an RC queue pair with 64 KiB of memory.
type Config struct {
	IO      string            // the I/O engine
	Ports   testenv.PortRange // zero reserves a new range; ends that talk must share one
	Options []provider.Option // applied last
	Type    verbs.QPType
	Cap     verbs.QPCap
	Size    int // of Buf
}

// End is a queue pair with a CQ each way and a region that grants every right. It is closed when
// the test ends, and its methods fail the test, so call them on the test's goroutine.
type End struct {
	Config Config // with its defaults filled in, for making a peer
	Device *provider.Device
	PD     *provider.PD
	SendCQ *provider.CQ
	RecvCQ *provider.CQ
	QP     *provider.QP
	MR     *provider.MR
	Buf    []byte

	t testing.TB
}

// New returns two ends on devices of their own, connected to each other or, for UD, ready.
func New(t testing.TB, c Config) (a, b *End) {
	t.Helper()
	a = Open(t, c)
	b = Open(t, a.Config)
	Connect(a, b)
	return a, b
}

// Open returns an end on a new device, with its queue pair in RESET.
func Open(t testing.TB, c Config) *End {
	t.Helper()
	if c.Ports == (testenv.PortRange{}) {
		c.Ports = testenv.Ports(t)
	}
	c.Size = cmp.Or(c.Size, 64<<10)
	buf := Memory(t, c.Size) // first, so that it is unmapped after the device has closed
	device, err := provider.Open(slices.Concat([]provider.Option{
		provider.WithAddr("127.0.0.1"), provider.WithPorts(c.Ports.First, c.Ports.Last), provider.WithIO(c.IO),
	}, c.Options)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = device.Close() })
	e := &End{Config: c, Device: device, Buf: buf, t: t}
	e.PD, err = device.AllocPD()
	require.NoError(t, err)
	e.MR, err = e.PD.RegMR(buf, verbs.AccessRemote|verbs.AccessMWBind)
	require.NoError(t, err)
	return e.Sibling(provider.QPInitAttr{})
}

// Sibling returns another end on the same device, domain and region. What attr leaves zero is
// made new or taken from the Config.
func (e *End) Sibling(attr provider.QPInitAttr) *End {
	e.t.Helper()
	attr.Type, attr.Cap = cmp.Or(attr.Type, e.Config.Type), cmp.Or(attr.Cap, e.Config.Cap)
	var err error
	for _, cq := range []**provider.CQ{&attr.SendCQ, &attr.RecvCQ} {
		if *cq == nil {
			*cq, err = e.Device.CreateCQ(1 << 16)
			require.NoError(e.t, err)
		}
	}
	sibling := *e
	sibling.SendCQ, sibling.RecvCQ = attr.SendCQ, attr.RecvCQ
	sibling.QP, err = e.PD.CreateQP(attr)
	require.NoError(e.t, err)
	return &sibling
}

// Connect brings both queue pairs to RTS.
func Connect(a, b *End) {
	a.t.Helper()
	if a.QP.Type() == verbs.UD {
		require.NoError(a.t, a.QP.Ready(QKey))
		require.NoError(a.t, b.QP.Ready(QKey))
		return
	}
	require.NoError(a.t, a.QP.Connect(b.QP.Endpoint()))
	require.NoError(a.t, b.QP.Connect(a.QP.Endpoint()))
}

// Range returns a scatter-gather list of one range of Buf.
func (e *End) Range(offset, length int) []verbs.SGE { return []verbs.SGE{e.MR.SGE(offset, length)} }

// Request returns a signalled request between the first length bytes of the two ends' buffers.
func (e *End) Request(op verbs.Opcode, peer *End, length int) verbs.SendWR {
	return verbs.SendWR{
		Opcode: op, Flags: verbs.SendSignaled, SGList: e.Range(0, length),
		RemoteAddr: peer.MR.Addr(), RKey: peer.MR.RKey(),
		Dest: verbs.Dest{GID: peer.Device.GID(), QPN: peer.QP.Num(), QKey: QKey},
	}
}

// Post posts send requests.
func (e *End) Post(wrs ...verbs.SendWR) {
	e.t.Helper()
	require.NoError(e.t, e.QP.PostSend(wrs...))
}

// PostRecv posts a receive into a range of Buf.
func (e *End) PostRecv(id uint64, offset, length int) {
	e.t.Helper()
	require.NoError(e.t, e.QP.PostRecv(verbs.RecvWR{ID: id, SGList: e.Range(offset, length)}))
}

// Do posts a request, signalled, and requires the next send completion to be a success.
func (e *End) Do(wr verbs.SendWR) verbs.WC {
	e.t.Helper()
	wr.Flags |= verbs.SendSignaled
	e.Post(wr)
	return e.Sent(verbs.Success)
}

// Sent waits for the next send completion, and requires its status.
func (e *End) Sent(want verbs.Status) verbs.WC {
	e.t.Helper()
	return e.next(e.SendCQ, want)
}

// Received waits for the next receive completion, and requires its status.
func (e *End) Received(want verbs.Status) verbs.WC {
	e.t.Helper()
	return e.next(e.RecvCQ, want)
}

func (e *End) next(cq *provider.CQ, want verbs.Status) verbs.WC {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	var wcs [1]verbs.WC
	if _, err := cq.Wait(ctx, wcs[:]); err != nil {
		e.t.Fatalf("waiting for %v: %v\n%+v", want, err, e.QP.Stats())
	}
	if wcs[0].Status != want {
		e.t.Fatalf("want %v, got %+v; the QP's error is: %v", want, wcs[0], e.QP.Err())
	}
	return wcs[0]
}

// Event waits for the device's next asynchronous event, and requires its type.
func (e *End) Event(want verbs.EventType) provider.AsyncEvent {
	e.t.Helper()
	event, err := e.Device.NextEvent(Context(e.t))
	require.NoError(e.t, err, "waiting for %v", want)
	require.Equal(e.t, want, event.Type)
	return event
}

// Context returns a context that ends with the test, or after testenv.Patience.
func Context(t testing.TB) context.Context { return Within(t, testenv.Patience) }

// Within returns a context that ends with the test, or after d.
func Within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// Memory maps zeroed pages until the test ends. Unlike the Go heap they are hidden from the race
// detector, which cannot see that a completion at one device follows a write at another.
func Memory(t testing.TB, size int) []byte {
	t.Helper()
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(buf) })
	return buf
}

// Fill fills p with bytes that depend on seed and have no period, and returns p.
func Fill(p []byte, seed byte) []byte {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p)
	return p
}
