package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/doctor"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

func newDoctor() *cobra.Command {
	var listen bool
	cmd := &cobra.Command{
		Use:   "doctor [flags] [HOST]",
		Short: "Check this machine, and the way to another",
		Long: `Doctor checks the settings, the I/O engine, the address, the ports, the limits
and the libraries, and says how to mend each problem. It exits with 1 if a check
fails; a warning does not count.

With HOST, it also tries every port of the range there, and checks that the keys
agree. Any running tcpverbs program answers on its own port. To have an answer
on all of them, run "tcpverbs doctor --listen" on HOST first.`,
		Example: `  tcpverbs doctor
  tcpverbs doctor --listen     # on host1
  tcpverbs doctor host1        # on host2`,
		Args: func(cmd *cobra.Command, args []string) error {
			if listen && len(args) > 0 {
				return errors.New("--listen takes no HOST: run it on one host, and name that host on the other")
			}
			return cobra.MaximumNArgs(1)(cmd, args)
		},
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().BoolVar(&listen, "listen", false, "then answer another host's doctor on every free port, until interrupted")
	given := flags.Bind(cmd, cmd.Flags())
	cmd.RunE = cli.Work(func(cmd *cobra.Command, args []string) error {
		out, failures := cmd.OutOrStdout(), 0
		report := func(f doctor.Finding) {
			fmt.Fprint(out, f)
			if f.Status == doctor.Fail {
				failures++
			}
		}
		s, err := given.Apply()
		h := doctor.Machine(s, err, report)
		switch {
		case h == nil:
			return errors.New("no device can be opened with these settings")
		case s.Wire == settings.WireRoCE && (listen || len(args) == 1):
			return errors.New("the way to another host can be checked only on the TCP wire; on RoCE, try ibv_rc_pingpong -g 0 there and here")
		case len(args) == 1:
			doctor.Peer(cmd.Context(), h, args[0], report)
		case listen:
			h.Log = diag.New(s.Log) // so that a wrong key is named at this end too
			if err := answerProbes(out, h); err != nil {
				return err
			}
		}
		if failures > 0 {
			return fmt.Errorf("%d of the checks failed", failures)
		}
		return nil
	})
	return cmd
}

func answerProbes(out io.Writer, h *host.Host) error {
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	ports, stop, err := doctor.Listen(h)
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf(`%w: raise "ulimit -Hn", or check a part of the range at a time with --ports`, err)
	}
	if err != nil {
		return err
	}
	defer stop()
	fmt.Fprintf(out, "\nAnswering on %d ports, which no job here can use until you press Ctrl-C.\nOn the other host, run: tcpverbs doctor %v\n", ports, h.Addr)
	<-interrupted
	return nil
}
