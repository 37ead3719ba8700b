package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// command starts one of our two commands.
func command(t *testing.T, h *testenv.Host, name string, args ...string) *testenv.Process {
	return h.Start(h.Command(append([]string{testenv.Built(t, "bin/"+name)}, args...)...))
}

func TestRunBecomesTheCommand(t *testing.T) {
	h := testenv.Loopback(t)
	p := h.Start(h.Verbs([]string{"LD_PRELOAD=libm.so.6"}, "sh", "-c", `echo $$ "$LD_PRELOAD"; exit 7`))
	assert.Equal(t, 7, p.Wait())
	assert.Regexp(t, "^"+strconv.Itoa(p.Pid())+` libm.so.6:/.*/libibverbs.so.1\n$`, p.Output())
	assert.Equal(t, 128+int(syscall.SIGUSR1), h.Start(h.Verbs(nil, "sh", "-c", "kill -USR1 $$")).Wait())
}

func TestRunSaysWhatIsWrong(t *testing.T) {
	h := testenv.Loopback(t)
	setuid := write(t, "setuid", read(t, "/bin/true"))
	require.NoError(t, os.Chmod(setuid, 0o755|os.ModeSetuid))
	for want, args := range map[string][]string{
		"statically linked": {"--", testenv.Built(t, "bin/tcpverbs-perf"), "--version"},
		"no-such-program":   {"--", "no-such-program"},
		"--rate":            {"--rate", "fast", "--", "true"},
		"TCPVERBS_ADDR":     {"--addr", "no-such-nic", "--", "ibv_devinfo"},
	} {
		p := command(t, h, "tcpverbs", append([]string{"run"}, args...)...)
		p.Wait()
		assert.Contains(t, p.Output(), want)
	}
	misspelt := h.Start(h.Verbs([]string{"TCPVERBS_TIMOUT=1s"}, "true"))
	assert.NotZero(t, misspelt.Wait())
	assert.Contains(t, misspelt.Output(), "TCPVERBS_TIMOUT")
	if os.Chown(setuid, 1, 1) == nil { // which takes real root, and clears the bit
		require.NoError(t, os.Chmod(setuid, 0o755|os.ModeSetuid))
		p := command(t, h, "tcpverbs", "run", "--", setuid)
		p.Wait()
		assert.Contains(t, p.Output(), "setuid")
	}
}

func TestStat(t *testing.T) {
	j := newJob(t).start(4096)
	reset(j.a)
	j.progress()
	pid := strconv.Itoa(j.ends[0].Pid())
	var report struct{ Processes []stat.Process }
	require.NoError(t, json.Unmarshal([]byte(command(t, j.a, "tcpverbs", "stat", "--json", pid).Finish()), &report))
	qps := report.Processes[0].Devices[0].QPs
	require.Len(t, qps, trafficQPs)
	q := qps[0]
	assert.Equal(t, []any{"RC", "RTS", j.b.Addr.String(), uint32(128)}, []any{q.Type, q.State, q.PeerAddr, q.SendCapacity})
	assert.NotContains(t, []uint64{q.SentMessages, q.ReceivedBytes, q.Reconnects, uint64(q.TCP.RTTMicros), uint64(q.TCP.Window)}, uint64(0))

	assert.Equal(t, trafficQPs, strings.Count(command(t, j.a, "tcpverbs", "stat", pid).Finish(), j.b.Addr.String()))
	watch := command(t, j.a, "tcpverbs", "stat", "--watch", "-n", "100ms")
	testenv.Eventually(t, "three rounds", func() bool { return strings.Count(watch.Output(), "RETRANS") >= 3 })
	command(t, j.a, "tcpverbs", "stat", "--listen", "9477")
	j.a.WaitListening(9477)
	assert.Regexp(t, `(?m)^tcpverbs_\w*sent_bytes_total\{.*pid="`+pid+`".*\} [1-9]`,
		j.a.Run(python, "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9477'); c.request('GET', '/metrics'); print(c.getresponse().read().decode())"))

	if j.a.Start(j.a.Command("setpriv", "--reuid=65534", "true")).Wait() == 0 { // only real root has a second user
		program := filepath.Join("/dev/shm", "tcpverbs")
		j.a.Run("install", testenv.Built(t, "bin/tcpverbs"), program)
		stranger := j.a.Start(j.a.Command("setpriv", "--reuid=65534", program, "stat", pid))
		assert.NotZero(t, stranger.Wait())
		assert.NotContains(t, stranger.Output(), j.b.Addr.String())
	}
	j.finish()
}

