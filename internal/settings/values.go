package settings

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/secure"
)

const (
	maxKernelName = 15 // of an interface or a congestion control

	minTimeout = time.Millisecond
	maxTimeout = 24 * time.Hour

	minRate = 1e3 // the unit of ibv_modify_qp_rate_limit
	maxRate = 1e15
)

// tidy drops the spaces around a value, and the quotes that an environment
// file leaves in when no shell reads it.
func tidy(s string) string {
	for {
		s = strings.TrimSpace(s)
		if len(s) < 2 || s[0] != s[len(s)-1] || (s[0] != '"' && s[0] != '\'') {
			return s
		}
		s = s[1 : len(s)-1]
	}
}

func squeeze(s string) string { return strings.Join(strings.Fields(s), "") }

// splitNumber splits "1.5 G" into "1.5" and "G".
func splitNumber(s string) (number, unit string) {
	unit = strings.TrimLeft(s, "0123456789.")
	return s[:len(s)-len(unit)], squeeze(unit)
}

func isKernelName(s string) bool {
	return len(s) <= maxKernelName && !strings.ContainsFunc(s, func(r rune) bool {
		return r == '/' || r == ' ' || r == unicode.ReplacementChar || !unicode.IsPrint(r)
	})
}

// splitList returns the items of a list as people type one, less any quotes and brackets.
func splitList(s, brackets string) []string {
	return strings.FieldsFunc(s, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,;"'`+brackets, r) })
}

// MaxDevices bounds the list in TCPVERBS_ADDR.
const MaxDevices = 64

// parseAddrs reads "all", or a list of what parseAddr does.
func parseAddrs(s string) (string, error) {
	items := splitList(s, "") // brackets may be an IPv6 address's
	switch {
	case len(items) == 1 && strings.EqualFold(items[0], "all"):
		return "all", nil
	case len(items) == 0 || len(items) > MaxDevices:
		return "", fmt.Errorf("want 1 to %d addresses or interfaces, or all", MaxDevices)
	}
	for i, item := range items {
		name, err := parseAddr(item)
		switch {
		case len(items) == 1:
			return name, err
		case err != nil:
			return "", fmt.Errorf("item %d: %w", i+1, err)
		case name == "" || strings.EqualFold(name, "all"):
			return "", fmt.Errorf("%s cannot be part of a list", item)
		}
		items[i] = name
	}
	return strings.Join(items, ","), nil
}

func parseAddr(s string) (string, error) {
	switch strings.ToLower(s) {
	case "auto":
		return "", nil
	case "localhost":
		return "127.0.0.1", nil
	}
	addr, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(s, "["), "]"))
	if prefix, perr := netip.ParsePrefix(s); perr == nil { // as "ip address" shows it
		addr, err = prefix.Addr(), nil
	}
	if err != nil {
		numeric := strings.Trim(s, "0123456789.:") == "" || strings.Count(s, ":") > 1
		if numeric || !isKernelName(s) {
			return "", errors.New("want an IP address with no port, such as 192.0.2.7, or an interface, such as eth0")
		}
		return s, nil
	}
	addr = addr.Unmap()
	if addr.WithZone("").IsUnspecified() || addr.IsMulticast() || !isKernelName(addr.Zone()) {
		return "", errors.New("want the one address at which peers reach this machine, or its interface")
	}
	return addr.String(), nil
}

