package interop

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestLoadingAsNCCLDoes(t *testing.T) {
	var public []string
	for _, m := range regexp.MustCompile(`(?m)^(\w+)\t(IBVERBS_\S+)`).FindAllStringSubmatch(read(t, "../provider/cabi/front/symbols.txt"), -1) {
		public = append(public, m[1:]...)
	}
	require.Greater(t, len(public), 2*90)
	h, program := testenv.Loopback(t), testenv.CompileC(t, "testdata/dlopen.c")
	assert.Contains(t, h.Start(h.Verbs(nil, append([]string{program}, public...)...)).Finish(), "tcpverbs0")

	alone := h.Command(program) // with nothing preloaded
	alone.Env = append(alone.Env, "LD_LIBRARY_PATH="+filepath.Dir(testenv.Built(t, "lib/tcpverbs/libibverbs.so")))
	assert.Contains(t, testenv.Run(t, alone), "tcpverbs0")
}

// stock returns the path of one of rdma-core's own libraries.
func stock(t *testing.T, name string) string {
	if testenv.OtherGlibc != "" {
		return filepath.Join(string(testenv.OtherGlibc), "lib", name)
	}
	return strings.TrimSpace(testenv.Run(t, exec.Command("cc", "-print-file-name="+name)))
}

// vendor does what auditwheel does: it puts renamed copies of libibverbs and librdmacm
// beside a copy of plugin, and has each need the others by their new names.
func vendor(t *testing.T, plugin string) (verbs, vendored string) {
	testenv.Need(t, "patchelf")
	const newVerbs, newCM = "libibverbs-abcd1234.so.1.14.44.0", "librdmacm-5678cdef.so.1.3.44.0"
	dir := t.TempDir()
	for name, from := range map[string]string{newVerbs: stock(t, "libibverbs.so.1"), newCM: stock(t, "librdmacm.so.1"), "plugin.so": plugin} {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, []byte(read(t, from)), 0o755))
		for _, change := range [][]string{
			{"--set-soname", name}, {"--force-rpath", "--set-rpath", "$ORIGIN"},
			{"--replace-needed", "libibverbs.so.1", newVerbs}, {"--replace-needed", "librdmacm.so.1", newCM},
		} {
			testenv.Run(t, exec.Command("patchelf", append(change, path)...))
		}
	}
	return filepath.Join(dir, newVerbs), filepath.Join(dir, "plugin.so")
}

func TestLoadingInAnyWay(t *testing.T) {
	t.Parallel()
	opener := testenv.CompileC(t, "testdata/opener.c")
	plugin := func(flags ...string) string {
		return compile(t, "plugin.c", append(flags, "-shared", "-fPIC", "-lrdmacm")...)
	}
	lazy := plugin("-Wl,-z,lazy")
	renamed, wheel := vendor(t, lazy)
	_, sealed := vendor(t, plugin("-Wl,-z,now,-z,relro,-z,noseparate-code,--hash-style=sysv", "-fno-plt"))
	moves := func(t *testing.T, args ...string) {
		h := testenv.Loopback(t)
		out := h.Start(h.Verbs(nil, args...)).Finish()
		assert.Contains(t, out, "tcpverbs0")
		requireMoved(t, out, 64)
	}
	for _, flags := range []string{"now", "lazy,global", "now,deep", "lazy,deep"} {
		for name, args := range map[string][]string{
			"by name": {"verbs", "libibverbs.so.1"}, "by path": {"verbs", stock(t, "libibverbs.so.1")}, "renamed": {"verbs", renamed},
			"through a wheel's handle": {"verbs", wheel},
			"plugin":                   {"plugin", lazy}, "wheel": {"plugin", wheel}, "sealed wheel": {"plugin", sealed},
		} {
			t.Run(name+"/"+flags, func(t *testing.T) { moves(t, slices.Concat([]string{opener, flags}, args)...) })
		}
	}
	t.Run("a program that needs the renamed copies", func(t *testing.T) {
		moves(t, "sh", "-c", `LD_PRELOAD=$LD_PRELOAD:$0 exec "$@" "$0"`, wheel, opener, "now", "verbs")
	})
	t.Run("the caller's RUNPATH and ORIGIN", func(t *testing.T) {
		caller := filepath.Join(filepath.Dir(wheel), "caller.so")
		library := testenv.CompileC(t, "testdata/opener.c", "-shared", "-fPIC", "-Dmain=run_with", "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
		require.NoError(t, os.Rename(library, caller))
		for _, name := range []string{filepath.Base(renamed), "$ORIGIN/" + filepath.Base(renamed)} {
			moves(t, opener, "now", "through", caller, "now", "verbs", name)
		}
	})
	if testenv.OtherGlibc != "" { // the rest need the system's
		return
	}
	t.Run("ctypes", func(t *testing.T) {
		testenv.Need(t, python)
		h := testenv.Loopback(t)
		assert.Equal(t, "1\n", h.Start(h.Verbs(nil, python, "-c",
			"import ctypes as c, sys; n = c.c_int(); c.CDLL(sys.argv[1]).ibv_get_device_list(c.byref(n)); print(n.value)", renamed)).Finish())
	})
	t.Run("Valgrind", func(t *testing.T) {
		testenv.Need(t, "valgrind")
		// Not the wheel: Valgrind 3.19 finds fault with the loader itself when that expands $ORIGIN.
		moves(t, "valgrind", "--error-exitcode=9", opener, "lazy,deep", "plugin", lazy)
		moves(t, "valgrind", "--error-exitcode=9", opener, "now", "verbs", stock(t, "libibverbs.so.1"))
	})
	t.Run("AddressSanitizer", func(t *testing.T) { // which refuses RTLD_DEEPBIND
		moves(t, testenv.CompileC(t, "testdata/opener.c", "-fsanitize=address"), "now", "verbs", renamed)
	})
}

func TestRunExplainsAStaticLibibverbs(t *testing.T) {
	h := testenv.Loopback(t)
	program := testenv.CompileC(t, "testdata/leftovers.c", "-s", "-l:libibverbs.a", "-lnl-3", "-lnl-route-3")
	p := h.Start(h.Verbs(nil, program))
	assert.NotZero(t, p.Wait())
	assert.Contains(t, p.Output(), "is linked with the static libibverbs.a")
}
