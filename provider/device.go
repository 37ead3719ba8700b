package provider

import (
	"cmp"
	"context"
	"hash/fnv"
	"net/netip"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/host"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const maxMcastAttach = 1024

var limits = [kindCount]int{
	kindListener: 1 << 16, kindConn: kmodshim.MaxQP, kindQP: kmodshim.MaxQP, kindSRQ: 1 << 16, kindCQ: 1 << 16, kindChannel: 1 << 16,
	kindMW: mem.MaxKeys / 2, kindMR: mem.MaxKeys / 2, kindAH: 1 << 20, kindPD: 1 << 16,
}

// Device is an open tcpverbs device, as an ibv_context is. It has one port and one
// GID, and takes one TCP port from its first QP on.
type Device struct {
	shim       *kmodshim.Device
	keys       mem.Table
	manager    *cm.Manager
	unregister func()

	mu       sync.Mutex
	objects  [kindCount]map[*object]struct{}
	attached int // to multicast groups
	closed   bool
}

// Open opens the device with the TCPVERBS_ settings of the environment, and then
// opts. Each call gives an independent device.
func Open(opts ...Option) (*Device, error) {
	settings, err := resolve(opts)
	if err != nil {
		return nil, err
	}
	h, err := host.New(settings)
	if err != nil {
		return nil, err
	}
	d := new(Device)
	if d.shim, err = kmodshim.Open(h); err != nil {
		return nil, err
	}
	for k := range d.objects {
		d.objects[k] = map[*object]struct{}{}
	}
	d.manager = cm.New(h, func(qpn uint32, peerLeaves bool) { kmodshim.SyncAcks(d.GID(), qpn, peerLeaves) })
	d.unregister = stat.Register(statSource{d})
	return d, nil
}

// Close closes the device and every object on it. It waits up to a second for
// the last bytes to reach the peers.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return ErrClosed
	}
	d.closed = true
	for _, objects := range d.objects {
		for o := range objects {
			_ = o.closeLocked() // whatever used it has gone before it
		}
	}
	d.unregister()
	d.shim.Close()
	return nil
}

// Name returns the name by which verbs programs know the device.
func (d *Device) Name() string { return "tcpverbs0" }

// Addr returns the device's IP address.
func (d *Device) Addr() netip.Addr { return d.shim.Host().Addr }

// GID returns the device's address as a GID.
func (d *Device) GID() verbs.GID { return d.shim.GID }

// IO returns the I/O engine in use: "uring" or "epoll".
func (d *Device) IO() string { return string(d.shim.IO()) }

// Attr returns the device's identity and limits.
func (d *Device) Attr() verbs.DeviceAttr {
	const guessedMbps = 10_000
	const localOUI = 0x027476 // locally administered, so it is nobody's
	iface, sum := d.shim.Host().Iface, fnv.New64a()
	_, _ = sum.Write(d.shim.GID[:])
	return verbs.DeviceAttr{
		GUID: localOUI<<40 | sum.Sum64()>>24, Interface: iface.Name, SpeedMbps: cmp.Or(iface.SpeedMbps, guessedMbps), MTU: verbs.MTU4096,
		MaxMessage: framing.MaxMessage, MaxInline: qp.MaxInline, MaxSGE: qp.MaxSGE, MaxWR: qp.MaxWR, MaxCQE: queue.MaxCQE,
		MaxRdAtomic: framing.MaxReads, MaxMcastAttach: maxMcastAttach,
		MaxQP: limits[kindQP], MaxCQ: limits[kindCQ], MaxPD: limits[kindPD], MaxMR: limits[kindMR], MaxMW: limits[kindMW],
		MaxSRQ: limits[kindSRQ], MaxAH: limits[kindAH],
	}
}

var clockStart = time.Now()

// Clock reads the clock that stamps completions. It counts from 1970, and does
// not follow later changes to the system's time.
func (d *Device) Clock() time.Duration {
	return time.Duration(clockStart.UnixNano()) + time.Since(clockStart)
}

// Stats returns a snapshot of every QP of the device.
func (d *Device) Stats() []verbs.QPStats { return d.shim.Stats() }

// AsyncEvent is an asynchronous event. One of the three objects is set.
type AsyncEvent struct {
	Type verbs.EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
}

// NextEvent waits for the next asynchronous event. Events need no acknowledgement,
// and closing an object withdraws its own.
func (d *Device) NextEvent(ctx context.Context) (AsyncEvent, error) {
	e, err := d.shim.Events.Wait(ctx)
	event := AsyncEvent{Type: e.Type}
	event.QP, _ = e.Owner.(*QP)
	event.CQ, _ = e.Owner.(*CQ)
	event.SRQ, _ = e.Owner.(*SRQ)
	return event, err
}

type statSource struct{ d *Device }

func (s statSource) Snapshot() stat.Snapshot {
	return stat.Snapshot{Device: s.d.Name(), Addr: s.d.Addr().String(), IO: s.d.IO(), QPs: s.d.Stats()}
}
