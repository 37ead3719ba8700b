package interop

import (
	"debug/elf"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// It covers the arm64 build too, once "make arm64" has made that.
func TestLibrariesNeedNoNewerGlibc(t *testing.T) {
	for _, name := range []string{"libibverbs.so.1", "libtcpverbs-engine.so"} {
		for _, path := range append(must(filepath.Glob(testenv.Built(t, "arm64/lib/tcpverbs/"+name))), testenv.Built(t, "lib/tcpverbs/"+name)) {
			library := must(elf.Open(path))
			defer library.Close()
			symbols := must(library.ImportedSymbols())
			require.NotEmpty(t, symbols)
			for _, symbol := range symbols {
				var minor int
				_, err := fmt.Sscanf(symbol.Version, "GLIBC_2.%d", &minor)
				assert.True(t, err == nil && minor <= 28, "%s needs %s@%s: see OLD_GLIBC in mk/cabi.mk", path, symbol.Name, symbol.Version)
			}
			for _, from := range must(library.DynamicVersionNeeds()) {
				for _, need := range from.Needs {
					assert.False(t, strings.HasPrefix(need.Dep, "GLIBC_ABI_"), "%s needs %s", path, need.Dep)
				}
			}
		}
	}
}
