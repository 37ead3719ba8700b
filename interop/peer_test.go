package interop

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func buildGo(t *testing.T, pkg string) string {
	program := filepath.Join(t.TempDir(), "program")
	testenv.Run(t, exec.Command("go", "build", "-o", program, pkg))
	return program
}

func TestSocketPeers(t *testing.T) {
	testenv.Need(t, python)
	for name, command := range map[string][]string{"Go": {buildGo(t, "./gopeer")}, "Python": {python, "pypeer/peer.py"}} {
		t.Run(name, func(t *testing.T) {
			const peerQPN, peerPSN, peerKey, size = 77, 1234, 7, 2<<20 + 5
			e := pair.Open(t, pair.Config{Size: 2 * size})
			require.NoError(t, e.QP.Connect(verbs.Endpoint{GID: e.Device.GID(), QPN: peerQPN, PSN: peerPSN}))
			e.PostRecv(0, 100, 100)
			for _, arg := range []any{"127.0.0.1", e.Config.Ports.First, e.QP.Num(), peerQPN, peerPSN, e.MR.Addr(), e.MR.RKey()} {
				command = append(command, fmt.Sprint(arg))
			}
			peer := testenv.Start(t, exec.Command(command[0], command[1:]...))
			assert.Equal(t, "your turn", string(e.Buf[100:][:e.Received(verbs.Success).ByteLen]))
			assert.Equal(t, "written by a socket", string(e.Buf[8:27]))
			assert.EqualValues(t, 42, binary.NativeEndian.Uint64(e.Buf))

			for seed, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpSend} {
				pair.Fill(e.Buf[:size], byte(seed))
				e.Do(verbs.SendWR{Opcode: op, SGList: e.Range(0, size), RKey: peerKey})
				e.Do(verbs.SendWR{Opcode: verbs.OpRead, SGList: e.Range(size, size), RKey: peerKey})
				require.True(t, string(e.Buf[:size]) == string(e.Buf[size:]), op)
			}
			word := binary.NativeEndian.Uint64(e.Buf)
			e.Do(verbs.SendWR{Opcode: verbs.OpFetchAdd, SGList: e.Range(0, 8), RKey: peerKey, CompareAdd: 1})
			e.Do(verbs.SendWR{Opcode: verbs.OpCompareSwap, SGList: e.Range(8, 8), RKey: peerKey, CompareAdd: word + 1, Swap: 9})
			e.Do(verbs.SendWR{Opcode: verbs.OpRead, SGList: e.Range(16, 8), RKey: peerKey})
			for i, want := range []uint64{word, word + 1, 9} {
				assert.Equal(t, want, binary.NativeEndian.Uint64(e.Buf[8*i:]))
			}
			require.NoError(t, e.QP.Close())
			peer.Finish()
		})
	}
}

func TestSocketPeerAnswersRping(t *testing.T) {
	testenv.Need(t, "rping")
	a, b := testenv.TwoHosts(t)
	peer := a.Start(a.Command(buildGo(t, "./gopeer"), "rping", a.Addr.String()))
	peer.WaitOutput("listening")
	out := duo{client: "rping -c -v -V -C 50 -a PEER"}.dial(b, a).Finish()
	assert.Contains(t, out, "ping data: rdma-ping-49:")
	assert.NotContains(t, out, "mismatch")
	peer.Finish()
}

