package interop

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/frames"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const slot = 2048 // of a raw end's buffer, for each receive

// cable joins the test's own machine, as "near" at 10.66.0.1, to a host that has "far" at 10.66.0.2.
func cable(t *testing.T) (here, there *testenv.Host) {
	here, there = testenv.Loopback(t), oneHost(t)
	holder := there.Start(there.Command("sh", "-c", "echo ready; exec sleep 1000"))
	holder.WaitOutput("ready")
	here.RunInput("link add near type veth peer far netns "+strconv.Itoa(holder.Pid())+"\nlink set near addrgenmode none\n"+
		"addr add 10.66.0.1/24 dev near\nlink set near up\n", "ip", "-batch", "-")
	t.Cleanup(func() { here.Run("ip", "link", "del", "near") })
	there.RunInput("addr add 10.66.0.2/24 dev far\nlink set far up\n", "ip", "-batch", "-")
	testenv.Eventually(t, "the cable", func() bool {
		return strings.Contains(here.Run("ip", "-br", "link", "show", "near"), " UP ") && strings.Contains(there.Run("ip", "-br", "link", "show", "far"), " UP ")
	})
	return here, there
}

// rawEnd returns a raw packet QP in RTS, on a device of its own, with flows and receives.
func rawEnd(t *testing.T, attr provider.QPInitAttr, receives int, flows ...verbs.Flow) *pair.End {
	attr.Cap = verbs.QPCap{MaxSendWR: 128, MaxRecvWR: 1024, MaxSendSGE: 4}
	e := pair.Open(t, pair.Config{Type: verbs.RawPacket, Size: 1024 * slot, Options: []provider.Option{provider.WithAddr("near")}}).Sibling(attr)
	require.NoError(t, e.QP.Ready(0))
	for i := range receives {
		e.PostRecv(uint64(i), i*slot, slot)
	}
	for _, f := range flows {
		_, err := e.QP.CreateFlow(f, nil)
		require.NoError(t, err)
	}
	return e
}

func sendFrame(e *pair.End, frame []byte, wr verbs.SendWR) {
	copy(e.Buf, frame)
	cut := min(7, len(frame))
	wr.SGList = append(e.Range(0, cut), e.MR.SGE(cut, len(frame)-cut))
	if wr.TSO == nil {
		wr.Opcode = verbs.OpSend
	}
	e.Do(wr)
}

func nextFrame(e *pair.End) ([]byte, verbs.WC) {
	wc := e.Received(verbs.Success)
	return e.Buf[wc.ID*slot:][:wc.ByteLen], wc
}

func toPort(port uint16) *verbs.Masked[verbs.Ports] {
	return &verbs.Masked[verbs.Ports]{Value: verbs.Ports{Dst: port}, Mask: verbs.Ports{Dst: 0xFFFF}}
}

func datagramTo(port uint16, size int) frames.Frame {
	return frames.Frame{
		DstMAC: [6]byte{2, 5: 9}, Src: netip.MustParseAddrPort("10.1.1.1:5"), Dst: netip.AddrPortFrom(netip.MustParseAddr("10.1.1.2"), port),
		Payload: pair.Fill(make([]byte, size), 1),
	}
}

func TestRawSteeringBetweenQPsOfOnePort(t *testing.T) {
	cable(t)
	plain := provider.QPInitAttr{}
	sender, first, rest := rawEnd(t, plain, 0), rawEnd(t, plain, 1, verbs.Flow{UDP: toPort(1), Tag: 77}), rawEnd(t, plain, 9, verbs.Flow{Type: verbs.FlowAllDefault})
	counters, err := first.Device.CreateCounters()
	require.NoError(t, err)
	drop, err := first.QP.CreateFlow(verbs.Flow{UDP: toPort(2), Drop: true}, counters)
	require.NoError(t, err)
	require.NoError(t, first.QP.AttachMcast(verbs.GIDOf(netip.MustParseAddr("239.129.2.3"))))
	group := datagramTo(4, 50)
	group.DstMAC = [6]byte{1, 0, 0x5E, 1, 2, 3}

	for _, f := range []frames.Frame{datagramTo(2, 50), datagramTo(1, 1), group, datagramTo(3, 50)} {
		sendFrame(sender, f.Bytes()[:42+len(f.Payload)], verbs.SendWR{})
	}
	got, wc := nextFrame(first)
	assert.Equal(t, []any{datagramTo(1, 1).Bytes(), uint32(77), verbs.WCIPCsumOK}, []any{got, wc.FlowTag, wc.Flags})
	got, _ = nextFrame(rest)
	assert.Equal(t, datagramTo(3, 50).Bytes(), got)
	testenv.Eventually(t, "the group's frame to find no receive", func() bool { return first.QP.Stats().Dropped == 1 })
	packets, size := counters.Read()
	assert.Equal(t, [2]uint64{1, 92}, [2]uint64{packets, size})

	assert.ErrorIs(t, counters.Close(), syscall.EBUSY)
	require.NoError(t, drop.Close())
	sendFrame(sender, datagramTo(2, 50).Bytes(), verbs.SendWR{})
	got, _ = nextFrame(rest)
	assert.Equal(t, datagramTo(2, 50).Bytes(), got)

	sender.Post(verbs.SendWR{Opcode: verbs.OpSend, SGList: sender.Range(0, 1515)})
	sender.Sent(verbs.LocLenErr)
	copy(rest.Buf[12:], "\x88\xA8") // the kernel would drop it
	rest.Post(verbs.SendWR{Opcode: verbs.OpSend, SGList: rest.Range(0, 1518)})
	rest.Sent(verbs.LocLenErr)
}

