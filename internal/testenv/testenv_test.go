package testenv_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var tellPeer = testenv.NewRole("tell-peer", func(args []string) error {
	listener, err := net.Listen("tcp", ":"+args[0])
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	peer, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	_, err = fmt.Fprint(conn, peer)
	return err
})

func TestHostsReachEachOther(t *testing.T) {
	for _, opts := range []testenv.Options{{}, {IPv6: true}, {Links: 2, MTU: 9000}} {
		t.Run(fmt.Sprintf("%+v", opts), func(t *testing.T) {
			hosts := testenv.NewNetwork(t, 3, opts).Hosts
			server, client := hosts[0], hosts[2]
			for link, addr := range server.Addrs {
				p := server.Start(server.Role(nil, tellPeer, "7000"))
				server.WaitListening(7000)
				assert.Empty(t, client.Listening())
				var conn net.Conn
				require.NoError(t, client.Do(func() (err error) {
					conn, err = net.Dial("tcp", net.JoinHostPort(addr.String(), "7000"))
					return err
				}))
				seen, err := io.ReadAll(conn)
				require.NoError(t, err)
				require.NoError(t, conn.Close())
				assert.Equal(t, client.Addrs[link].String(), string(seen))
				p.Finish()
			}
		})
	}
}

func TestHostLooksLikeAMachine(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	assert.Equal(t, "host1\n", b.Run("hostname"))
	assert.Equal(t, "eth0\nlo\n", a.Run("ls", "/sys/class/net"))
	assert.Contains(t, a.Run("getent", "hosts", b.Name), b.Addr.String())
	assert.NotContains(t, a.Run("ip", "addr", "show", "eth0"), "inet6")

	cmd := a.Command("sh", "-c", "echo $$; /bin/pwd")
	cmd.Dir = t.TempDir()
	p := a.Start(cmd)
	assert.Equal(t, fmt.Sprintf("%d\n%s\n", p.Pid(), cmd.Dir), p.Finish())

	status := a.Run(testenv.Unprivileged("cat", "/proc/self/status")...)
	assert.Regexp(t, `Uid:\s+1000\s`, status)
	assert.Regexp(t, `CapEff:\s+0+\n`, status)
}

func TestDaemonsEndWithTheirHost(t *testing.T) {
	testenv.NeedNamespaces(t)
	var pid int
	t.Run("start", func(t *testing.T) {
		h, _ := testenv.TwoHosts(t)
		p := h.Start(h.Command("setsid", "-f", "sh", "-c", "echo $$; exec sleep 1000"))
		testenv.Eventually(t, "the daemon's pid", func() bool { return strings.HasSuffix(p.Output(), "\n") })
		pid, _ = strconv.Atoi(strings.TrimSpace(p.Output()))
		require.NoError(t, syscall.Kill(pid, 0))
	})
	testenv.Eventually(t, "the daemon to end", func() bool {
		_, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
		return err != nil
	})
}

func TestExitStatus(t *testing.T) {
	h := testenv.Loopback(t)
	assert.Equal(t, 3, h.Start(h.Command("sh", "-c", "exit 3")).Wait())
	p := h.Start(h.Command("sleep", "1000"))
	p.Signal(syscall.SIGTERM)
	assert.Equal(t, 128+int(syscall.SIGTERM), p.Wait())
}

func TestPortRangesDoNotOverlap(t *testing.T) {
	a, b := testenv.Ports(t), testenv.Ports(t)
	assert.True(t, a.Last < b.First || b.Last < a.First, "%v and %v", a, b)
}

func TestSummaries(t *testing.T) {
	const line = "tcpverbs: summary: pid=7 qps=1 sent_messages=2 sent_bytes=3 received_messages=4 " +
		"received_bytes=5 reconnects=6 zerocopy_sends=8 io=epoll\n"
	output := line + "unfinished" + line
	assert.Len(t, testenv.Summaries(output), 2)
	assert.Equal(t, testenv.Summary{
		PID: 7, QPs: 2, SentMessages: 4, SentBytes: 6, ReceivedMessages: 8, ReceivedBytes: 10,
		Reconnects: 12, ZerocopySends: 16, IO: "epoll",
	}, testenv.Total(output))
}
