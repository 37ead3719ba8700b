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

// injectIntoRequest may end a session before it dials.
func (s *session) injectIntoRequest() {
	switch faults := s.id.m.host.Faults; {
	case faults.Fails("cm_reject"):
		s.lose(errPeerGone)
	case faults.Fails("cm_unreachable"):
		s.end(injected(Unreachable))
	case faults.Fails("cm_connect_error"):
		s.end(injected(ConnectError))
	}
}

// injectIntoConnection follows the making of one.
func (s *session) injectIntoConnection() {
	faults := s.id.m.host.Faults
	if faults.Fails("cm_addr_change") {
		s.id.raise(Event{Type: AddrChange})
	}
	if faults.Fails("cm_device_removal") {
		s.id.raise(Event{Type: DeviceRemoval})
	}
	if faults.Fails("cm_disconnect") {
		go s.id.Disconnect() //nolint:errcheck // the program may have been quicker
	}
}

// JoinEvent returns what follows a join of the group at path.
func (id *ID) JoinEvent(path verbs.AHAttr) Event {
	if id.m.host.Faults.Fails("cm_multicast_error") {
		return injected(MulticastError)
	}
	return Event{Type: MulticastJoin, Peer: framing.CMMessage{QPN: verbs.MulticastQPN, QKey: UDQKey}, Path: path}
}
