package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/frames"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/tcpbind/option"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const withOption = "TCPVERBS_TCP_OPTION=on"

// newCgroup makes one, in which to run whatever attaches a program. It comes before the hosts, which take its mount with them.
func newCgroup(t *testing.T) *os.File {
	testenv.NeedNamespaces(t)
	if err := option.Check(); err != nil {
		testenv.Skip(t, "the TCP option: %v", err)
	}
	mount := t.TempDir()
	require.NoError(t, syscall.Mount("none", mount, "cgroup2", 0, ""))
	t.Cleanup(func() { _ = syscall.Unmount(mount, syscall.MNT_DETACH) })
	path, err := os.MkdirTemp(mount, "tcpverbs-test")
	require.NoError(t, err)
	dir, err := os.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = dir.Close()
		testenv.Eventually(t, "the cgroup to empty", func() bool { return os.Remove(path) == nil })
	})
	return dir
}

func inCgroup(dir *os.File, h *testenv.Host, cmd *exec.Cmd) *testenv.Process {
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	return h.Start(cmd)
}

// mixedTraffic has, by MSN, an opcode and a size. A read fetches what the write before it has put there.
func mixedTraffic() (ops []verbs.Opcode, sizes []int) {
	random := rand.New(rand.NewPCG(1, 2))
	for msn := range 900 {
		op, size := []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead}[msn%3], 1+random.IntN(1<<random.IntN(17))
		if msn == 301 {
			size = 17<<20 + 5
		} else if op == verbs.OpRead {
			size = sizes[msn-1]
		}
		ops, sizes = append(ops, op), append(sizes, size)
	}
	return ops, sizes
}

func mixedPayload(msn, size int) []byte { return pair.Fill(make([]byte, size), byte(msn-msn%3/2)) }

var mixedEnd = testenv.NewRole("mixed", func(args []string) error {
	const area = 64 << 20
	ctx, attr := context.Background(), provider.ConnAttr{QP: provider.QPInitAttr{Cap: verbs.QPCap{MaxSendWR: 1024, MaxRecvWR: 1024}}}
	dev := must(provider.Open())
	pd := must(dev.AllocPD())
	mr := must(pd.RegMRIOVA(make([]byte, area), 0, verbs.AccessRemote))
	ops, sizes := mixedTraffic()
	if len(args) == 0 {
		listener := must(pd.Listen(ctx, ":7471"))
		fmt.Println("listening")
		conn := must(listener.Accept(ctx, attr))
		err := conn.PostRecv(slices.Repeat([]verbs.RecvWR{{SGList: []verbs.SGE{mr.SGE(area-1<<20, 1<<20)}}}, len(ops))...)
		if err = errors.Join(err, conn.PostSend(verbs.SendWR{Opcode: verbs.OpSendImm, Imm: mr.RKey()})); err != nil {
			return err
		}
		select {}
	}
	conn := must(pd.Dial(ctx, args[0]+":7471", attr))
	if err := conn.PostRecv(verbs.RecvWR{}); err != nil {
		return err
	}
	key, at := must(conn.RecvCQ().Next(ctx)).Imm, 0
	var wrs []verbs.SendWR
	for msn, op := range ops {
		wr := verbs.SendWR{Opcode: op, Flags: verbs.SendSignaled, SGList: []verbs.SGE{mr.SGE(at, sizes[msn])}, RKey: key, RemoteAddr: uint64(at)}
		if op == verbs.OpRead {
			wr.RemoteAddr = wrs[msn-1].RemoteAddr
		} else {
			copy(mr.Bytes()[at:], mixedPayload(msn, sizes[msn]))
		}
		wrs, at = append(wrs, wr), at+sizes[msn]
	}
	if err := conn.PostSend(wrs...); err != nil {
		return err
	}
	for range wrs {
		must(conn.SendCQ().Next(ctx))
	}
	fmt.Println("done")
	select {}
})

