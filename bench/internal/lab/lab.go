// Package lab makes the benchmark's hosts, which are network namespaces, and runs pinned programs
// on them. Nothing that it starts can reach the machine's own network.
package lab

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// CC is the congestion control of every host. It is the only loss-based one that any kernel lets a
// namespace take as its default, which is how it reaches programs that have no flag for it.
const CC = "reno"

// A Host is a network namespace and its address.
type Host struct{ Name, Addr, Iface string }

// A Path is a client's host and a server's, and what lies between them.
type Path struct {
	Name           string
	Client, Server Host
}

// The paths that a Lab offers. Each is built when it is first used.
var (
	// Loopback has both ends on one host.
	Loopback = Path{"loopback", Host{"solo", "127.0.0.1", "lo"}, Host{"solo", "127.0.0.1", "lo"}}
	// Dropping is a loopback that drops 1% of all packets but SYNs.
	Dropping = Path{"dropping", Host{"dropping", "127.0.0.1", "lo"}, Host{"dropping", "127.0.0.1", "lo"}}
	// Capped is a veth pair whose server drops what any one flow sends beyond 50 MB/s.
	Capped = Path{"capped", Host{"capped1", "10.4.0.1", "eth0"}, Host{"capped2", "10.4.0.2", "eth0"}}
	// Veth is a veth pair with the usual 1,500-byte MTU.
	Veth = Path{"veth", Host{"veth1", "10.1.0.1", "eth0"}, Host{"veth2", "10.1.0.2", "eth0"}}
	// Lossy is a veth pair with no segmentation offload, whose server drops 1% of data packets.
	Lossy = Path{"lossy", Host{"lossy1", "10.2.0.1", "eth0"}, Host{"lossy2", "10.2.0.2", "eth0"}}
	// Shaped crosses a router that forwards 500 Mbit/s. A queue on the sender's own interface would
	// be shared out by TCP's small queues, and say nothing about congestion control.
	Shaped = Path{"shaped", Host{"shaped1", "10.3.0.1", "eth0"}, Host{"shaped2", "10.3.1.1", "eth0"}}
)

// A Lab runs one measurement at a time.
type Lab struct {
	// ClientCPU and ServerCPU are the cores of the two sides.
	ClientCPU, ServerCPU int
	// Trace, if set, is told each command.
	Trace io.Writer
	// Product is the build folder of the tcpverbs that is measured.
	Product string

	build    string
	paths    map[string]error
	lastPort int
	cgroup   *os.File // or nil; see InOwnCgroup
}

const insideVariable = "BENCH_INSIDE_NAMESPACE"

// Enter replaces this process with a copy in namespaces of its own, unless it is that copy.
func Enter() error {
	if os.Getenv(insideVariable) != "" {
		return nil
	}
	unshare, err := exec.LookPath("unshare")
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{unshare, "--net", "--mount"}
	if exec.Command(unshare, "--net", "--mount", "true").Run() != nil {
		args = append(args, "--map-root-user")
	}
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return err
	}
	args = append(append(args, self), os.Args[1:]...)
	return syscall.Exec(unshare, args, append(os.Environ(), insideVariable+"=1"))
}

// New prepares a lab in a process that has called Enter. The programs are under the build folder.
func New(build string) (*Lab, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	if allowed.Count() < 2 {
		return nil, errors.New("the benchmark needs two cores")
	}
	var cpus []int
	for cpu := 0; len(cpus) < 2; cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	// "ip netns" keeps its names here, so they vanish with this mount namespace.
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, ""); err != nil {
		return nil, fmt.Errorf("mounting a private /run: %w", err)
	}
	return &Lab{ServerCPU: cpus[0], ClientCPU: cpus[1], Product: build, build: build, paths: map[string]error{}}, nil
}

// OnTCP gives the flags that keep the product's traffic on TCP within a host. Naming the congestion
// control that is in use anyway does that, and is understood by every build that can be compared.
func (l *Lab) OnTCP() []string { return []string{"--cc", CC} }

// Built gives the path of one of the benchmark's own programs.
func (l *Lab) Built(name string) string { return filepath.Join(l.build, "bench", name) }

