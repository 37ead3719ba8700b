package interop

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const rawQPN = 77

// aimedAtRaw returns a QP that expects a raw socket as its peer.
func aimedAtRaw(t *testing.T, c pair.Config) (*pair.End, framing.Greeting) {
	e := pair.Open(t, c)
	require.NoError(t, e.QP.Connect(verbs.Endpoint{GID: e.Device.GID(), QPN: rawQPN}))
	return e, framing.Greeting{Kind: framing.KindRC, SrcQPN: rawQPN, DstQPN: e.QP.Num(), Session: 5, Epoch: 1}
}

func greet(t *testing.T, e *pair.End, from string, hello framing.Greeting) (net.Conn, framing.Greeting) {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	conn, err := dialer.Dial("tcp", fmt.Sprint("127.0.0.1:", int(e.Config.Ports.First)+framing.Slot(e.QP.Num())))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	must(conn.Write(hello.Append(framing.Preamble{}.Append(nil))))
	must(framing.ReadPreamble(conn))
	return conn, must(framing.ReadGreeting(conn))
}

func send(conn net.Conn, headers ...framing.Header) {
	var stream []byte
	for _, h := range headers {
		stream = append(h.Append(stream), bytes.Repeat([]byte{0xEE}, int(h.Length))...)
	}
	_, _ = conn.Write(stream)
}

func TestOnlyThePeerReachesAQP(t *testing.T) {
	e, hello := aimedAtRaw(t, pair.Config{})
	verdict := func(from string, change func(*framing.Greeting)) framing.Verdict {
		changed := hello
		change(&changed)
		_, answer := greet(t, e, from, changed)
		assert.True(t, answer.Verdict == framing.Accepted || answer.Session == 0, "a stranger must not learn the session")
		return answer.Verdict
	}
	assert.Equal(t, framing.WrongPeer, verdict("127.0.0.2", func(*framing.Greeting) {}))
	assert.Equal(t, framing.WrongPeer, verdict("127.0.0.1", func(g *framing.Greeting) { g.SrcQPN++ }))
	assert.Equal(t, framing.WrongPeer, verdict("127.0.0.1", func(g *framing.Greeting) { g.Kind = framing.KindUD }))
	assert.Equal(t, framing.Gone, verdict("127.0.0.1", func(g *framing.Greeting) { g.DstQPN ^= 1 }))

	conn, answer := greet(t, e, "127.0.0.1", hello)
	require.Equal(t, framing.Accepted, answer.Verdict)
	hello.PeerSession, hello.Epoch = answer.Session, 2
	assert.Equal(t, framing.Gone, verdict("127.0.0.1", func(g *framing.Greeting) { g.PeerSession++ }))
	assert.Equal(t, framing.NotYet, verdict("127.0.0.1", func(g *framing.Greeting) { g.Session, g.PeerSession = 6, 0 }))
	assert.Equal(t, framing.NotYet, verdict("127.0.0.1", func(g *framing.Greeting) { g.Epoch = 1 }))

	// None of that disturbed the connection. The same session may replace it, though it is open.
	send(conn, framing.Header{Opcode: framing.OpStart}, framing.Header{Opcode: framing.OpWriteOnly, Flags: framing.FlagAckWanted})
	ack, _, err := framing.ReadFrame(conn)
	require.NoError(t, err)
	assert.EqualValues(t, 1, ack.Ack)
	hello.Responses.MSN = 1
	_, answer = greet(t, e, "127.0.0.1", hello)
	assert.Equal(t, []any{framing.Accepted, framing.Position{MSN: 1}}, []any{answer.Verdict, answer.Requests})
	assert.Error(t, second(conn.Read(make([]byte, 1))))
}

func TestBadBytesEndOnlyTheirConnection(t *testing.T) {
	for name, bad := range map[string]func(e *pair.End) []byte{
		"noise": func(*pair.End) []byte { return bytes.Repeat([]byte{0xFF}, 100) },
		"an absurd length": func(e *pair.End) []byte {
			return (&framing.Header{Opcode: framing.OpWriteOnly, Length: 1 << 31, Total: 1 << 31, Addr: e.MR.Addr(), Key: e.MR.RKey()}).Append(nil)
		},
		"more than the range that was checked": func(e *pair.End) []byte {
			return append((&framing.Header{Opcode: framing.OpWriteOnly, Length: 64, Total: 8, Addr: e.MR.Addr(), Key: e.MR.RKey()}).Append(nil), bytes.Repeat([]byte{1}, 64)...)
		},
		"a response that nobody asked for": func(*pair.End) []byte {
			return append((&framing.Header{Opcode: framing.OpReadRespOnly, Length: 1}).Append(nil), 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			e, hello := aimedAtRaw(t, pair.Config{})
			neighbour, peer := e.Sibling(provider.QPInitAttr{SendCQ: e.SendCQ}), pair.Open(t, e.Config)
			pair.Connect(neighbour, peer)
			neighbour.Do(verbs.SendWR{Opcode: verbs.OpWrite})
			e.PostRecv(1, 0, 100)
			conn, _ := greet(t, e, "127.0.0.1", hello)
			send(conn, framing.Header{Opcode: framing.OpStart})
			must(conn.Write(bad(e)))
			assert.ErrorContains(t, second(io.ReadAll(conn)), "reset")
			assert.Equal(t, make([]byte, len(e.Buf)), e.Buf)
			neighbour.Do(verbs.SendWR{Opcode: verbs.OpWrite})
			assert.Equal(t, []any{verbs.StateRTS, 1, uint64(0)}, []any{e.QP.State(), e.QP.Stats().RecvQueued, neighbour.QP.Stats().Reconnects})
		})
	}
}

