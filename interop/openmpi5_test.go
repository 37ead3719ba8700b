//go:build conda

package interop

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// TestCondaOpenMPI5 runs conda-forge's Open MPI, which "make test-conda" installs apart from its MPICH.
func TestCondaOpenMPI5(t *testing.T) {
	bin := filepath.Join(testenv.Root(t), "build/conda-openmpi/bin") + "/"
	line := func(t *testing.T) (h *testenv.Host, launcher []string, program string) {
		hosts := testenv.NewNetwork(t, 2, testenv.Options{}).Hosts
		h, program = hosts[0], filepath.Join(t.TempDir(), "mpi")
		h.Run("env", "OMPI_CC=cc", bin+"mpicc", "-O2", "-o", program, "testdata/mpi.c")
		return h, []string{
			bin + "mpirun", "--allow-run-as-root", "--bind-to", "none", "--prtemca", "plm_ssh_agent", agentFor(t, hosts),
			"--prtemca", "prte_tmpdir_base", t.TempDir(), "-n", "2", "--host", "host0,host1",
		}, program
	}
	run := []string{testenv.Built(t, "bin/tcpverbs"), "run", "--log", "info", "--addr", "eth0"}
	for name, wrap := range map[string]struct{ launcher, rank []string }{
		"mpirun wrapped":    {launcher: run},
		"each rank wrapped": {rank: append(slices.Clip(run), "--require=1M")},
	} {
		t.Run(name, func(t *testing.T) {
			h, launcher, program := line(t)
			rank := []string{"sh", "-c", `echo "got $A"; exec ` + program + " short"}
			out := h.Start(h.Command(slices.Concat(wrap.launcher, launcher, []string{"-x", "A=b"}, wrap.rank, rank)...)).Finish()
			assert.Equal(t, []int{2, 2}, []int{strings.Count(out, "got b\n"), strings.Count(out, "all data is right")}, out)
			assertNoWarning(t, out)
			requireMoved(t, out, 8<<20)
			assert.NotZero(t, testenv.Total(out).TCPLinks)
		})
	}
	t.Run("tune files", func(t *testing.T) {
		h, launcher, program := line(t)
		requireTuneFilesHold(t, h, launcher, program)
	})
	t.Run("an idle program", func(t *testing.T) { requireIdleFails(t, bin+"mpicc") })
}
