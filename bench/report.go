package main

import (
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
}

var (
	delay      = unit{" µs", 1, false}
	messages   = unit{" M/s", 1e-6, true}
	throughput = unit{" GB/s", 1e-9, true}
	lineRate   = unit{" Mbit/s", 8e-6, true}
	memory     = unit{" KiB", 1.0 / kib, false}
	count      = unit{"", 1, false}
	share      = unit{"%", 1, false}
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

// cells gives a row's columns from "tcpverbs" on. A ratio is taken within each round.
func (r row) cells(all results) []string {
	var ours, others, scores []float64
	var theirs map[int]float64
	if !r.standsAlone() {
		theirs = all.values(r.other)
	}
	for round, value := range all.values(r.ours) {
		if r.standsAlone() {
			ours, scores = append(ours, value), append(scores, value)
		} else if other := theirs[round]; other > 0 {
			ours, others, scores = append(ours, value), append(others, other), append(scores, value/other)
		}
	}
	if len(scores) == 0 {
		return []string{"failed", r.against, "", "", "", ""}
	}
	other, ratio, show := "", "", r.unit.show
	score := quantile(scores, 0.5)
	if !r.standsAlone() {
		show = func(v float64) string { return fmt.Sprintf("%.2f", v) }
		other, ratio = r.unit.show(quantile(others, 0.5)), show(score)
	}
	spread := show(quantile(scores, 0.25)) + " to " + show(quantile(scores, 0.75))
	if rounds := len(all[r.ours.probe.Name].rounds); len(scores) < rounds {
		spread += fmt.Sprintf(" (%d of %d rounds)", len(scores), rounds)
	}
	return []string{r.unit.show(quantile(ours, 0.5)), r.against, other, ratio, spread, r.verdict(score, show)}
}

func (r row) verdict(score float64, show func(float64) string) string {
	if r.reach == 0 {
		return ""
	}
	text := "≤ "
	if r.unit.moreIsBetter {
		text = "≥ "
	}
	text += show(r.reach)
	if r.aim != 0 {
		text += ", aim " + show(r.aim)
	}
	switch {
	case !r.unit.meets(score, r.reach):
		return text + ": **missed**"
	case r.aim != 0 && r.unit.meets(score, r.aim):
		return text + ": both met"
	default:
		return text + ": met"
	}
}

// markdown lays a table out to be read both in a terminal and in the docs. The names that select
// its rows are shown if named is set.
func (t table) markdown(all results, named bool) string {
	grid := [][]string{{"Row", "Work", "tcpverbs", "Against", "Its figure", "Ratio", "Middle half", "Target"}}
	for _, r := range t.rows {
		name := ""
		if named {
			name = t.name + "/" + r.name
		}
		grid = append(grid, append([]string{name, r.work}, r.cells(all)...))
	}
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
