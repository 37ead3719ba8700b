package like

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"

	"github.com/tcpverbs/tcpverbs/verbs"
)

func parse(t *testing.T, text string) []*Card {
	t.Helper()
	cards, err := Parse(text)
	require.NoError(t, err)
	return cards
}

func sample(t testing.TB) string {
	text, err := os.ReadFile("testdata/connectx.txt")
	require.NoError(t, err)
	return string(text)
}

func save(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "card")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func TestAConnectX(t *testing.T) {
	cards := parse(t, sample(t))
	require.Len(t, cards, 2)
	assert.Equal(t, []any{"mlx5_0", true, verbs.MTU1024}, []any{cards[0].Name, cards[0].Down, cards[0].MTU(ActiveMTU)})
	assert.Equal(t, &Card{
		Name: "mlx5_2", GIDs: []GID{{LinkLocal, true}, {LinkLocal, false}, {IPv4, true}, {IPv4, false}, 6: {Global, true}, {Global, false}},
		Values: map[Limit]uint64{
			Ports: 1, MaxMRSize: 1<<64 - 1, MaxQP: 131072, MaxQPWR: 32768, deviceFlags: 0x25321c36, MaxSGE: 30, MaxReadSGE: 30, MaxCQ: 1 << 24, MaxCQE: 4194303,
			MaxMR: 1 << 24, MaxPD: 1 << 23, MaxServed: 16, MaxIssued: 16, MaxMW: 1 << 24, MaxGroups: 1 << 21, MaxMembers: 240, MaxAttached: 503316480,
			MaxAH: 1<<31 - 1, MaxSRQ: 1 << 23, MaxSRQWR: 32767, MaxSRQSGE: 31, DeviceMemory: 131072, Vectors: 63,
			MaxMTU: 4096, ActiveMTU: 4096, MaxMessage: 1 << 30, PKeyTable: 1, GIDTable: 255,
		},
	}, cards[1])
	for feature, lacks := range map[Feature]bool{Atomics: false, OnDemand: false, Windows: false, XRC: false, SRQResize: true} {
		assert.Equal(t, lacks, cards[1].Lacks(feature), feature)
	}
}

func TestHoweverItWasPastedOrSaved(t *testing.T) {
	clean := sample(t)
	replace := func(pattern, with string) string { return regexp.MustCompile(pattern).ReplaceAllString(clean, with) }
	encode := func(e encoding.Encoding, text string) string {
		text, err := e.NewEncoder().String(text)
		require.NoError(t, err)
		return text
	}
	var numbered strings.Builder
	for i, line := range strings.Split(clean, "\n") {
		fmt.Fprintf(&numbered, "%6d\t%s\n", i+1, line)
	}
	brief := replace(`(?m)^\t+(max_[^m]|max_m[^t]|GID|gid|[A-Z]).*\n`, "")
	for name, text := range map[string]string{
		"spaces": replace(`\t`, "        "), "no tabs": replace(`\t`, ""), "no indentation": replace(`(?m)^\t+`, ""),
		"CRLF": replace(`\n`, "\r\n"), "CR": replace(`\n`, "\r"), "double spaced": replace(`\n`, "\n\n"), "no last line end": strings.TrimSpace(clean),
		"one line": replace(`\s+`, " "), "line ends lost": replace(`\n\t*`, ""), "numbered": numbered.String(),
		"BOM":             "\ufeff" + clean,
		"UTF-16":          encode(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), replace(`\n`, "\r\n")),
		"big-endian":      encode(unicode.UTF16(unicode.BigEndian, unicode.UseBOM), clean),
		"unmarked UTF-16": encode(unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), clean),
		"hard spaces":     replace(`[\t ]`, "\u00a0"), "in Windows-1252": encode(charmap.Windows1252, replace(`[\t ]`, "\u00a0")),
		"zero width": replace(`_`, "_\u200b"), "Markdown": "**Output:**\n```console\n" + replace(`[_\[\]]`, `\$0`) + "```\n",
		"quoted": replace(`(?m)^`, "> > "), "quoted and wrapped": strings.ReplaceAll(replace(`(:|RoCE)[\t ]+`, "$1\n"), "\n", "\n> "),
		"HTML": strings.ReplaceAll(replace(`\t`, "&nbsp;"), "\n", "<br>\n"),
		"pdsh": replace(`(?m)^`, "node7: "), "log": replace(`(?m)^`, "2026-01-02T03:04:05Z "), "comment": replace(`(?m)^`, "# "),
		"colour":        "\x1b]0;root@n1: ~\a\x1b[01;32mroot@n1\x1b[00m:~# ibv_devinfo -v\r\n" + replace(`max|GID|mlx5`, "\x1b[01;31m\x1b[K$0\x1b[m\x1b[K"),
		"in a mail":     "Is max_qp: too low? See hca_id: below.\n$ ibv_devinfo | grep -E 'hca_id:|state:'\n" + clean + "$ ibstat\nPort 1:\n State: Down\nThanks, support: 2\nport: 18515\n",
		"brief, and -v": brief + clean, "-v, and brief": clean + brief,
		"no types":    replace(`(?m)^(.*GID\[  (?:0|2|6)\]:\s*)(.*), RoCE v1\n(.*GID.*\t).*`, "$1$2\n$3$2"),
		"blotted out": replace(`192\.0\.2\.7|5eff:fe00`, "x.x.x.x"),
	} {
		cards, err := Load(save(t, text))
		if assert.NoError(t, err, name) {
			assert.Equal(t, parse(t, clean), cards, name)
		}
	}
	assert.Equal(t, parse(t, clean), parse(t, Condense(parse(t, clean))))
}

