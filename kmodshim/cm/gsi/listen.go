package gsi

import (
	"fmt"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// listener is the mailboxes of a [cm.Listener]. The manager's lock guards it.
type listener struct {
	*cm.Listener
	mailboxes []*fds.Socket
	unsettled int // channels whose requests may come again
	stopped   bool
}

func (m *carrier) Listen(inner *cm.Listener) (stop func(), err error) {
	if err := m.open(); err != nil {
		return nil, err
	}
	l := &listener{Listener: inner}
	if err := l.open(m, listening); err != nil {
		l.close()
		m.closeIfUnused()
		return nil, err
	}
	m.listeners[l] = struct{}{}
	m.Host.Log.Infof("rdma_cm: listening on %v, at UDP port 4791", l.Addr)
	return func() {
		// Many servers stop listening once they have a request. A copy of that must still find them, and not be refused.
		old := listener{mailboxes: l.mailboxes}
		l.mailboxes, l.stopped = nil, true
		if l.unsettled > 0 {
			_ = l.open(m, finishing) // an earlier listener may have the name
		}
		old.close()
		delete(m.listeners, l)
		m.closeIfUnused()
	}, nil
}

func (l *listener) open(m *carrier, state string) error {
	addrs := []netip.Addr{plain(l.Addr).Addr()}
	if addrs[0].IsUnspecified() && !l.AFOnly {
		addrs = []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	}
	for _, addr := range addrs {
		box, err := m.openMailbox(serviceMailbox(mad.ServiceOf(uint8(l.Space), l.Addr.Port()), addr, state))
		if err != nil {
			return err
		}
		l.mailboxes = append(l.mailboxes, box)
	}
	return nil
}

func (l *listener) close() {
	for _, box := range l.mailboxes {
		_ = box.Close() // nothing is written to it
	}
	l.mailboxes = nil
}

func (l *listener) release() {
	l.unsettled--
	if l.stopped && l.unsettled == 0 {
		l.close()
	}
}

// admit takes a new request.
func (m *carrier) admit(a arrival) {
	if !m.DeviceOf(a.ours).Admit(a.theirs) {
		dropped.Add(1)
		return
	}
	request := translate(framing.CMRequest, a.Message, a.Message)
	var l *listener
	for other := range m.listeners {
		if a.Service == mad.ServiceOf(uint8(other.Space), other.Addr.Port()) && a.Source.IsValid() && other.Wants(request) {
			l = other
		}
	}
	if l == nil {
		m.send(a.route, refusal(a.Message, mad.ReasonNoService))
		return
	}
	h := m.DeviceOf(a.Destination)
	if reason, err := m.check(a); err != nil {
		m.Host.Log.Warnf("rdma_cm: rejecting %v: %v", a.theirs, err)
		r := refusal(a.Message, reason)
		r.MTU = uint8(h.ActiveMTU())
		m.send(a.route, r)
		return
	}
	request.GID = a.theirs
	ch := &channel{m: m, route: a.route, x: answer(m.newID(), h.GUID(), a.Message, m.patience()), origin: l}
	m.byID[ch.x.local], m.byRequest[requestKey{a.theirs, a.Local}] = ch, ch
	l.unsettled++
	var err error
	if ch.conn, err = l.Admit(request, a.theirs, cm.Ends{Ours: a.ours, Theirs: a.theirs, Named: true}, ch); err != nil {
		ch.forget() // the request will come again
	}
}

// check gives the reason to refuse a request, if there is one. Programs decide by a request's
// addresses whom to let in, and a QP sends to its GID, so both must be those of the packet.
func (m *carrier) check(a arrival) (reason uint16, _ error) {
	h, source := m.DeviceOf(a.Destination), a.Source.Addr()
	nearby := h.IsLocal(a.theirs) && h.IsLocal(source) && h.IsLocal(a.Destination)
	if !nearby && (source != a.theirs || a.Destination != a.ours) || a.Kind == mad.REQ && (a.LocalGID != a.theirs || a.RemoteGID != a.ours) {
		return mad.ReasonGID, fmt.Errorf("its request names other addresses than its packet, which came to %v; RoCE cannot pass address translation", a.ours)
	}
	if _, ok := h.GIDIndex(a.ours); !ok {
		return mad.ReasonGID, fmt.Errorf("it asks for %v, which is not the device's; set TCPVERBS_ADDR", a.ours)
	}
	switch {
	case a.Kind != mad.REQ:
	case a.Transport != 0:
		return mad.ReasonTransport, fmt.Errorf("it asks for transport %d, and only RC is served", a.Transport)
	case a.MTU < uint8(verbs.MTU256) || a.MTU > uint8(h.ActiveMTU()):
		return mad.ReasonMTU, fmt.Errorf("it asks for a path MTU of %d bytes, and the port has %d", verbs.MTU(a.MTU).Bytes(), h.ActiveMTU().Bytes())
	}
	return 0, nil
}
