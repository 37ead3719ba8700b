package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode/utf8"
)

// A unit says how to show a figure, and which way is better.
type unit struct {
	symbol       string
	scale        float64
	moreIsBetter bool
	inverse      bool // the ratio is the other's figure over ours
}

var (
	delay      = unit{symbol: " µs", scale: 1}
	longDelay  = unit{symbol: " ms", scale: 1e-3}
	speedUp    = unit{symbol: " µs", scale: 1, moreIsBetter: true, inverse: true}
	messages   = unit{symbol: " M/s", scale: 1e-6, moreIsBetter: true}
	throughput = unit{symbol: " GB/s", scale: 1e-9, moreIsBetter: true}
	lineRate   = unit{symbol: " Mbit/s", scale: 8e-6, moreIsBetter: true}
	memory     = unit{symbol: " KiB", scale: 1.0 / kib}
	count      = unit{symbol: "", scale: 1}
	share      = unit{symbol: "%", scale: 1}
)

// show gives three significant digits, or all those before the point.
func (u unit) show(value float64) string {
	value *= u.scale
	decimals := min(3, max(0, 2-int(math.Floor(math.Log10(max(math.Abs(value), 1e-3))))))
	return fmt.Sprintf("%.*f%s", decimals, value, u.symbol)
}

func (u unit) meets(value, bound float64) bool {
	if u.moreIsBetter {
		return value >= bound
	}
	return value <= bound
}

func (r row) standsAlone() bool { return r.other.key == "" }

// A result is a row's figures in one round. The score is their ratio, or ours where it stands alone.
type result struct{ ours, other, score float64 }

// results gives the rounds that have all the row's figures, from the worst to the best.
func (r row) results(all results) []result {
	var rounds []result
	var theirs map[int]float64
	if !r.standsAlone() {
		theirs = all.values(r.other)
	}
	for round, value := range all.values(r.ours) {
		if r.standsAlone() {
			rounds = append(rounds, result{ours: value, score: value})
		} else if other := theirs[round]; other > 0 && r.unit.inverse {
			rounds = append(rounds, result{value, other, other / value})
		} else if other > 0 {
			rounds = append(rounds, result{value, other, value / other})
		}
	}
	slices.SortFunc(rounds, func(a, b result) int { return cmp.Or(cmp.Compare(a.score, b.score), cmp.Compare(a.ours, b.ours)) })
	if !r.unit.moreIsBetter {
		slices.Reverse(rounds)
	}
	return rounds
}

// cells gives a row's columns from "tcpverbs" on. The figures and the ratio are all those of the
// round with the median score, or of the worse of two, so they agree.
func (r row) cells(all results) []string {
	rounds := r.results(all)
	if len(rounds) == 0 {
		return []string{"failed", r.against, "", "", "", ""}
	}
	median := rounds[(len(rounds)-1)/2]
	other, ratio, spread, show := "", "", "", r.unit.show
	if !r.standsAlone() {
		show = func(v float64) string { return fmt.Sprintf("%.2f", v) }
		other, ratio = r.unit.show(median.other), show(median.score)
	}
	if tried := len(all[r.ours.probe.Name].rounds); tried > 1 {
		var scores []float64
		for _, round := range rounds {
			scores = append(scores, round.score)
		}
		spread = show(quantile(scores, 0.25)) + " to " + show(quantile(scores, 0.75))
		if len(rounds) < tried {
			spread += fmt.Sprintf(" (%d of %d rounds)", len(rounds), tried)
		}
	}
	return []string{r.unit.show(median.ours), r.against, other, ratio, spread, r.verdict(median.score, show)}
}

func (r row) verdict(score float64, show func(float64) string) string {
	if r.must == 0 {
		return ""
	}
	text := "≤ "
	if r.unit.moreIsBetter {
		text = "≥ "
	}
	text += show(r.must)
	if r.aim != 0 {
		text += ", aim " + show(r.aim)
	}
	switch {
	case !r.unit.meets(score, r.must):
		return text + ": **missed**"
	case r.aim != 0 && r.unit.meets(score, r.aim):
		return text + ": both met"
	default:
		return text + ": met"
	}
}

// report has all that is known of a table's rows, with the names that select them and their targets.
func (t table) report(all results) string {
	grid := [][]string{{"Row", "Work", "tcpverbs", "Against", "Its figure", "Ratio", "Middle half", "Target"}}
	for _, r := range t.rows {
		grid = append(grid, append([]string{t.name + "/" + r.name, r.work}, r.cells(all)...))
	}
	return markdown(grid)
}

// markdown lays a grid out to be read both in a terminal and in the docs. It leaves out empty columns.
func markdown(grid [][]string) string {
	lines := make([]string, len(grid))
	rule := ""
	for column := range grid[0] {
		if !slices.ContainsFunc(grid[1:], func(cells []string) bool { return cells[column] != "" }) {
			continue
		}
		width := 0
		for _, cells := range grid {
			width = max(width, utf8.RuneCountInString(cells[column]))
		}
		rule += "| " + strings.Repeat("-", width) + " "
		for i, cells := range grid {
			lines[i] += fmt.Sprintf("| %-*s ", width, cells[column])
		}
	}
	return strings.Join(slices.Insert(lines, 1, rule), "|\n") + "|\n"
}
