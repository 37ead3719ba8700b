//go:build kernel

package rxe

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// program is a server and its client. In their lines PEER stands for the server's address, and GID for
// the index of a side's own. With no client, that is the server's line and then PEER.
type program struct {
	server, client string
	port           int // of TCP, where the server listens; 0 for rdma_cm
	ipv6           bool
}

const perftestPort, ucxPort = 18515, 13337

var (
	rcPingpong = program{server: "ibv_rc_pingpong -g GID -c -s 10000 -n 60", port: perftestPort}
	rping      = program{server: "rping -s -V -C 20 -S 5000", client: "rping -c -V -C 20 -S 5000 -a PEER"}
	udaddy     = program{server: "udaddy -c 2", client: "udaddy -c 2 -s PEER"}
	rping6     = program{server: "rping -s -V -C 20 -S 5000 -a ::", client: rping.client, ipv6: true}

	// pingpongs end with no handshake, so on any device one fails if its last ACK is lost.
	pingpongs = []program{rcPingpong, {server: "ibv_srq_pingpong -g GID -c -q 4 -n 30", port: perftestPort}}
	// unreliable programs wait for ever for a packet that is lost.
	unreliable = []program{
		udaddy,
		{server: "ibv_uc_pingpong -g GID -c -n 30", port: perftestPort},
		{server: "ibv_ud_pingpong -g GID -c -s 1000 -n 30", port: perftestPort},
	}
)

func reliable() []program {
	all := []program{
		rping, rping6,
		{server: "ucmatose -c 4 -C 10 -S 1000", client: "ucmatose -c 4 -C 10 -S 1000 -s PEER"},
	}
	for _, verb := range []string{"send", "write", "read", "atomic"} {
		size := " -s 20000"
		if verb == "atomic" {
			size = ""
		}
		all = append(all,
			program{server: "ib_" + verb + "_lat -F -x GID -n 50", port: perftestPort},
			program{server: "ib_" + verb + "_bw -F -x GID -n 50" + size, port: perftestPort})
	}
	for _, test := range []string{"tag_lat -s 8", "tag_bw -s 100000"} {
		const ucx = "env UCX_TLS=rc_verbs,ud_verbs ucx_perftest"
		all = append(all, program{server: ucx, client: ucx + " PEER -n 20 -w 2 -t " + test, port: ucxPort})
	}
	return all
}

// TestFew is CI's share.
func TestFew(t *testing.T) { boot(t).capture(t, udaddy, rping, rcPingpong) }

func TestAll(t *testing.T) {
	l := boot(t)
	t.Run("plain", func(t *testing.T) { l.bothWays(t, slices.Concat(pingpongs, reliable(), unreliable)...) })
	t.Run("captured", func(t *testing.T) { l.capture(t, udaddy, rping, rping6, rcPingpong) })
	t.Run("closed port", l.closedPort)
	t.Run("rxe has the port", func(t *testing.T) {
		p := l.inGuest(t, "'"+testenv.Built(t, "bin/tcpverbs")+"' run --wire roce -- ibv_rc_pingpong -g 0")
		assert.NotZero(t, p.Wait())
		assert.Regexp(t, "the kernel's Soft-RoCE .* an address of its own", p.Output())
	})
	t.Run("iSER", l.iser)
	t.Run("every other MAD lost", func(t *testing.T) {
		l.lose(t, toQP1+" numgen inc mod 2 == 0")
		l.bothWays(t, rping)
	})
	t.Run("1% lost", func(t *testing.T) {
		l.lose(t, "numgen random mod 100 < 1")
		l.bothWays(t, reliable()...)
	})
	t.Run("1% lost, but no ACK", func(t *testing.T) {
		l.lose(t, "@th,64,8 != 0x11 numgen random mod 100 < 1")
		l.bothWays(t, pingpongs...)
	})
}

func (l lab) bothWays(t *testing.T, programs ...program) {
	for _, p := range programs {
		if p.client == "" {
			p.client = p.server + " PEER"
		}
		name, host, guest := p.client, l.host.Addr.String(), guestV4
		if p.ipv6 {
			name, host, guest = name+" on IPv6", hostV6, guestV6
		}
		t.Run(name+"/rxe serves", func(t *testing.T) {
			server := l.theirs(t, p.server, guest)
			l.awaitGuest(t, p.port)
			requireSuccess(t, l.ours(t, p.client, guest), server)
		})
		t.Run(name+"/we serve", func(t *testing.T) {
			server := l.ours(t, p.server, host)
			if p.port == 0 {
				server.WaitOutput("rdma_cm: listening")
			} else {
				testenv.Eventually(t, "the server", func() bool { return server.Exited() || slices.Contains(l.host.Listening(), p.port) })
			}
			requireSuccess(t, server, l.theirs(t, p.client, host))
		})
	}
}

func (l lab) ours(t *testing.T, line, peer string) *testenv.Process {
	return start(t, l.host.Verbs(nil, strings.Fields(strings.NewReplacer("PEER", peer, "GID", "0").Replace(line))...))
}

func (l lab) theirs(t *testing.T, line, peer string) *testenv.Process {
	return l.inGuest(t, strings.NewReplacer("PEER", peer, "GID", "1").Replace(line))
}

