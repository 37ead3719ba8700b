package provider

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func (d *Device) limit(l like.Limit) int { return int(d.shim.Host().Limit(l)) }

// card returns the one that the device poses as, or nil.
func (d *Device) card() *like.Card { return d.shim.Host().Card }

func (d *Device) countLimits() [kindCount]int {
	return [kindCount]int{
		kindQP: d.limit(like.MaxQP), kindSRQ: d.limit(like.MaxSRQ), kindCQ: d.limit(like.MaxCQ), kindPD: d.limit(like.MaxPD),
		kindMW: d.limit(like.MaxMW), kindMR: d.limit(like.MaxMR), kindAH: d.limit(like.MaxAH),
		kindListener: 1 << 16, kindConn: host.MaxQP, kindChannel: 1 << 16, kindXRCD: 1 << 16,
		kindDM: 1 << 16, kindFlow: 1 << 16, kindCounters: 1 << 16, kindTable: 1 << 12, kindWQ: host.MaxQP,
	}
}

// Device is an open tcpverbs device, as an ibv_context is. It has one port, and takes one TCP port
// from its first QP on.
type Device struct {
	shim       *kmodshim.Device
	keys       mem.Table
	manager    *cm.Manager
	trace      *trace.Writer  // or nil
	check      *check.Checker // or nil
	unregister func()
	limits     [kindCount]int

	mu       sync.Mutex
	objects  [kindCount]map[*object]struct{}
	made     [kindCount]uint32
	attached int               // to multicast groups
	members  map[verbs.GID]int // of each
	dmTaken  int               // bytes
	closed   bool
}

// DeviceInfo describes a device that can be opened.
type DeviceInfo struct {
	Name      string
	Interface string
	Addr      netip.Addr // its first address
	GUID      uint64
}

// Devices lists the devices of the TCPVERBS_ settings of the environment, and then opts.
// There is one, unless [WithAddr] or [WithLike], or the variable of either, names more.
func Devices(opts ...Option) ([]DeviceInfo, error) {
	hosts, err := findHosts(opts)
	var list []DeviceInfo
	for _, h := range hosts {
		list = append(list, DeviceInfo{Name: h.Name, Interface: h.Iface.Name, Addr: h.Addr, GUID: h.GUID()})
	}
	return list, err
}

func findHosts(opts []Option) ([]*host.Host, error) {
	s, err := resolve(opts)
	if err != nil {
		return nil, err
	}
	return host.All(s)
}

// Open opens the first of the Devices, passing over cards whose ports are down. Each call gives an independent device.
func Open(opts ...Option) (*Device, error) {
	hosts, err := findHosts(opts)
	if err != nil {
		return nil, err
	}
	return open(host.Main(hosts), opts)
}

// OpenDevice opens the one of the Devices that has a name, or is on the interface of that name.
func OpenDevice(name string, opts ...Option) (*Device, error) {
	hosts, err := findHosts(opts)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(hosts, func(h *host.Host) bool { return h.Name == name || h.Iface.Name == name && !h.Card.IsDown() })
	if i < 0 {
		return nil, fault.New(syscall.ENODEV, "there is no device %q among the %d of TCPVERBS_ADDR and TCPVERBS_LIKE", name, len(hosts))
	}
	return open(hosts[i], opts)
}

func open(h *host.Host, opts []Option) (_ *Device, err error) {
	if logger := h.Settings.Logger; logger != nil {
		h.Log = diag.NewSlog(logger.With("device", h.Name))
	}
	if h.Settings.IO == settings.IOAuto && process.UnderSeccomp() {
		h.Settings.IO = settings.IOEpoll
	}
	if err := host.Open(h); err != nil {
		return nil, err
	}
	h.Checker = newChecker(h, opts)
	d := &Device{trace: h.Trace, check: h.Checker, keys: mem.Table{Strict: h.Settings.Strict}}
	if d.shim, err = kmodshim.Open(h); err != nil {
		return nil, err
	}
	d.limits, d.members = d.countLimits(), map[verbs.GID]int{}
	for k := range d.objects {
		d.objects[k] = map[*object]struct{}{}
	}
	d.manager = kmodshim.NewManager([]*host.Host{h})
	d.unregister = stat.Register(statSource{d})
	_ = d.traced(nil, "ibv_open_device(%s) addr=%v", h.Name, h.Addr)
	if err := d.shim.Inject(h.Settings.Faults); err != nil {
		return nil, errors.Join(fault.Invalid("TCPVERBS_FAULTS: %v", err), d.Close())
	}
	return d, nil
}