var rpingServer = testenv.NewRole("rping", func([]string) error {
	ctx := context.Background()
	dev, err := provider.Open()
	if err != nil {
		return err
	}
	defer dev.Close()
	pd := must(dev.AllocPD())
	mr := must(pd.RegMR(make([]byte, 1024), verbs.AccessLocalWrite))
	conn := must(must(pd.Listen(ctx, ":7174")).Accept(ctx, provider.ConnAttr{}))
	for op := verbs.OpRead; ; op = verbs.OpRead + verbs.OpWrite - op {
		if conn.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{mr.SGE(0, 16)}}) != nil || second(conn.RecvCQ().Next(ctx)) != nil {
			<-conn.Done()
			return conn.Err()
		}
		be, info := binary.BigEndian, mr.Bytes()
		err := conn.PostSend(
			verbs.SendWR{Opcode: op, SGList: []verbs.SGE{mr.SGE(16, int(be.Uint32(info[12:])))}, RemoteAddr: be.Uint64(info), RKey: be.Uint32(info[8:])},
			verbs.SendWR{Opcode: verbs.OpSend, Inline: make([]byte, 16), Flags: verbs.SendFence | verbs.SendSignaled})
		if err != nil {
			return err
		}
		must(conn.SendCQ().Next(ctx))
	}
})

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func second[T any](_ T, err error) error { return err }

func TestGoServerAnswersRping(t *testing.T) {
	testenv.Need(t, "rping")
	a, b := testenv.TwoHosts(t)
	server := a.Start(a.Role(nil, rpingServer))
	server.WaitOutput("rdma_cm: listening")
	assert.Contains(t, duo{client: "rping -c -v -V -C 50 -a PEER"}.dial(b, a).Finish(), "ping data: rdma-ping-49:")
	requireMoved(t, server.Finish(), 6400)
}

// relay passes connections from one address on to another, from a third. It cuts
// and joins the bytes at random, and now and then drops a connection.
func relay(t *testing.T, at, from, to string, port uint16) {
	l, err := net.Listen("tcp", fmt.Sprint(at, ":", port))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	mangle := func(dst, src net.Conn) {
		defer dst.Close()
		buf := make([]byte, 1<<16)
		for budget := rand.N(3000); budget > 0; budget-- {
			if rand.N(50) == 0 {
				time.Sleep(200 * time.Microsecond) // so that several frames gather
			}
			n, err := src.Read(buf[:1+rand.N(len(buf)>>rand.N(17))])
			if _, failure := dst.Write(buf[:n]); err != nil || failure != nil {
				return
			}
		}
	}
	go func() {
		for in, err := l.Accept(); err == nil; in, err = l.Accept() {
			dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
			out, err := dialer.Dial("tcp", fmt.Sprint(to, ":", port))
			if err != nil {
				out, _ = net.Pipe()
				_ = out.Close()
			}
			go mangle(in, out)
			go mangle(out, in)
		}
	}()
}

func TestTrafficSurvivesARelay(t *testing.T) {
	testenv.Engines(t, func(t *testing.T, engine string) {
		// Each end is aimed at the other's stand-in, which is the next address up.
		addrs, ports := []string{"127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4"}, testenv.Ports(t)
		relay(t, addrs[3], addrs[1], addrs[2], ports.First)
		relay(t, addrs[1], addrs[3], addrs[0], ports.First)
		var ends [2]*pair.End
		for i := range ends {
			ends[i] = pair.Open(t, pair.Config{IO: engine, Ports: ports, Options: []provider.Option{provider.WithAddr(addrs[2*i]), provider.WithLocal("tcp")}})
		}
		var rounds atomic.Int64
		stop, cancel := context.WithCancel(t.Context())
		ended := make(chan error, 2)
		for i, e := range ends {
			peer := ends[1-i].QP.Endpoint()
			peer.GID = verbs.GIDOf(netip.MustParseAddr(addrs[3-2*i]))
			require.NoError(t, e.QP.Connect(peer))
			go func() { ended <- must(newTraffic(e.PD, e.QP, 100_000, &rounds)).run(stop) }()
		}
		testenv.Eventually(t, "rounds and resumptions", func() bool {
			return len(ended) > 0 || rounds.Load() > 1000 && ends[0].QP.Stats().Reconnects >= 10
		})
		cancel()
		assert.NoError(t, <-ended)
		assert.NoError(t, <-ended)
	})
}
