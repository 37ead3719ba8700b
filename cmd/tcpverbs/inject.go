package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
)

func newInject() *cobra.Command {
	var pid int
	var rules string
	return &cobra.Command{
		Use:   "inject PID RULE...",
		Short: "Inject faults into a running process",
		Long: `Inject adds rules, as --faults takes them, to the devices that a process of yours
has open. Their counts and times start now. The word "none" withdraws all rules.`,
		Example: `  tcpverbs inject 4242 port_down:for=2s
  tcpverbs inject 4242 retry_exc:qp=0x1a2b,op=read
  tcpverbs inject 4242 none`,
		Args:              cobra.MinimumNArgs(2),
		ValidArgsFunction: cobra.FixedCompletions(inject.Names(), cobra.ShellCompDirectiveNoFileComp),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if pid, err = strconv.Atoi(args[0]); err != nil || pid <= 0 {
				return fmt.Errorf("%q is not a process id", args[0])
			}
			rules = strings.Join(args[1:], " ")
			_, err = inject.Parse(rules)
			return err
		},
		RunE: cli.Work(func(*cobra.Command, []string) error { return collect.Inject(pid, rules) }),
	}
}
