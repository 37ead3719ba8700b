package interop

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// onStandIn builds gpu.c against the stand-in for CUDA's driver.
func onStandIn(t *testing.T) string {
	driver := filepath.Join(t.TempDir(), "libcuda.so.1")
	require.NoError(t, os.Rename(testenv.CompileC(t, "testdata/gpu/standin.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"), driver))
	return compile(t, "gpu/gpu.c", driver, "-Wl,-rpath,"+filepath.Dir(driver))
}

func TestGPUMemory(t *testing.T) {
	program := onStandIn(t)
	said := map[string]string{
		"freed":             "was freed, or its CUDA context destroyed, while it was registered",
		"destroyed_context": "the CUDA context of the GPU memory was destroyed",
		"driver_error":      "CUDA_ERROR_LAUNCH_FAILED",
		"forked":            "a forked child",
		"past_the_end":      "nothing of that GPU and context is allocated at",
		"transfers":         "pinned 67108864 bytes",
	}
	for _, name := range strings.Fields(testenv.Loopback(t).Run(program)) {
		onLoopback(t, name, func(t *testing.T, h *testenv.Host) {
			t.Parallel()
			env := map[string][]string{"ending_in_flight": {"COPY_MICROSECONDS=3000"}, "flushing_read": {"TCPVERBS_GPU_DIRECT=1"}}[name]
			assert.Contains(t, h.Start(h.Verbs(env, program, name)).Finish(), said[name])
		})
	}
	key := filepath.Join(t.TempDir(), "key")
	testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "keygen", key)
	for name, c := range map[string]struct{ setting, said string }{
		"with a key":          {"TCPVERBS_KEY_FILE=" + key, ""},
		"across resets":       {"TCPVERBS_FAULTS=reset:every=5", "resumed on a new connection"},
		"with little staging": {"TCPVERBS_GPU_STAGING=512 KiB", "pinned 524288 bytes"},
		"in strict mode":      {"TCPVERBS_STRICT=1", ""},
	} {
		t.Run("transfers "+name, func(t *testing.T) {
			t.Parallel()
			h := testenv.Loopback(t)
			out := h.Start(h.Verbs([]string{"TCPVERBS_LOCAL=tcp", c.setting}, program, "transfers")).Finish()
			assert.Contains(t, out, c.said)
			assert.NotContains(t, out, "strict: the buffer")
		})
	}
}

func TestGPUDirectIsAdvertisedOnlyWhenAskedFor(t *testing.T) {
	testenv.Need(t, "ucx_info", "fi_info")
	h := oneHost(t)
	const probes = `ls /sys/kernel/mm/memory_peers/nv_mem/version /sys/module/nvidia_peermem/version; echo "level=$NCCL_NET_GDR_LEVEL"
		grep -c ib_register_peer_memory_client /proc/kallsyms; LD_PRELOAD=$LD_PRELOAD:libfabric.so.1 grep -c 'ib_register_peer_memory_client' /proc/kallsyms
		UCX_LOG_LEVEL=debug ucx_info -d | grep 'cuda GPUDirect'`
	run := func(flags ...string) string {
		return command(t, h, "tcpverbs", slices.Concat([]string{"run"}, flags, []string{"--", "sh", "-c", probes})...).Finish()
	}
	on, off := run("--gpu-direct"), run()
	assert.NotContains(t, on, "No such file")
	assert.Contains(t, on, "level=SYS\n0\n1\n", "only libfabric is shown the symbol")
	assert.Contains(t, on, "cuda GPUDirect RDMA is enabled")
	assert.Equal(t, 2, strings.Count(off, "No such file"), off)
	assert.Contains(t, off, "level=\n0\n0\n")
	assert.Contains(t, off, "cuda GPUDirect RDMA is disabled")
}
