// Command tcpverbs runs RDMA verbs programs over TCP, and inspects them.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/manual"
	"github.com/tcpverbs/tcpverbs/internal/version"
)

func main() {
	if cmd, err := newRoot().ExecuteC(); err != nil {
		os.Exit(report(os.Stderr, cmd, err))
	}
}

func newRoot() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "tcpverbs",
		Short: "RDMA verbs over the kernel's TCP",
		Long: `tcpverbs gives unmodified libibverbs and librdmacm programs an RDMA device that
runs over ordinary TCP. It needs no RDMA card, kernel module, daemon or root.`,
		Example: `  tcpverbs run -- ibv_devinfo
  tcpverbs doctor`,
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(newRun(), newEnv(), newKeygen(), newStat(), newDoctor(), manual.Command())
	return root
}

// failure marks an error that came from doing the work. Any other error is a
// mistake on the command line.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// work makes a cobra RunE whose errors are failures.
func work(run func(*cobra.Command, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := run(cmd, args); err != nil {
			return failure{err}
		}
		return nil
	}
}

// report prints err and returns the exit status.
func report(w io.Writer, cmd *cobra.Command, err error) int {
	lines, status := []string{err.Error()}, 1
	if _, ok := errors.AsType[failure](err); !ok {
		// cobra puts its suggestions on lines of their own.
		lines[0] = strings.Join(strings.Fields(lines[0]), " ")
		lines, status = append(lines, fmt.Sprintf("See %q.", cmd.CommandPath()+" --help")), 2
	}
	if missing, ok := errors.AsType[*launch.MissingError](err); ok {
		lines = append(lines, missing.Advice()...)
	}
	if failed, ok := errors.AsType[*launch.ExecError](err); ok {
		status = failed.ExitStatus()
	}
	lines[0] = "tcpverbs: " + lines[0]
	for _, line := range lines {
		fmt.Fprintln(w, diag.Escape(line))
	}
	return status
}
