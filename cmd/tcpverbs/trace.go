package main

import (
	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/view"
)

func newTrace() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace [--perfetto | --json] FILE...",
		Short: "Print the traces that --trace has recorded",
		Long: `Trace merges the files of a job's processes, and prints them in the order of time.
The name that was given to --trace stands for all of its files.`,
		Example: `  tcpverbs run --trace job -- mpirun -n 2 ./program
  tcpverbs trace job
  tcpverbs trace --perfetto job > timeline.json`,
		Args: cobra.MinimumNArgs(1),
	}
	perfetto := cmd.Flags().Bool("perfetto", false, "print a timeline that Perfetto opens")
	asJSON := cmd.Flags().Bool("json", false, "print JSON, one object a line")
	cmd.MarkFlagsMutuallyExclusive("perfetto", "json")
	cmd.RunE = cli.Work(func(cmd *cobra.Command, names []string) error {
		job, err := view.Read(names)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return job.JSON(cmd.OutOrStdout())
		case *perfetto:
			return job.Perfetto(cmd.OutOrStdout())
		}
		return job.Text(cmd.OutOrStdout())
	})
	return cmd
}
