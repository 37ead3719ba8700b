package testenv

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// enterScript starts the shell line that enters a host. A shell supplies the working directory,
// which joining a mount namespace would otherwise reset.
const enterScript = `exec nsenter --net --uts --ipc --mount --wdns="$PWD" --target `

// Host is somewhere to run commands: a member of a Network, or Loopback. It belongs to the test
// that made it, which its methods fail.
type Host struct {
	Name  string       // its host name, which every host of the network resolves
	Addr  netip.Addr   // its address on Iface
	Addrs []netip.Addr // its address on each link: eth0, eth1 and so on
	Iface string       // its first interface
	Port  string       // the other end of Iface, on the network's Switch
	Env   []string     // added to the environment of every command

	t      testing.TB
	holder int // the process that keeps the namespaces alive; 0 for Loopback
}

// Loopback returns the test's own machine, with a free port range and the loopback address in
// Env. It needs no namespaces.
func Loopback(t testing.TB) *Host {
	t.Helper()
	addr := netip.MustParseAddr("127.0.0.1")
	return &Host{
		Name: "localhost", Addr: addr, Addrs: []netip.Addr{addr}, Iface: "lo", t: t,
		Env: []string{"TCPVERBS_ADDR=" + addr.String(), "TCPVERBS_PORTS=" + Ports(t).String()},
	}
}

// Prefix returns the words that run a command on h, for launchers such as mpirun.
func (h *Host) Prefix() []string {
	if h.holder == 0 {
		return nil
	}
	return []string{"sh", "-c", enterScript + strconv.Itoa(h.holder) + ` -- "$@"`, h.Name}
}

// Command returns a command that runs args on h. Its Env is set, and may be appended to.
func (h *Host) Command(args ...string) *exec.Cmd {
	args = append(h.Prefix(), args...)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), h.Env...)
	return cmd
}

// Verbs returns a command that runs args on h through "tcpverbs run", with env added. The log
// level is info unless env says otherwise, so that the output has Summaries.
func (h *Host) Verbs(env []string, args ...string) *exec.Cmd {
	h.t.Helper()
	return h.logged(env, append([]string{Built(h.t, "bin/tcpverbs"), "run", "--"}, args...))
}

// Role returns a command that runs role on h, with the same environment as Verbs gives.
func (h *Host) Role(env []string, role Role, args ...string) *exec.Cmd {
	return h.logged(env, role.Args(args...))
}

func (h *Host) logged(env, args []string) *exec.Cmd {
	cmd := h.Command(args...)
	cmd.Env = slices.Concat(os.Environ(), []string{"TCPVERBS_LOG=info"}, h.Env, env)
	if Checking() {
		cmd.Env = append(cmd.Env, "TCPVERBS_CHECK=1")
	}
	return cmd
}

// Checking reports whether every program that uses the device runs under its check, and fails its test by an error.
func Checking() bool { return os.Getenv("TESTENV_CHECK") != "" }

// Start starts a command made by Command, Verbs or Role.
func (h *Host) Start(cmd *exec.Cmd) *Process {
	h.t.Helper()
	return Start(h.t, cmd)
}

// Run runs args on h, requires success, and returns the output, which a failed test shows only
// if this command is the cause.
func (h *Host) Run(args ...string) string {
	h.t.Helper()
	return h.RunInput("", args...)
}

// RunInput is Run with text on standard input, for "nft -f -" and the like.
func (h *Host) RunInput(input string, args ...string) string {
	h.t.Helper()
	cmd := h.Command(args...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	require.NoError(h.t, err, "%s\n%s", describe(cmd), out)
	return string(out)
}

// Do calls f on a thread inside h's network namespace. Sockets that f makes on its own goroutine
// stay there for life; goroutines that it starts are outside.
func (h *Host) Do(f func() error) error {
	if h.holder == 0 {
		return f()
	}
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		// A thread that cannot come home stays locked, and so ends with its goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		_ = home.Close()
	}()
	ns, err := os.Open(h.proc("ns/net"))
	if err != nil {
		return err
	}
	defer func() { _ = ns.Close() }()
	if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("entering %s: %w", h.Name, err)
	}
	return f()
}

// Sysctl sets a network sysctl of h, such as "net.ipv4.tcp_rmem".
func (h *Host) Sysctl(name, value string) {
	h.t.Helper()
	NeedNamespaces(h.t)
	require.NoError(h.t, h.Do(func() error {
		return os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0)
	}))
}

// WaitListening waits until something on h listens on a TCP port. It makes no connection.
func (h *Host) WaitListening(port int) {
	h.t.Helper()
	Eventually(h.t, fmt.Sprintf("a listener on %s port %d", h.Name, port), func() bool {
		return slices.Contains(h.Listening(), port)
	})
}

// Listening returns the TCP ports that have a listener on h.
func (h *Host) Listening() []int {
	const stateListen = "0A"
	var ports []int
	for _, table := range []string{"net/tcp", "net/tcp6"} {
		text, _ := os.ReadFile(h.proc(table)) // tcp6 is absent without IPv6
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); len(f) > 3 && f[3] == stateListen {
				_, hex, _ := strings.Cut(f[1], ":")
				if port, err := strconv.ParseUint(hex, 16, 16); err == nil {
					ports = append(ports, int(port))
				}
			}
		}
	}
	return ports
}

func (h *Host) proc(name string) string {
	if h.holder == 0 {
		return "/proc/thread-self/" + name
	}
	return fmt.Sprintf("/proc/%d/%s", h.holder, name)
}
