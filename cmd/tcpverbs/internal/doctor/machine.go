package doctor

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// fewDescriptors is the limit under which a job of a few thousand QPs fails.
const fewDescriptors = 4096

// Machine checks this machine under s; badSettings is the error from reading
// them. The Host is nil if a device could not be opened with them.
func Machine(s settings.Settings, badSettings error, report func(Finding)) *host.Host {
	report(checkKernel())
	report(checkSettings(s, badSettings))
	report(checkIO(s.IO))
	report(checkAddress(s.Addr))
	report(checkKey(s.KeyFile))
	report(describePeers(s))
	if s.Wire == settings.WireTCP {
		report(checkCC(s.CC))
	}
	if s.Multipath {
		report(checkMultipath(s.Rate))
	}
	report(checkDescriptors())

	quiet := s
	quiet.Log = diag.Error // its warnings are findings here
	h, err := host.New(quiet)
	switch {
	case err != nil: // a finding above has the cause
	case s.Wire == settings.WireRoCE:
		checkRoCE(h, report)
	default:
		report(checkPorts(h))
	}
	checkLibraries(report)
	if err != nil || badSettings != nil {
		return nil
	}
	return h
}

func checkKernel() Finding {
	release, err := launch.Kernel()
	if err != nil {
		return fail("kernel", err.Error(), "Upgrade it. A container runs on its host's.")
	}
	return ok("kernel", "Linux %s", release)
}

func checkSettings(s settings.Settings, err error) Finding {
	if err != nil {
		return fail("settings", err.Error(), `Correct or unset that; "tcpverbs run --help" lists the settings.`)
	}
	if err := host.CheckWire(s); err != nil {
		return fail("settings", err.Error(), "Unset that, or TCPVERBS_WIRE.")
	}
	if s.Like != "" {
		if _, err := host.Unmatched(s); err != nil {
			return fail("settings", err.Error(), `Save the output of "ibv_devinfo -v" there, or unset that.`)
		}
	}
	var changed []string
	initial := settings.Default()
	for _, d := range settings.Definitions() {
		if s.Get(d) != initial.Get(d) {
			changed = append(changed, d.Variable()+"="+launch.QuoteShell(s.Get(d)))
		}
	}
	if changed == nil {
		return ok("settings", "the defaults")
	}
	return ok("settings", "%s", strings.Join(changed, " "))
}

func checkIO(asked settings.IO) Finding {
	const subject = "I/O engine"
	switch {
	case asked == settings.IOEpoll:
		return ok(subject, "epoll, as TCPVERBS_IO asks")
	case asked == settings.IOAuto && process.UnderSeccomp(): // which may kill whoever tries
		return warn(subject, "epoll, since a seccomp filter is in force", "Everything works on epoll. If the filter allows the io_uring_* calls, set TCPVERBS_IO=uring.")
	}
	uring := sockio.CheckUring()
	if uring == nil {
		return ok(subject, "io_uring")
	}
	why, cure := fmt.Sprintf("the kernel cannot give us io_uring (%v)", uring), "A newer kernel would bring io_uring."
	switch disabled := sysctl("kernel/io_uring_disabled"); {
	case errors.Is(uring, unix.EPERM) && disabled != "" && disabled != "0":
		why, cure = "the sysctl kernel.io_uring_disabled is "+disabled, "To allow io_uring: sysctl kernel.io_uring_disabled=0"
	case (errors.Is(uring, unix.EPERM) || errors.Is(uring, unix.ENOSYS)) && process.UnderSeccomp():
		why, cure = "a seccomp filter forbids io_uring, as in a container", "To have io_uring, allow the io_uring_* calls in the seccomp profile."
	case errors.Is(uring, unix.ENOMEM):
		cure = `To have io_uring, raise "ulimit -l".`
	}
	if asked == settings.IOUring {
		return fail(subject, "TCPVERBS_IO asks for uring, but "+why, "Unset TCPVERBS_IO to use epoll.", cure)
	}
	return warn(subject, "epoll, since "+why, "Everything works on epoll. "+cure)
}

