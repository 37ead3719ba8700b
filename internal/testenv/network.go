package testenv

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Options shapes a Network. The zero value is one IPv4-only link with an MTU of 1500.
type Options struct {
	IPv6  bool // IPv6 only: fd77:0:0:LINK::HOST in place of 10.77.LINK.HOST
	Links int  // how many separate bridges each host is on
	MTU   int
}

// Network is a set of hosts joined by veth pairs to a bridge. Each host has its own network
// stack, host name, /sys and /dev/shm, and no route to anywhere else.
type Network struct {
	Hosts  []*Host
	Switch *Host // holds the bridges br0, br1 and so on, and has no address
}

// NewNetwork makes n hosts, which last until the test ends. It skips the test where namespaces
// are forbidden.
func NewNetwork(t testing.TB, n int, opts Options) *Network {
	t.Helper()
	NeedNamespaces(t)
	Need(t, "ip", "nsenter", "mount")
	links := max(opts.Links, 1)
	names := "127.0.0.1 localhost\n::1 localhost\n"
	for i := range n {
		names += fmt.Sprintf("%s host%d\n", opts.prefix(0, i).Addr(), i)
	}
	hostsFile := filepath.Join(t.TempDir(), "hosts")
	require.NoError(t, os.WriteFile(hostsFile, []byte(names), 0o644))

	network := &Network{Switch: newHost(t, "switch", hostsFile)}
	network.Switch.disableIPv6()
	var wiring strings.Builder
	for link := range links {
		fmt.Fprintf(&wiring, "link add br%d up type bridge mcast_snooping 0\n", link)
	}
	for i := range n {
		h := newHost(t, fmt.Sprintf("host%d", i), hostsFile)
		if !opts.IPv6 {
			h.disableIPv6()
		}
		for link := range links {
			h.Addrs = append(h.Addrs, opts.prefix(link, i).Addr())
			fmt.Fprintf(&wiring, "link add %[1]s mtu %[2]d master br%[3]d up type veth peer eth%[3]d mtu %[2]d netns %[4]d\n",
				portName(i, link), cmp.Or(opts.MTU, 1500), link, h.holder)
		}
		h.Addr, h.Iface, h.Port = h.Addrs[0], "eth0", portName(i, 0)
		network.Hosts = append(network.Hosts, h)
	}
	network.Switch.RunInput(wiring.String(), "ip", "-batch", "-")
	for i, h := range network.Hosts {
		h.RunInput(opts.addressing(i, links), "ip", "-batch", "-")
	}
	network.waitForCarrier(t)
	return network
}

// TwoHosts makes a network of two hosts with default options.
func TwoHosts(t testing.TB) (a, b *Host) {
	t.Helper()
	hosts := NewNetwork(t, 2, Options{}).Hosts
	return hosts[0], hosts[1]
}

func portName(host, link int) string { return fmt.Sprintf("h%dl%d", host, link) }

func (o Options) prefix(link, host int) netip.Prefix {
	if o.IPv6 {
		return netip.MustParsePrefix(fmt.Sprintf("fd77:0:0:%x::%x/64", link, host+1))
	}
	return netip.MustParsePrefix(fmt.Sprintf("10.77.%d.%d/24", link, host+1))
}

// addressing returns the ip commands that bring a host up.
func (o Options) addressing(host, links int) string {
	script, flags := "link set lo up\n", "brd +"
	if o.IPv6 {
		flags = "nodad"
	}
	for link := range links {
		script += fmt.Sprintf("addr add %[1]s dev eth%[2]d %[3]s\nlink set eth%[2]d up\n", o.prefix(link, host), link, flags)
	}
	return script
}

// waitForCarrier waits out the kernel's delay in noticing that a link is up. A packet sent before
// then is dropped, which costs its sender a second.
func (n *Network) waitForCarrier(t testing.TB) {
	t.Helper()
	const forwarding = "3"
	reads := func(h *Host, name, want string) bool {
		text, _ := os.ReadFile(h.proc("root/sys/class/net/" + name))
		return strings.TrimSpace(string(text)) == want
	}
	for i, h := range n.Hosts {
		for link := range h.Addrs {
			eth, port := fmt.Sprintf("eth%d", link), portName(i, link)
			Eventually(t, h.Name+"'s "+eth+" to come up", func() bool {
				// Reading carrier makes recent kernels notice at once.
				return reads(h, eth+"/carrier", "1") && reads(n.Switch, port+"/carrier", "1") &&
					reads(h, eth+"/operstate", "up") && reads(n.Switch, port+"/brport/state", forwarding)
			})
		}
	}
}

// disableIPv6 keeps IPv6 off interfaces made later. Loopback keeps ::1.
func (h *Host) disableIPv6() {
	h.t.Helper()
	if _, err := os.Stat("/proc/sys/net/ipv6"); err == nil {
		h.Sysctl("net.ipv6.conf.default.disable_ipv6", "1")
	}
}

// holderScript furnishes new namespaces, and holds them until its standard input closes.
const holderScript = `set -e
mount -n -t sysfs sysfs /sys
mount -n -t tmpfs tmpfs /dev/shm
if [ -e /etc/hosts ]; then mount -n --bind "$1" /etc/hosts; fi
hostname "$0"
echo ready
exec cat`

func newHost(t testing.TB, name, hostsFile string) *Host {
	t.Helper()
	cmd := exec.Command("sh", "-c", holderScript, name, hostsFile)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
	}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		_ = cmd.Wait()
		Skip(t, "cannot set up a host: %s", &stderr)
	}
	h := &Host{Name: name, t: t, holder: cmd.Process.Pid}
	t.Cleanup(func() {
		h.killAll()
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return h
}

// killAll kills the processes left on h, daemons included. It knows them by their UTS namespace,
// which Do never enters.
func (h *Host) killAll() {
	ours, err := os.Readlink(h.proc("ns/uts"))
	if err != nil {
		return
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if ns, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/uts", pid)); ns == ours {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
}
