package host

import (
	"cmp"
	"hash/fnv"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Port is a device's port at one moment.
type Port struct {
	netif.Interface
	GIDs []Entry
}

// view is the latest reading of the machine, which a Host and its copies share.
type view struct {
	table atomic.Pointer[netif.Table]
	iface atomic.Pointer[netif.Interface]
	downs atomic.Int32 // injected faults that hold the port down
}

// Port returns the port as of the last Refresh.
func (h *Host) Port() Port {
	p := Port{Interface: *h.view.iface.Load(), GIDs: make([]Entry, h.GIDTable())}
	p.Up = p.Up && !h.HeldDown()
	for i := range p.GIDs {
		if e := h.GID(i); e.Addr.IsValid() && h.Owns(e.Addr) {
			p.GIDs[i] = e
		}
	}
	return p
}

// HoldDown adds a reason for the port to be down whatever its interface does, or with -1 takes one away.
// It reports whether that changes HeldDown.
func (h *Host) HoldDown(change int32) bool { return h.view.downs.Add(change) == max(change, 0) }

// HeldDown reports whether there is such a reason.
func (h *Host) HeldDown() bool { return h.view.downs.Load() > 0 }

// InterfaceOf returns the interface that has one of the host's addresses.
func (h *Host) InterfaceOf(addr netip.Addr) netif.Interface {
	table := h.view.table.Load()
	if index := table.IndexOf(addr); index != h.Iface.Index {
		return table.Describe(index)
	}
	return *h.view.iface.Load()
}

// Refresh reads the machine again. If that fails, the last reading stands.
func (h *Host) Refresh() {
	if table, err := netif.Read(); err == nil {
		h.see(table, table.Describe(h.Iface.Index))
	}
}

func (h *Host) see(table *netif.Table, iface netif.Interface) {
	h.view.table.Store(table)
	h.view.iface.Store(&iface)
	if h.Iface.Whole {
		for _, addr := range table.AddrsOf(h.Iface.Index) {
			h.GIDIndex(addr)
		}
	}
}

// Watch keeps the port up to date, and calls changed after each reading, until stop. Where the
// kernel will not tell of changes, the port stays as it is.
func (h *Host) Watch(changed func(before, after Port)) (stop func()) {
	var mu sync.Mutex
	before := h.Port()
	look := func() {
		mu.Lock()
		defer mu.Unlock()
		h.Refresh()
		after := h.Port()
		after.Up = h.view.iface.Load().Up // whoever holds it down raises the events for that
		changed(before, after)
		before = after
	}
	stop, err := netif.Watch(h.Iface.Index, look)
	if err != nil {
		h.Log.Infof("the port will not follow its interface: %v", err)
		return func() {}
	}
	look() // for what has changed since New
	return stop
}

// MTU returns the interface's, as of the last Refresh.
func (h *Host) MTU() int { return h.view.iface.Load().MTU }

// ActiveMTU returns the port's. On the RoCE wire, and in strict mode unless a card has one, a RoCE packet of that size fits the interface.
func (h *Host) ActiveMTU() verbs.MTU {
	const headers = 96 // as Linux counts them: GRH, UDP, BTH, XRCETH, AtomicETH and ICRC
	mtu := min(h.Card.MTU(like.ActiveMTU), h.Card.MTU(like.MaxMTU))
	fitted := h.Settings.Wire == settings.WireRoCE || h.Settings.Strict && (h.Card == nil || h.Card.Values[like.ActiveMTU] == 0)
	for fitted && mtu > verbs.MTU256 && 128<<mtu > h.MTU()-headers {
		mtu--
	}
	return mtu
}

// Speed returns the interface's in Mbit/s, or a guess where it has none.
func (p Port) Speed() int { return cmp.Or(p.SpeedMbps, 10_000) }

// GUID returns the device's, which follows from its first address and any card's name.
func (h *Host) GUID() uint64 {
	const localOUI = 0x027476 // locally administered, so it is nobody's
	gid, sum := h.Iface.Addr.As16(), fnv.New64a()
	if h.Card != nil {
		_, _ = sum.Write([]byte(h.Name))
	}
	_, _ = sum.Write(gid[:])
	return localOUI<<40 | sum.Sum64()>>24
}

// Link returns the width and lane speed, in the codes of ibv_port_attr, of the slowest InfiniBand
// link that is at least as fast as the port, and what sysfs calls it.
func (p Port) Link() (width, speed uint8, name string) {
	const x1, x4 = 1, 2
	const sdr, ddr, fdr10, edr, hdr, ndr = 1, 2, 8, 32, 64, 128
	for _, link := range []struct {
		mbps         int
		width, speed uint8
		name         string
	}{
		{2_500, x1, sdr, "1X SDR"}, {5_000, x1, ddr, "1X DDR"}, {10_000, x1, fdr10, "1X FDR10"}, {20_000, x4, ddr, "4X DDR"},
		{25_000, x1, edr, "1X EDR"}, {40_000, x4, fdr10, "4X FDR10"}, {50_000, x1, hdr, "1X HDR"}, {100_000, x4, edr, "4X EDR"},
		{200_000, x4, hdr, "4X HDR"},
	} {
		if p.Speed() <= link.mbps {
			return link.width, link.speed, link.name
		}
	}
	return x4, ndr, "4X NDR"
}
