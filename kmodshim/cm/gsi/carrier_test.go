package gsi

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type noQPs struct{ cm.QPs }

func (noQPs) Settle(netip.Addr, uint32, bool) {}

func newManager(addr string, allow ...netip.Prefix) (*cm.Manager, error) {
	s := settings.Default()
	s.Addr, s.Allow = addr, allow
	h, err := host.New(s)
	if err != nil {
		return nil, err
	}
	shared := cm.NewShared([]*host.Host{h})
	return cm.New(shared, New(shared), noQPs{}), nil
}

// peer takes "listen" or "connect", its device's address, the listener's, and any networks to allow.
// It prints its events. A listener accepts all, and a client exits once it is connected or has failed.
var peer = testenv.NewRole("peer", func(args []string) error {
	var allow []netip.Prefix
	for _, arg := range args[3:] {
		allow = append(allow, netip.MustParsePrefix(arg))
	}
	m, err := newManager(args[1], allow...)
	if err != nil {
		return err
	}
	defer Exit()
	events, at := make(chan cm.Event, 1024), netip.MustParseAddrPort(args[2])
	id := m.NewID(framing.CMSpaceTCP, func(e cm.Event) { events <- e })
	if args[0] == "connect" {
		err = id.ResolveAddr(netip.AddrPort{}, at, testenv.Patience)
	} else if err = id.Bind(at); err == nil {
		err = id.Listen()
		fmt.Println("listening")
	}
	for err == nil {
		e := <-events
		fmt.Println(e.Type, e.Status)
		switch e.Type {
		case cm.AddrResolved:
			err = id.ResolveRoute()
		case cm.RouteResolved:
			err = id.Connect(cm.Params{})
		case cm.ConnectRequest:
			err = e.ID.Accept(cm.Params{})
		case cm.ConnectResponse:
			return id.Establish()
		case cm.Rejected, cm.Unreachable:
			return nil
		}
	}
	return err
})

func startPeer(t *testing.T, h *testenv.Host, args ...string) *testenv.Process {
	testenv.NeedNamespaces(t)
	p := h.Start(h.Command(peer.Args(args...)...))
	if args[0] == "listen" {
		p.WaitOutput("listening")
	}
	return p
}

// program is a manager in the test's own process.
type program struct {
	*testing.T
	m      *cm.Manager
	events chan cm.Event
}

func newProgram(t *testing.T, addr string) *program {
	testenv.NeedNamespaces(t)
	m, err := newManager(addr)
	require.NoError(t, err)
	return &program{t, m, make(chan cm.Event, 1024)}
}

func (p *program) id(space framing.CMSpace) *cm.ID {
	id := p.m.NewID(space, func(e cm.Event) { p.events <- e })
	p.Cleanup(id.Close)
	return id
}

func (p *program) expect(err error, want cm.EventType) cm.Event {
	p.Helper()
	require.NoError(p, err)
	select {
	case e := <-p.events:
		require.Equal(p, want, e.Type, "%+v", e)
		return e
	case <-time.After(testenv.Patience):
		p.Fatalf("no %v", want)
		return cm.Event{}
	}
}

func (p *program) listen(space framing.CMSpace, at string) *cm.ID {
	id := p.id(space)
	require.NoError(p, id.Bind(netip.MustParseAddrPort(at)))
	require.NoError(p, id.Listen())
	return id
}

func (p *program) connect(space framing.CMSpace, to string) *cm.ID {
	id := p.id(space)
	p.expect(id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort(to), time.Second), cm.AddrResolved)
	p.expect(id.ResolveRoute(), cm.RouteResolved)
	require.NoError(p, id.Connect(cm.Params{QPN: 7, PrivateData: []byte("request")}))
	return id
}

func private(e cm.Event) string { return string(bytes.TrimRight(e.Peer.PrivateData, "\x00")) }

