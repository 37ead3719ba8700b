package provider

import (
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// An Option changes one setting of a device. It overrides the TCPVERBS_
// variable of the same meaning, and any earlier Option for that setting. An
// empty string restores the default. The zero Option changes nothing.
type Option struct{ name, value string }

// WithAddr sets the device's IP address, given as such or as the name of an
// interface. The default is the source address of the default route.
func WithAddr(addr string) Option { return Option{"addr", addr} }

// WithPorts sets the range of TCP ports, ends included, which must be the same
// on every host. The default is 24000 to 26047.
func WithPorts(first, last uint16) Option {
	return Option{"ports", settings.PortRange{First: first, Last: last}.String()}
}

// WithIO chooses the I/O engine: "uring", "epoll", or the default "auto",
// which takes io_uring where it is allowed.
func WithIO(engine string) Option { return Option{"io", engine} }

// WithTimeout sets the least time that a silent peer is given before requests
// to it fail, from a millisecond to a day. The default is 10 seconds.
func WithTimeout(d time.Duration) Option { return Option{"timeout", d.String()} }

// WithLog sets what is printed on standard error: "error", "warn" (the
// default), "info" or "debug".
func WithLog(level string) Option { return Option{"log", level} }

// WithKeyFile authenticates and encrypts every connection with the key that
// "tcpverbs keygen" wrote to path. Every peer needs the same key.
func WithKeyFile(path string) Option { return Option{"key-file", path} }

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

// resolve reads the environment and then applies opts.
func resolve(opts []Option) (settings.Settings, error) {
	s, err := settings.FromEnv(os.Environ())
	if err != nil {
		return s, err
	}
	for _, o := range opts {
		if o == (Option{}) {
			continue
		}
		if err := s.Set(o.name, o.value); err != nil {
			return s, fmt.Errorf("option %w", err)
		}
	}
	return s, nil
}
