// Package host checks settings against this machine and holds the result: the
// address, ports, key and socket options that every connection of a device shares.
package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/tcpbind/option"
)

// maxSlots is what the ten slot bits of a QP number can name.
const maxSlots = 1 << 10

// Host is one device's place on the network. Its fields do not change, and it may be copied.
type Host struct {
	Name     string            // of the device
	Settings settings.Settings // Multipath is false where it cannot be had
	Log      *diag.Logger
	Addr     netip.Addr // its first address; never IPv4-mapped, never with a zone
	Iface    netif.Interface
	Card     *like.Card  // that it poses as, or nil
	Key      *secure.Key // nil for plain text
	names    []string    // of all the process's devices

	// Open sets these.
	Faults *inject.Set
	Trace  *trace.Writer  // or nil
	Option *option.Writer // or nil

	Checker *check.Checker // or nil; the provider sets it

	view *view
	gate *gate
}

// New is All for the Main device alone.
func New(s settings.Settings) (*Host, error) {
	all, err := All(s)
	if err != nil {
		return nil, err
	}
	return Main(all), nil
}

// Main returns the first device that is not a card whose port is down.
func Main(all []*Host) *Host {
	return all[max(0, slices.IndexFunc(all, func(h *Host) bool { return !h.Card.IsDown() }))]
}

// All picks the devices' addresses, reads the key, and checks the congestion control and
// Multipath TCP. It opens nothing that lasts.
func All(s settings.Settings) ([]*Host, error) {
	s.Strict = s.Strict || s.Check
	table, err := netif.Read()
	if err != nil {
		return nil, err
	}
	ifaces, err := table.Devices(s.Addr)
	if err != nil {
		return nil, fmt.Errorf("TCPVERBS_ADDR: %w", err)
	}
	if err := CheckWire(s); err != nil {
		return nil, fmt.Errorf("TCPVERBS_WIRE: %w", err)
	}
	if err := tcpbind.CheckCC(s.CC); err != nil {
		return nil, fmt.Errorf("TCPVERBS_CC: %w", err)
	}
	if err := checkOption(s); err != nil {
		return nil, fmt.Errorf("TCPVERBS_TCP_OPTION: %w", err)
	}
	common := Host{Settings: s, Log: diag.New(s.Log), gate: new(gate)}
	if s.Logger != nil {
		common.Log = diag.NewSlog(s.Logger)
	}
	if err := common.loadKey(); err != nil {
		return nil, fmt.Errorf("TCPVERBS_KEY_FILE: %w", err)
	}
	common.checkMultipath()
	all, err := devices(common, table, ifaces)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, h := range all {
		names = append(names, h.Name)
	}
	for _, h := range all {
		h.names = names
	}
	return all, nil
}

// Open readies devices from one call of All for use, rather than for listing. They share one set
// of faults, which has no rules yet.
func Open(all ...*Host) (err error) {
	first := all[0]
	first.tellUnmatched()
	if name := first.Settings.Trace; name != "" {
		if first.Trace, err = trace.Open(name); err != nil {
			return fmt.Errorf("TCPVERBS_TRACE: %w", err)
		}
		first.Log.Copy = first.Trace.Notef
	}
	if first.Settings.TCPOption {
		if first.Option, err = option.Load(); err != nil {
			return fmt.Errorf("TCPVERBS_TCP_OPTION: %w", err)
		}
	}
	faults := inject.NewSet(first.Log, first.names...)
	for _, h := range all {
		h.Faults, h.Trace, h.Option = faults, first.Trace, first.Option
	}
	return nil
}

// CheckWire refuses the settings that RoCE cannot honour.
func CheckWire(s settings.Settings) error {
	if s.Wire != settings.WireRoCE {
		return nil
	} else if s.KeyFile != "" {
		return errors.New("RoCE has no encryption, so it cannot go with TCPVERBS_KEY_FILE")
	}
	for _, other := range []struct {
		name string
		set  bool
	}{
		{"PORTS", s.Ports != settings.Default().Ports}, {"LOCAL", s.Local != settings.LocalAuto},
		{"CC", s.CC != ""}, {"MULTIPATH", s.Multipath}, {"LANES", s.Lanes > 1}, {"TCP_OPTION", s.TCPOption},
	} {
		if other.set {
			return fmt.Errorf("%s%s is for the TCP wire, and cannot go with roce", settings.Prefix, other.name)
		}
	}
	return nil
}

func checkOption(s settings.Settings) error {
	switch {
	case !s.TCPOption:
		return nil
	case s.KeyFile != "":
		return errors.New("it would show what TLS hides, so it cannot go with TCPVERBS_KEY_FILE")
	case s.Multipath:
		return errors.New("TCPVERBS_MULTIPATH leaves no room for it")
	}
	return option.Check()
}

// From returns a copy of h whose connections leave from another of the host's addresses.
func (h *Host) From(addr netip.Addr) *Host {
	from := *h
	from.Addr = addr
	return &from
}

func (h *Host) loadKey() (err error) {
	path := h.Settings.KeyFile
	if path == "" {
		return nil
	}
	if h.Key, err = secure.Load(path); err == nil && secure.Exposed(path) {
		h.Log.Warnf("every user of this machine may read the key file %s; chmod 600 it", path)
	}
	return err
}

func (h *Host) checkMultipath() {
	if !h.Settings.Multipath {
		return
	}
	if h.Settings.Rate != 0 {
		h.Log.Warnf("the kernel cannot limit the rate of Multipath TCP; using plain TCP, since TCPVERBS_RATE is set")
		h.Settings.Multipath = false
	} else if err := tcpbind.CheckMultipath(); err != nil {
		h.Log.Warnf("Multipath TCP is not available (%v); using plain TCP", err)
		h.Settings.Multipath = false
	}
}

// Slots returns how many devices with queue pairs can share the address.
func (h *Host) Slots() int { return min(h.Settings.Ports.Len()/2, maxSlots) }

// SlotPort returns the TCP port of a slot, which must be below Slots.
func (h *Host) SlotPort(slot int) uint16 { return h.Settings.Ports.First + uint16(slot) }

// CMPorts returns the ports after the slots, where the connection manager listens.
func (h *Host) CMPorts() settings.PortRange {
	return settings.PortRange{First: h.SlotPort(h.Slots()), Last: h.Settings.Ports.Last}
}

// Options returns the socket options that the settings ask for.
func (h *Host) Options() tcpbind.Options {
	o := tcpbind.Options{CC: h.Settings.CC, Rate: h.Settings.Rate, Multipath: h.Settings.Multipath}
	if h.Option != nil {
		o.Marker = h.Option
	}
	return o
}

// IsLocal reports whether addr belonged to this machine at the last Refresh.
func (h *Host) IsLocal(addr netip.Addr) bool { return h.view.table.Load().Contains(addr) }
