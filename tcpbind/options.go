package tcpbind

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Options are TCP's controls for one socket. The zero value is the system's defaults.
type Options struct {
	CC           string // congestion control; empty leaves it as it is
	Rate         uint64 // pacing limit in bits a second; 0 for none
	TrafficClass uint8  // the DSCP is its upper six bits; the kernel keeps the ECN bits for itself
	Priority     uint8  // SO_PRIORITY; cut to 6 without CAP_NET_ADMIN
	Multipath    bool   // counts only when a socket is opened, and only with no Rate
	Marker       Marker // sees a socket when it is opened; or nil
}

// A Marker prepares sockets that have not yet connected or listened.
type Marker interface{ Mark(fd int) error }

// maxUserPriority is the highest SO_PRIORITY that needs no privilege.
const maxUserPriority = 6

// Tune applies o to a socket, which may be connected. It applies all that it
// can, even when it returns an error.
func Tune(fd int, o Options) error {
	// The priority is last because setting the traffic class overwrites it.
	return errors.Join(setCC(fd, o.CC), setRate(fd, o.Rate), setTrafficClass(fd, o.TrafficClass), setPriority(fd, o.Priority))
}

func setCC(fd int, name string) error {
	if name == "" {
		return nil
	}
	var err error = unix.ENOENT
	const nameMax = 15 // the kernel would silently cut a longer name, or one with a NUL
	if len(name) <= nameMax && !strings.ContainsRune(name, 0) {
		err = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("unknown congestion control %q; this kernel has: %s", name, listCC("available"))
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("congestion control %q is not in net.ipv4.tcp_allowed_congestion_control, which has: %s: %w",
			name, listCC("allowed"), err)
	}
	return fmt.Errorf("set congestion control %q: %w", name, err)
}

func listCC(which string) string {
	list, err := fds.ReadFile("/proc/sys/net/ipv4/tcp_" + which + "_congestion_control")
	if err != nil {
		return "reno, and others that /proc does not show"
	}
	return strings.Join(strings.Fields(string(list)), ", ")
}

// setRate needs no fq qdisc: given a limit, TCP paces with a timer of its own.
func setRate(fd int, bits uint64) error {
	bytes := uint64(math.MaxUint64)
	if bits != 0 {
		bytes = max(bits/8, 1)
	}
	err := unix.SetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, bytes)
	if err == nil && bits != 0 && bytes > math.MaxUint32 {
		// Linux 4.18 keeps only the low half. No limit is nearer to what was asked.
		if kept, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE); kept != bytes {
			return setRate(fd, 0)
		}
	}
	switch {
	case err == nil || bits == 0: // a socket that takes no limit has none to lift
		return nil
	case isMultipath(fd):
		return fmt.Errorf("the kernel cannot limit the rate of a Multipath TCP connection: %w", unix.EOPNOTSUPP)
	}
	return fmt.Errorf("set the pacing rate: %w", err)
}

func setTrafficClass(fd int, class uint8) error {
	// An IPv6 socket takes both, and uses IP_TOS towards an IPv4 peer.
	err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, int(class))
	if family, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN); family == unix.AF_INET6 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class))
	}
	// MPTCP takes no class on IPv6. Programs set one as a matter of course, and
	// must not lose their connection over it.
	if err == nil || class == 0 || isMultipath(fd) {
		return nil
	}
	return fmt.Errorf("set the traffic class: %w", err)
}

func setPriority(fd int, priority uint8) error {
	err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, int(priority))
	if errors.Is(err, unix.EPERM) {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, maxUserPriority)
	}
	if err == nil || priority == 0 {
		return nil
	}
	return fmt.Errorf("set the socket priority: %w", err)
}

// LimitBacklog has a socket take no more while so many bytes are unsent, if the kernel can.
func LimitBacklog(fd, bytes int) {
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes)
}

func isMultipath(fd int) bool {
	protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
	return protocol == unix.IPPROTO_MPTCP
}

// CheckCC reports whether this process may use the named congestion control.
// The error for an unknown name lists those available.
func CheckCC(name string) error {
	if name == "" {
		return nil
	}
	fd, err := open(netip.IPv4Unspecified(), unix.SOCK_STREAM, unix.IPPROTO_TCP)
	if err != nil {
		return err
	}
	return errors.Join(setCC(fd, name), fds.Close(fd))
}

// CheckMultipath says why Multipath TCP cannot be used, if it cannot.
func CheckMultipath() error {
	fd, err := open(netip.IPv4Unspecified(), unix.SOCK_STREAM, unix.IPPROTO_MPTCP)
	switch {
	case err == nil:
		return fds.Close(fd)
	case errors.Is(err, unix.ENOPROTOOPT):
		return errors.New("net.mptcp.enabled is 0")
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EINVAL):
		return errors.New("this kernel was built without it")
	}
	return err
}

// SetKeepalive makes the kernel probe a quiet connection at the given interval,
// rounded up to seconds; 0 stops it. The answers show in [Info.SinceHeard], and
// the caller does the judging: the kernel gives up only after 127 probes, the
// most that it allows. TCP_USER_TIMEOUT would not do: it kills a live peer that is not reading.
func SetKeepalive(fd int, every time.Duration) error {
	if every <= 0 {
		return setInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0)
	}
	const maxProbes, maxSeconds = 127, 32767
	seconds := int(min((every-1)/time.Second+1, maxSeconds))
	// While the peer's window is closed, window probes take the place of these, and
	// back off to two minutes unless the kernel has TCP_RTO_MAX_MS (6.15).
	const rtoMaxMS, longestRTO = 44, 120
	_ = setInt(fd, unix.IPPROTO_TCP, rtoMaxMS, 1000*min(2*seconds, longestRTO))
	return errors.Join(
		setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, maxProbes),
		setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds),
		setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds),
		setInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1),
	)
}

// CloseWhenDead has the kernel end an idle connection whose other end has vanished,
// within two minutes. MPTCP before Linux 6.10 takes the system's times, which are hours.
func CloseWhenDead(fd int) {
	const idle, interval, probes = 60, 10, 6
	_ = setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, probes)
	_ = setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, interval)
	_ = setInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, idle)
	_ = setInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}
