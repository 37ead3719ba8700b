// Package settings is the one definition of what a user can set. Each setting
// is an environment variable, a flag of both commands and, unless it is for GPUs,
// an option of the Go API; all three go through [Settings.Set].
package settings

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/internal/secure"
)

// Prefix starts the name of every variable.
const Prefix = "TCPVERBS_"

// ContainerKey is where a CDI spec mounts the key. A file there is the default, since
// such a container's programs keep the device when their environment is cleared.
const ContainerKey = "/etc/tcpverbs/cdi.key"

// IO names a way of doing socket I/O.
type IO string

// The I/O engines.
const (
	IOAuto  IO = "auto" // io_uring where it is allowed, else epoll
	IOUring IO = "uring"
	IOEpoll IO = "epoll"
)

// Wire names what a device speaks.
type Wire string

// The wires.
const (
	WireTCP  Wire = "tcp"
	WireRoCE Wire = "roce" // RoCE v2
)

// Local names what carries traffic within a host.
type Local string

// The choices.
const (
	LocalAuto   Local = "auto" // shared memory, unless one of TCP's controls is set
	LocalShared Local = "shm"
	LocalTCP    Local = "tcp"
)

// PortRange is a range of TCP ports that includes both ends.
type PortRange struct{ First, Last uint16 }

// Len returns the number of ports.
func (r PortRange) Len() int { return int(r.Last) - int(r.First) + 1 }

// String returns the range as FIRST-LAST.
func (r PortRange) String() string { return fmt.Sprintf("%d-%d", r.First, r.Last) }

// Settings holds values whose form has been checked. Whether this machine has
// the address, the key file or the congestion control is for package host.
type Settings struct {
	Addr      string // IP addresses or interfaces with commas between, or "all"; empty picks one
	Wire      Wire
	Ports     PortRange // at least two ports
	IO        IO
	Local     Local
	Timeout   time.Duration // the least time given to a silent peer
	Log       diag.Level
	Logger    *slog.Logger   // a Go program's, in place of that and standard error; or nil
	KeyFile   string         // empty for plain text
	Allow     []netip.Prefix // who may connect; nil leaves that to package host
	CC        string         // empty for the system's
	Rate      uint64         // bits a second; 0 for no limit
	Multipath bool
	Lanes     int
	TCPOption bool
	Strict    bool
	Like      string // the file that describes the cards to pose as, or its text; empty for none
	Check     bool
	Seed      uint64 // 0 for any
	Ignore    []report.Rule
	Faults    inject.Plan
	Trace     string // what the names of trace files start with; empty for none

	GPUDirect  bool
	GPUStaging uint64 // bytes
}

// Default returns the settings of an empty environment.
func Default() Settings {
	return Settings{Wire: WireTCP, Ports: PortRange{24000, 26047}, IO: IOAuto, Local: LocalAuto, Timeout: 10 * time.Second, Log: diag.Warn, GPUStaging: 64 << 20, Lanes: 1}
}

// A Definition describes one setting.
type Definition struct {
	Name    string   // the flag, without dashes
	Arg     string   // what help calls the value; empty for a switch
	Usage   string   // one line of help
	Choices []string // the values, where there are few
	List    bool     // a flag that is repeated adds to the value

	ifEmpty error // why an empty value is refused; nil if it restores the default
	set     func(*Settings, string) error
	get     func(*Settings) string
}

// Variable returns the name of the setting's environment variable.
func (d Definition) Variable() string {
	return Prefix + strings.ToUpper(strings.ReplaceAll(d.Name, "-", "_"))
}

// define ties a Definition to a field.
func define[T any](d Definition, field func(*Settings) *T, parse func(string) (T, error), format func(T) string) Definition {
	d.get = func(s *Settings) string { return format(*field(s)) }
	d.set = func(s *Settings, text string) error {
		if text == "" {
			if d.ifEmpty != nil {
				return d.ifEmpty
			}
			initial := Default()
			*field(s) = *field(&initial)
			return nil
		}
		v, err := parse(text)
		if err == nil {
			*field(s) = v
		}
		return err
	}
	return d
}

