package main

import (
	"errors"
	"fmt"
	"os/exec"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// requirement is the value of --require.
type requirement struct {
	on    bool
	least uint64 // bytes; with 0, a message of none will do
}

func (r *requirement) bind(cmd *cobra.Command) {
	cmd.Flags().VarPF(r, "require", "", "wait, and fail unless data moved on the device; --require=1M asks for that much").NoOptDefVal = "true"
}

func (r *requirement) String() string   { return strconv.FormatBool(r.on) }
func (r *requirement) Type() string     { return "bool" } // so that help shows no argument
func (r *requirement) IsBoolFlag() bool { return true }

func (r *requirement) Set(text string) error {
	if least, ok := settings.ParseSize(text); ok {
		*r = requirement{least > 0, least}
		return nil
	}
	on, err := strconv.ParseBool(text)
	if err != nil {
		return errors.New("want a number of bytes, such as 4096, 64K or 1.5G")
	}
	*r = requirement{on: on}
	return nil
}

// command returns the command that is to run. In "--require 1M --log info COMMAND" the parser has taken it to start at 1M.
func (r *requirement) command(cmd *cobra.Command, args []string) ([]string, error) {
	if len(args) > 0 && r.on && r.least == 0 && cmd.ArgsLenAtDash() != 0 {
		if _, err := exec.LookPath(args[0]); err != nil && r.Set(args[0]) == nil {
			if err := cmd.Flags().Parse(args[1:]); err != nil {
				return nil, err
			}
			args = cmd.Flags().Args()
		}
	}
	if len(args) == 0 {
		return nil, fmt.Errorf("name a command to run, as in: %s -- ibv_devinfo", cmd.CommandPath())
	}
	return args, nil
}