func segmentsOf(t *testing.T, capture string) (segments []*layers.TCP) {
	file, err := os.Open(capture)
	require.NoError(t, err)
	defer file.Close()
	reader, err := pcapgo.NewReader(file)
	require.NoError(t, err)
	for {
		frame, _, err := reader.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return segments
		}
		require.NoError(t, err)
		if tcp, ok := frames.Decode(frame).TransportLayer().(*layers.TCP); ok && len(tcp.Payload) > 0 {
			segments = append(segments, tcp)
		}
	}
}

// placeOf reads a segment's option by docs/wire.md.
func placeOf(tcp *layers.TCP) (op framing.Opcode, msn, offset int, payload []byte, ok bool) {
	be := binary.BigEndian
	for _, o := range tcp.Options {
		if d := o.OptionData; o.OptionType == 253 && len(d) == 14 && be.Uint16(d) == 0x7476 {
			into, header := int(tcp.Seq-be.Uint32(d[10:])), int(d[9])
			offset = int(d[8])<<24 | int(be.Uint32(d[4:])&0xFFFFFF) + max(0, into-header)
			return framing.Opcode(d[2]), int(be.Uint16(d[3:])), offset, tcp.Payload[min(len(tcp.Payload), max(0, header-into)):], true
		}
	}
	return 0, 0, 0, nil, false
}

func TestMessagesAreRebuiltFromTheOptionAlone(t *testing.T) {
	testenv.Need(t, "tcpdump", "ethtool", "nft", "tshark")
	for name, c := range map[string]struct {
		offload, timestamps string
		roomy               bool
	}{
		"segments":                       {"off", "0", false},
		"offload":                        {"on", "0", false},
		"timestamps, and no SACK":        {"off", "1", true},
		"timestamps and SACK leave none": {"off", "1", false},
	} {
		t.Run(name, func(t *testing.T) {
			cgroup := newCgroup(t)
			network := testenv.NewNetwork(t, 2, testenv.Options{})
			a, b, capture := network.Hosts[0], network.Hosts[1], filepath.Join(t.TempDir(), "capture")
			for _, h := range network.Hosts {
				h.Run("ethtool", "-K", h.Iface, "tso", c.offload)
				h.Sysctl("net.ipv4.tcp_timestamps", c.timestamps)
				h.Sysctl("net.ipv4.tcp_sack", map[bool]string{true: "0", false: "1"}[c.roomy])
				drop(h, "tcp flags ack / syn,ack meta length > 200 numgen random mod 200 == 0")
			}
			tcpdump := a.Start(a.Command("tcpdump", "-Z", "root", "--immediate-mode", "-s", map[string]string{"on": "65600", "off": "1600"}[c.offload],
				"-B", "400000", "-i", a.Iface, "-w", capture, "tcp port 24000"))
			tcpdump.WaitOutput("listening on")
			ends := []*testenv.Process{inCgroup(cgroup, a, a.Role([]string{withOption}, mixedEnd))}
			ends[0].WaitOutput("listening")
			ends = append(ends, inCgroup(cgroup, b, b.Role([]string{withOption}, mixedEnd, a.Addr.String())))
			ends[1].WaitOutput("done")
			var noRoom, retransmits int
			for i, p := range ends {
				var report struct{ Processes []stat.Process }
				require.NoError(t, json.Unmarshal([]byte(command(t, network.Hosts[i], "tcpverbs", "stat", "--json", strconv.Itoa(p.Pid())).Finish()), &report))
				tcp := report.Processes[0].Devices[0].QPs[0].TCP
				noRoom, retransmits = noRoom+int(tcp.NoOptionRoom), retransmits+int(tcp.Retransmits)
			}
			testenv.Eventually(t, "tcpdump to catch up", func() bool {
				tcpdump.Signal(syscall.SIGUSR1)
				counts := regexp.MustCompile(`(\d+) packets captured, (\d+) packets received by filter`).FindAllStringSubmatch(tcpdump.Output(), -1)
				return counts != nil && counts[len(counts)-1][1] == counts[len(counts)-1][2]
			})
			tcpdump.Signal(syscall.SIGINT)
			require.Contains(t, tcpdump.Finish(), "\n0 packets dropped by kernel")
			assert.NotZero(t, retransmits)

			segments := segmentsOf(t, capture)
			rand.New(rand.NewPCG(3, 4)).Shuffle(len(segments), func(i, j int) { segments[i], segments[j] = segments[j], segments[i] })
			ops, sizes := mixedTraffic()
			want, got, bare := make([][]byte, len(ops)), make([][]byte, len(ops)), 0
			for msn, size := range sizes {
				want[msn], got[msn] = mixedPayload(msn, size), make([]byte, size)
			}
			bareProbes := 0 // they go out while SACK blocks fill the header, and have nothing to place
			for _, tcp := range segments {
				op, msn, offset, payload, ok := placeOf(tcp)
				if !ok {
					bare++
					if op = framing.Opcode(tcp.Payload[0]); len(tcp.Payload) == framing.HeaderSize && (op == framing.OpProbe || op == framing.OpAck) {
						bareProbes++
					}
				} else if len(payload) > 0 {
					require.Equal(t, ops[msn] == verbs.OpRead, !op.IsRequest())
					require.True(t, bytes.HasPrefix(want[msn][offset:], payload), "%v %d at %d", op, msn, offset)
					copy(got[msn][offset:], payload)
				}
			}
			const opening = 4 // two preambles and two greetings
			assert.InDelta(t, noRoom, bare, opening+float64(noRoom)/10)
			if noRoom > bareProbes {
				require.False(t, c.roomy || c.timestamps == "0")
				return
			}
			for msn := range want {
				require.True(t, bytes.Equal(want[msn], got[msn]), "message %d", msn)
			}

			if c.offload == "on" {
				require.NoError(t, os.Chmod(capture, 0o644))
				out := a.Start(a.Command(testenv.Unprivileged("env", "HOME="+t.TempDir(), "tshark", "-X", "lua_script:../contrib/wireshark/tcpverbs.lua", "-r", capture,
					"-o", "tcpverbs.ports:1", "-Y", "tcpverbs_option.offset > 16777216", "-Tfields", "-e", "tcpverbs_option.msn")...)).Finish()
				assert.True(t, strings.Contains(out, "301\n") && strings.Contains(out, "302\n"), out)
			}
		})
	}
}

