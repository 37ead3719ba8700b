package inject_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// struck returns which of n sends, counted from 1, the rules strike, and the log.
func struck(t require.TestingT, rules string, n int) (sends []int, log string) {
	plan, err := inject.Parse(rules)
	require.NoError(t, err)
	var out strings.Builder
	set := inject.NewSet(diag.NewTo(&out, diag.Warn), "rail0", "rail1")
	_, err = set.Add(plan)
	require.NoError(t, err)
	for i := 1; i <= n; i++ {
		if set.Strikes(inject.Request, inject.Subject{Place: inject.Place{Device: "rail1", Peer: netip.MustParseAddr("fd00::a")}, QPN: 0x20, Ordinal: 2, Transport: inject.Unreliable, Op: verbs.OpSend}) != nil {
			sends = append(sends, i)
		}
	}
	return sends, out.String()
}

func TestWhenRulesStrike(t *testing.T) {
	for rules, want := range map[string][]int{
		"drop": {1, 2, 3, 4, 5, 6}, "drop:nth=2": {2}, "drop:every=3": {3, 6}, "drop:after=4": {5, 6}, "drop:after=1,every=2": {3, 5},
		"drop:times=2": {1, 2}, "drop:nth=1 drop:nth=4": {1, 4}, "drop:100%,times=1": {1}, "drop:at=1h": nil, "drop:for=1h,nth=5": {5},
		"drop:qp=32,nth=1": {1}, "drop:qp=0x21": nil, "drop:qp=#2,nth=1": {1}, "drop:qp=#1": nil,
		"drop:dev=RAIL1:nth=1": {1}, "drop:dev=rail0": nil, "drop:peer=10.0.0.1:nth=1": nil, "drop:peer=::1": nil,
		"drop:peer=FD00::A,nth=1": {1}, "drop peer = [fd00:0::a]:nth=2": {2}, "drop:peer=fd00::a%eth0 nth=3": {3},
		"drop:op=write": nil, "drop:op=write,op=send,nth=6": {6}, "retry_exc": nil, "qp_fatal:after=2": {3}, "reset:every=2": {2, 4, 6},
	} {
		got, log := struck(t, rules, 6)
		assert.Equal(t, want, got, rules)
		assert.Equal(t, len(want), strings.Count(log, "tcpverbs: injected "), rules)
	}
}

func TestASeedRepeatsARun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64Max(1<<62).Draw(t, "seed")
		first, _ := struck(t, fmt.Sprint("drop:25% seed=", seed), 2000)
		again, _ := struck(t, fmt.Sprint("drop:25% seed=", seed), 2000)
		other, _ := struck(t, fmt.Sprint("drop:25% seed=", seed+1), 2000)
		assert.Equal(t, first, again)
		assert.NotEqual(t, first, other)
		assert.InDelta(t, 500, len(first), 150)
	})
}

func TestBadRulesAreRefusedWithTheirPlace(t *testing.T) {
	for rules, want := range map[string]string{
		"drop:1% retry":            `at character 9, "retry": no such fault; the faults are loc_len, `,
		"nth=2":                    `at character 1, "nth=2": no such fault`,
		"drop:evry=2":              `at character 6, "evry=2": want nth=N, every=N`,
		"drop:101%":                "at character 6, \"101%\": want a chance",
		"drop:nth=0":               "want a whole number from 1",
		"rnr delay":                `at character 5, "delay": want how long`,
		"delay:2":                  "with its unit",
		"drop:op=recv":             "want one of atomic, bind, flush, read, send, write",
		"reg_mr:peer=::1":          "has no peer",
		"drop:peer=::1:nth=2":      "put a comma after",
		"drop:peer=host":           "want an IP address",
		"reg_mr:qp=3":              "takes no qp=",
		strings.Repeat("rnr ", 65): "more than 64 rules",
		strings.Repeat(" ", 5000):  "longer than 4096",
	} {
		_, err := inject.Parse(rules)
		assert.ErrorContains(t, err, want)
	}
}

// FuzzParse checks that whatever is accepted has a plain form that means the same.
func FuzzParse(f *testing.F) {
	f.Add("drop:1% port_down:at=5s,for=2s delay:2ms,qp=#2 seed=9")
	f.Fuzz(func(t *testing.T, text string) {
		if plan, err := inject.Parse(text); err == nil && len(plan.String()) <= 4096 {
			again, err := inject.Parse(plan.String())
			require.NoError(t, err)
			assert.Equal(t, plan.Rules, again.Rules)
			assert.Equal(t, plan.Seed, again.Seed)
		}
	})
}