func TestConnection(t *testing.T) {
	for addr, at := range map[string]string{"127.0.0.1": "127.0.0.1:4000", "::1": "[::1]:4000"} {
		server, client := newProgram(t, addr), newProgram(t, addr)
		listener := server.listen(framing.CMSpaceTCP, at)
		active := client.connect(framing.CMSpaceTCP, at)
		request := server.expect(nil, cm.ConnectRequest)
		assert.Equal(t, "request", private(request))
		assert.Equal(t, active.Route().Local, request.ID.Route().Remote)

		listener.Close()
		time.Sleep(4 * listenGrace) // copies of the request come, and find no listener
		assert.Equal(t, "reply", private(client.expect(request.ID.Accept(cm.Params{QPN: 8, PrivateData: []byte("reply")}), cm.ConnectResponse)))
		server.expect(active.Establish(), cm.Established)

		rtr, _, err := active.QPAttr(verbs.StateRTR)
		require.NoError(t, err)
		rts, _, err := request.ID.QPAttr(verbs.StateRTS)
		require.NoError(t, err)
		assert.Equal(t, []uint32{8, request.Peer.PSN, request.Peer.PSN}, []uint32{rtr.DestQPN, rtr.RQPSN, rts.SQPSN})

		client.expect(active.Disconnect(), cm.Disconnected)
		server.expect(nil, cm.Disconnected)
	}
}

func TestRefusals(t *testing.T) {
	server, client := newProgram(t, "127.0.0.1"), newProgram(t, "127.0.0.1")
	client.connect(framing.CMSpaceTCP, "127.0.0.1:4001")
	assert.EqualValues(t, cm.ReasonNoListener, client.expect(nil, cm.Rejected).Status)
	client.connect(framing.CMSpaceUDP, "127.0.0.1:4001")
	assert.EqualValues(t, mad.StatusNoService, client.expect(nil, cm.Unreachable).Status)

	server.listen(framing.CMSpaceTCP, "0.0.0.0:4001")
	client.connect(framing.CMSpaceTCP, "127.0.0.1:4001")
	e := client.expect(server.expect(nil, cm.ConnectRequest).ID.Reject(cm.ReasonConsumer, []byte("no")), cm.Rejected)
	assert.Equal(t, []any{int32(cm.ReasonConsumer), "no"}, []any{e.Status, private(e)})

	active := client.connect(framing.CMSpaceTCP, "127.0.0.1:4001")
	server.expect(nil, cm.ConnectRequest)
	active.Close()
	assert.EqualValues(t, cm.ReasonTimeout, server.expect(nil, cm.Rejected).Status)
}

func TestLookup(t *testing.T) {
	server, client := newProgram(t, "127.0.0.1"), newProgram(t, "127.0.0.1")
	server.listen(framing.CMSpaceUDP, "127.0.0.1:4002")
	client.connect(framing.CMSpaceUDP, "127.0.0.1:4002")
	e := client.expect(server.expect(nil, cm.ConnectRequest).ID.Accept(cm.Params{QPN: 8}), cm.Established)
	assert.Equal(t, []uint32{8, cm.UDQKey}, []uint32{e.Peer.QPN, e.Peer.QKey})
}

func TestListenersOfOneHostAreIndependent(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	at := func(n int) string { return netip.AddrPortFrom(a.Addr, uint16(5000+n)).String() }
	listen := func(n int) *testenv.Process { return startPeer(t, a, "listen", a.Addr.String(), at(n)) }
	connect := func(n int) *testenv.Process { return startPeer(t, b, "connect", b.Addr.String(), at(n)) }

	out := connect(0).Finish()
	assert.Contains(t, out, "REJECTED 8")
	assert.Contains(t, out, "TCPVERBS_WIRE")

	first := listen(0)
	first.Signal(unix.SIGSTOP)
	require.NoError(t, unix.Waitid(unix.P_PID, first.Pid(), new(unix.Siginfo), unix.WSTOPPED, nil))
	waiting := connect(0)
	second, third := listen(1), listen(2)
	assert.Contains(t, connect(1).Finish(), "CONNECT_RESPONSE")
	second.WaitOutput("DISCONNECTED") // the client only exited
	second.Kill()
	assert.Contains(t, connect(1).Finish(), "REJECTED 8")
	assert.Contains(t, connect(2).Finish(), "CONNECT_RESPONSE")

	first.Signal(unix.SIGCONT)
	third.Kill()
	assert.Contains(t, waiting.Finish(), "CONNECT_RESPONSE")
	assert.Contains(t, connect(0).Finish(), "CONNECT_RESPONSE")
}

