package main

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/perfplot"
)

// plotRounds is less than a table's, since a plot shows a shape and has many points.
const plotRounds = 3

var plotSizes = []int{64, 512, 4 * kib, 16 * kib, 64 * kib, 256 * kib, mib, 4 * mib}

// A curve is one contender's figure at each size.
type curve struct {
	label string
	at    func(size int) figure
}

var plots = []struct {
	file   string
	chart  perfplot.Chart
	unit   unit
	curves []curve
}{
	{"latency.svg", perfplot.Chart{Title: "Latency on loopback (lower is better)", YLabel: "one way, µs", LogY: true}, delay, []curve{
		{"tcpverbs, ib_send_lat", func(size int) figure { return p50(perftest("ib_send_lat", size)) }},
		{"bare spinning TCP", func(size int) figure { return p50(tcp("spin", size)) }},
		{"UCX tcp, tag_lat", func(size int) figure { return p50(ucx("tag_lat", size)) }},
		{"libfabric tcp, fi_pingpong (mean)", func(size int) figure { return figure{probe.Libfabric(size), probe.Mean} }},
	}},
	{"bandwidth.svg", perfplot.Chart{Title: "Bandwidth on loopback (higher is better)", YLabel: "GB/s"}, throughput, []curve{
		{"tcpverbs, ib_send_bw", func(size int) figure { return bandwidth(perftest("ib_send_bw", size)) }},
		{"bare TCP, a write per message", func(size int) figure { return bandwidth(tcp("stream", size)) }},
		{"UCX tcp, tag_bw", func(size int) figure { return bandwidth(ucx("tag_bw", size)) }},
		{"libfabric tcp, one message at a time", func(size int) figure { return bandwidth(probe.Libfabric(size)) }},
	}},
}

// drawPlots measures every curve, and writes the plots into a folder.
func drawPlots(ctx context.Context, r *runner, folder string, rounds int) error {
	var probes []probe.Probe
	for _, p := range plots {
		for _, size := range plotSizes {
			for _, c := range p.curves {
				probes = append(probes, c.at(size).probe)
			}
		}
	}
	all := r.measure(ctx, probes, rounds)
	if err := os.MkdirAll(folder, 0o750); err != nil {
		return err
	}
	for _, p := range plots {
		var lines []perfplot.Line
		for _, c := range p.curves {
			line := perfplot.Line{Label: c.label}
			for _, size := range plotSizes {
				values := slices.Collect(maps.Values(all.values(c.at(size))))
				if len(values) == 0 {
					return errors.New(p.file + " is not drawn, since " + c.at(size).probe.Name + " has no figure")
				}
				line.Add(float64(size), quantile(values, 0.5)*p.unit.scale)
			}
			lines = append(lines, line)
		}
		svg, err := p.chart.BySize(lines)
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(folder, p.file), svg, 0o644); err != nil {
			return err
		}
	}
	return nil
}
