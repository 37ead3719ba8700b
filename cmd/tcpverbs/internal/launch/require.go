package launch

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/internal/tally"
)

// An UnusedError is how Require says that its command succeeded without the device.
type UnusedError struct {
	moved, least uint64 // both are 0 if nothing counted
}

func (e UnusedError) Error() string {
	if e.least > 0 {
		return fmt.Sprintf("--require: the command succeeded, but on this host it moved only %d of %d bytes on the device", e.moved, e.least)
	}
	return "--require: the command succeeded, but no process under it on this host moved data on the device"
}

// Advice lists the usual causes, a line at a time.
func (UnusedError) Advice() []string {
	return []string{
		"Its stack may have chosen its own TCP or shared memory: look at UCX_TLS, FI_PROVIDER and OMPI_MCA_pml.",
		"libfabric ignores a device on loopback. Static programs, and those whose environment is cleared, find none.",
		"Not counted are a UD queue pair that talks only to itself, and processes of another user or IPC namespace.",
		`If all ranks run on other hosts, put "tcpverbs run --require" before each rank.`,
	}
}

// Require is Exec that waits for the program, and passes signals on to it. It fails unless the
// program succeeds, and it or a process under it moves data on the device: least bytes or more, in all.
func Require(path string, args []string, vars []Variable, least uint64) error {
	traffic, value, err := tally.New(least)
	if err != nil {
		return fmt.Errorf("--require needs System V shared memory: %w", err)
	}
	signals := make(chan os.Signal, 16)
	for _, sig := range []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM} {
		if !signal.Ignored(sig) { // as under nohup, which the program must inherit
			signal.Notify(signals, sig)
		}
	}
	runtime.LockOSThread() // the child is killed when this thread ends
	var child *os.Process
	err = start(path, args, append(vars, Variable{tally.Variable, value}), func(path string, args, env []string) (err error) {
		child, err = os.StartProcess(path, args, &os.ProcAttr{
			Env: env, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
		})
		return err
	})
	if err != nil {
		return err
	}
	go func() {
		for sig := range signals {
			if sig != unix.SIGINT && sig != unix.SIGQUIT || !inForeground() { // the terminal sends those to both
				_ = child.Signal(sig) // it may have ended
			}
		}
	}()
	state, err := child.Wait()
	if err != nil {
		return err
	}
	if status, _ := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return cli.Status(128 + status.Signal())
	} else if !state.Success() {
		return cli.Status(state.ExitCode())
	}
	if !traffic.Used() {
		return UnusedError{}
	}
	if moved := traffic.Bytes(); moved < least {
		return UnusedError{moved, least}
	}
	return nil
}

func inForeground() bool {
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer tty.Close()
	group, err := unix.IoctlGetInt(int(tty.Fd()), unix.TIOCGPGRP)
	return err == nil && group == unix.Getpgrp()
}