func TestOptionNeedsNothingOfThePeerAndLeavesNothing(t *testing.T) {
	testenv.Need(t, "nft")
	cgroup := newCgroup(t)
	a, b := testenv.TwoHosts(t)
	attached := func() int {
		result, err := link.QueryPrograms(link.QueryOptions{Target: int(cgroup.Fd()), Attach: ebpf.AttachCGroupSockOps})
		require.NoError(t, err)
		return len(result.Programs)
	}
	for _, line := range []string{"ibv_rc_pingpong -c -s 100000 -n 50", "ib_send_bw -s 64 -n 20000", "ibv_ud_pingpong -c", "ib_read_bw -n 200"} {
		server := duo{server: line, port: perftestPort}.serve(t, a)
		least := []string{"setpriv", "--bounding-set=-all,+bpf,+perfmon,+net_admin,+dac_override"}
		out := inCgroup(cgroup, b, b.Verbs([]string{withOption}, append(least, words(line+" PEER", a)...)...)).Finish() + server.Finish()
		assert.NotRegexp(t, "invalid data|without the TCP option|reconnects=[1-9]", out)
	}

	server := inCgroup(cgroup, a, a.Verbs([]string{withOption}, "ibv_rc_pingpong"))
	a.WaitListening(perftestPort)
	testenv.Eventually(t, "just its program", func() bool { return attached() == 1 })
	server.Kill()
	testenv.Eventually(t, "the program to go", func() bool { return attached() == 0 })
}

func TestOptionIsRefusedWithItsReason(t *testing.T) {
	h := oneHost(t)
	for want, setting := range map[string]string{
		"lacks CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN": "TCPVERBS_IO=auto", "what TLS hides": "TCPVERBS_KEY_FILE=" + keygen(t), "MULTIPATH leaves no room": "TCPVERBS_MULTIPATH=on",
	} {
		p := h.Start(h.Verbs([]string{withOption, setting}, testenv.Unprivileged("ibv_devinfo")...))
		assert.NotZero(t, p.Wait())
		assert.Contains(t, p.Output(), want)
	}
}