// Command gives the path of one of the Product's commands.
func (l *Lab) Command(name string) string { return filepath.Join(l.Product, "bin", name) }

// KeyFile gives a key of the Product's making that lasts as long as the lab.
func (l *Lab) KeyFile(ctx context.Context) (string, error) {
	path := fmt.Sprintf("/run/%x.key", sha256.Sum256([]byte(l.Product)))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	return path, do(ctx, l.Command("tcpverbs"), "keygen", path)
}

// Prepare builds a path if this is its first use.
func (l *Lab) Prepare(ctx context.Context, p Path) error {
	err, tried := l.paths[p.Name]
	if tried {
		return err
	}
	for _, step := range steps(p) {
		if err = do(ctx, strings.Fields(step)...); err != nil {
			break
		}
	}
	for _, h := range []Host{p.Client, p.Server} {
		// The kernel may take a second to mark a new link as running, and UCX ignores it till then.
		for err == nil && h.Iface != "lo" && do(ctx, strings.Fields(on(h, "grep -qx up /sys/class/net/"+h.Iface+"/operstate"))...) != nil {
			time.Sleep(20 * time.Millisecond)
			err = ctx.Err()
		}
	}
	l.paths[p.Name] = err
	return err
}

func steps(p Path) []string {
	c, s := p.Client, p.Server
	switch p {
	case Loopback:
		return addHost(c)
	case Dropping:
		return append(addHost(c),
			on(c, "nft add table inet loss"),
			on(c, "nft add chain inet loss in { type filter hook input priority 0 ; }"),
			on(c, "nft add rule inet loss in tcp flags & syn == 0 numgen random mod 100 == 0 drop"))
	case Shaped:
		near, far := Host{"router", "10.3.0.254", "near"}, Host{"router", "10.3.1.254", "far"}
		return slices.Concat(addHost(c), addHost(s), addHost(near), cable(c, near), cable(s, far), []string{
			on(c, "ip route add default via "+near.Addr),
			on(s, "ip route add default via "+far.Addr),
			on(near, "sysctl net.ipv4.ip_forward=1"),
			on(far, "tc qdisc add dev far root tbf rate 500mbit burst 32kb latency 4ms"),
		})
	case Capped:
		return slices.Concat(addHost(c), addHost(s), cable(c, s), []string{
			on(s, "nft add table inet cap"),
			on(s, "nft add chain inet cap in { type filter hook prerouting priority 0 ; }"),
			on(s, "nft add rule inet cap in meter flows { tcp sport . tcp dport timeout 10s limit rate over 50 mbytes/second } drop"),
		})
	case Lossy:
		return slices.Concat(addHost(c), addHost(s), cable(c, s), []string{
			on(c, "ethtool -K eth0 tso off gso off"),
			on(s, "nft add table inet loss"),
			on(s, "nft add chain inet loss in { type filter hook prerouting priority 0 ; }"),
			on(s, "nft add rule inet loss in meta length > 500 numgen random mod 100 == 0 drop"),
		})
	default:
		return slices.Concat(addHost(c), addHost(s), cable(c, s))
	}
}

// addHost also makes the host forget each connection, so that no round depends on the one before.
func addHost(h Host) []string {
	return []string{
		"ip netns add " + h.Name,
		on(h, "ip link set lo up"),
		on(h, "sysctl net.ipv4.tcp_congestion_control="+CC+" net.ipv4.tcp_no_metrics_save=1 net.ipv4.tcp_max_tw_buckets=0"),
	}
}

func cable(a, b Host) []string {
	steps := []string{fmt.Sprintf("ip link add %s netns %s type veth peer name %s netns %s", a.Iface, a.Name, b.Iface, b.Name)}
	for _, h := range []Host{a, b} {
		steps = append(steps, on(h, "ip addr add "+h.Addr+"/24 dev "+h.Iface), on(h, "ip link set "+h.Iface+" up"))
	}
	return steps
}

func on(h Host, command string) string { return "ip netns exec " + h.Name + " " + command }

func do(ctx context.Context, args ...string) error {
	if out, err := exec.CommandContext(ctx, args[0], args[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", strings.Join(args, " "), err, out)
	}
	return nil
}
