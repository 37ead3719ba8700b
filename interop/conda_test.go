//go:build conda

package interop

import (
	"path/filepath"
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
	// For its strong fence UCX reads with a key that only mlx5 devices have.
	t.Run("UCX", func(t *testing.T) {
		ucxPerftest(t, bin+"ucx_perftest", "UCX_TLS=rc_verbs,ud_verbs", "UCX_FENCE_MODE=weak")
	})
	t.Run("libfabric", func(t *testing.T) { // the package has the library alone
		library := "LD_PRELOAD=" + filepath.Join(bin, "../lib/libfabric.so.1")
		h := testenv.Loopback(t)
		assert.Regexp(t, `libfabric: [2-9]\.`, h.Run("env", library, "fi_info", "--version"))
		fiPingpong(t, library)
	})
}
