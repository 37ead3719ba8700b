//go:build dist

package packaging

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
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

const (
	device = "--device=tcpverbs.github.io/rdma=all"
	image  = "localhost/image:1"
)

// podman keeps all its state, and the spec, in mounts that only these tests see.
type podman struct {
	*testenv.Host
	t *testing.T
}

// newPodman writes the spec of these flags.
func newPodman(t *testing.T, flags ...string) podman {
	testenv.NeedNamespaces(t)
	testenv.Need(t, "podman", "runc")
	for _, dir := range []string{"/run", "/var/lib", "/dev/shm"} {
		require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
		t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	}
	p := podman{testenv.Loopback(t), t}
	// podman's own limits are above what some machines allow.
	require.NoError(t, os.WriteFile("/run/containers.conf", []byte(`containers.default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]`), 0o644))
	p.Env = []string{"CONTAINERS_CONF=/run/containers.conf"}
	spec, err := p.Command(append([]string{testenv.Built(t, "bin/tcpverbs"), "env", "--format=cdi"}, flags...)...).Output()
	require.NoError(t, err)
	require.NoError(t, os.Mkdir("/run/cdi", 0o755))
	require.NoError(t, os.WriteFile("/run/cdi/tcpverbs.json", spec, 0o644))
	t.Cleanup(func() {
		p.Run(p.line("pod", "rm", "--all", "--force", "--time=0")...)
		p.Run(p.line("rm", "--all", "--force", "--time=0")...)
	})
	return p
}

