//go:build kernel

package rxe

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	hostV6           = "fd77::1"
	guestV4, guestV6 = "10.77.0.100", "fd77::100"
	agentAt          = guestV4 + ":7000"
	tap              = "tap0"
	toQP1            = "@th,104,24 1" // for nft
	// patience is longer than other tests', since the guest is emulated.
	patience = 5 * time.Minute
)

// The guest's GIDs are its link-local address, and then these two in order. Debian's UCX
// would drop every IPv4 datagram that rxe receives, even one of rxe's own, in its check of the GRH.
const bootScript = `modprobe -d "$GUEST" -a virtio_net crc32_generic rdma_rxe rdma_ucm
ip link set lo up
ip link set eth0 up
ip addr add ` + guestV4 + `/24 dev eth0
rdma link add rxe0 type rxe netdev eth0
ip addr add ` + guestV6 + `/64 dev eth0 nodad
ulimit -l unlimited
export UCX_UD_VERBS_ETH_DGID_CHECK=n
`

// agent runs in the guest. Each connection brings a script, and gets its output and then a line with a NUL and its status.
var agent = testenv.NewRole("agent", func([]string) error {
	l, err := net.Listen("tcp", agentAt)
	for err == nil {
		var conn net.Conn
		if conn, err = l.Accept(); err == nil {
			go runScript(conn)
		}
	}
	return err
})

func runScript(conn net.Conn) {
	defer conn.Close()
	var script string
	if json.NewDecoder(conn).Decode(&script) != nil {
		return
	}
	cmd := exec.Command("sh", "-ec", script)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = conn, conn, &syscall.SysProcAttr{Setpgid: true}
	if cmd.Start() != nil {
		return
	}
	go func() {
		_, _ = io.Copy(io.Discard, conn) // until the test has ended
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	}()
	_ = cmd.Wait()
	fmt.Fprintf(conn, "\x00%d\n", cmd.ProcessState.ExitCode())
}

// remote stands for a script in the guest, with its output and its status.
var remote = testenv.NewRole("remote", func(args []string) error {
	conn, err := net.Dial("tcp", agentAt)
	if err != nil {
		return err
	}
	if err := json.NewEncoder(conn).Encode(args[0]); err != nil {
		return err
	}
	for in := bufio.NewReader(conn); ; {
		line, err := in.ReadString('\n')
		text, status, ended := strings.Cut(line, "\x00")
		fmt.Print(text)
		if err != nil {
			return err
		}
		if ended {
			code, _ := strconv.Atoi(strings.TrimSpace(status))
			os.Exit(code)
		}
	}
})

// lab is a host for tcpverbs and a guest with rxe, on one bridge.
type lab struct{ host, bridge *testenv.Host }

func boot(t *testing.T) lab {
	testenv.Need(t, "qemu-system-x86_64", "nft", "ethtool")
	network := testenv.NewNetwork(t, 1, testenv.Options{})
	l := lab{network.Hosts[0], network.Switch}
	l.host.Env = append(l.host.Env, "TCPVERBS_WIRE=roce")
	l.host.Sysctl("net.ipv6.conf.eth0.disable_ipv6", "0")
	l.host.Run("ip", "addr", "add", hostV6+"/64", "dev", "eth0", "nodad")
	l.bridge.RunInput("tuntap add "+tap+" mode tap\nlink set "+tap+" master br0 up\n", "ip", "-batch", "-")

	cmd := l.bridge.Command(filepath.Join(testenv.Root(t), "scripts/in-guest"), "--tap", tap, bootScript+strings.Join(agent.Args(), " "))
	cmd.Env = append(cmd.Env, "TMPDIR="+t.TempDir())
	qemu := start(t, cmd)
	for began := time.Now(); l.host.Do(knock) != nil; time.Sleep(100 * time.Millisecond) {
		require.False(t, qemu.Exited() || time.Since(began) > patience, "the guest does not start")
	}
	return l
}

func knock() error {
	conn, err := net.DialTimeout("tcp", agentAt, time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

func start(t *testing.T, cmd *exec.Cmd) *testenv.Process {
	t.Helper()
	p := testenv.Start(t, cmd)
	p.Patience = patience
	return p
}

func (l lab) inGuest(t *testing.T, script string) *testenv.Process {
	t.Helper()
	return start(t, l.host.Command(remote.Args(script)...))
}

// segment has the host cut its packets before the bridge sees them, as a wire would, until the test ends.
func (l lab) segment(t *testing.T) {
	set := func(state string) {
		testenv.Run(t, l.host.Command("ethtool", "-K", "eth0", "tx-udp-segmentation", state))
	}
	set("off")
	t.Cleanup(func() { set("on") })
}

// lose drops RoCE's packets that match, in both directions, until the test ends. It requires that there were some.
func (l lab) lose(t *testing.T, match string) {
	l.segment(t)
	// Linux stops repeating a DREQ when its ID is destroyed, so any server would wait for ever for one that was lost.
	const rules = `table netdev loss {
		chain guest { type filter hook ingress device %[1]s priority 0; udp dport 4791 %[3]s @th,352,16 0x15 accept; udp dport 4791 %[4]s counter drop; };
		chain host { type filter hook ingress device %[2]s priority 0; udp dport 4791 %[4]s counter drop; };
	}`
	testenv.Run(t, l.bridge.Command("nft", fmt.Sprintf(rules, tap, l.host.Port, toQP1, match)))
	t.Cleanup(func() {
		counts := testenv.Run(t, l.bridge.Command("nft", "list", "ruleset"))
		testenv.Run(t, l.bridge.Command("nft", "flush", "ruleset"))
		require.NotContains(t, counts, "packets 0 ")
	})
}
