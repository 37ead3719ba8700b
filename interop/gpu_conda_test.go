//go:build conda

package interop

import (
	"fmt"
	"path/filepath"
	"regexp"
	"testing"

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
