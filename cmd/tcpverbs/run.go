package main

import (
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

func newRun() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run a verbs program over TCP",
		Long: `Run replaces itself with COMMAND, with the tcpverbs libraries loaded into it and
into the programs that it starts. Signals and the exit status are the command's.
Your own LD_PRELOAD is kept. Run also sets the variables that make Open MPI use
the device, unless you have; "tcpverbs env" shows them.

With --require it waits for COMMAND, and fails if no process under it on this
host moved data on the device. --require=1M asks for at least that many bytes.
Ranks of one host then use the device too.

Each later flag is also a variable: --key-file is TCPVERBS_KEY_FILE. The flag wins.`,
		Example: `  tcpverbs run -- ib_send_lat           # on one host
  tcpverbs run -- ib_send_lat host1     # on another
  tcpverbs run --require -- mpirun -n 2 ./program
  tcpverbs run --addr eth1 --cc bbr -- rping -s`,
	}
	var w wrapping
	given := w.bindCommand(cmd)
	cmd.RunE = cli.Work(func(*cobra.Command, []string) error {
		path, err := w.prepare(given.ApplyForChildren())
		if err != nil {
			return err
		} else if w.require.on {
			return launch.Require(path, w.command, w.vars, w.require.least, os.Stdout)
		}
		return launch.Exec(path, w.command, w.vars)
	})
	return cmd
}

// wrapping is what puts a program on tcpverbs.
type wrapping struct {
	command  []string
	require  requirement
	noStacks bool

	libs launch.Libraries
	vars []launch.Variable
	log  diag.Level
}

func (w *wrapping) bind(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&w.noStacks, "no-stack-env", false, "set no variables for MPI and UCX")
}

// bindCommand is bind for a command that runs another, with every setting as a flag.
func (w *wrapping) bindCommand(cmd *cobra.Command) *flags.Flags {
	cmd.Flags().SetInterspersed(false) // flags after COMMAND are its own
	cmd.Flags().SortFlags = false
	w.require.bind(cmd)
	w.bind(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if w.command, err = w.require.command(cmd, args); err != nil {
			return err
		}
		return cli.RefuseKey(cmd, w.command)
	}
	return flags.Bind(cmd, cmd.Flags())
}

// prepare is wrap that also finds the command, and warns of what it will lack.
func (w *wrapping) prepare(s settings.Settings, err error) (path string, _ error) {
	if err := w.wrap(s, err); err != nil {
		return "", err
	}
	if path, err = launch.LookPath(w.command[0]); err != nil {
		return "", err
	}
	warning, err := launch.Inspect(path, w.libs)
	if err != nil {
		return "", err
	}
	if warning != "" { // it is still run: it may only be the launcher of a program that we reach
		diag.New(w.log).Warnf("%s", warning)
	}
	if _, err := launch.Kernel(); err != nil { // a vendor may have added what it lacks
		diag.New(w.log).Warnf("%v", err)
	}
	if hidden := launch.KernelDevices(); hidden != nil {
		diag.New(w.log).Warnf("the command will not see this host's own RDMA devices: %s", strings.Join(hidden, ", "))
	}
	return path, nil
}

// wrap takes the settings, and the error from reading them.
func (w *wrapping) wrap(s settings.Settings, err error) error {
	w.log = s.Log
	if err == nil {
		w.libs, err = launch.Find()
	}
	if err == nil && s.Like != "" {
		s.Like, err = launch.Cards(s)
	}
	if err == nil {
		w.vars, err = launch.Environment(w.libs, s, os.Getenv)
	}
	if !w.noStacks {
		w.vars = append(w.vars, launch.Stacks(w.vars, w.command, w.require.on || s.Check, s.GPUDirect, os.LookupEnv)...)
	}
	return err
}
