package interop

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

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

// isRefused requires "run" to refuse the program, and "doctor" to fail where it is the system's shell.
func isRefused(t *testing.T, program, why string) {
	testenv.Need(t, "unshare")
	h := testenv.Loopback(t)
	for _, p := range []*testenv.Process{
		h.Start(h.Verbs(nil, write(t, "script", "#!"+program+"\n"))),
		h.Start(h.Command("unshare", "--mount", "sh", "-c", `mount --bind "$0" /bin/sh && exec "$1" doctor`, program, testenv.Built(t, "bin/tcpverbs"))),
	} {
		assert.Equal(t, 1, p.Wait())
		assert.Contains(t, p.Output(), why)
	}
}

func TestMuslIsNamed(t *testing.T) {
	testenv.Need(t, "patchelf")
	program, loader := write(t, "program", read(t, "/bin/true")), map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	testenv.Run(t, exec.Command("patchelf", "--set-interpreter", "/lib/ld-musl-"+loader+".so.1", program))
	isRefused(t, program, "runs on musl, and tcpverbs needs glibc 2.28 or later")
}

func TestDoctorSeesWhatTheLoaderLacks(t *testing.T) {
	testenv.Need(t, "patchelf")
	h, tree := testenv.Loopback(t), t.TempDir()
	h.Run("cp", "-r", testenv.Built(t, "bin"), testenv.Built(t, "lib"), tree)
	h.Run("patchelf", "--add-needed", "libabsent.so.1", tree+"/lib/tcpverbs/libtcpverbs-engine.so")
	p := h.Start(h.Command(tree+"/bin/tcpverbs", "doctor"))
	assert.Equal(t, 1, p.Wait())
	assert.Contains(t, p.Output(), "they do not load: libabsent.so.1 => not found")
}

func TestKernelThatIsTooOldIsNamed(t *testing.T) {
	testenv.Need(t, "setarch")
	h := testenv.Loopback(t)
	for args, status := range map[string]int{"run true": 0, "doctor": 1} {
		p := h.Start(h.Command(append([]string{"setarch", "--uname-2.6", testenv.Built(t, "bin/tcpverbs")}, strings.Fields(args)...)...))
		assert.Equal(t, status, p.Wait())
		assert.Regexp(t, `this is Linux 2\.6\S*, and tcpverbs needs 4\.18 or later`, p.Output())
	}
}

// oldKernelRole runs a command under a filter that refuses what Linux 4.18 does not have. It is not that kernel.
var oldKernelRole = testenv.NewRole("linux-4.18", func(args []string) (err error) {
	const firstNewCall, lastNewCall, procmapQuery, rtoMaxMS = 424, 480, 0xC0686611, 44
	for call := uint32(firstNewCall); call <= lastNewCall; call++ {
		err = errors.Join(err, testenv.Refuse(unix.ENOSYS, call))
	}
	for _, option := range [][2]uint32{{unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL}, {unix.IPPROTO_UDP, unix.UDP_GRO}, {unix.IPPROTO_TCP, rtoMaxMS}} {
		err = errors.Join(err, testenv.Refuse(unix.ENOPROTOOPT, unix.SYS_SETSOCKOPT, [2]uint32{1, option[0]}, [2]uint32{2, option[1]}))
	}
	err = errors.Join(err,
		testenv.Refuse(unix.EINVAL, unix.SYS_MADVISE, [2]uint32{2, unix.MADV_POPULATE_READ}),
		testenv.Refuse(unix.EINVAL, unix.SYS_MADVISE, [2]uint32{2, unix.MADV_POPULATE_WRITE}),
		testenv.Refuse(unix.EINVAL, unix.SYS_SOCKET, [2]uint32{2, unix.IPPROTO_MPTCP}),
		testenv.Refuse(unix.ENOTTY, unix.SYS_IOCTL, [2]uint32{1, procmapQuery}),
		testenv.Refuse(unix.EOPNOTSUPP, unix.SYS_PREADV2, [2]uint32{5, unix.RWF_NOWAIT}))
	if err != nil {
		return err
	}
	return syscall.Exec("/usr/bin/env", append([]string{"env"}, args...), os.Environ())
})

func TestWithOnlyTheCallsOfLinux418(t *testing.T) {
	t.Parallel()
	old := strings.Join(oldKernelRole.Args(), " ") + " "
	for name, d := range map[string]duo{
		"RC":    {server: old + "ibv_rc_pingpong -c -e -n 50 -s 200000", port: perftestPort, moved: 2e7},
		"rping": {server: old + "rping -s -V -C 50", client: old + "rping -c -V -C 50 -a PEER", moved: 5000},
	} {
		onLinks(t, name, func(t *testing.T, a, b *testenv.Host) string {
			_, client := d.run(t, a, b)
			return client
		})
	}
	t.Run("RoCE", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		duo{server: old + "ibv_rc_pingpong -g 0 -c -n 50", port: perftestPort, env: []string{"TCPVERBS_WIRE=roce"}, moved: 4e5}.run(t, a, b)
	})
	t.Run("multicast on IPv6", func(t *testing.T) {
		h := testenv.NewNetwork(t, 2, testenv.Options{IPv6: true}).Hosts[0]
		requireMoved(t, h.Start(h.Verbs(nil, words(old+"mckey -s -m ff0e::1:5 -b PEER", h)...)).Finish(), 1000)
	})
	t.Run("withdrawn events", func(t *testing.T) {
		h := testenv.Loopback(t)
		h.Start(h.Verbs(nil, oldKernelRole.Args(compile(t, "withdrawn.c", "-lrdmacm"))...)).Finish()
	})
	unmapper(slices.Concat(oldKernelRole.Args(), []string{compile(t, "unmap.c")})).loses(t, "munmap", "truncate", "free")
}
