//go:build dist

// Package packaging tests what "make dist" leaves, and the spec for containers.
package packaging

import (
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/version"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// oldestGlibc is the minor version that the manual promises.
const oldestGlibc = 28

type arch struct {
	name, machine string
	elf           elf.Machine
}

var arches = []arch{{"amd64", "x86_64", elf.EM_X86_64}, {"arm64", "aarch64", elf.EM_AARCH64}}

func (a arch) tarball() string { return "tcpverbs-" + version.Release + "-linux-" + a.name + ".tar.gz" }
func (a arch) deb() string     { return "tcpverbs_" + version.Release + "_" + a.name + ".deb" }
func (a arch) rpm() string     { return "tcpverbs-" + version.Release + "-1." + a.machine + ".rpm" }

// command returns the words that run one of a's programs here.
func (a arch) command(args ...string) []string {
	if a.name == runtime.GOARCH {
		return args
	}
	return append([]string{"qemu-" + a.machine, "-L", "/usr/" + a.machine + "-linux-gnu"}, args...)
}

func eachArch(t *testing.T, test func(t *testing.T, h *testenv.Host, a arch)) {
	for _, a := range arches {
		t.Run(a.name, func(t *testing.T) { test(t, testenv.Loopback(t), a) })
	}
}

func dist(t *testing.T, name string) string { return testenv.Built(t, "dist/"+name) }

// files lists all but the folders under root.
func files(t *testing.T, root string) (names []string) {
	require.NoError(t, fs.WalkDir(os.DirFS(root), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			names = append(names, path)
		}
		return err
	}))
	return names
}

// installed lists what "make install" leaves, and the licences that go with binaries.
func installed(t *testing.T, h *testenv.Host) []string {
	prefix := t.TempDir()
	h.Run("env", "-C", testenv.Root(t), "packaging/install.sh", "build", prefix)
	return append(files(t, prefix), "share/doc/tcpverbs/copyright")
}

// packaged is installed as a distribution wants it, under /usr.
func packaged(t *testing.T, h *testenv.Host, zsh string) []string {
	names := installed(t, h)
	for i, name := range names {
		if names[i] = strings.Replace(name, "site-functions", zsh, 1); strings.HasPrefix(name, "share/man/") {
			names[i] += ".gz"
		}
	}
	return names
}

// try requires the tree to be for a and the oldest glibc, and to carry a program's data.
func (a arch) try(t *testing.T, h *testenv.Host, prefix string) {
	for _, name := range files(t, prefix) {
		if strings.HasPrefix(name, "share/") {
			continue
		}
		f, err := elf.Open(filepath.Join(prefix, name))
		require.NoError(t, err, name)
		assert.Equal(t, a.elf, f.Machine, name)
		libraries, _ := f.DynamicVersionNeeds() // the commands are static
		for _, library := range libraries {
			for _, need := range library.Needs {
				if rest, ok := strings.CutPrefix(need.Dep, "GLIBC_2."); ok {
					minor, err := strconv.Atoi(strings.Split(rest, ".")[0])
					require.NoError(t, err)
					assert.LessOrEqual(t, minor, oldestGlibc, "%s needs %s", name, need.Dep)
				}
			}
		}
		require.NoError(t, f.Close())
	}

	program, tcpverbs := filepath.Join(t.TempDir(), "once"), prefix+"/bin/tcpverbs"
	h.Run(a.machine+"-linux-gnu-gcc", "-idirafter", "/usr/include", "-o", program, "testdata/once.c", "-L"+prefix+"/lib/tcpverbs", "-libverbs")
	out := h.Run(a.command(slices.Concat([]string{tcpverbs, "run", "--log=info", "--"}, a.command(program))...)...)
	assert.EqualValues(t, 1<<20, testenv.Total(out).SentBytes, out)
	assert.Contains(t, h.Run(a.command(prefix+"/bin/tcpverbs-perf", "--version")...), version.Release)
	assert.Contains(t, h.Run(a.command(tcpverbs, "env", "--format=cdi")...), prefix+"/share/tcpverbs/ld.so.preload")
	assert.Contains(t, h.Run("cat", prefix+"/share/doc/tcpverbs/copyright"), "==== github.com/spf13/cobra ====")
}

func TestChecksumsCoverEveryFile(t *testing.T) {
	names, want := []string{"SHA256SUMS"}, []string{}
	for _, a := range arches {
		for _, name := range []string{a.tarball(), a.deb(), a.rpm()} {
			names, want = append(names, name), append(want, name+": OK\n")
		}
	}
	assert.ElementsMatch(t, names, files(t, dist(t, "")))
	out := testenv.Loopback(t).Run("env", "-C", dist(t, ""), "LC_ALL=C", "sha256sum", "--check", "--strict", "SHA256SUMS")
	assert.ElementsMatch(t, want, slices.Collect(strings.Lines(out)))
}

