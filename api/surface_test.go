package api

import (
	"debug/elf"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

var record = flag.Bool("record", false, "add what is new to the records; nothing is ever taken out")

func TestMain(m *testing.M) { testenv.Main(m) }

// keep requires every recorded line to be among lines, and each of those to be recorded.
func keep(t *testing.T, name string, lines []string) {
	path := "testdata/" + name
	text, _ := os.ReadFile(path)
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	for _, line := range recorded {
		assert.True(t, slices.Contains(lines, line), "released, and now removed or changed: %s", line)
	}
	for _, line := range lines {
		if !slices.Contains(recorded, line) {
			assert.True(t, *record, `new, so run "make record-api": %s`, line)
			recorded = append(recorded, line)
		}
	}
	if *record {
		require.NoError(t, os.WriteFile(path, []byte(strings.Join(recorded, "\n")+"\n"), 0o644))
	}
}

func TestCSymbols(t *testing.T) {
	library, err := elf.Open(testenv.Built(t, "lib/tcpverbs/libibverbs.so.1"))
	require.NoError(t, err)
	defer library.Close()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	var lines []string
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && regexp.MustCompile(`ibv|verbs|IBVERBS|mult_to|mbps_to`).MatchString(s.Name) {
			lines = append(lines, strings.TrimSpace(s.Name+" "+s.Version))
		}
	}
	keep(t, "symbols.txt", slices.Sorted(slices.Values(lines)))
}

func TestCommandsAndSettings(t *testing.T) {
	h := testenv.Loopback(t)
	var lines []string
	for _, program := range []string{"tcpverbs", "tcpverbs-perf"} {
		path := testenv.Built(t, "bin/"+program)
		_, listing, _ := strings.Cut(h.Run(path, "--help"), "Available Commands:")
		for _, command := range regexp.MustCompile(`(?m)^  (\w+) `).FindAllStringSubmatch(listing, -1) {
			line := program + " " + command[1]
			lines = append(lines, line)
			for _, f := range regexp.MustCompile(`(?m)^ +((?:-\w, )?--[\w-]+)`).FindAllStringSubmatch(h.Run(path, command[1], "--help"), -1) {
				for name := range strings.SplitSeq(f[1], ", ") {
					lines = append(lines, line+" "+name)
				}
			}
		}
		assert.Contains(t, h.Run(path, "--version"), program+" version ")
	}
	for _, d := range settings.Definitions() {
		lines = append(lines, d.Variable())
	}
	keep(t, "commands.txt", lines)
}

// fields lists the path and type of each value in a JSON document.
func fields(t *testing.T, prefix string, document []byte) (lines []string) {
	var walk func(path string, v any)
	walk = func(path string, v any) {
		switch v := v.(type) {
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(v)) {
				walk(path+"."+key, v[key])
			}
		case []any:
			for _, element := range v[:min(len(v), 1)] {
				walk(path+"[]", element)
			}
		default:
			lines = append(lines, fmt.Sprintf("%s %T", path, v))
		}
	}
	var v any
	require.NoError(t, json.Unmarshal(document, &v))
	walk(prefix+" ", v)
	return lines
}

func TestJSONAndMetrics(t *testing.T) {
	report := collect.Report{Unread: []collect.Unread{{}}, Processes: []stat.Process{{Devices: []stat.Device{{QPs: []stat.QP{{Connections: 1}}}}}}}
	document, err := json.Marshal(report)
	require.NoError(t, err)
	lines := fields(t, "stat", document)
	lines = append(lines, fields(t, "perf", []byte(testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs-perf"), "send_lat", "-n", "10", "--json")))...)
	lines = append(lines, regexp.MustCompile(`TYPE \w+ \w+`).FindAllString(testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "stat", "--prometheus"), -1)...)
	h, name := testenv.Loopback(t), t.TempDir()+"/job"
	h.Run(testenv.Built(t, "bin/tcpverbs-perf"), "write_lat", "-n", "10", "-s", "4096", "--trace", name)
	h.Run(testenv.Built(t, "bin/tcpverbs-perf"), "send_lat", "-n", "10", "--trace", name)
	for line := range strings.Lines(h.Run(testenv.Built(t, "bin/tcpverbs"), "trace", "--json", name)) {
		lines = append(lines, fields(t, "trace", []byte(line))...)
	}
	keep(t, "fields.txt", slices.Compact(slices.Sorted(slices.Values(lines))))
}

func TestKeyFileOfVersion1(t *testing.T) {
	key, err := secure.Load("testdata/example-v1.key")
	require.NoError(t, err)
	keep(t, "key-fingerprint.txt", []string{key.Fingerprint()})
}