func parsePorts(s string) (PortRange, error) {
	from, to, _ := strings.Cut(strings.NewReplacer(":", "-", "..", "-", "–", "-").Replace(s), "-")
	first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	switch {
	case err1 != nil || err2 != nil || first == 0:
		return PortRange{}, fmt.Errorf("want a range of ports from 1 to 65535, such as %v", Default().Ports)
	case last <= first:
		return PortRange{}, errors.New("want at least two ports, the lower first: half serve QPs, and half rdma_cm")
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

func parseIO(s string) (IO, error) {
	switch strings.ToLower(s) {
	case "auto":
		return IOAuto, nil
	case "uring", "io_uring", "io-uring", "iouring":
		return IOUring, nil
	case "epoll":
		return IOEpoll, nil
	}
	return "", errors.New("want auto, uring or epoll")
}

func parseWire(s string) (Wire, error) {
	switch strings.ToLower(s) {
	case "tcp":
		return WireTCP, nil
	case "roce", "rocev2":
		return WireRoCE, nil
	}
	return "", errors.New("want tcp or roce")
}

func parseLocal(s string) (Local, error) {
	if local := Local(strings.ToLower(s)); local == LocalAuto || local == LocalShared || local == LocalTCP {
		return local, nil
	}
	return "", errors.New("want auto, shm or tcp")
}

func parseLanes(s string) (int, error) {
	const most = 16
	n, err := strconv.Atoi(s)
	if err != nil || n < 1 || n > most {
		return 0, fmt.Errorf("want a number from 1 to %d", most)
	}
	return n, nil
}

func parseTimeout(s string) (time.Duration, error) {
	number, unit := splitNumber(strings.ToLower(s))
	switch unit {
	case "", "sec", "secs", "second", "seconds":
		unit = "s"
	case "msec", "millisecond", "milliseconds":
		unit = "ms"
	case "min", "mins", "minute", "minutes":
		unit = "m"
	case "hour", "hours":
		unit = "h"
	}
	d, err := time.ParseDuration(number + unit)
	if err != nil || d < minTimeout || d > maxTimeout {
		return 0, errors.New("want a time from 1ms to 24h, such as 500ms or 30s")
	}
	return d, nil
}

func parseLevel(s string) (diag.Level, error) {
	s = strings.ToLower(s)
	for level := diag.Error; level <= diag.Debug; level++ {
		if s == level.String() || (level == diag.Warn && s == "warning") {
			return level, nil
		}
	}
	return 0, errors.New("want error, warn, info or debug")
}

// errNoKeyFile is for what a script's unset variable leaves behind.
var errNoKeyFile = errors.New("want the name of a key file; for plain text, leave the setting out altogether")

func parseFaults(s string) (inject.Plan, error) {
	plan, err := inject.Parse(s)
	plan.Clears = false // there are no earlier rules
	return plan, err
}

// parseFileName expands "~/", which a shell leaves alone in --key-file=~/key.
func parseFileName(s string) (string, error) {
	if secure.IsKey(s) {
		return "", errors.New("want the name of a file, and not the key itself")
	}
	if strings.ContainsRune(s, 0) {
		return "", errors.New("a file name cannot hold a NUL")
	}
	rest, ok := strings.CutPrefix(s, "~/")
	if !ok {
		return s, nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", err
	}
	return home + string(filepath.Separator) + rest, nil
}

// parseNetworks reads a list of CIDRs, in which a bare address stands for itself.
func parseNetworks(s string) ([]netip.Prefix, error) {
	const want = "want networks with commas between, such as 10.0.0.0/8,2001:db8::/32,192.0.2.7"
	var networks []netip.Prefix
	for _, item := range splitList(s, "[]") {
		network, err := netip.ParsePrefix(item)
		if addr, aerr := netip.ParseAddr(item); aerr == nil && !addr.IsUnspecified() {
			network, err = netip.PrefixFrom(addr, addr.BitLen()), nil
		}
		if err != nil {
			return nil, fmt.Errorf("item %d is not a network: %s", len(networks)+1, want)
		}
		network = network.Masked()
		if network.Addr().Is4In6() {
			network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-96)
		}
		networks = append(networks, network)
	}
	if networks == nil {
		return nil, errors.New(want)
	}
	return networks, nil
}

func formatNetworks(networks []netip.Prefix) string {
	items := make([]string, len(networks))
	for i, network := range networks {
		items[i] = network.String()
	}
	return strings.Join(items, ",")
}

func parseCC(s string) (string, error) {
	name := strings.ToLower(s)
	if !isKernelName(s) || !isKernelName(name) {
		return "", errors.New("want the name of a congestion control, such as cubic or bbr")
	}
	return name, nil
}

// rateScales holds the prefixes of a rate, the largest and longest first.
var rateScales = []struct {
	prefix string
	factor uint64
}{
	{"Ti", 1 << 40}, {"T", 1e12}, {"Gi", 1 << 30}, {"G", 1e9},
	{"Mi", 1 << 20}, {"M", 1e6}, {"Ki", 1 << 10}, {"k", 1e3},
}

func parseRate(s string) (uint64, error) {
	switch strings.ToLower(s) {
	case "none", "off", "unlimited":
		return 0, nil
	}
	number, unit := splitNumber(s)
	rate, err := strconv.ParseFloat(number, 64)
	for _, scale := range rateScales {
		if n := len(scale.prefix); len(unit) >= n && strings.EqualFold(unit[:n], scale.prefix) {
			rate, unit = rate*float64(scale.factor), unit[n:]
			break
		}
	}
	bits := bitsPer(unit)
	rate *= bits
	if err != nil || bits == 0 || (rate != 0 && rate < minRate) || rate > maxRate {
		return 0, errors.New("want bits a second from 1k to 1000T, such as 500M or 1gbit, or 0 for no limit")
	}
	return uint64(math.Round(rate)), nil
}

// bitsPer returns the bits in a unit of rate, or 0 if it is none. Letter case
// matters only where custom gives it a meaning: MB/s is not Mb/s.
func bitsPer(unit string) float64 {
	if unit == "B" || unit == "B/s" || unit == "Bps" {
		return 8
	}
	switch strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(unit), "/sec"), "/s") {
	case "", "b", "bps", "bit", "bits":
		return 1
	case "byte", "bytes":
		return 8
	}
	return 0
}

func formatRate(rate uint64) string {
	for _, scale := range rateScales {
		if len(scale.prefix) == 1 && rate != 0 && rate%scale.factor == 0 {
			return fmt.Sprintf("%d%sbit", rate/scale.factor, scale.prefix)
		}
	}
	return strconv.FormatUint(rate, 10)
}

func parseSwitch(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "1", "true", "t", "yes", "y", "on":
		return true, nil
	case "0", "false", "f", "no", "n", "off":
		return false, nil
	}
	return false, errors.New("want on or off")
}