func (podman) line(args ...string) []string {
	return append([]string{"podman", "--runtime=runc", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none", "--network-config-dir=/run/networks"}, args...)
}

// start starts a container, which has no network unless args give one.
func (p podman) start(args ...string) *testenv.Process {
	flags := []string{"run", "--rm", "--pull=never"}
	if !strings.HasPrefix(args[0], "--network") {
		flags = append(flags, "--network=none")
	}
	return p.Start(p.Command(p.line(slices.Concat(flags, args)...)...))
}

// root makes a root of programs, in /bin, and of the libraries that they load. Like any image, it has glibc's parts for threads and dlopen.
func (p podman) root(programs ...string) string {
	root := p.t.TempDir()
	require.NoError(p.t, os.Chmod(root, 0o755))
	for _, program := range programs {
		path, err := exec.LookPath(program)
		require.NoError(p.t, err)
		p.Run("install", "-D", "-t", root+"/bin", path)
		for _, library := range regexp.MustCompile(`(/\S+) \(0x`).FindAllStringSubmatch(p.Run("env", "LD_TRACE_LOADED_OBJECTS=1", "LD_PRELOAD=libpthread.so.0 libdl.so.2 libgcc_s.so.1", path), -1) {
			p.Run("install", "-D", library[1], root+library[1])
		}
	}
	return root
}

// store makes image of a root.
func (p podman) store(root string, flags ...string) {
	archive := filepath.Join(p.t.TempDir(), "image.tar")
	p.Run("tar", "-C", root, "-cf", archive, ".")
	p.Run(p.line(slices.Concat([]string{"import"}, flags, []string{archive, image})...)...)
}

func TestAnImageKeepsItsOwnVariables(t *testing.T) {
	p := newPodman(t, "--log=info")
	root := p.root("env", testenv.CompileC(t, "testdata/once.c", "-libverbs"))
	p.Run("install", "-D", testenv.CompileC(t, "testdata/own.c", "-shared", "-fPIC", `-DGREETING="the image's own"`), root+"/own/libown.so")
	p.store(root, "--change=ENV LD_LIBRARY_PATH=/own", "--change=ENV LD_PRELOAD=libown.so")

	assert.NotZero(t, p.start(image, "/bin/once").Wait(), "the image has no device of its own")
	out := p.start(device, "--read-only", "--cap-drop=all", "--user=1234", image, "/bin/once").Finish()
	assert.Contains(t, out, "the image's own")
	assert.EqualValues(t, 1<<20, testenv.Total(out).SentBytes, out)
	assert.Subset(t, strings.Split(p.start(device, image, "/bin/env").Finish(), "\n"), []string{"LD_LIBRARY_PATH=/own", "LD_PRELOAD=libown.so"})
	assert.Equal(t, "the image's own\ntcpverbs0\n", p.start(device, image, "/bin/env", "-i", "/bin/once").Finish())
}

func TestAnImageWithNoLibibverbs(t *testing.T) {
	p := newPodman(t)
	root := p.root("env", testenv.CompileC(t, "testdata/once.c", "-libverbs"), testenv.CompileC(t, "../interop/testdata/dlopen.c"))
	require.NotEmpty(t, p.Run("find", root, "-name", "libibverbs*", "-print", "-delete"))
	for _, line := range []string{"once", "dlopen", "env -i /bin/dlopen", "tcpverbs run --require -- once"} {
		assert.Equal(t, "tcpverbs0\n", p.start(append([]string{device, "--rootfs", root}, strings.Fields(line)...)...).Finish(), line)
	}
}

func TestAnImageOnMuslStillStarts(t *testing.T) {
	testenv.Need(t, "musl-gcc")
	p, root := newPodman(t), t.TempDir()
	p.Run("musl-gcc", "-DMAIN", `-DGREETING="musl"`, "-o", root+"/program", "testdata/own.c")
	p.Run("sh", "-c", `install -D -t "$0/lib" /lib/ld-musl-*.so.1`, root)
	assert.Equal(t, "musl\n", p.start(device, "--rootfs", root, "/program").Finish())
}

// The loader takes /etc/ld.so.preload into a setuid program too, which must not obey its caller's settings.
func TestASetuidProgramStartsAndHasNoDevice(t *testing.T) {
	p := newPodman(t)
	root := p.root("true", testenv.CompileC(t, "testdata/once.c", "-libverbs"))
	p.Run("chmod", "u+s", root+"/bin/true", root+"/bin/once")
	assert.Empty(t, p.start(device, "--user=1234", "--rootfs", root, "true").Finish())
	once := p.start(device, "--user=1234", "--env=TCPVERBS_TRACE=/trace", "--rootfs", root, "once")
	assert.NotZero(t, once.Wait())
	assert.Contains(t, once.Output(), "setuid")
	assert.Empty(t, p.Run("find", root, "-name", "trace*"))
}

func TestContainersTalkWithTheHostsKey(t *testing.T) {
	testenv.Need(t, "rping")
	key := filepath.Join(t.TempDir(), "job's key")
	testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "keygen", key)
	p := newPodman(t, "--key-file", key, "--log=info", "--addr=192.0.2.7")
	assert.NotContains(t, p.Run("cat", "/run/cdi/tcpverbs.json"), "192.0.2.7")
	a, b := testenv.TwoHosts(t)
	rping := func(h *testenv.Host, line string) *testenv.Process {
		holder := h.Start(h.Command("sh", "-c", "echo /proc/$$/ns/net; exec sleep infinity"))
		network := "--network=ns:" + strings.TrimSpace(holder.WaitOutput("\n"))
		return p.start(append([]string{network, device, "--rootfs", p.root("env", "rping")}, strings.Fields(line)...)...)
	}
	server := rping(a, "rping -s -C 10 -V")
	server.WaitOutput("rdma_cm: listening")
	client := []string{"rping", "-c", "-C", "10", "-V", "-a", a.Addr.String()}
	keyless := b.Start(b.Verbs(nil, client...))
	assert.NotZero(t, keyless.Wait())
	assert.Contains(t, keyless.Output(), "key")

	rping(b, "env -i /bin/"+strings.Join(client, " ")).Finish() // the key outlives the environment
	assert.NotZero(t, testenv.Total(server.Finish()).ReceivedMessages)
}

func TestTheManualsPod(t *testing.T) {
	testenv.Need(t, "catatonit")
	p := newPodman(t)
	p.store(p.root(testenv.CompileC(t, "../interop/testdata/dlopen.c")), `--change=CMD ["/bin/dlopen"]`)
	pod := regexp.MustCompile("(?s)apiVersion: v1[^`]*").FindString(p.Run("cat", "../docs/deployment.md"))
	pod = strings.NewReplacer("IMAGE", image, "/opt/tcpverbs", testenv.Built(t, "")).Replace(pod)
	p.RunInput(pod+"  restartPolicy: Never\n", p.line("kube", "play", "--network=none", "-")...)
	assert.Equal(t, "0\n", p.Run(p.line("wait", "job-job")...))
	assert.Equal(t, "tcpverbs0\n", p.Run(p.line("logs", "job-job")...))
}
