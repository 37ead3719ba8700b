package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// child is another process of this program, which does not outlive it.
type child struct {
	cmd   *exec.Cmd
	ready string // the line that it printed once it was
}

func startChild(args ...string) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	c := &child{cmd: exec.Command(self, args...)}
	c.cmd.Stderr, c.cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := c.cmd.StdoutPipe()
	if err == nil {
		err = c.cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		return nil, fmt.Errorf("the %s process did not start: %w", args[0], c.cmd.Wait())
	}
	c.ready = strings.TrimSpace(line)
	return c, nil
}

func (c *child) stop() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}

// newHog is the process behind --interfere. It copies far more than any cache holds.
func newHog() *cobra.Command {
	return &cobra.Command{Use: "hog", Hidden: true, Args: cobra.NoArgs, Run: func(cmd *cobra.Command, _ []string) {
		a, b := make([]byte, 256<<20), make([]byte, 256<<20)
		copy(a, b)
		fmt.Fprintln(cmd.OutOrStdout(), "Copying")
		for {
			copy(b, a)
			copy(a, b)
		}
	}}
}
