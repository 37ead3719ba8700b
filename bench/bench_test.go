package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
)

// scripted gives each value in turn as its p50, and fails for a 0.
func scripted(name string, ran *[]string, values ...float64) probe.Probe {
	return probe.Probe{Name: name, Work: name[:1], Run: func(context.Context, *lab.Lab, int) (probe.Figures, error) {
		*ran = append(*ran, name)
		value := values[0]
		values = values[1:]
		if value == 0 {
			return nil, errors.New("broken")
		}
		return probe.Figures{probe.P50: value}, nil
	}}
}

func measure(t *testing.T, rounds int, probes ...probe.Probe) (results, string) {
	var log strings.Builder
	r := runner{limit: 50 * time.Millisecond, log: &log}
	return r.measure(t.Context(), probes, rounds), log.String()
}

func TestRoundsKeepContendersTogetherAndAlternate(t *testing.T) {
	var ran []string
	a1, b1, a2 := scripted("a1", &ran, 1, 1), scripted("b1", &ran, 1, 1), scripted("a2", &ran, 1, 1)
	measure(t, 2, a1, b1, a1, a2)
	assert.Equal(t, []string{"a1", "a2", "b1", "b1", "a2", "a1"}, ran)
}

func TestFiguresAreThoseOfTheRoundWithTheMedianRatio(t *testing.T) {
	var ran []string
	ours, other := scripted("ours", &ran, 2, 30, 4), scripted("other", &ran, 1, 10, 8)
	all, _ := measure(t, 3, ours, other)
	r := row{against: "it", unit: delay, ours: p50(ours), other: p50(other), must: 1.5}
	assert.Equal(t, []string{"2.00 µs", "it", "1.00 µs", "2.00", "1.25 to 2.50", "≤ 1.50: **missed**"}, r.cells(all))

	r.unit, r.aim = unit{scale: 1, moreIsBetter: true}, 3
	assert.Equal(t, "≥ 1.50, aim 3.00: met", r.cells(all)[5])
	assert.False(t, all.failed())
}

func TestOfTwoMiddleRoundsTheWorseIsShown(t *testing.T) {
	var ran []string
	ours := scripted("ours", &ran, 1, 2, 3, 4)
	all, _ := measure(t, 4, ours)
	assert.Equal(t, "3.00 µs", row{unit: delay, ours: p50(ours)}.cells(all)[0])
	assert.Equal(t, "2.00", row{unit: unit{scale: 1, moreIsBetter: true}, ours: p50(ours)}.cells(all)[0])
}

func TestASpeedUpIsTheOthersDelayOverOurs(t *testing.T) {
	var ran []string
	ours, other := scripted("ours", &ran, 50), scripted("other", &ran, 100_000)
	all, _ := measure(t, 1, ours, other)
	cells := row{unit: speedUp, ours: p50(ours), other: p50(other), must: 200}.cells(all)
	assert.Equal(t, []string{"2000.00", "≥ 200.00: met"}, []string{cells[3], cells[5]})
}

func TestTheDocsHaveNoTargets(t *testing.T) {
	var ran []string
	ours := scripted("ours", &ran, 1)
	all, _ := measure(t, 1, ours)
	one := table{"t", []row{{work: "w", unit: delay, ours: p50(ours), must: 2}}}
	assert.Contains(t, one.report(all), "≤ 2.00 µs: met")
	assert.Equal(t, "| Work | tcpverbs |\n| ---- | -------- |\n| w    | 1.00 µs  |\n", one.summary(all))
}

func TestTheDocsPutTheMiddleHalfBesideItsScore(t *testing.T) {
	var ran []string
	ours, other := scripted("ours", &ran, 2, 30, 4), scripted("other", &ran, 1, 10, 8)
	all, _ := measure(t, 3, ours, other)
	text := table{"raw", []row{
		{name: "a", work: "compared", against: "it", unit: delay, ours: p50(ours), other: p50(other)},
		{name: "b", work: "alone", unit: delay, ours: p50(ours)},
		{name: "ring", work: "undocumented", unit: delay, ours: p50(ours)},
	}}.summary(all)
	assert.Regexp(t, `compared \| 2.00 µs +\| it +\| 2.00 \(1.25–2.50\) \|`, text)
	assert.Regexp(t, `alone +\| 4.00 µs \(3.00–17.0\) \|`, text)
	assert.NotContains(t, text, "undocumented")
}

func TestABuildIsComparedWithAnother(t *testing.T) {
	p := probe.Probe{Name: "p", Run: func(_ context.Context, l *lab.Lab, _ int) (probe.Figures, error) {
		return probe.Figures{probe.P50: map[string]float64{"new": 11, "old": 10}[l.Product]}, nil
	}}
	same := row{unit: delay, ours: p50(p)}
	rows := againstBuild([]table{{"t", []row{same, same}}}, "old")[0].rows
	require.Len(t, rows, 1)
	r := runner{lab: &lab.Lab{Product: "new"}, limit: time.Minute, log: io.Discard}
	all := r.measure(t.Context(), []probe.Probe{rows[0].ours.probe, rows[0].other.probe}, 3)
	assert.Equal(t, []string{"11.0 µs", "the base", "10.0 µs", "1.10", "1.10 to 1.10", "≤ 1.05: **missed**"}, rows[0].cells(all))
}

func TestEveryTableHasAPlaceInTheDocs(t *testing.T) {
	page, err := os.ReadFile("../docs/performance.md")
	require.NoError(t, err)
	for _, table := range tables() {
		assert.Contains(t, string(page), "<!-- bench:"+table.name+" -->")
	}
}

func TestFailuresAreReportedAndTheRestGoOn(t *testing.T) {
	var ran []string
	hangs := 0
	hung := probe.Probe{Name: "hung", Run: func(ctx context.Context, _ *lab.Lab, _ int) (probe.Figures, error) {
		hangs++
		<-ctx.Done()
		return nil, ctx.Err()
	}}
	flaky := scripted("flaky", &ran, 5, 0, 5, 5)
	all, log := measure(t, 4, hung, flaky)

	assert.True(t, all.failed())
	assert.Equal(t, giveUpAfter, hangs)
	assert.Contains(t, log, "FAILED: flaky: broken")
	assert.Equal(t, "failed", row{unit: delay, ours: p50(flaky), other: p50(hung)}.cells(all)[0])
	assert.Contains(t, row{unit: delay, ours: p50(flaky)}.cells(all)[4], "(3 of 4 rounds)")
}

func TestRowsAreChosenByName(t *testing.T) {
	chosen := choose(tables(), regexp.MustCompile(`^mpi/|^latency/ud$`))
	require.Len(t, chosen, 2)
	assert.Len(t, chosen[0].rows, 1)
	assert.Len(t, chosen[1].rows, len(mpiRows()))
}

func TestRewritingChangesOnlyItsSections(t *testing.T) {
	docs := t.TempDir()
	path := filepath.Join(docs, "performance.md")
	page := func(a string) string {
		return "top\n<!-- bench:a -->\n" + a + "<!-- /bench -->\n<!-- bench:b -->\nkept\n<!-- /bench -->\n"
	}
	require.NoError(t, os.WriteFile(path, []byte(page("old\n")), 0o600))
	require.NoError(t, rewritePage(docs, map[string]string{"a": "new\n"}))
	require.ErrorContains(t, rewritePage(docs, map[string]string{"a": "newer\n", "c": ""}), "bench:c")
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, page("new\n"), string(got))
}
