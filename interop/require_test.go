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
		assert.NotRegexp(t, "(?i)warn", out)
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
		assert.Contains(t, p.Output(), "no process under it on this host moved data")
	}
	assert.Equal(t, 7, start(required, []string{"sh", "-c", "exit 7"}).Wait())
	p := start(required, []string{"sh", "-c", "echo ready; exec sleep 1000"})
	p.WaitOutput("ready")
	p.Signal(syscall.SIGTERM)
	assert.Equal(t, 128+int(syscall.SIGTERM), p.Wait())
	assert.Equal(t, "ready\n", p.Output())
}
