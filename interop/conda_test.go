//go:build conda

package interop

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// TestConda runs conda-forge's newer builds, which "make test-conda" installs.
func TestConda(t *testing.T) {
	bin := filepath.Join(testenv.Root(t), "build/conda/bin") + "/"
	for _, d := range []duo{
		{server: bin + "ibv_rc_pingpong -c", port: perftestPort, moved: 1e6},
		{server: bin + "ibv_rc_pingpong -N -t", port: perftestPort, moved: 1e6},
		{server: bin + "ibv_ud_pingpong -c", port: perftestPort, moved: 1e6},
		{server: bin + "rping -s -V -C 100", client: bin + "rping -c -V -C 100 -a PEER", moved: 10000},
	} {
		t.Run(filepath.Base(d.server), func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			d.run(t, a, b)
		})
	}
	t.Run("UCX", func(t *testing.T) { ucxPerftest(t, bin+"ucx_perftest", "UCX_TLS=rc_verbs,ud_verbs") })
	t.Run("UCX with no variable", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		server, client := duo{server: bin + "ucx_perftest", client: bin + "ucx_perftest PEER -t ucp_put_bw -s 100000 -n 50 -w 5", port: ucxPort, moved: 5e6}.run(t, a, b)
		assert.NotRegexp(t, "WARN|ERROR", server+client)
	})
	t.Run("UCX with checked messages", func(t *testing.T) { ucxActiveMessages(t, "LD_LIBRARY_PATH="+bin+"../lib") })
	mpicc := []string{"env", "MPICH_CC=cc", bin + "mpicc", "-Wl,-rpath," + bin + "../lib"}
	t.Run("MPICH", func(t *testing.T) {
		h, program := runMPICH(t, mpicc, bin+"mpiexec")
		command(t, h, "tcpverbs", "run", "--require", "--", bin+"mpiexec", "-n", "2", program, "short").Finish()
	})
	t.Run("MPICH on libfabric", func(t *testing.T) {
		runMPICH(t, mpicc, bin+"mpiexec", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=verbs;ofi_rxm")
	})
	t.Run("Open MPI on libfabric", func(t *testing.T) {
		prefix, hosts := filepath.Join(testenv.Root(t), "build/conda-openmpi"), testenv.NewNetwork(t, 2, testenv.Options{}).Hosts
		h, program := hosts[0], filepath.Join(t.TempDir(), "mpi")
		h.Run("env", "OMPI_CC=cc", prefix+"/bin/mpicc", "-O2", "-o", program, "testdata/mpi.c")
		out := h.Run(prefix+"/bin/mpirun", "--allow-run-as-root", "--bind-to", "none", "--prtemca", "plm_ssh_agent", agentFor(t, hosts),
			"--host", "host0,host1", "--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "mtl_ofi_provider_include", "verbs;ofi_rxm",
			testenv.Built(t, "bin/tcpverbs"), "run", "--log", "info", "--", program, "short")
		assert.Equal(t, 2, strings.Count(out, "all data is right"), out)
		requireMoved(t, out, 8<<20)
	})
	t.Run("iperf3 on rsockets", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		duo{
			server: "iperf3 -s -1 -4", client: "iperf3 -c PEER -n 20M", moved: 15 << 20,
			env: []string{"LD_PRELOAD=" + filepath.Join(bin, "../lib/rsocket/librspreload.so")},
		}.run(t, a, b)
	})
	t.Run("the verbs of newer headers", func(t *testing.T) {
		h := testenv.Loopback(t)
		h.Start(h.Verbs(nil, compile(t, "newer.c", "-I"+bin+"../include", "-L"+bin+"../lib", "-Wl,-rpath,"+bin+"../lib", "-lrdmacm"))).Finish()
	})
	t.Run("libfabric", func(t *testing.T) { // the package has the library alone
		library := "LD_PRELOAD=" + filepath.Join(bin, "../lib/libfabric.so.1")
		h := testenv.Loopback(t)
		assert.Regexp(t, `libfabric: [2-9]\.`, h.Run("env", library, "fi_info", "--version"))
		fiPingpong(t, library)
	})
}