func TestDoctor(t *testing.T) {
	testenv.Need(t, "nft")
	a, b := testenv.TwoHosts(t)
	const ports = "--ports=24000-24015"
	key := "--key-file=" + keygen(t)
	out := command(t, a, "tcpverbs", "doctor").Finish()
	for _, want := range []string{"io_uring", a.Addr.String(), "24000-26047", "libibverbs.so.1"} {
		assert.Contains(t, out, want)
	}
	listener := command(t, a, "tcpverbs", "doctor", "--listen", ports, key)
	listener.WaitOutput("Answering on 16 ports")
	assert.Contains(t, command(t, b, "tcpverbs", "doctor", ports, key, a.Addr.String()).Finish(), "24000-24015: tcpverbs answers")

	drop(a, "tcp dport 24003-24005")
	broken := command(t, b, "tcpverbs", "doctor", ports, "--key-file="+keygen(t), a.Addr.String())
	assert.Equal(t, 1, broken.Wait())
	for _, want := range []string{"24003-24005", "Allow TCP ports 24000-24015", "key differs"} {
		assert.Contains(t, broken.Output(), want)
	}
	listener.WaitOutput("key differs")
}

func TestDissector(t *testing.T) {
	testenv.Need(t, "tshark", "dumpcap", "ethtool", "rping")
	a, b := testenv.TwoHosts(t)
	for _, h := range []*testenv.Host{a, b} { // so that frames span segments
		h.Run("ethtool", "-K", h.Iface, "tso", "off", "gso", "off")
	}
	capture := filepath.Join(t.TempDir(), "capture")
	dumpcap := a.Start(a.Command("dumpcap", "-i", a.Iface, "-w", capture))
	dumpcap.WaitOutput("File: ")
	duo{server: "rping -s -C 3 -S 9000", client: "rping -c -C 3 -S 9000 -a PEER"}.run(t, a, b)
	mismatched := duo{server: "ibv_rc_pingpong -s 10", client: "ibv_rc_pingpong -s 20 PEER", port: perftestPort}
	server := mismatched.serve(t, a)
	mismatched.dial(b, a).Wait()
	server.Wait()
	duo{server: "ib_atomic_lat -F -n 5", port: perftestPort}.run(t, a, b)
	duo{server: "ibv_ud_pingpong -n 2", port: perftestPort, env: []string{"TCPVERBS_KEY_FILE=" + keygen(t)}}.run(t, a, b)
	duo{server: "ibv_ud_pingpong -n 2", port: perftestPort}.run(t, a, b)

	// Root's tshark runs no Lua.
	tshark := func(args ...string) string {
		p := a.Start(a.Command(testenv.Unprivileged(append([]string{
			"env", "HOME=" + t.TempDir(), "tshark", "-X", "lua_script:" + filepath.Join(testenv.Root(t), "contrib/wireshark/tcpverbs.lua"), "-r", capture,
		}, args...)...)...))
		p.Wait()
		return p.Output()
	}
	testenv.Eventually(t, "the last packets", func() bool { return strings.Count(tshark(), "DATAGRAM") == 4 })
	out := tshark("-V", "-O", "tcpverbs")
	for text, times := range map[string]int{
		"CM request\n": 1, "CM reply\n": 1, "Greeting (RC, accepted)\n": 3, "Opcode: READ_RESP_ONLY": 3, "Opcode: WRITE_ONLY": 3,
		"Opcode: FETCH_ADD": 5, "Opcode: ATOMIC_ACK": 5, "Key: TLS follows": 2, " Length: 9000\n": 6, "Lua Error": 0, "Malformed": 0,
	} {
		assert.Equal(t, times, strings.Count(out, text), text)
	}
	assert.Contains(t, out, "Reassembled TCP Segments")
	assert.Regexp(t, `READ \d+ QP=0x\w+ key=0x\w+ len=9000`, out)
	assert.Regexp(t, `NAK 0 QP=0x\w+ \[invalid request\] \[too long\]`, out)
}

