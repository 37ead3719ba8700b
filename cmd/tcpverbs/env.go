package main

import (
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
)

func newEnv() *cobra.Command {
	var format string
	cmd := &cobra.Command{
		Use:   "env [flags]",
		Short: "Print the variables that do the work of run",
		Long: `Env prints the environment that "tcpverbs run" would give a command, for a POSIX
shell, a Dockerfile, or the [Service] section of a systemd unit. It includes
the settings given as flags or variables, and those for Open MPI. It keeps what
LD_PRELOAD and LD_LIBRARY_PATH hold now.`,
		Example: `  eval "$(tcpverbs env)"
  tcpverbs env --format dockerfile --io epoll
  tcpverbs env --format systemd --key-file /etc/tcpverbs.key`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE: func(*cobra.Command, []string) error {
			_, err := launch.Format(format, nil)
			return err
		},
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&format, "format", "shell", "`FORMAT` to print: "+strings.Join(launch.Formats, ", "))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions(launch.Formats, cobra.ShellCompDirectiveNoFileComp)))
	var w wrapping
	w.bind(cmd)
	given := flags.Bind(cmd, cmd.Flags())
	cmd.RunE = cli.Work(func(cmd *cobra.Command, _ []string) error {
		if err := w.wrap(given.Apply()); err != nil {
			return err
		}
		text, err := launch.Format(format, w.vars)
		if err != nil {
			return err
		}
		_, err = io.WriteString(cmd.OutOrStdout(), text)
		return err
	})
	return cmd
}