func TestTarball(t *testing.T) {
	eachArch(t, func(t *testing.T, h *testenv.Host, a arch) {
		dir := filepath.Join(t.TempDir(), "any where")
		require.NoError(t, os.Mkdir(dir, 0o755))
		h.Run("tar", "-xf", dist(t, a.tarball()), "-C", dir)
		top, err := filepath.Glob(dir + "/*")
		require.NoError(t, err)
		require.Len(t, top, 1)
		assert.ElementsMatch(t, installed(t, h), files(t, top[0]))
		assert.Empty(t, h.Run("find", top[0], "!", "-type", "l", "(", "-perm", "/022", "-o", "!", "-perm", "-444", ")"))
		a.try(t, h, top[0])
	})
}

// libc returns an empty package that stands for a version of the C library.
func libc(t *testing.T, h *testenv.Host, a arch, name string, minor int, format string) string {
	path := filepath.Join(t.TempDir(), "libc."+format)
	description := fmt.Sprintf("{name: %s, arch: %s, version: '2.%d', version_schema: none, maintainer: test}", name, a.name, minor)
	h.RunInput(description, os.Getenv("NFPM"), "package", "--config", "-", "--target", path)
	return path
}

func refused(t *testing.T, h *testenv.Host, args ...string) string {
	p := h.Start(h.Command(args...))
	require.NotZero(t, p.Wait())
	return p.Output()
}

func TestDeb(t *testing.T) {
	testenv.Need(t, "dpkg")
	eachArch(t, func(t *testing.T, h *testenv.Host, a arch) {
		root := t.TempDir()
		require.NoError(t, os.MkdirAll(root+"/var/lib/dpkg", 0o755))
		// The includes undo a slim image's configuration.
		dpkg := func(args ...string) []string {
			return append([]string{"dpkg", "--root=" + root, "--log=" + root + "/log", "--path-include=*"}, args...)
		}
		h.Run(dpkg("--add-architecture", a.name)...)
		h.Run(dpkg("--install", libc(t, h, a, "libc6", oldestGlibc-1, "deb"))...)
		assert.Contains(t, refused(t, h, dpkg("--install", dist(t, a.deb()))...), "libc6")
		h.Run(dpkg("--install", libc(t, h, a, "libc6", oldestGlibc, "deb"), dist(t, a.deb()))...)

		assert.Empty(t, h.Run(dpkg("--verify", "tcpverbs")...))
		assert.ElementsMatch(t, packaged(t, h, "vendor-completions"), files(t, root+"/usr"))
		assert.NoDirExists(t, root+"/etc")
		a.try(t, h, root+"/usr")
		h.Run(dpkg("--remove", "tcpverbs")...)
		assert.NoDirExists(t, root+"/usr")
	})
}

func TestRPM(t *testing.T) {
	testenv.Need(t, "rpm")
	eachArch(t, func(t *testing.T, h *testenv.Host, a arch) {
		root := t.TempDir()
		rpm := func(args ...string) []string {
			return append([]string{"rpm", "--root", root, "--dbpath", "/var/lib/rpm"}, args...)
		}
		install := func(path string) []string { return rpm("--upgrade", "--ignorearch", "--includedocs", path) }
		h.Run(install(libc(t, h, a, "glibc", oldestGlibc-1, "rpm"))...)
		assert.Contains(t, refused(t, h, install(dist(t, a.rpm()))...), "glibc >= ")
		h.Run(install(libc(t, h, a, "glibc", oldestGlibc, "rpm"))...)
		h.Run(install(dist(t, a.rpm()))...)

		assert.Empty(t, h.Run(rpm("--verify", "tcpverbs")...))
		assert.Equal(t, a.machine, h.Run(rpm("--query", "--queryformat", "%{ARCH}", "tcpverbs")...))
		assert.NotContains(t, h.Run(rpm("--query", "--provides", "tcpverbs")...), "libibverbs", "it would be installed in place of the system's")
		assert.ElementsMatch(t, packaged(t, h, "site-functions"), files(t, root+"/usr"))
		assert.NoDirExists(t, root+"/etc")
		a.try(t, h, root+"/usr")
		h.Run(rpm("--erase", "tcpverbs")...)
		assert.Empty(t, files(t, root+"/usr"))
		assert.NoDirExists(t, root+"/usr/lib/tcpverbs")
	})
}
