package launch

import (
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
)

// Run is Exec that waits for the program, and passes signals on to it. If that fails, the error is its cli.Status.
func Run(path string, args []string, vars []Variable, stdout *os.File) error {
	signals := make(chan os.Signal, 16)
	for _, sig := range []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM} {
		if !signal.Ignored(sig) { // as under nohup, which the program must inherit
			signal.Notify(signals, sig)
		}
	}
	runtime.LockOSThread() // the child is killed when this thread ends
	var child *os.Process
	err := start(path, args, vars, func(path string, args, env []string) (err error) {
		child, err = os.StartProcess(path, args, &os.ProcAttr{
			Env: env, Files: []*os.File{os.Stdin, stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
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