func liveHeap() uint64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}

func TestPeerThatAsksAndNeverReads(t *testing.T) {
	e, hello := aimedAtRaw(t, pair.Config{Size: 256 << 20})
	neighbour, peer := e.Sibling(provider.QPInitAttr{SendCQ: e.SendCQ}), pair.Open(t, pair.Config{Ports: e.Config.Ports})
	pair.Connect(neighbour, peer)
	conn, _ := greet(t, e, "127.0.0.1", hello)
	before := liveHeap()
	send(conn, framing.Header{Opcode: framing.OpStart})
	for msn := range 200_000 {
		send(conn, framing.Header{Opcode: framing.OpRead, MSN: framing.MSN(msn), Addr: e.MR.Addr(), Key: e.MR.RKey(), Total: uint32(len(e.Buf))})
		if msn%10_000 == 0 {
			neighbour.Do(verbs.SendWR{Opcode: verbs.OpWrite})
		}
	}
	assert.Less(t, liveHeap(), before+4<<20)
	require.NoError(t, e.MR.Close())
	require.NoError(t, e.QP.Close())
}

func TestSlowDestinationDelaysNoOther(t *testing.T) {
	a, b := pair.New(t, pair.Config{Type: verbs.UD})
	// This one's kernel takes connections, and it never answers.
	stuck := must(net.Listen("tcp", fmt.Sprint("127.0.0.1:", a.Config.Ports.First+9)))
	defer stuck.Close()
	before, flood := liveHeap(), a.Request(verbs.OpSend, b, 4096)
	flood.Dest.QPN = 9<<framing.IndexBits | 5
	for i := range 20_000 {
		a.Do(flood)
		if i%1000 == 0 {
			b.PostRecv(0, 0, 100)
			a.Do(a.Request(verbs.OpSend, b, 8))
			b.Received(verbs.Success)
		}
	}
	assert.Greater(t, a.QP.Stats().Dropped, uint64(15_000))
	assert.Less(t, liveHeap(), before+16<<20)
}

func TestFloodsUnderAMemoryCap(t *testing.T) {
	testenv.Need(t, "prlimit")
	hosts := testenv.NewNetwork(t, 3, testenv.Options{}).Hosts
	victim, friend, stranger := hosts[0], hosts[1], hosts[2]
	// Beside its traffic, the server has an rdma_cm listener whose requests it never looks at.
	capped := []string{"prlimit", "--data=300000000", "--stack=1000000", compile(t, "honest.c", "-lrdmacm")}
	server := victim.Start(victim.Verbs(nil, capped...))
	cmPort := number(t, `at TCP port (\d+)`, server.WaitOutput("progress"))
	moves := func() {
		seen := len(server.Output())
		testenv.Eventually(t, "a new QP's traffic", func() bool {
			require.False(t, server.Exited())
			return strings.Count(server.Output()[seen:], "progress") >= 2
		})
	}
	flood := func(port, connections int, say func(i int) []byte) {
		require.NoError(t, stranger.Do(func() error {
			for i := range connections {
				conn, err := net.Dial("tcp", netip.AddrPortFrom(victim.Addr, uint16(port)).String())
				if err != nil {
					return err
				}
				t.Cleanup(func() { _ = conn.Close() })
				_, _ = conn.Write(say(i))
			}
			return nil
		}))
		moves()
	}
	preamble := framing.Preamble{}.Append(nil)
	flood(framing.DefaultBasePort, 5000, func(int) []byte { return nil })
	flood(framing.DefaultBasePort, 100, func(int) []byte { return append(preamble, 0xFF, 0xFF) })
	request := must((&framing.CMMessage{
		Type: framing.CMRequest, Space: framing.CMSpaceTCP, GID: stranger.Addr,
		Source: netip.AddrPortFrom(stranger.Addr, 1), Destination: netip.AddrPortFrom(victim.Addr, 4000),
	}).AppendBinary(nil))
	flood(cmPort, 2000, func(i int) []byte {
		hello := framing.Greeting{Kind: framing.KindCM, Session: uint64(i + 1), Epoch: 1}.Append(slices.Clone(preamble))
		return append((&framing.Header{Opcode: framing.OpCM, Length: uint32(len(request))}).Append(hello), request...)
	})
	server.WaitOutput("has too many requests waiting")
	assert.Contains(t, command(t, friend, "tcpverbs", "doctor", "--ports=24000-24001", victim.Addr.String()).Finish(), "24000: tcpverbs answers")
}

// The limit is on a forked child's copy of the engine, on the files that stand for /sys, and on the log.
func TestFileSizeLimitKillsNobody(t *testing.T) {
	h, log := testenv.Loopback(t), filepath.Join(t.TempDir(), "log")
	limited := func(script string, args ...string) *testenv.Process {
		return h.Start(h.Verbs(nil, append([]string{"sh", "-c", script}, args...)...))
	}
	child := limited(`ulimit -f 2000; "$0" listed_then_forked`, compile(t, "process.c", "-lrdmacm"))
	child.Wait()
	assert.Contains(t, child.Output(), "File too large")
	assert.Contains(t, limited(`(ulimit -f 0; TCPVERBS_ADDR=127.0.0.9 TCPVERBS_LOG=debug ibv_devinfo 2>"$0") | cat`, log).Finish(), "PORT_ACTIVE")
}

func TestARealTimePollerLetsTheDeviceRun(t *testing.T) {
	program := compile(t, "realtime.c")
	onLoopback(t, "poller", func(t *testing.T, h *testenv.Host) {
		if strings.Contains(h.Start(h.Verbs(nil, program)).Finish(), "not allowed") {
			testenv.Skip(t, "real-time scheduling is not allowed")
		}
	})
}