// perfResult is a part of what "tcpverbs-perf --json" prints.
type perfResult struct {
	Transport           string
	Iterations          int
	Seconds             float64
	BytesPerSecond      float64   `json:"bytes_per_second"`
	CPUMicrosPerMessage float64   `json:"cpu_us_per_message"`
	Latency             *struct{} `json:"latency_us"`
}

func TestPerf(t *testing.T) {
	h := testenv.Loopback(t)
	measure := func(args ...string) []perfResult {
		var out struct{ Results []perfResult }
		require.NoError(t, json.Unmarshal([]byte(command(t, h, "tcpverbs-perf", append(args, "--json", "--verify")...).Finish()), &out))
		return out.Results
	}
	for _, test := range strings.Fields("send_lat send_bw write_lat write_bw read_lat read_bw atomic_lat atomic_bw") {
		results := measure(test, "-n", "300", "--baseline")
		require.Len(t, results, 2)
		for i, r := range results {
			assert.Equal(t, []any{[]string{"verbs", "tcp"}[i], 300, strings.HasSuffix(test, "_lat")}, []any{r.Transport, r.Iterations, r.Latency != nil})
			assert.Positive(t, min(r.BytesPerSecond, r.CPUMicrosPerMessage))
		}
	}
	assert.Equal(t, 2*3*50, measure("write_bw", "-b", "-q", "3", "-t", "7", "-n", "50", "-s", "3k", "-e", "--interfere")[0].Iterations)
	assert.GreaterOrEqual(t, measure("send_lat", "-D", "0.2", "-e")[0].Seconds, 0.2)

	plot := filepath.Join(t.TempDir(), "plot.svg")
	assert.Len(t, measure("read_bw", "-a", "-n", "2", "-t", "2", "--plot", plot), 23)
	assert.Contains(t, read(t, plot), "message size")
	assert.Contains(t, command(t, h, "tcpverbs-perf", "write_lat", "-n", "500", "--plot", plot).Finish(), "p99.9[usec]")
	assert.Contains(t, read(t, plot), "percentile")

	for want, line := range map[string]string{
		"--size": "send_lat -s 3G", "--iters": "send_bw -n 0", "--duration": "send_bw -D soon", "--qp": "read_lat -q 2",
		"8 bytes": "atomic_bw -a", "GiB": "send_bw -s 1G -q 64", "serve": "send_lat -p 1 127.0.0.1",
	} {
		p := command(t, h, "tcpverbs-perf", strings.Fields(line)...)
		assert.NotZero(t, p.Wait())
		assert.Contains(t, p.Output(), want)
	}
}

func TestPerfNoticesItsPeerDying(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	server, client := startPerf(t, a, b, nil, "", "send_lat -D 100")
	testenv.Eventually(t, "traffic", func() bool { return strings.Contains(a.Run("ss", "-tn"), ":24000") })
	server.Kill()
	assert.Equal(t, 1, client.Wait())
}

func TestDoctorAgreesWithTheDeviceUnderSeccomp(t *testing.T) {
	h := testenv.Loopback(t)
	p := h.Start(h.Command(withoutRole.Args(strconv.Itoa(syscall.SYS_ACCT), testenv.Built(t, "bin/tcpverbs"), "doctor")...))
	p.Wait()
	assert.Contains(t, p.Output(), "epoll, since a seccomp filter is in force")
}