// A text that stops anywhere gives nothing that the whole does not, unless it is too short to show that it is cut.
func TestCutOff(t *testing.T) {
	clean := sample(t)
	clean = clean[strings.Index(clean, "hca_id:\tmlx5_2"):]
	whole := parse(t, clean)[0]
	for end := strings.Index(clean, "transport"); end < len(clean); end++ {
		c := parse(t, clean[:end])[0]
		require.Subset(t, whole.Values, c.Values, "%q", clean[max(0, end-40):end])
		require.False(t, c.Lacks(OnDemand) || c.Lacks(Atomics) || c.Lacks(XRC))
		for i, gid := range c.GIDs {
			require.Equal(t, whole.GIDs[i].Scope, gid.Scope, "%q", clean[max(0, end-40):end])
		}
	}
	assert.Equal(t, []string{"line 14 looks cut off, so its max_qp_wr is not used"}, parse(t, clean[:strings.Index(clean, "32768")+2])[0].Notes)
}

func TestOddCards(t *testing.T) {
	const ports = "hca_id: mlx4_0\n max_ah: 0\n max_mr: -1\n max_srq: 0\n atomic_cap: ATOMIC_NONE (0)\n general_odp_caps:\n rc_odp_caps:\n NO SUPPORT\n" +
		"port: 1\n state: PORT_DOWN (1)\n active_mtu: invalid MTU (0)\n link_layer: Ethernet\n" +
		"port: 2\n state: PORT_ACTIVE (4)\n active_mtu: 2048 (4)\n link_layer: InfiniBand\n GID[  0]: fe80:0000:0000:0000:0200:5eff:fe00:5301\n"
	want := &Card{
		Name: "mlx4_0", Values: map[Limit]uint64{MaxMR: 1<<32 - 1, MaxSRQ: 0, ActiveMTU: 2048}, GIDs: []GID{{LinkLocal, true}},
		InfiniBand: true, noAtomics: true, noPaging: true,
	}
	assert.Equal(t, []*Card{want}, parse(t, Condense(parse(t, ports))))
	want.Notes = []string{"its port 2 is port 1 here"}
	assert.Equal(t, []*Card{want}, parse(t, ports))

	down := parse(t, ports[:strings.Index(ports, "port: 2")])[0]
	assert.False(t, down.Down)
	assert.Equal(t, []string{"no port in the file is active; here it is"}, down.Notes)
	assert.Equal(t, []*Card{{Values: map[Limit]uint64{MaxSGE: 4}}}, parse(t, "max_sge: 4"))
	assert.Equal(t, []string{`passed over line 2: max_qp is "8k"; want a number, as ibv_devinfo prints it`}, parse(t, "n1: hca_id: a\nn1: max_qp: 8k\n")[0].Notes)
	twice := parse(t, "hca_id: a\nnode_guid: 1\nmax_qp: 5\nhca_id: a\nnode_guid: 2\nmax_qp: 6\n")
	assert.Equal(t, []*Card{{Name: "a", Values: map[Limit]uint64{MaxQP: 5}, Notes: []string{"the file has several cards of that name; this is the one at line 1"}}}, twice)
}

func TestBadFilesNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                          "describes no device",
		"No IB devices found\n":                     "describes no device",
		"CA 'mlx5_0'\n\tPort 1:\n":                  "describes no device",
		"hca_id: ../../etc\n":                       "line 1: hca_id",
		"hca_id: " + strings.Repeat("n", 64):        "line 1: hca_id",
		"hca_id: a\r\n\r\nmax_qp_wr: 32,768\r\n":    "line 3: max_qp_wr",
		"hca_id: a\nmax_qp_wr: 32 768\n":            "line 2: max_qp_wr",
		"hca_id: a\nmax_qp_wr: 32k\n":               "line 2: max_qp_wr",
		"hca_id: a\nmax_qp_wr:\nmax_sge: 1\n":       "line 2: max_qp_wr",
		"hca_id: a\nmax_qp: 99999999999999999999\n": "line 2: max_qp",
		"hca_id: a\nactive_mtu: 1500\n":             "line 2: active_mtu",
		"hca_id: a\nGID[  3]: none\n":               "line 2: GID",
		strings.Repeat("x", longestFile+1):          "longer than 4 MiB",
	} {
		_, err := Load(save(t, text))
		assert.ErrorContains(t, err, want, "%.80q", text)
	}
}

func TestARelativeNameOutlastsItsFolder(t *testing.T) {
	t.Chdir(filepath.Dir(save(t, "hca_id: a\n")))
	before, err := Load("card")
	require.NoError(t, err)
	t.Chdir("/")
	after, err := Load("card")
	require.NoError(t, err)
	assert.Same(t, before[0], after[0])
}

func TestAlias(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.7")
	assert.Equal(t, "fe80::74:7600:c000:207", Alias(addr).String())
	assert.Equal(t, verbs.GIDOf(addr), Plain(Alias(addr)))
	other := verbs.GIDOf(netip.MustParseAddr("fe80::74:76ff:fe00:207"))
	assert.Equal(t, other, Plain(other))
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	f.Fuzz(func(t *testing.T, text string) {
		cards, err := Parse(text)
		if err == nil {
			assert.Equal(t, Condense(cards), Condense(parse(t, Condense(cards))))
		}
	})
}