func asIs[T ~string](v T) string { return string(v) }

var definitions = []Definition{
	define(Definition{Name: "addr", Arg: "ADDRESS", Usage: "IP address or interface of each device, or all; that of the default route if not given"},
		func(s *Settings) *string { return &s.Addr }, parseAddrs, asIs),
	define(Definition{Name: "wire", Arg: "WIRE", Usage: "what devices speak: tcp, or roce for RoCE v2", Choices: []string{"tcp", "roce"}},
		func(s *Settings) *Wire { return &s.Wire }, parseWire, asIs),
	define(Definition{Name: "ports", Arg: "FIRST-LAST", Usage: "TCP port range, the same on every host"},
		func(s *Settings) *PortRange { return &s.Ports }, parsePorts, PortRange.String),
	define(Definition{Name: "io", Arg: "ENGINE", Usage: "I/O engine: auto, uring or epoll", Choices: []string{"auto", "uring", "epoll"}},
		func(s *Settings) *IO { return &s.IO }, parseIO, asIs),
	define(Definition{Name: "local", Arg: "LINK", Usage: "link between QPs of one host: auto, shm or tcp", Choices: []string{"auto", "shm", "tcp"}},
		func(s *Settings) *Local { return &s.Local }, parseLocal, asIs),
	define(Definition{Name: "timeout", Arg: "DURATION", Usage: "least time given to a silent peer"},
		func(s *Settings) *time.Duration { return &s.Timeout }, parseTimeout, time.Duration.String),
	define(Definition{Name: "log", Arg: "LEVEL", Usage: "messages on standard error: error, warn, info or debug", Choices: []string{"error", "warn", "info", "debug"}},
		func(s *Settings) *diag.Level { return &s.Log }, parseLevel, diag.Level.String),
	define(Definition{Name: "key-file", Arg: "FILE", Usage: "shared key that authenticates and encrypts all traffic", ifEmpty: errNoKeyFile},
		func(s *Settings) *string { return &s.KeyFile }, parseFileName, asIs),
	define(Definition{Name: "allow", Arg: "CIDRS", List: true, Usage: "networks that may connect; on-link and private ones if not given, or any with a key"},
		func(s *Settings) *[]netip.Prefix { return &s.Allow }, parseNetworks, formatNetworks),
	define(Definition{Name: "cc", Arg: "NAME", Usage: "TCP congestion control; the system's if not given"},
		func(s *Settings) *string { return &s.CC }, parseCC, asIs),
	define(Definition{Name: "rate", Arg: "RATE", Usage: "pacing limit for each QP in bits a second, such as 500M or 1gbit"},
		func(s *Settings) *uint64 { return &s.Rate }, parseRate, formatRate),
	define(Definition{Name: "multipath", Usage: "use Multipath TCP"},
		func(s *Settings) *bool { return &s.Multipath }, parseSwitch, strconv.FormatBool),
	define(Definition{Name: "lanes", Arg: "N", Usage: "TCP connections over which an RC QP spreads long messages, if its peer has as many"},
		func(s *Settings) *int { return &s.Lanes }, parseLanes, strconv.Itoa),
	define(Definition{Name: "tcp-option", Usage: "put each frame's header on its segments as a TCP option; needs privileges"},
		func(s *Settings) *bool { return &s.TCPOption }, parseSwitch, strconv.FormatBool),
	define(Definition{Name: "strict", Usage: "fail where a RoCE card would, and report what works by luck"},
		func(s *Settings) *bool { return &s.Strict }, parseSwitch, strconv.FormatBool),
	define(Definition{Name: "like", Arg: "FILE", Usage: "pose as the cards in this output of ibv_devinfo -v: their names, GID indexes, MTUs and limits"},
		func(s *Settings) *string { return &s.Like }, parseFileName, asIs),
	define(Definition{Name: "check", Usage: "be strict, take a card's liberties, and report misuse on standard error"},
		func(s *Settings) *bool { return &s.Check }, parseSwitch, strconv.FormatBool),
	define(Definition{Name: "seed", Arg: "N", Usage: "fixes the choices of check; a new one each time if not given"},
		func(s *Settings) *uint64 { return &s.Seed }, parseSeed, formatSeed),
	define(Definition{Name: "ignore", Arg: "RULE", List: true, Usage: "rules that check does not report"},
		func(s *Settings) *[]report.Rule { return &s.Ignore }, parseRules, formatRules),
	define(Definition{Name: "faults", Arg: "RULES", List: true, Usage: "faults to inject, such as retry_exc:after=100 or drop:1%"},
		func(s *Settings) *inject.Plan { return &s.Faults }, parseFaults, inject.Plan.String),
	define(Definition{Name: "trace", Arg: "FILE", Usage: "record verbs, events and requests in FILE.HOST.PID"},
		func(s *Settings) *string { return &s.Trace }, parseFileName, asIs),
	define(Definition{Name: "gpu-direct", Usage: "tell NCCL, UCX and libfabric that GPU memory can be registered"},
		func(s *Settings) *bool { return &s.GPUDirect }, parseSwitch, strconv.FormatBool),
	define(Definition{Name: "gpu-staging", Arg: "SIZE", Usage: "most host memory to pin for copies to and from GPUs"},
		func(s *Settings) *uint64 { return &s.GPUStaging }, parseStaging, formatSize),
}

