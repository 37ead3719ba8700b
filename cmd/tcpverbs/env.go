package main

import (
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/cdi"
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
LD_PRELOAD and LD_LIBRARY_PATH hold now.

The format cdi is a Container Device Interface spec. Saved in /etc/cdi, it lets
"podman run --device tcpverbs.github.io/rdma=all" give the device to any glibc
image. It mounts this installation and the key file, and holds no IP address.`,
		Example: `  eval "$(tcpverbs env)"
  tcpverbs env --format dockerfile --io epoll
  tcpverbs env --format systemd --key-file /etc/tcpverbs.key
  tcpverbs env --format cdi | sudo tee /etc/cdi/tcpverbs.json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE: func(*cobra.Command, []string) error {
			if format = strings.ToLower(strings.TrimSpace(format)); format == launch.CDI {
				return nil
			}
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
	render := func() (string, error) {
		s, err := given.Apply()
		if err == nil && format == launch.CDI {
			return cdi.Spec(s, !w.noStacks)
		}
		if err := w.wrap(s, err); err != nil {
			return "", err
		}
		return launch.Format(format, w.vars)
	}
	cmd.RunE = cli.Work(func(cmd *cobra.Command, _ []string) error {
		text, err := render()
		if err != nil {
			return err
		}
		_, err = io.WriteString(cmd.OutOrStdout(), text)
		return err
	})
	return cmd
}
