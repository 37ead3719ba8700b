//go:build conda

package interop

import (
	"fmt"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// The stand-in must agree with NVIDIA's header, and the engine with both.
func TestCondaCUDAHeader(t *testing.T) {
	include := "-I" + filepath.Join(testenv.Root(t), "build/conda-cuda/targets/x86_64-linux/include")
	testenv.CompileC(t, "testdata/gpu/standin.c", include, "-DWITH_CUDA_H", "-shared", "-fPIC")

	source, checks := read(t, "../provider/cabi/internal/cuda/driver_unsafe.go"), "#include <cuda.h>\n"
	constants, functions := regexp.MustCompile(`= (\w+) +// (CU_\w+)`).FindAllStringSubmatch(source, -1), regexp.MustCompile(`declare\("(\w+)"\)`).FindAllStringSubmatch(source, -1)
	require.Greater(t, min(len(constants), len(functions)), 10)
	for _, c := range constants {
		checks += fmt.Sprintf("_Static_assert(%s == %s, %[1]q);\n", c[2], c[1])
	}
	for _, f := range functions {
		checks += fmt.Sprintf("void *use_%s = %[1]s;\n", f[1])
	}
	testenv.CompileC(t, write(t, "checks.c", checks), include, "-c")
}

func TestCondaLibfabricOffersGPUMemory(t *testing.T) {
	h := oneHost(t)
	library := "LD_PRELOAD=" + filepath.Join(testenv.Root(t), "build/conda/lib/libfabric.so.1")
	for setting, offered := range map[string]bool{"TCPVERBS_GPU_DIRECT=1": true, "TCPVERBS_GPU_DIRECT=0": false} {
		info := h.Start(h.Verbs([]string{library, setting}, "fi_info", "-p", "verbs", "-t", "FI_EP_MSG", "-c", "FI_HMEM"))
		assert.Equal(t, offered, info.Wait() == 0, info.Output())
	}
}
