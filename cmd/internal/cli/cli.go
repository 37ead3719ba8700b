// Package cli is how both commands end: their messages and exit statuses.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/manual"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/version"
)

// Root gives a program's top command what they all have.
func Root(root *cobra.Command, commands ...*cobra.Command) *cobra.Command {
	cobra.EnableCommandSorting = false
	root.Version, root.SilenceErrors, root.SilenceUsage = version.String(), true, true
	root.PersistentPreRunE = RefuseKey
	root.AddCommand(append(commands, manual.Command())...)
	return root
}

// RefuseKey stops a key from being used as a name, which would show it to a name
// server or in a directory. Arguments after the first belong to another program.
func RefuseKey(_ *cobra.Command, args []string) error {
	if len(args) > 0 && secure.IsKey(args[0]) {
		return errors.New("the argument is a key; keep that in a file, and name the file with --key-file")
	}
	return nil
}

// Main runs root, and exits if it fails.
func Main(root *cobra.Command) {
	if cmd, err := root.ExecuteC(); err != nil {
		os.Exit(report(os.Stderr, cmd, err))
	}
}

// failure marks an error that came from doing the work. Any other error is a
// mistake on the command line.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// Work makes a cobra RunE whose errors are failures.
func Work(run func(*cobra.Command, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := run(cmd, args); err != nil {
			return failure{err}
		}
		return nil
	}
}

// Status is the exit status of another program that failed, and has said why itself.
type Status int

func (s Status) Error() string { return fmt.Sprint("exit status ", int(s)) }

// An error may bring lines to print below it, and an exit status of its own.
type (
	adviser interface {
		error
		Advice() []string
	}
	exiter interface {
		error
		ExitStatus() int
	}
)

// report prints err and returns the exit status.
func report(w io.Writer, cmd *cobra.Command, err error) int {
	if status, ok := errors.AsType[Status](err); ok {
		return int(status)
	}
	lines, status := []string{err.Error()}, 1
	if _, ok := errors.AsType[failure](err); !ok {
		// cobra puts its suggestions on lines of their own.
		lines[0] = strings.Join(strings.Fields(lines[0]), " ")
		lines, status = append(lines, fmt.Sprintf("See %q.", cmd.CommandPath()+" --help")), 2
	}
	if advised, ok := errors.AsType[adviser](err); ok {
		lines = append(lines, advised.Advice()...)
	}
	if failed, ok := errors.AsType[exiter](err); ok {
		status = failed.ExitStatus()
	}
	lines[0] = cmd.Root().Name() + ": " + lines[0]
	for _, line := range lines {
		fmt.Fprintln(w, diag.Escape(secure.Redact(line)))
	}
	return status
}
