package interop

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestStacksUseTheDeviceWithNoFlag(t *testing.T) {
	t.Run("mpirun wrapped", func(t *testing.T) {
		hosts := testenv.NewNetwork(t, 2, testenv.Options{}).Hosts
		launcher, program := mpiLine(t, hosts)
		h := hosts[0] // its address must not reach the other
		out := h.Start(h.Verbs([]string{"TCPVERBS_ADDR=" + h.Addr.String()}, append(launcher, "-x", "A=b", program, "short")...)).Finish()
		assert.Equal(t, 2, strings.Count(out, "all data is right"), out)
		assertNoWarning(t, out)
		requireMoved(t, out, 8<<20)
	})
	t.Run("UCX between subnets", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		b.RunInput("addr flush eth0\naddr add 10.88.0.2/24 dev eth0\nroute add default dev eth0\n", "ip", "-batch", "-")
		a.Run("ip", "route", "add", "default", "dev", "eth0")
		duo{server: "ucx_perftest", client: "ucx_perftest PEER -t tag_bw -s 100000 -n 50 -w 5", port: ucxPort, moved: 5e6}.run(t, a, b)
	})
	t.Run("libfabric", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		duo{server: "fi_pingpong -c -S 4096 -I 100 -e rdm", port: libfabricPort, moved: 8e5}.run(t, a, b)
	})
}

// assertNoWarning allows only the one that mpirun prints when its own child execs before it has called setpgid for it.
func assertNoWarning(t *testing.T, output string) {
	t.Helper()
	assert.NotRegexp(t, "(?i)warn", strings.ReplaceAll(output, "Warning: setpgid(", ""))
}