// forge returns a way to send any MAD from a host, and to read the answers to small communication IDs.
func forge(t *testing.T, from *testenv.Host, to netip.Addr) (send func(mad.Message), answers func() mad.Message) {
	var out *sender
	var in *fds.Socket
	h := &host.Host{}
	require.NoError(t, from.Do(func() error {
		seat, err := port.Take()
		if err != nil {
			return err
		}
		t.Cleanup(seat.Close)
		fd, err := seat.Requests()
		if err != nil {
			return err
		}
		in = inbox(fd)
		t.Cleanup(func() { in.Close() })
		if out, err = newSender(h); err != nil {
			return err
		}
		t.Cleanup(func() { out.Close() })
		return seat.Steer()
	}))
	return func(m mad.Message) { out.send(route{from.Addr, to}, m) }, func() (m mad.Message) {
		timer := time.AfterFunc(testenv.Patience, func() { in.Close() })
		defer timer.Stop()
		for a := range arrivals(in, h) {
			return a.Message
		}
		return m
	}
}

func TestRequestsAreChecked(t *testing.T) {
	hosts := testenv.NewNetwork(t, 3, testenv.Options{}).Hosts
	server, friend, stranger := hosts[0], hosts[1], hosts[2]
	at := netip.AddrPortFrom(server.Addr, 5000)
	listener := startPeer(t, server, "listen", server.Addr.String(), at.String(), friend.Addr.String()+"/32")
	request := func(h *testenv.Host, id uint32) mad.Message {
		return mad.Message{
			Kind: mad.REQ, Local: id, Service: mad.ServiceOf(6, at.Port()), MTU: 1,
			LocalGID: h.Addr, RemoteGID: server.Addr, Source: netip.AddrPortFrom(h.Addr, 1), Destination: server.Addr,
		}
	}

	sendAsStranger, _ := forge(t, stranger, server.Addr)
	sendAsStranger(request(stranger, 1))
	listener.WaitOutput("not in TCPVERBS_ALLOW")

	send, answer := forge(t, friend, server.Addr)
	for i, c := range []struct {
		change func(*mad.Message)
		reason uint16
	}{
		{func(m *mad.Message) { m.LocalGID = stranger.Addr }, mad.ReasonGID},
		{func(m *mad.Message) { m.Source = netip.AddrPortFrom(stranger.Addr, 1) }, mad.ReasonGID},
		{func(m *mad.Message) { m.Source = netip.AddrPort{} }, mad.ReasonNoService},
		{func(m *mad.Message) { m.Transport = 3 }, mad.ReasonTransport},
		{func(m *mad.Message) { m.MTU = 6 }, mad.ReasonMTU},
	} {
		m := request(friend, uint32(1+i))
		c.change(&m)
		send(m)
		got := answer()
		assert.Equal(t, []any{mad.REJ, m.Local, c.reason}, []any{got.Kind, got.Remote, got.Reason})
	}
	assert.NotContains(t, listener.Output(), "CONNECT_REQUEST")

	send(request(friend, 9))
	reply := answer()
	require.Equal(t, mad.REP, reply.Kind)
	sendAsStranger(mad.Message{Kind: mad.REJ, Local: 9, Remote: reply.Local})
	send(mad.Message{Kind: mad.RTU, Local: 9, Remote: reply.Local})
	assert.NotContains(t, listener.WaitOutput("ESTABLISHED"), "REJECTED")
}
