package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/findings"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// misuseStatus is that of a check that has found an error, as with Go's race detector.
const misuseStatus = 66

func newCheck() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [flags] -- COMMAND [ARG...]",
		Short: "Run a verbs program, and report its misuse of RDMA",
		Long: `Check is run with a device that is strict, takes the liberties that real cards
take, and reports misuse that works by luck. It prints each report of the
processes under COMMAND on this host once. It exits with 66 if any was an error,
and otherwise as COMMAND did. MPI ranks of one host use the device too.

With --json the result goes to standard output, and COMMAND's to standard error.`,
		Example: `  tcpverbs check -- make test
  tcpverbs check --seed 4711 --ignore leak -- ./server
  tcpverbs check --json -- ctest > reports.json`,
	}
	var c checking
	cmd.Flags().BoolVar(&c.json, "json", false, "print the result as JSON")
	given := c.bindCommand(cmd)
	_ = cmd.Flags().MarkHidden("check") // it has just been bound
	cmd.RunE = cli.Work(func(*cobra.Command, []string) error {
		s, err := given.ApplyForChildren()
		s.Check, s.Seed = true, s.SeedOrAny()
		err = errors.Join(err, os.Setenv(settings.Prefix+"CHECK", "true"), os.Setenv(settings.Prefix+"SEED", strconv.FormatUint(s.Seed, 10)))
		path, err := c.prepare(s, err)
		if err != nil {
			return err
		}
		return c.run(path, s.Seed)
	})
	return cmd
}

type checking struct {
	wrapping
	json  bool
	found findings.List
	read  uint64 // the position in the journal
}

func say(format string, args ...any) {
	fmt.Fprintln(os.Stderr, diag.Escape(fmt.Sprintf(format, args...)))
}

func (c *checking) run(path string, seed uint64) error {
	journal, name, err := report.NewJournal()
	if err != nil {
		return fmt.Errorf("check needs System V shared memory: %w", err)
	}
	stdout := os.Stdout
	if c.json {
		stdout = os.Stderr
	}
	ended := make(chan error)
	go func() {
		ended <- launch.Require(path, c.command, append(c.vars, launch.Variable{Name: report.Variable, Value: name}), c.require.least, stdout)
	}()
	// Reports are printed as they come, since the command may hang for the same reason.
	for tick, running := time.Tick(50*time.Millisecond), true; running; c.collect(journal, !running) {
		select {
		case <-tick:
		case err = <-ended:
			running = false
		}
	}
	if _, unused := errors.AsType[launch.UnusedError](err); unused && !c.require.on {
		say("tcpverbs: check: no process on this host moved data on the device")
		err = nil
	}
	return c.conclude(err, seed, c.found.Errors()+int(journal.Lost()))
}

func (c *checking) collect(journal *report.Journal, last bool) {
	var reports []report.Report
	reports, c.read = journal.Read(c.read, last)
	for _, r := range reports {
		if f := c.found.Add(r); f != nil {
			lines := f.Lines()
			lines[0] = "tcpverbs: " + lines[0]
			for _, line := range lines {
				say("%s", line)
			}
		}
	}
}

// conclude takes how the command has ended.
func (c *checking) conclude(outcome error, seed uint64, errs int) error {
	status, failed := errors.AsType[cli.Status](outcome)
	if _, unused := errors.AsType[launch.UnusedError](outcome); outcome != nil && !failed && !unused {
		return outcome
	}
	if c.json {
		err := json.NewEncoder(os.Stdout).Encode(struct {
			Seed    string              `json:"seed"`
			Status  cli.Status          `json:"status"`
			Errors  int                 `json:"errors"`
			Reports []*findings.Finding `json:"reports"`
		}{strconv.FormatUint(seed, 10), status, errs, append([]*findings.Finding{}, c.found.All...)})
		if err != nil {
			return err
		}
	}
	const again = "--seed %d makes the same choices again"
	if errs > 0 {
		say("tcpverbs: check: errors: %d; "+again, errs, seed)
		return cli.Status(misuseStatus)
	} else if failed {
		say("tcpverbs: check: the command failed with no report; "+again, seed)
	}
	return outcome
}