func TestStackVariablesYieldToTheUser(t *testing.T) {
	h, home := testenv.Loopback(t), t.TempDir()
	h.Env = append(h.Env, "HOME="+home, "OMPI_MCA_pml=ob1")
	require.NoError(t, os.Mkdir(filepath.Join(home, ".openmpi"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(home, ".openmpi/mca-params.conf"), []byte("# pml_ucx_tls = x\r\n osc = sm\r\n"), 0o644))
	out := command(t, h, "tcpverbs", "env").Finish()
	assert.Contains(t, out, "export OMPI_MCA_pml_ucx_tls=any\n")
	assert.NotRegexp(t, "OMPI_MCA_(pml|osc)=", out)
	assert.NotContains(t, command(t, h, "tcpverbs", "env", "--no-stack-env").Finish(), "OMPI")
}

func TestRequire(t *testing.T) {
	h, _ := testenv.TwoHosts(t)
	required := []string{testenv.Built(t, "bin/tcpverbs"), "run", "--require", "--"}
	start := func(words ...[]string) *testenv.Process { return h.Start(h.Command(slices.Concat(words...)...)) }
	launcher, program := mpiLine(t, []*testenv.Host{h, h})
	rank := []string{program, "short"}
	assert.NotContains(t, start(required, launcher, rank).Finish(), "tcpverbs:")
	start(launcher, required, rank).Finish()

	for _, args := range [][]string{{"ibv_devinfo"}, slices.Concat(launcher, []string{"--mca", "pml", "ob1", "--mca", "osc", "pt2pt"}, rank)} {
		p := start(required, args)
		assert.Equal(t, 1, p.Wait())
		assert.Contains(t, p.Output(), nothingMoved)
	}
	assert.Equal(t, 7, start(required, []string{"sh", "-c", "exit 7"}).Wait())
	p := start(required, []string{"sh", "-c", "echo ready; exec sleep 1000"})
	p.WaitOutput("ready")
	p.Signal(syscall.SIGTERM)
	assert.Equal(t, 128+int(syscall.SIGTERM), p.Wait())
	assert.Equal(t, "ready\n", p.Output())
}

// requireVerdict runs a shell script under "tcpverbs run FLAGS", and requires a complaint, or with none success.
func requireVerdict(t *testing.T, h *testenv.Host, flags, script, complaint string) {
	t.Helper()
	p := command(t, h, "tcpverbs", slices.Concat([]string{"run"}, strings.Fields(flags), []string{"sh", "-c", script})...)
	assert.Equal(t, complaint == "", p.Wait() == 0, "%s %s:\n%s", flags, script, p.Output())
	assert.Contains(t, p.Output(), complaint)
}

const nothingMoved = "no process under it on this host moved data"

func TestRequireCountsWhatIsSentToAnother(t *testing.T) {
	program := compile(t, "required.c")
	onLoopback(t, "own QPs", func(t *testing.T, h *testenv.Host) {
		for way, complaint := range map[string]string{"return": "", "rc_self": "", "ud_pair": "", "killed": "", "ud_self": nothingMoved} {
			requireVerdict(t, h, "--require --", program+" 4 "+way+"; true", complaint)
		}
		requireVerdict(t, h, "--require=2 --", program+" 4 ud_self", nothingMoved)
	})
	t.Run("UCX's handshake", func(t *testing.T) {
		testenv.Need(t, "mpicc")
		requireIdleFails(t, "mpicc")
	})
}

func requireIdleFails(t *testing.T, mpicc string) {
	h, idle := oneHost(t), filepath.Join(t.TempDir(), "idle")
	h.Env = append(h.Env, "OMPI_CC=cc", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
	h.Run(mpicc, "-o", idle, write(t, "idle.c", "#include <mpi.h>\nint main(void) { MPI_Init(0, 0); return MPI_Finalize(); }"))
	p := command(t, h, "tcpverbs", "run", "--require", "--log", "info", "--", idle)
	assert.Equal(t, 1, p.Wait())
	assert.Contains(t, p.Output(), nothingMoved)
	requireMoved(t, p.Output(), 1)
}

func TestRequireAnAmount(t *testing.T) {
	h, program := testenv.Loopback(t), compile(t, "required.c")
	for _, way := range strings.Fields("return close exec failed_exec _exit no_descriptors killed_later") {
		script := program + " 1024 " + way + "; true"
		requireVerdict(t, h, "--require=1K --", script, "")
		requireVerdict(t, h, "--require=1025 --", script, "only 1024 of 1025 bytes")
	}
	once := program + " 1024 return"
	for flags, complaint := range map[string]string{
		"--require=2KiB": "", "--require 2k --log error --": "", "--require 2.5kB": "only 2048 of 2560", "--require=true": "",
		"--require=false": "", "--require=1Mbit": "want a number of bytes", "--require -- 2k": "2k: executable file not found",
	} {
		requireVerdict(t, h, flags, once+" & "+once+"; wait", complaint)
	}

	// What moves under an inner one counts once for the outer, whatever the inner one's verdict.
	inner := testenv.Built(t, "bin/tcpverbs") + " run --require="
	nested := once + "; " + inner + "1K " + once + " && ! " + inner + "2K " + once
	requireVerdict(t, h, "--require=3K", nested, "")
	requireVerdict(t, h, "--require=4K", nested, "only 3072 of 4096")
}

func TestRequireReachesIntoSandboxes(t *testing.T) {
	testenv.NeedNamespaces(t)
	h, program := testenv.Loopback(t), compile(t, "required.c")+" 1024 return"
	h.Env = append(h.Env, "TMPDIR=/proc")
	requireVerdict(t, h, "--require=1K", "unshare -rnmpf --mount-proc sh -c 'ip link set lo up; "+program+"'", "")
	requireVerdict(t, h, "--require=1K", "ulimit -f 0; "+program, "")
	requireVerdict(t, h, "--require", "unshare -ri "+program, "IPC namespace")

	// On another host the same id may be a stranger's.
	p := command(t, h, "tcpverbs", "run", "--require", "--", "sh", "-c", `_TCPVERBS_REQUIRE=${_TCPVERBS_REQUIRE%:*}:1 `+program)
	assert.Equal(t, 1, p.Wait())
	assert.Contains(t, p.Output(), nothingMoved)
}

func TestOpenMPITuneFiles(t *testing.T) {
	hosts := testenv.NewNetwork(t, 2, testenv.Options{}).Hosts
	launcher, program := mpiLine(t, hosts)
	requireTuneFilesHold(t, hosts[0], launcher, program)
}

func requireTuneFilesHold(t *testing.T, h *testenv.Host, launcher []string, program string) {
	run := func(words ...[]string) string { return h.Start(h.Verbs(nil, slices.Concat(words...)...)).Finish() }
	rank := []string{"sh", "-c", `echo "got $A"; exec ` + program + " short"}
	exports, avoids := write(t, "exports", "# --mca pml ob1\n-x A=b\n"), write(t, "avoids", "--mca pml ob1\n--mca osc ^ucx\n")

	out := run(launcher, []string{"--tune", exports}, rank)
	assert.Equal(t, []int{2, 2}, []int{strings.Count(out, "got b\n"), strings.Count(out, "all data is right")}, out)
	requireMoved(t, out, 8<<20)

	out = run(launcher, []string{"--tune", avoids}, []string{"sh", "-c", `echo "pml is ${OMPI_MCA_pml:-ob1}"`})
	assert.Equal(t, 2, strings.Count(out, "pml is ob1\n"), out)
}

func TestStackVariablesYieldToParameterFiles(t *testing.T) {
	h := testenv.Loopback(t)
	file := write(t, "my.conf", "\ufeff/* --mca osc sm\r\n*/ -x A -x B='c d' --mca pml \"ob1\"\r\nopal_common_ucx_tls = rc # why\r\n")
	for _, words := range [][]string{
		{"sh", "-c", "env", "--tune", file}, {"sh", "-c", "env", "-tune", "/absent," + file}, {"sh", "-c", "env", "--tune=" + file},
		{"sh", "-c", "env; : mpirun --tune '" + file + "' -n 2"}, {"sh", "-c", "env", "--mca", "mca_base_envar_file_prefix", file},
	} {
		out := h.Start(h.Verbs(nil, words...)).Finish()
		assert.NotRegexp(t, "OMPI_MCA_(pml|pml_ucx_tls)=", out)
		assert.Regexp(t, `(?m)^OMPI_MCA_osc=`, out)
		assert.Regexp(t, `(?m)^OMPI_MCA_mca_base_env_list_internal=LD_PRELOAD;.*;A;B=c d$`, out)
	}
	forRank := h.Start(h.Verbs([]string{"OMPI_MCA_mca_base_envar_file_prefix=" + file}, "env")).Finish()
	assert.NotContains(t, forRank, "OMPI_MCA_pml=")
}
