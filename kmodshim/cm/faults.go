package cm

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the failures that rules inject.

var errInjected = fault.New(syscall.ETIMEDOUT, "the fault was injected")

func injected(t EventType) Event {
	return Event{Type: t, Status: errnoStatus(syscall.ETIMEDOUT), Cause: errInjected}
}

// injectIntoRequest may end a connection before its request is sent.
func (c *Conn) injectIntoRequest() {
	switch faults := c.id.m.Host.Faults; {
	case faults.Fails("cm_reject"):
		c.lose(ErrPeerGone)
	case faults.Fails("cm_unreachable"):
		c.end(injected(Unreachable))
	case faults.Fails("cm_connect_error"):
		c.end(injected(ConnectError))
	}
}

// injectIntoConnection follows the making of one.
func (c *Conn) injectIntoConnection() {
	faults := c.id.m.Host.Faults
	if faults.Fails("cm_addr_change") {
		c.id.raise(Event{Type: AddrChange})
	}
	if faults.Fails("cm_device_removal") {
		c.id.raise(Event{Type: DeviceRemoval})
	}
	if faults.Fails("cm_disconnect") {
		go c.id.Disconnect() //nolint:errcheck // the program may have been quicker
	}
}

// JoinEvent returns what follows a join of the group at path.
func (id *ID) JoinEvent(path verbs.AHAttr) Event {
	if id.m.Host.Faults.Fails("cm_multicast_error") {
		return injected(MulticastError)
	}
	return Event{Type: MulticastJoin, Peer: framing.CMMessage{QPN: verbs.MulticastQPN, QKey: UDQKey}, Path: path}
}
