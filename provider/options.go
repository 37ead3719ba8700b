package provider

import (
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// An Option changes one setting of a device. It overrides the TCPVERBS_
// variable of the same meaning, and any earlier Option for that setting. An
// empty string restores the default, except in [WithKeyFile]. The zero Option
// changes nothing.
type Option struct {
	name  string
	value any // a string, a logger or a Test
}

// WithAddr sets the device's IP address, given as such or as the name of an
// interface. A list with commas between, or "all", gives several [Devices]. The default is the source address of the default route.
func WithAddr(addr string) Option { return Option{"addr", addr} }

// WithWire chooses what the device speaks: the default "tcp", or "roce" for RoCE v2 on UDP
// port 4791, as cards and Linux's rxe do. Both ends need the same.
func WithWire(wire string) Option { return Option{"wire", wire} }

// WithPorts sets the range of TCP ports, ends included, which must be the same
// on every host. The default is 24000 to 26047.
func WithPorts(first, last uint16) Option {
	return Option{"ports", settings.PortRange{First: first, Last: last}.String()}
}

// WithIO chooses the I/O engine: "uring", "epoll", or the default "auto",
// which takes io_uring where it is allowed.
func WithIO(engine string) Option { return Option{"io", engine} }

// WithLocal chooses the link between QPs of one user in one network namespace: "shm" for shared
// memory, "tcp", or the default "auto", which takes shared memory unless a congestion control,
// a rate, multipath or the TCP option is set.
func WithLocal(link string) Option { return Option{"local", link} }

// WithTimeout sets the least time that a silent peer is given before requests
// to it fail, from a millisecond to a day. The default is 10 seconds.
func WithTimeout(d time.Duration) Option { return Option{"timeout", d.String()} }

// WithLog sets what is printed on standard error: "error", "warn" (the
// default), "info" or "debug".
func WithLog(level string) Option { return Option{"log", level} }

// WithLogger sends the device's messages to l, and not to standard error. Its handler chooses the level, in
// place of [WithLog]. A record has the attribute device, and where they apply qpn, peer, peer_qpn, err
// and status. The handler may run under the device's locks, so it must not call the device. Nil restores the default.
func WithLogger(l *slog.Logger) Option { return Option{"logger", l} }

// WithKeyFile authenticates and encrypts every connection with the key that
// "tcpverbs keygen" wrote to path. Every peer needs the same key. An empty
// path is an error, so that a setting that went missing never gives plain text.
func WithKeyFile(path string) Option { return Option{"key-file", path} }

// WithAllow names the networks that may reach the device's listeners and UD queue
// pairs, as CIDRs such as "10.0.0.0/8" or as single addresses. The default is the
// on-link and private networks, or any with a key. This machine, and peers that
// the program itself has named, always may.
func WithAllow(cidrs ...string) Option { return Option{"allow", strings.Join(cidrs, ",")} }

// WithCongestionControl names the TCP congestion control of the device's
// connections, such as "cubic" or "bbr". The default is the system's.
func WithCongestionControl(name string) Option { return Option{"cc", name} }

// WithRate paces each queue pair to at most bitsPerSecond, which is 1,000 or
// more. The default, 0, sets no limit.
func WithRate(bitsPerSecond uint64) Option {
	return Option{"rate", strconv.FormatUint(bitsPerSecond, 10)}
}

// WithMultipath turns Multipath TCP on or off. The default is off.
func WithMultipath(on bool) Option { return Option{"multipath", strconv.FormatBool(on)} }

// WithLanes spreads an RC queue pair's long messages over n TCP connections, from 1, the default, to 16.
// It gets the fewer that it and its peer ask for.
func WithLanes(n int) Option { return Option{"lanes", strconv.Itoa(n)} }

// WithTCPOption puts each frame's opcode, MSN and offset on its segments, as a TCP option. That
// needs CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, and rules out a key and multipath.
func WithTCPOption(on bool) Option { return Option{"tcp-option", strconv.FormatBool(on)} }

// WithStrict makes what would fail on a RoCE card fail here, and reports what works only by luck.
func WithStrict(on bool) Option { return Option{"strict", strconv.FormatBool(on)} }

// WithLike makes the [Devices] pose as the cards in a file that has the output of "ibv_devinfo -v".
// They get those names, GID indexes, MTUs and limits.
func WithLike(path string) Option { return Option{"like", path} }

// WithFaults gives rules for faults to inject, such as "retry_exc:after=100". See also [Device.Inject].
func WithFaults(rules ...string) Option { return Option{"faults", strings.Join(rules, " ")} }

// WithTrace records verbs, events and requests in the file NAME.HOST.PID, for "tcpverbs trace".
func WithTrace(name string) Option { return Option{"trace", name} }

// resolve reads the environment, with opts in place of their variables.
func resolve(opts []Option) (settings.Settings, error) {
	environ := os.Environ()
	var logger *slog.Logger
	for _, o := range opts {
		if l, ok := o.value.(*slog.Logger); ok {
			logger = l
		}
		value, ok := o.value.(string)
		if o.name == "check" {
			value = "true"
		} else if !ok {
			continue
		}
		var trial settings.Settings
		if err := trial.Set(o.name, value); err != nil {
			return trial, fmt.Errorf("option %w", err)
		}
		start := settings.Definition{Name: o.name}.Variable() + "="
		environ = slices.DeleteFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, start) })
		environ = append(environ, start+value)
	}
	s, err := settings.FromEnv(environ)
	s.Logger = logger
	return s, err
}