func TestRawGroupsThatShareAMACAddress(t *testing.T) {
	here, _ := cable(t)
	sender, e := rawEnd(t, provider.QPInitAttr{}, 0), rawEnd(t, provider.QPInitAttr{}, 1)
	one, other := verbs.GIDOf(netip.MustParseAddr("239.1.2.3")), verbs.GIDOf(netip.MustParseAddr("239.129.2.3"))
	require.NoError(t, errors.Join(e.QP.AttachMcast(one), e.QP.AttachMcast(other), e.QP.DetachMcast(one)))
	f := datagramTo(4, 50)
	f.DstMAC = [6]byte{1, 0, 0x5E, 1, 2, 3}
	sendFrame(sender, f.Bytes(), verbs.SendWR{})
	nextFrame(e)

	group := verbs.EthFields{Dst: [6]byte{1}}
	rawEnd(t, provider.QPInitAttr{}, 0, verbs.Flow{Eth: &verbs.Masked[verbs.EthFields]{Value: group, Mask: group}})
	assert.Regexp(t, "promiscuity 0 +allmulti 1", here.Run("ip", "-d", "link", "show", "near"))
}

func TestRawOffloadsOnSend(t *testing.T) {
	cable(t)
	sender := rawEnd(t, provider.QPInitAttr{MaxTSOHeader: 80}, 0)
	plain, stripping := rawEnd(t, provider.QPInitAttr{}, 200, verbs.Flow{}), rawEnd(t, provider.QPInitAttr{StripVLAN: true}, 200, verbs.Flow{})

	f := datagramTo(1, 101)
	untagged := f.Bytes()
	blank := slices.Clone(untagged)
	clear(blank[24:26])
	blank[40] ^= 1
	sendFrame(sender, blank, verbs.SendWR{})
	got, wc := nextFrame(plain)
	assert.Equal(t, []any{blank, verbs.WCFlags(0)}, []any{got, wc.Flags})
	nextFrame(stripping)

	f.VLAN = 0x2005
	sendFrame(sender, blank, verbs.SendWR{Flags: verbs.SendIPCsum | verbs.SendVLAN, VLAN: f.VLAN})
	got, _ = nextFrame(plain)
	assert.Equal(t, f.Bytes(), got)
	got, wc = nextFrame(stripping)
	assert.Equal(t, []any{untagged, f.VLAN, verbs.WCIPCsumOK}, []any{got, wc.VLAN, wc.Flags})

	for _, addr := range []string{"10.1.1.1:5", "[fd00::1]:5"} {
		const mss = 1400
		payload := pair.Fill(make([]byte, ethernet.MaxTSO), 2)
		f := frames.Frame{TCP: true, Src: netip.MustParseAddrPort(addr), Dst: netip.MustParseAddrPort(addr), Seq: 1<<32 - 5000, VLAN: 7, Payload: payload[:10]}
		header := f.Bytes()
		sendFrame(sender, payload, verbs.SendWR{Opcode: verbs.OpTSO, TSO: &verbs.TSO{Header: header[:len(header)-10], MSS: mss}})
		for part := range slices.Chunk(payload, mss) {
			got, wc := nextFrame(plain)
			tcp := frames.Decode(got).TransportLayer().(*layers.TCP)
			require.Equal(t, []any{f.Seq, part, verbs.WCIPCsumOK}, []any{tcp.Seq, tcp.Payload, wc.Flags})
			f.Seq += mss
		}
	}
}

