package cm_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// direct is a carrier with no sockets, between the IDs of one manager.
type direct struct {
	*cm.Shared
	listener *cm.Listener
}

func (*direct) Scope() uint16 { return 1 }

func (*direct) ExpectsPSN() bool { return false }

func (d *direct) Listen(l *cm.Listener) (func(), error) {
	d.listener = l
	return func() { d.listener = nil }, nil
}

func (d *direct) Connect(c *cm.Conn, request framing.CMMessage) cm.Channel {
	out := &channel{direct: d}
	d.later(func() {
		if d.listener == nil || !d.listener.Wants(request) {
			c.Lose(cm.ErrNoListener)
			return
		}
		ends := cm.Ends{Ours: request.Destination.Addr(), Theirs: request.Source.Addr(), Named: true}
		out.to, _ = d.listener.Admit(request, ends.Theirs, ends, &channel{d, c})
	})
	return out
}

func (d *direct) later(f func()) {
	d.AfterUnlock(func() {
		d.Lock()
		defer d.Unlock()
		f()
	})
}

type channel struct {
	*direct
	to *cm.Conn
}

func (c *channel) Reached() bool { return c.to != nil }
func (*channel) Close()          {}
func (c *channel) Send(msg framing.CMMessage) {
	c.later(func() {
		if err := c.to.Receive(msg); err != nil {
			c.to.Lose(err)
		}
	})
}

type noQPs struct{ cm.QPs }

func (noQPs) Settle(netip.Addr, uint32, bool) {}

func TestAnyCarrierWillDo(t *testing.T) {
	s := settings.Default()
	s.Addr = "127.0.0.1"
	h, err := host.New(s)
	require.NoError(t, err)
	shared, events := cm.NewShared([]*host.Host{h}), make(chan cm.Event, 16)
	m := cm.New(shared, &direct{Shared: shared}, noQPs{})
	newID := func() *cm.ID {
		id := m.NewID(framing.CMSpaceTCP, func(e cm.Event) { events <- e })
		t.Cleanup(id.Close)
		return id
	}
	expect := func(err error, types ...cm.EventType) (last cm.Event) {
		t.Helper()
		require.NoError(t, err)
		for _, want := range types {
			last = <-events
			require.Equal(t, want, last.Type)
		}
		return last
	}
	at := netip.MustParseAddrPort("127.0.0.1:4000")
	aimed := func() *cm.ID {
		id := newID()
		expect(id.ResolveAddr(netip.AddrPort{}, at, time.Second), cm.AddrResolved)
		expect(id.ResolveRoute(), cm.RouteResolved)
		return id
	}
	require.EqualValues(t, cm.ReasonNoListener, expect(aimed().Connect(cm.Params{}), cm.Rejected).Status)

	listener, client := newID(), aimed()
	expect(listener.Bind(at))
	expect(listener.Listen())
	server := expect(client.Connect(cm.Params{QPN: 7}), cm.ConnectRequest).ID
	expect(server.Accept(cm.Params{QPN: 8}), cm.ConnectResponse)
	for id, peer := range map[*cm.ID]uint32{client: 8, server: 7} {
		attr, _, err := id.QPAttr(verbs.StateRTR)
		require.NoError(t, err)
		require.Equal(t, peer, attr.DestQPN)
	}
	expect(client.Establish(), cm.Established)
	expect(server.Disconnect(), cm.Disconnected, cm.Disconnected, cm.TimewaitExit, cm.TimewaitExit)
}