// Definitions returns every setting, in the order of the manual.
func Definitions() []Definition { return slices.Clone(definitions) }

func lookup(name string) (Definition, bool) {
	for _, d := range definitions {
		if name == d.Name || name == d.Variable() {
			return d, true
		}
	}
	return Definition{}, false
}

// A ValueError reports a value that a setting cannot take.
type ValueError struct {
	Name, Value string
	Reason      error
}

func (e *ValueError) Error() string {
	return fmt.Sprintf("%s=%.80q: %v", e.Name, secure.Redact(e.Value), e.Reason)
}

// Set reads a value as a person would type it. The name is that of the
// variable ("TCPVERBS_KEY_FILE") or of the flag ("key-file"), and errors repeat
// it. An empty value restores the default, except that it never turns the key
// off. After an error s is unchanged.
func (s *Settings) Set(name, value string) error {
	d, ok := lookup(name)
	if !ok {
		return unknownName(name)
	}
	if err := d.set(s, tidy(value)); err != nil {
		return &ValueError{Name: name, Value: value, Reason: err}
	}
	return nil
}

// Get returns a setting's value in a form that Set reads back.
func (s *Settings) Get(d Definition) string { return d.get(s) }

// FromEnv reads the TCPVERBS_ variables of environ, a list such as
// [os.Environ] returns. An unknown name is an error, since a misspelt
// TCPVERBS_KEY_FILE must not lead to plain text. So is, when there is no key, any
// other name that resembles that one. The error names every fault, on one line,
// and the result then holds the values that were good.
func FromEnv(environ []string) (Settings, error) {
	s := Default()
	var faults, misspelt []string
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		if !strings.HasPrefix(name, Prefix) {
			if resemblesKey(name) {
				misspelt = append(misspelt, unknownName(name).Error())
			}
			continue
		}
		if err := s.Set(name, value); err != nil {
			faults = append(faults, err.Error())
		}
	}
	if s.KeyFile == "" {
		faults = append(faults, misspelt...)
		if _, err := os.Lstat(ContainerKey); err == nil {
			s.KeyFile = ContainerKey
		}
	}
	if faults != nil {
		return s, errors.New(strings.Join(faults, "; "))
	}
	return s, nil
}
