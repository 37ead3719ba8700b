package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/internal/perf"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/perfplot"
	"github.com/tcpverbs/tcpverbs/internal/version"
	"github.com/tcpverbs/tcpverbs/provider"
)

// document is the output of --json. Its names are kept for good.
type document struct {
	Format        int           `json:"format"`
	Version       string        `json:"version"`
	Test          string        `json:"test"`
	IO            string        `json:"io"`
	QPs           int           `json:"qps"`
	Depth         int           `json:"tx_depth"`
	Events        bool          `json:"events"`
	Bidirectional bool          `json:"bidirectional"`
	Verified      bool          `json:"verified"`
	Interference  bool          `json:"interference"`
	Results       []perf.Result `json:"results"`
}

// report prints results as they come.
type report struct {
	document
	cmd      *cobra.Command
	test     *test
	terminal bool
}

func newReport(cmd *cobra.Command, t *test, dev *provider.Device) *report {
	s := &t.spec
	return &report{cmd: cmd, test: t, terminal: term.IsTerminal(int(os.Stderr.Fd())), document: document{
		Format: 1, Version: version.Release, Test: s.Test, IO: dev.IO(), QPs: s.QPs, Depth: s.Depth,
		Events: s.Events, Bidirectional: s.Both, Verified: s.Verify, Interference: t.interfere,
	}}
}

func (r *report) progress(done float64) {
	if r.terminal {
		r.cmd.PrintErrf("\r\x1b[K%s, %d bytes: %.0f%%", r.Test, r.test.spec.Size, 100*done)
	}
}

func (r *report) clearProgress() {
	if r.terminal {
		r.cmd.PrintErr("\r\x1b[K")
	}
}

type column struct {
	title, value string
}

// columns has perftest's first, where a MB is 2^20 bytes.
func columns(res *perf.Result) []column {
	fixed := func(v float64, digits int) string { return fmt.Sprintf("%.*f", digits, v) }
	all := []column{{" #bytes", fmt.Sprint(res.Size)}, {"#iterations", fmt.Sprint(res.Iterations)}}
	if l := res.Latency; l != nil {
		for i, v := range []float64{l.Min, l.Max, l.P50, l.Mean, l.Stdev, l.P99, l.P999} {
			title := []string{"t_min", "t_max", "p50", "t_avg", "t_stdev", "p99", "p99.9"}[i]
			all = append(all, column{title + "[usec]", fixed(v, 2)})
		}
	} else {
		all = append(all, column{"BW average[MB/sec]", fixed(res.BytesPerSecond/(1<<20), 2)}, column{"MsgRate[Mpps]", fixed(res.MessagesPerSecond/1e6, 6)})
	}
	return append(all, column{"CPU[usec/msg]", fixed(res.CPUMicrosPerMessage, 2)}, column{"CPU[sec/GB]", fixed(res.CPUSecondsPerGB, 2)}, column{"link", string(res.Link)}, column{"over", res.Transport})
}

func (r *report) add(res perf.Result) {
	r.Results = append(r.Results, res)
	if r.test.json {
		return
	}
	var titles, values string
	for _, c := range columns(&res) {
		titles += fmt.Sprintf("%5s  ", c.title)
		values += fmt.Sprintf("%*s  ", max(5, len(c.title)), c.value)
	}
	if len(r.Results) == 1 {
		fmt.Fprintln(r.cmd.OutOrStdout(), strings.TrimRight(titles, " "))
	}
	fmt.Fprintln(r.cmd.OutOrStdout(), strings.TrimRight(values, " "))
}

func (r *report) finish() error {
	if r.test.json {
		encoder := json.NewEncoder(r.cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		if err := encoder.Encode(r.document); err != nil {
			return err
		}
	} else if r.Verified {
		fmt.Fprintln(r.cmd.OutOrStdout(), "Every byte over verbs was checked.")
	}
	if r.test.plot == "" {
		return nil
	}
	svg, err := r.draw()
	if err == nil {
		err = os.WriteFile(r.test.plot, svg, 0o644)
	}
	return err
}

func (r *report) draw() ([]byte, error) {
	lines := []perfplot.Line{{Label: "tcpverbs, " + string(r.Results[0].Link)}}
	if r.test.baseline {
		lines = append(lines, perfplot.Line{Label: "bare TCP"})
	}
	for i, res := range r.Results {
		switch line := &lines[i%len(lines)]; {
		case res.Latency == nil:
			line.Add(float64(res.Size), res.BytesPerSecond/1e9)
		case r.test.all:
			line.Add(float64(res.Size), res.Latency.P50)
		default:
			for rest := 1.0; rest >= math.Max(1e-4, 1/float64(res.Iterations)); rest *= 0.9 {
				line.Add(perfplot.Tail(1-rest), res.Latency.Quantile(1-rest))
			}
		}
	}
	switch {
	case r.test.spec.Streams():
		return perfplot.Chart{Title: r.Test, YLabel: "GB/s"}.BySize(lines)
	case r.test.all:
		return perfplot.Chart{Title: r.Test, YLabel: "p50, µs", LogY: true}.BySize(lines)
	}
	return perfplot.Chart{Title: fmt.Sprintf("%s, %d bytes", r.Test, r.Results[0].Size), YLabel: "µs", LogY: true}.ByPercentile(lines)
}