func (l lab) awaitGuest(t *testing.T, port int) {
	look := fmt.Sprintf("grep -q ':%04X 0*:0000 0A' /proc/net/tcp /proc/net/tcp6", port)
	if port == 0 {
		look = "rdma resource show cm_id | grep -q LISTEN"
	}
	l.inGuest(t, "until "+look+"; do sleep 0.2; done").Finish()
}

func requireSuccess(t *testing.T, ours, theirs *testenv.Process) {
	t.Helper()
	var out string
	select { // if one fails, the other may wait for ever
	case <-ours.Done():
		out = ours.Finish() + theirs.Finish()
	case <-theirs.Done():
		out = theirs.Finish() + ours.Finish()
	case <-time.After(patience):
		t.Fatal("neither side ends")
	}
	total := testenv.Total(out)
	assert.NotZero(t, total.SentMessages+total.ReceivedMessages, "no message went through tcpverbs")
	assert.NotRegexp(t, "_ERR|ERROR|invalid data|mismatch", out)
}

func (l lab) capture(t *testing.T, programs ...program) {
	testenv.Need(t, "dumpcap", "tshark")
	l.segment(t)
	file := filepath.Join(t.TempDir(), "capture")
	dump := start(t, l.bridge.Command("dumpcap", "-q", "-i", tap, "-f", "udp port 4791", "-w", file))
	dump.WaitOutput("File:")
	l.bothWays(t, programs...)
	dump.Signal(unix.SIGINT)
	dump.Finish()

	out := testenv.Run(t, l.host.Command("tshark", "-r", file, "-T", "fields", "-e", "ip.src", "-e", "frame.protocols", "-e", "_ws.col.Info"))
	assert.NotRegexp(t, "(?i)malformed", out)
	for _, want := range []string{"ConnectRequest", "ConnectReply", "ReadyToUse", "Disconnect", "ServiceIDResReq", "RC Send", "RC Acknowledge", "RDMA Write", "RDMA Read", "UD Send"} {
		assert.Regexp(t, `(?m)^`+l.host.Addr.String()+`\t.*infiniband.*`+want, out)
	}
}

func (l lab) closedPort(t *testing.T) {
	const client = "rping -c -C 1 -p 9 -a PEER"
	// This holds the UDP port, and knows nothing of rdma_cm.
	l.ours(t, rcPingpong.server, "")
	testenv.Eventually(t, "the server", func() bool { return slices.Contains(l.host.Listening(), perftestPort) })
	for _, p := range []*testenv.Process{l.ours(t, client, guestV4), l.theirs(t, client, l.host.Addr.String())} {
		p.Wait()
		assert.Contains(t, p.Output(), "RDMA_CM_EVENT_REJECTED, error 8")
	}
}

// iser has the guest's kernel copy one half of a disk to the other, and read that back.
func (l lab) iser(t *testing.T) {
	const target, initiator, half = "iqn.2026-01.test:disk", "iqn.2026-01.test:guest", 4 << 20
	tools, dir := filepath.Join(testenv.Root(t), "build/tools"), t.TempDir()
	data, disk := make([]byte, 2*half), filepath.Join(dir, "disk")
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[:half])
	require.NoError(t, os.WriteFile(disk, data, 0o600))

	socket := "TGT_IPC_SOCKET=" + filepath.Join(dir, "socket")
	tgtd := start(t, l.host.Verbs([]string{socket}, tools+"/tgt/usr/sbin/tgtd", "-f", "--iser", "pool_sz_mb=128"))
	tgtd.WaitOutput("rdma_cm: listening")
	admin := func(line string) int {
		return start(t, l.host.Command(slices.Concat([]string{"env", socket, tools + "/tgt/usr/sbin/tgtadm", "--lld", "iser"}, strings.Fields(line))...)).Wait()
	}
	testenv.Eventually(t, "tgtd", func() bool { return admin("--mode target --op new --tid 1 -T "+target) == 0 })
	require.Zero(t, admin("--mode logicalunit --op new --tid 1 --lun 1 -b "+disk))
	require.Zero(t, admin("--mode target --op bind --tid 1 -I ALL"))
	require.Zero(t, admin("--mode target --op bind --tid 1 -Q "+initiator))

	out := l.inGuest(t, fmt.Sprintf(`modprobe -d "$GUEST" -a ib_iser sd_mod
		'%s/open-iscsi/sbin/iscsistart' -i %s -t %s -g 1 -a %s -P iface.transport_name=iser
		until [ -e /dev/sda ]; do sleep 0.2; done
		cat /sys/class/scsi_host/host*/proc_name
		dd if=/dev/sda of=/dev/sda bs=256k count=16 seek=16 iflag=direct oflag=direct
		dd if=/dev/sda bs=64k skip=64 iflag=direct | sha256sum
		echo 1 >/sys/block/sda/device/delete`, tools, initiator, target, l.host.Addr)).Finish()
	assert.Contains(t, out, "iscsi_iser")
	assert.Contains(t, out, fmt.Sprintf("%x", sha256.Sum256(data[:half])))
	written, err := os.ReadFile(disk)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data[:half], written[half:]), "the disk has other bytes than were written")
}
