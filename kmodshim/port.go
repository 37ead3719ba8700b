package kmodshim

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the device's port: its events, and the TCP port at which its GIDs are reached.

// SourceGID returns the address of the GID that has an index, or zero.
func (d *Device) SourceGID(index uint8) verbs.GID {
	if addr := d.host.GID(int(index)).Addr; addr.IsValid() {
		return verbs.GIDOf(addr)
	}
	return verbs.GID{}
}

func (d *Device) portChanged(before, after host.Port) {
	if after.Up != before.Up {
		d.Raise(Event{Type: map[bool]verbs.EventType{true: verbs.EventPortActive, false: verbs.EventPortErr}[after.Up]})
	}
	changed := false
	for i, was := range before.GIDs { // the default device's further entries come by the program's own calls
		changed = changed || was != after.GIDs[i] && (was.Addr.IsValid() || after.GIDs[i].Addr == d.host.Addr || !d.host.Roams())
	}
	if !changed {
		return
	}
	d.Raise(Event{Type: verbs.EventGIDChange})
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.listeners) > 0 {
		if err := d.listenAtAll(); err != nil {
			d.log.Warnf("peers cannot reach a new address of %s: %v", d.host.Name, err)
		}
	}
}

// claimSlot takes the first TCP port that is free at all of the device's addresses. The caller holds d.mu.
func (d *Device) claimSlot() error {
	for slot := 0; len(d.listeners) == 0; slot++ {
		if slot == d.host.Slots() {
			return fault.New(syscall.EADDRINUSE, "TCP ports %d to %d of %v are all taken; each open device needs one, so widen TCPVERBS_PORTS",
				d.host.SlotPort(0), d.host.SlotPort(slot-1), d.host.Addr)
		}
		d.slot = slot
		if err := d.listenAtAll(); err != nil {
			d.stopListening()
			if !errors.Is(err, syscall.EADDRINUSE) {
				return err
			}
		}
	}
	return nil
}

func (d *Device) listenAtAll() error {
	h := d.host
	// Further paths, and connections that rdma_cm makes, arrive at the host's other addresses.
	if h.Roams() || h.Settings.Multipath && !h.Addr.IsLoopback() {
		err := d.listenAt(netip.IPv6Unspecified())
		if errors.Is(err, syscall.EAFNOSUPPORT) {
			err = d.listenAt(netip.IPv4Unspecified())
		}
		return err
	}
	var err error
	if len(d.listeners) == 0 {
		err = d.listenAt(h.Addr)
	}
	for _, e := range h.Port().GIDs {
		if e.Addr.IsValid() && err == nil {
			err = d.listenAt(e.Addr)
		}
	}
	return err
}

func (d *Device) listenAt(addr netip.Addr) (err error) {
	if d.listeners[addr] != nil {
		return nil
	}
	l, err := greet.Listen(d.host, netip.AddrPortFrom(addr, d.host.SlotPort(d.slot)), d.answer)
	if err == nil {
		d.listeners[addr] = l
	}
	return err
}

func (d *Device) stopListening() {
	for _, l := range d.listeners {
		_ = l.Close()
	}
	clear(d.listeners)
}