// Inject adds rules for faults, as [WithFaults] takes them. Their counts and times start now.
// The word "none" withdraws all rules.
func (d *Device) Inject(rules string) error {
	plan, err := inject.Parse(rules)
	if err != nil {
		return fault.Invalid("%v", err)
	}
	return d.shim.Inject(plan)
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
	_ = d.traced(nil, "ibv_close_device(%s)", d.Name())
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
func (d *Device) Name() string { return d.shim.Host().Name }

// Addr returns the device's first IP address.
func (d *Device) Addr() netip.Addr { return d.shim.Host().Addr }

// GID returns that address as a GID.
func (d *Device) GID() verbs.GID { return d.shim.GID }

// IO returns the I/O engine in use: "uring" or "epoll".
func (d *Device) IO() string { return string(d.shim.IO()) }

// Attr returns the device's identity and limits.
func (d *Device) Attr() verbs.DeviceAttr {
	h, limits := d.shim.Host(), &d.limits
	attr := verbs.DeviceAttr{
		GUID: h.GUID(), MAC: h.Iface.MAC, Interface: h.Iface.Name, SpeedMbps: h.Port().Speed(), MTU: h.ActiveMTU(),
		MaxMessage: uint32(h.Limit(like.MaxMessage)), MaxInline: qp.MaxInline, MaxSGE: d.limit(like.MaxSGE), MaxWR: d.limit(like.MaxQPWR), MaxCQE: d.limit(like.MaxCQE),
		MaxSRQWR: d.limit(like.MaxSRQWR), MaxSRQSGE: d.limit(like.MaxSRQSGE), MaxReadSGE: d.limit(like.MaxReadSGE), MaxMRSize: h.Limit(like.MaxMRSize),
		MaxRdAtomic: min(d.limit(like.MaxIssued), d.limit(like.MaxServed)), MaxMcastAttach: d.limit(like.MaxAttached),
		MaxQP: limits[kindQP], MaxCQ: limits[kindCQ], MaxPD: limits[kindPD], MaxMR: limits[kindMR], MaxMW: limits[kindMW],
		MaxSRQ: limits[kindSRQ], MaxAH: limits[kindAH], MaxDM: d.limit(like.DeviceMemory),
	}
	if h.Settings.Wire == settings.WireRoCE {
		attr.MaxMcastAttach = 0
	}
	if h.Key == nil {
		attr.MaxFlow, attr.MaxWQ, attr.MaxTSO = limits[kindFlow], limits[kindWQ], ethernet.MaxTSO
		attr.MaxIndirectionTables, attr.MaxIndirectionTableSize = limits[kindTable], maxIndirectionTableSize
	}
	return attr
}

// Port returns the state of the device's port.
func (d *Device) Port() verbs.PortAttr {
	p := d.shim.Host().Port()
	attr := verbs.PortAttr{Active: p.Up, SpeedMbps: p.Speed(), GIDs: make([]verbs.GID, len(p.GIDs))}
	for i, e := range p.GIDs {
		attr.GIDs[i] = e.GID()
	}
	return attr
}

var clockStart = time.Now()

// Clock reads the clock that stamps completions. It counts from 1970, and does
// not follow later changes to the system's time.
func (d *Device) Clock() time.Duration { return clockAt(time.Now()) }

func clockAt(t time.Time) time.Duration {
	return time.Duration(clockStart.UnixNano()) + t.Sub(clockStart)
}

// Stats returns a snapshot of every QP of the device.
func (d *Device) Stats() []verbs.QPStats { return d.shim.Stats() }

// AsyncEvent is an asynchronous event. One of the objects is set, unless it is the port's.
type AsyncEvent struct {
	Type verbs.EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	WQ   *WQ
}

// NextEvent waits for the next asynchronous event. Events need no acknowledgement,
// and closing an object withdraws its own.
func (d *Device) NextEvent(ctx context.Context) (AsyncEvent, error) {
	e, err := d.shim.Events.Wait(ctx)
	event := AsyncEvent{Type: e.Type}
	event.QP, _ = e.Owner.(*QP)
	event.CQ, _ = e.Owner.(*CQ)
	event.SRQ, _ = e.Owner.(*SRQ)
	event.WQ, _ = e.Owner.(*WQ)
	return event, err
}

type statSource struct{ d *Device }

func (s statSource) Inject(rules string) error { return s.d.Inject(rules) }

func (s statSource) Snapshot() stat.Snapshot {
	d := s.d
	return stat.Snapshot{
		Device: d.Name(), Addr: d.Addr().String(), IO: d.IO(), Traffic: d.shim.Traffic(), QPs: d.Stats(), Flows: d.shim.Flows(), BadPackets: d.shim.BadPackets(),
	}
}