func TestRawReceiverSeesWhatAWireWouldCarry(t *testing.T) {
	_, there := cable(t)
	e := rawEnd(t, provider.QPInitAttr{}, 1024, verbs.Flow{TCP: toPort(5001)})
	listener, err := net.Listen("tcp", "10.66.0.1:5001")
	require.NoError(t, err)
	defer listener.Close()
	var conn net.Conn
	require.NoError(t, there.Do(func() (err error) {
		conn, err = net.Dial("tcp", "10.66.0.1:5001")
		return err
	}))
	payload := pair.Fill(make([]byte, 500_000), 3)
	go func() {
		_, _ = conn.Write(payload)
		_ = conn.Close()
	}()
	accepted, err := listener.Accept()
	require.NoError(t, err)
	defer accepted.Close()
	hosts, err := io.ReadAll(accepted)
	require.NoError(t, err)
	require.True(t, bytes.Equal(payload, hosts), "the host's stack has its own copy")

	var first uint32
	for ours := make([]byte, len(payload)); !bytes.Equal(payload, ours); {
		frame, wc := nextFrame(e)
		packet := frames.Decode(frame)
		tcp := packet.TransportLayer().(*layers.TCP)
		require.NoError(t, tcp.SetNetworkLayerForChecksum(packet.NetworkLayer()))
		err, wrong := packet.VerifyChecksums()
		require.NoError(t, err)
		require.Empty(t, wrong)
		require.LessOrEqual(t, len(frame), 1514)
		require.Equal(t, verbs.WCIPCsumOK, wc.Flags)
		if tcp.SYN {
			first = tcp.Seq + 1
		} else if len(tcp.Payload) > 0 {
			copy(ours[tcp.Seq-first:], tcp.Payload)
		}
	}
}

func TestRawPacingTimestampsAndALinkThatGoesDown(t *testing.T) {
	here, _ := cable(t)
	sender, receiver := rawEnd(t, provider.QPInitAttr{}, 0), rawEnd(t, provider.QPInitAttr{}, 0)
	cq, err := receiver.Device.CreateCQEx(provider.CQInitAttr{Size: 100, Timestamps: true})
	require.NoError(t, err)
	receiver = receiver.Sibling(provider.QPInitAttr{RecvCQ: cq})
	require.NoError(t, receiver.QP.Ready(0))
	_, err = receiver.QP.CreateFlow(verbs.Flow{UDP: toPort(1)}, nil)
	require.NoError(t, err)

	here.RunInput("link set near down\nlink set near up\n", "ip", "-batch", "-")
	testenv.Eventually(t, "the link", func() bool { return strings.Contains(here.Run("ip", "-br", "link", "show", "near"), " UP ") })
	require.NoError(t, sender.QP.SetRate(1e6))
	start := receiver.Device.Clock()
	for range 10 {
		receiver.PostRecv(0, 0, slot)
		sendFrame(sender, datagramTo(1, 1208).Bytes(), verbs.SendWR{}) // 10 ms each
	}
	var last verbs.WC
	for range 10 {
		last = receiver.Received(verbs.Success)
	}
	assert.Greater(t, last.Timestamp-start, 85*time.Millisecond)
	assert.Less(t, last.Timestamp, receiver.Device.Clock()+time.Second)
}

func TestReceiveScaling(t *testing.T) {
	cable(t)
	sender, e := rawEnd(t, provider.QPInitAttr{}, 0), rawEnd(t, provider.QPInitAttr{}, 0)
	var queues []*provider.WQ
	var cqs []*provider.CQ
	for i := range 4 {
		cq, err := e.Device.CreateCQ(64)
		require.NoError(t, err)
		wq, err := e.PD.CreateWQ(provider.WQInitAttr{CQ: cq, MaxWR: 64})
		require.NoError(t, err)
		require.NoError(t, wq.SetState(verbs.WQReady))
		require.NoError(t, wq.PostRecv(slices.Repeat([]verbs.RecvWR{{SGList: e.Range(i*slot, slot)}}, 64)...))
		queues, cqs = append(queues, wq), append(cqs, cq)
	}
	table, err := e.Device.CreateIndirectionTable(queues...)
	require.NoError(t, err)
	// With just this bit of the key, the hash's two low bits are those of the port, in reverse.
	q, err := e.PD.CreateHashQP(table, verbs.RxHash{Key: [40]byte{5: 0x04}, Fields: verbs.HashDstPortUDP})
	require.NoError(t, err)
	_, err = q.CreateFlow(verbs.Flow{}, nil)
	require.NoError(t, err)
	for port := range uint16(16) {
		sendFrame(sender, datagramTo(port, 20).Bytes(), verbs.SendWR{})
		want := int(port&1<<1 | port>>1&1)
		wc, err := cqs[want].Next(pair.Context(t))
		require.NoError(t, err)
		assert.Equal(t, []any{queues[want].Num(), datagramTo(port, 20).Bytes()}, []any{wc.QPN, e.Buf[want*slot:][:wc.ByteLen]})
	}
	assert.ErrorIs(t, queues[0].Close(), syscall.EBUSY)
	require.NoError(t, queues[3].SetState(verbs.WQErr))
	_, err = cqs[3].Next(pair.Context(t))
	assert.ErrorIs(t, err, verbs.WRFlushErr)
}