// sysctl returns a value under /proc/sys, or "" if the kernel has none.
func sysctl(name string) string {
	text, _ := os.ReadFile("/proc/sys/" + name)
	return strings.TrimSpace(string(text))
}

func checkAddress(name string) Finding {
	table, err := netif.Read()
	if err != nil {
		return fail("address", err.Error(), "Allow IP sockets (in systemd: RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX).")
	}
	devices, err := table.Devices(name)
	if err != nil {
		return fail("address", err.Error(), `Set TCPVERBS_ADDR to an address or interface that "ip address" shows.`)
	}
	var all, down []string
	for _, d := range devices {
		all = append(all, fmt.Sprintf("%v on %s", d.Addr, d.Name))
		if !d.Up {
			down = append(down, d.Name)
		}
	}
	iface, text := devices[0], some(all)
	switch {
	case down != nil:
		return warn("address", text+"; no link on "+some(down), "The device opens, and its port is DOWN until the interface is up.")
	case len(devices) > 1:
	case iface.Addr.IsLoopback() && name == "":
		return warn("address", text+", since no other interface is up", "That serves this machine alone. To reach others, bring an interface up.")
	case iface.Addr.IsLoopback():
		text += ", which serves this machine alone"
	}
	return ok("address", "%s", text)
}

func describePeers(s settings.Settings) Finding {
	const subject = "callers"
	switch {
	case s.Allow != nil:
		return ok(subject, "those in TCPVERBS_ALLOW, and those that a program names")
	case s.KeyFile != "":
		return ok(subject, "any that has the key")
	}
	return ok(subject, "those on-link or at private addresses, and those that a program names")
}

func checkKey(path string) Finding {
	if path == "" {
		return ok("key", `none, so traffic is plain text; "tcpverbs keygen FILE" makes one`)
	}
	key, err := secure.Load(path)
	if err != nil {
		return fail("key", err.Error(), `Copy the job's key file there, or make a new key with "tcpverbs keygen FILE".`)
	}
	if secure.Exposed(path) {
		return warn("key", key.Fingerprint()+", which every user of this machine can read", "chmod 600 "+launch.QuoteShell(path))
	}
	return ok("key", "%s, from %s", key.Fingerprint(), path)
}

func checkCC(name string) Finding {
	if err := tcpbind.CheckCC(name); err != nil {
		word := launch.QuoteShell(name)
		return fail("congestion", err.Error(), "Choose another, or as root: modprobe tcp_"+word+", and add "+word,
			"to the sysctl net.ipv4.tcp_allowed_congestion_control.")
	}
	if name == "" {
		return ok("congestion", "%s, the system's", sysctl("net/ipv4/tcp_congestion_control"))
	}
	return ok("congestion", "%s", name)
}

func checkMultipath(rate uint64) Finding {
	if rate != 0 {
		return warn("multipath", "plain TCP, since the kernel cannot pace Multipath TCP", "Unset TCPVERBS_RATE.")
	}
	if err := tcpbind.CheckMultipath(); err != nil {
		return warn("multipath", "plain TCP: "+err.Error(), "It takes a kernel with CONFIG_MPTCP, and: sysctl net.mptcp.enabled=1")
	}
	return ok("multipath", `available; "ip mptcp endpoint" sets the paths`)
}

func checkDescriptors() Finding {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return warn("descriptors", err.Error(), `See "ulimit -Hn".`)
	}
	// The engine raises the soft limit to the hard one.
	text := fmt.Sprintf("%d for each process; a connected QP takes one", min(limit.Max, math.MaxInt32))
	if limit.Max < fewDescriptors {
		return warn("descriptors", text, `For many QPs raise "ulimit -Hn": nofile in /etc/security/limits.conf,`,
			"LimitNOFILE= in systemd, or --ulimit nofile= in Docker.")
	}
	return ok("descriptors", "%s", text)
}
