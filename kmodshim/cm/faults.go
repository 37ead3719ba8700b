package cm

import (
	"net/netip"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the failures that rules inject.

var errInjected = fault.New(syscall.ETIMEDOUT, "the fault was injected")

func injected(t EventType) Event {
	return Event{Type: t, Status: errnoStatus(syscall.ETIMEDOUT), Cause: errInjected}
}

// fails reports whether a rule strikes a step of an id that has its addresses.
func (id *ID) fails(name string) bool { return id.m.fails(name, id.local.Addr(), id.remote.Addr()) }

func (m *Manager) fails(name string, local, remote netip.Addr) bool {
	return m.Host.Faults.Armed() && m.Host.Faults.Fails(name, inject.Place{Device: m.DeviceOf(local.Unmap()).Name, Peer: remote})
}

// injectIntoRequest may end a connection before its request is sent.
func (c *Conn) injectIntoRequest() {
	switch {
	case c.id.fails("cm_reject"):
		c.lose(ErrPeerGone)
	case c.id.fails("cm_unreachable"):
		c.end(injected(Unreachable))
	case c.id.fails("cm_connect_error"):
		c.end(injected(ConnectError))
	}
}

// injectIntoConnection follows the making of one.
func (c *Conn) injectIntoConnection() {
	if c.id.fails("cm_addr_change") {
		c.id.raise(Event{Type: AddrChange})
	}
	if c.id.fails("cm_device_removal") {
		c.id.raise(Event{Type: DeviceRemoval})
	}
	if c.id.fails("cm_disconnect") {
		go c.id.Disconnect() //nolint:errcheck // the program may have been quicker
	}
}

// JoinEvent returns what follows a join of the group at path.
func (id *ID) JoinEvent(path verbs.AHAttr) Event {
	if id.fails("cm_multicast_error") {
		return injected(MulticastError)
	}
	return Event{Type: MulticastJoin, Peer: framing.CMMessage{QPN: verbs.MulticastQPN, QKey: UDQKey}, Path: path}
}
