package settings

import (
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/diag"
)

// typed maps each setting's plain form to ways in which people write it.
var typed = map[string]map[string][]string{
	"addr": {
		"":          {"", "Auto"},
		"127.0.0.1": {"LocalHost", " 127.0.0.1\r", "127.0.0.1/8", "::ffff:127.0.0.1", `"127.0.0.1"`},
		"fd00::a":   {"FD00:0::A", "[fd00::a]"},
		"enP1s0":    {"enP1s0"},
		"eth0:1":    {"eth0:1"},
	},
	"ports":     {"100-200": {"100 - 200", "100:200", "100..200", "100–200"}, "1-65535": {"1-65535"}},
	"io":        {"uring": {"URING", "io_uring"}, "epoll": {" Epoll "}, "auto": {""}},
	"timeout":   {"30s": {"30", "30 S", "30 seconds", "0.5min"}, "200ms": {"200MS", ".2"}, "1m30s": {"1m 30s"}},
	"log":       {"warn": {"WARNING", ""}, "debug": {"Debug"}},
	"key-file":  {"/home/u/My Key": {"~/My Key", " '/home/u/My Key' "}},
	"cc":        {"bbr": {"BBR "}},
	"multipath": {"true": {"1", "Yes", "ON"}, "false": {"0", "no", ""}},
	"rate": {
		"1Gbit":    {"1G", "1gbit", "1 Gbps", "1GBIT", "1gb/s", "1000m", "1000000000", "125MB/s", "125 mbytes/sec"},
		"2500Mbit": {"2.5g"},
		"1048576":  {"1Mibit"},
		"0":        {"0", "none", "0G"},
	},
}

func TestValuesAreReadAsTyped(t *testing.T) {
	t.Setenv("HOME", "/home/u")
	for _, d := range Definitions() {
		require.NotEmpty(t, typed[d.Name], d.Name)
		for want, forms := range typed[d.Name] {
			for _, form := range forms {
				s := Default()
				require.NoError(t, s.Set(d.Variable(), form))
				assert.Equal(t, want, s.Get(d), "%s=%q", d.Name, form)
			}
		}
	}
}

func TestBadValuesAreNamedAndChangeNothing(t *testing.T) {
	for name, values := range map[string][]string{
		"TCPVERBS_ADDR":      {"10.0.0", "10.0.0.256", "10.0.0.1:80", "0.0.0.0", "::", "224.0.0.1", "fd00:::1", "a b", "a-very-long-interface"},
		"TCPVERBS_PORTS":     {"24000", "0-10", "5-5", "9-8", "1-65536", "-1-5", "1-2-3", "24 000-25000"},
		"TCPVERBS_IO":        {"poll"},
		"TCPVERBS_TIMEOUT":   {"-1s", "0", "1us", "25h", "soon", "1,5s", "s"},
		"TCPVERBS_LOG":       {"loud"},
		"TCPVERBS_CC":        {"bbr cubic", "\x1b[2J"},
		"TCPVERBS_RATE":      {"100", "-1G", "fast", "1e99", "NaN", "inf", "1,5G", "1X", "G", "9999T"},
		"TCPVERBS_MULTIPATH": {"maybe"},
	} {
		for _, value := range values {
			s := Default()
			assert.ErrorContains(t, s.Set(name, value), name+"=", "%q", value)
			assert.Equal(t, Default(), s)
		}
	}
}

func TestFromEnv(t *testing.T) {
	s, err := FromEnv([]string{
		"PATH=/bin", "TCPVERBS_ADDR=lo", "TCPVERBS_PORTS=10-19", "TCPVERBS_IO=epoll", "TCPVERBS_TIMEOUT=2",
		"TCPVERBS_LOG=info", "TCPVERBS_KEY_FILE=a=b", "TCPVERBS_CC=reno", "TCPVERBS_RATE=1k", "TCPVERBS_MULTIPATH=on",
	})
	require.NoError(t, err)
	assert.Equal(t, Settings{"lo", PortRange{10, 19}, IOEpoll, 2 * time.Second, diag.Info, "a=b", "reno", 1000, true}, s)

	_, err = FromEnv([]string{"TCPVERBS_KEYFILE=k", "TCPVERBS_IO=x", "TCPVERBS_COLOUR=red"})
	assert.ErrorContains(t, err, `"TCPVERBS_KEYFILE": did you mean TCPVERBS_KEY_FILE?`)
	assert.ErrorContains(t, err, `TCPVERBS_IO="x"`)
	assert.ErrorContains(t, err, `"TCPVERBS_COLOUR": the settings are TCPVERBS_ADDR, `)
}

// FuzzSet checks that a value is either refused in one clean line, or has a
// plain form that means the same. The commands hand that form to their children.
func FuzzSet(f *testing.F) {
	for name, values := range typed {
		for _, forms := range values {
			for _, form := range forms {
				f.Add(name, form)
			}
		}
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		s := Default()
		if err := s.Set(name, value); err != nil {
			require.Equal(t, Default(), s)
			require.False(t, strings.ContainsFunc(err.Error(), unicode.IsControl), "%q", err)
			return
		}
		d, _ := lookup(name)
		again, err := FromEnv([]string{d.Variable() + "=" + s.Get(d)})
		require.NoError(t, err)
		require.Equal(t, s, again)
	})
}
