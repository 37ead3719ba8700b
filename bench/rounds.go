package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
)

// giveUpAfter is the number of failures after which a probe is left out of the remaining rounds.
const giveUpAfter = 2

// A record holds a probe's figures for each round. A round that failed has nil.
type record struct {
	probe    probe.Probe
	count    int
	rounds   []probe.Figures
	failures int
}

// results are found by the probe's name.
type results map[string]*record

// A runner runs probes in interleaved rounds.
type runner struct {
	lab   *lab.Lab
	limit time.Duration
	log   io.Writer
}

// measure runs each distinct probe once a round, and stops early if ctx ends. Every other round
// runs backwards, so that a drift in the machine's speed favours no one.
func (r *runner) measure(ctx context.Context, probes []probe.Probe, rounds int) results {
	all, order := schedule(probes)
	for _, rec := range order {
		r.calibrate(ctx, rec)
	}
	for round := 1; round <= rounds && ctx.Err() == nil; round++ {
		start := time.Now()
		for _, rec := range order {
			if round == 1 || !rec.probe.Once {
				rec.rounds = append(rec.rounds, r.once(ctx, rec))
			}
		}
		slices.Reverse(order)
		fmt.Fprintf(r.log, "round %d of %d: %.0f s\n", round, rounds, time.Since(start).Seconds())
	}
	return all
}

// schedule drops repeats, and puts probes that do the same work next to each other.
func schedule(probes []probe.Probe) (results, []*record) {
	all, place := results{}, map[string]int{}
	var order []*record
	for i, p := range probes {
		if all[p.Name] != nil {
			continue
		}
		if _, seen := place[p.Work]; !seen {
			place[p.Work] = i
		}
		all[p.Name] = &record{probe: p, count: p.Count}
		order = append(order, all[p.Name])
	}
	slices.SortStableFunc(order, func(a, b *record) int { return cmp.Compare(place[a.probe.Work], place[b.probe.Work]) })
	return all, order
}

// calibrate makes a short run that is not recorded, to find the count that fills the probe's span.
func (r *runner) calibrate(ctx context.Context, rec *record) {
	if rec.probe.Span > 0 {
		r.once(ctx, rec)
	}
}

func (r *runner) once(ctx context.Context, rec *record) probe.Figures {
	if rec.failures >= giveUpAfter || ctx.Err() != nil {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, r.limit)
	defer cancel()
	figures, err := rec.probe.Run(limited, r.lab, rec.count)
	if err != nil {
		if ctx.Err() == nil {
			rec.failures++
			fmt.Fprintf(r.log, "FAILED: %s: %v\n", rec.probe.Name, err)
		}
		return nil
	}
	// The count never shrinks, so one slow run cannot make the next too short to mean anything.
	rec.count = max(rec.count, int(figures[probe.Rate]*rec.probe.Span.Seconds()))
	return figures
}

// values gives a figure for each round that has it, by round.
func (all results) values(f figure) map[int]float64 {
	values := map[int]float64{}
	for round, figures := range all[f.probe.Name].rounds {
		if value, ok := figures[f.key]; ok {
			values[round] = value
		}
	}
	return values
}

// failed reports whether any run of any probe failed.
func (all results) failed() bool {
	for _, rec := range all {
		if rec.failures > 0 {
			return true
		}
	}
	return false
}

// quantile interpolates between the values, of which there must be one at least.
func quantile(values []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	at := q * float64(len(sorted)-1)
	below := int(at)
	above := min(below+1, len(sorted)-1)
	return sorted[below] + (sorted[above]-sorted[below])*(at-float64(below))
}
