// Bench measures tcpverbs against bare TCP, UCX, libfabric and Open MPI. Run it by "make bench",
// which builds the programs that it finds beside itself. docs/performance.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
)

// plotsName selects the plots, as a row's name selects the row.
const plotsName = "plots"

var (
	pattern = flag.String("rows", "", "measure only the rows whose table/name matches this `regexp`")
	rounds  = flag.Int("rounds", 9, "the number of interleaved rounds")
	limit   = flag.Duration("limit", 2*time.Minute, "the time after which one run counts as hung")
	docs    = flag.String("docs", "", "rewrite the tables that are measured whole, and the plots, in this `folder`")
	build   = flag.String("build", "", "measure the tcpverbs in this build `folder`, not the one beside the benchmark")
	base    = flag.String("base", "", "compare each row's own figure with that of the tcpverbs in this build `folder`")
	steps   = flag.Bool("instructions", false, "print where the instructions of a send and its receive are spent, and no rows")
	list    = flag.Bool("list", false, "list the rows, and measure nothing")
	verbose = flag.Bool("v", false, "print each command")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	wanted, err := regexp.Compile(*pattern)
	if err != nil {
		return fmt.Errorf("-rows: %w", err)
	}
	chosen, withPlots := choose(tables(), wanted), *docs != "" && wanted.MatchString(plotsName)
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case *rounds < 1:
		return errors.New("-rounds must be 1 or more")
	case *base != "" && *docs != "":
		return errors.New("the docs have no place for a comparison with -base")
	case len(chosen) == 0 && !withPlots:
		return fmt.Errorf("no row matches %q; -list shows them", *pattern)
	case *list:
		for _, t := range chosen {
			for _, r := range t.rows {
				fmt.Printf("%-24s %s\n", t.name+"/"+r.name, r.work)
			}
		}
		return nil
	}
	if *base != "" {
		folder, err := buildFolder(*base)
		if err != nil {
			return fmt.Errorf("-base: %w", err)
		}
		chosen = againstBuild(chosen, folder)
	}
	r, err := newRunner()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if *steps {
		return printInstructions(ctx, r)
	}
	if len(chosen) > 0 {
		err = report(ctx, r, chosen)
	}
	if withPlots && ctx.Err() == nil {
		err = errors.Join(err, drawPlots(ctx, r, filepath.Join(*docs, plotsName), min(*rounds, plotRounds)))
	}
	return err
}

func printInstructions(ctx context.Context, r *runner) error {
	limited, cancel := context.WithTimeout(ctx, r.limit)
	defer cancel()
	out, err := probe.Steps(limited, r.lab, "-profile")
	fmt.Print(out)
	return err
}

func newRunner() (*runner, error) {
	if err := lab.Enter(); err != nil {
		return nil, fmt.Errorf("entering a network namespace: %w", err)
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	l, err := lab.New(filepath.Dir(filepath.Dir(self)))
	if err != nil {
		return nil, err
	}
	if *build != "" {
		if l.Product, err = buildFolder(*build); err != nil {
			return nil, fmt.Errorf("-build: %w", err)
		}
	}
	if *verbose {
		l.Trace = os.Stderr
	}
	return &runner{lab: l, limit: *limit, log: os.Stderr}, nil
}

func buildFolder(path string) (string, error) {
	if _, err := os.Stat(filepath.Join(path, "bin", "tcpverbs")); err != nil {
		return "", fmt.Errorf("%s is not a build folder: %w", path, err)
	}
	return filepath.Abs(path)
}

// choose keeps the rows that match, and the tables that still have any.
func choose(all []table, wanted *regexp.Regexp) []table {
	var chosen []table
	for _, t := range all {
		t.rows = slices.DeleteFunc(t.rows, func(r row) bool { return !wanted.MatchString(t.name + "/" + r.name) })
		if len(t.rows) > 0 {
			chosen = append(chosen, t)
		}
	}
	return chosen
}

// report measures and prints the tables. A missed target is a result, but a failed run is an error.
func report(ctx context.Context, r *runner, chosen []table) error {
	var probes []probe.Probe
	for _, t := range chosen {
		for _, row := range t.rows {
			probes = append(probes, row.ours.probe)
			if !row.standsAlone() {
				probes = append(probes, row.other.probe)
			}
		}
	}
	all := r.measure(ctx, probes, *rounds)

	sections := map[string]string{"machine": describeMachine(*rounds)}
	fmt.Print(sections["machine"])
	for _, t := range chosen {
		fmt.Print("\n", t.report(all))
		if slices.ContainsFunc(tables(), func(whole table) bool { return whole.name == t.name && len(whole.rows) == len(t.rows) }) {
			sections[t.name] = t.summary(all)
		}
	}
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	var err error
	if *docs != "" {
		err = rewritePage(*docs, sections)
	}
	if all.failed() {
		err = errors.Join(err, errors.New("some runs failed, as reported above"))
	}
	return err
}
