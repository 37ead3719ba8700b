// Package probe says how to run each contender once, and how to read its figures.
package probe

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
)

// Figures are what one run measured. Delays are in microseconds, Rate is in iterations a second and
// Bandwidth is in bytes a second.
type Figures map[string]float64

// The figures that many probes give.
const (
	P50       = "p50"
	P99       = "p99"
	Mean      = "mean"
	Rate      = "rate"
	Bandwidth = "bandwidth"
)

// A Probe is one contender doing one kind of work.
type Probe struct {
	// Name identifies the probe: two with one name are run once in each round.
	Name string
	// Work is shared by probes that may be compared, which are run close together in time.
	Work string
	// Span is how long a run should measure for. It is 0 if the probe ignores its count.
	Span time.Duration
	// Count is a number of iterations that is quick on any machine, from which to find the Span's.
	Count int
	// Once is set if every round would give the same figures.
	Once bool
	// Run measures count iterations.
	Run func(ctx context.Context, l *lab.Lab, count int) (Figures, error)
}

// OnBuild is the same probe on the tcpverbs of another build folder.
func (p Probe) OnBuild(folder string) Probe {
	run := p.Run
	p.Name += ", of " + folder
	p.Run = func(ctx context.Context, l *lab.Lab, count int) (Figures, error) {
		defer func(usual string) { l.Product = usual }(l.Product)
		l.Product = folder
		return run(ctx, l, count)
	}
	return p
}

// InOwnCgroup is the same probe for programs that attach BPF to their cgroup.
func (p Probe) InOwnCgroup() Probe {
	run := p.Run
	p.Run = func(ctx context.Context, l *lab.Lab, count int) (figures Figures, err error) {
		err = l.InOwnCgroup(func() (err error) {
			figures, err = run(ctx, l, count)
			return err
		})
		return figures, err
	}
	return p
}

// span is long enough for thousands of round trips, and short enough for many rounds.
const span = 120 * time.Millisecond

// paired makes a probe of a program that has a server and a client.
func paired(name string, path lab.Path, stream bool, size int,
	command func(l *lab.Lab, s lab.Side, count string) []string, parse func(string) (Figures, error),
) Probe {
	return Probe{
		Name:  fmt.Sprintf("%s, %d B, %s", name, size, path.Name),
		Work:  fmt.Sprint(path.Name, stream, max(size, 64)),
		Span:  span,
		Count: min(2000, 64<<20/size),
		Run: func(ctx context.Context, l *lab.Lab, count int) (Figures, error) {
			out, err := l.Pair(ctx, path, func(s lab.Side) []string { return command(l, s, strconv.Itoa(count)) })
			if err != nil {
				return nil, err
			}
			return parse(out)
		},
	}
}

// fixed makes a probe of one of our own programs that chooses its own length.
func fixed(name, work string, run func(context.Context, *lab.Lab) (string, error)) Probe {
	return Probe{Name: name, Work: work, Run: func(ctx context.Context, l *lab.Lab, _ int) (Figures, error) {
		out, err := run(ctx, l)
		if err != nil {
			return nil, err
		}
		return parseNamed(out)
	}}
}

// overVerbs runs a command through "tcpverbs run" with the given flags, on TCP unless they say otherwise.
func overVerbs(l *lab.Lab, flags []string, command ...string) []string {
	return slices.Concat([]string{l.Command("tcpverbs"), "run"}, l.OnTCP(), flags, []string{"--"}, command)
}

// Shared is the flags that put a run in shared memory.
var Shared = []string{"--local", "shm"}

func isStream(test string) bool { return strings.HasSuffix(test, "_bw") }
