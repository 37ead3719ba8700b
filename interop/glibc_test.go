//go:build conda

package interop

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// "make test-glibc" runs these, and the other tests of the front, with testenv.OtherGlibc set.

func TestGlibcIsTheOneAskedFor(t *testing.T) {
	_, version, _ := strings.Cut(filepath.Base(string(testenv.OtherGlibc)), "-")
	source := write(t, "version.c", "#include <gnu/libc-version.h>\n#include <stdio.h>\nint main(void) { puts(gnu_get_libc_version()); }\n")
	h := testenv.Loopback(t)
	assert.Equal(t, version+"\n", h.Start(h.Verbs(nil, testenv.CompileC(t, source))).Finish())
}

func TestGlibcWithTheOldestRDMACore(t *testing.T) {
	g := testenv.OtherGlibc
	bin := g.Loader() + " --library-path " + g.Path() + " " + string(g) + "/bin/"
	for name, d := range map[string]duo{
		"RC":       {server: bin + "ibv_rc_pingpong -c -e -n 200", port: perftestPort, moved: 1e6},
		"UD":       {server: bin + "ibv_ud_pingpong -c -n 200", port: perftestPort, moved: 1e5},
		"rping":    {server: bin + "rping -s -V -C 100", client: bin + "rping -c -V -C 100 -a PEER", moved: 10000},
		"ucmatose": {server: bin + "ucmatose -c 4", client: bin + "ucmatose -c 4 -s PEER", moved: 1000},
		"udaddy":   {server: bin + "udaddy", client: bin + "udaddy -s PEER", moved: 1000},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			d.run(t, a, b)
		})
	}
}

// They call the front with their locks held, before its constructors have run.
func TestGlibcWithOtherAllocators(t *testing.T) {
	for _, flag := range []string{"-ltcmalloc_minimal", "-ljemalloc", "-lc"} {
		t.Run(flag, func(t *testing.T) {
			unmapper{"env", "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0", compile(t, "unmap.c", "-Wl,--no-as-needed", flag)}.loses(t, "munmap", "overlay", "mremap")
		})
	}
}

func TestGlibcShowsTheDevicesPaths(t *testing.T) {
	h, _ := testenv.TwoHosts(t)
	h.Start(h.Verbs(nil, compile(t, "paths.c"))).Finish()
}

func TestGlibcThatIsTooOldIsNamed(t *testing.T) {
	testenv.Need(t, "patchelf")
	program := write(t, "program", read(t, "/bin/true"))
	old := testenv.Glibc(testenv.Built(t, "glibc-2.17"))
	testenv.Run(t, exec.Command("patchelf", "--set-interpreter", old.Loader(), program))
	isRefused(t, program, "runs on glibc 2.17, and tcpverbs needs glibc 2.28 or later")
}
