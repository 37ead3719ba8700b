package testenv

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// shownBytes bounds how much of each end of a process's output a failed test shows.
const shownBytes = 8 << 10

// Process is a running command. When the test ends its process group is killed, and if the test
// failed its output is shown.
type Process struct {
	// Patience bounds each wait for this process.
	Patience time.Duration

	t      testing.TB
	cmd    *exec.Cmd
	name   string
	output string // a file, not a pipe, so that a lingering grandchild holds up no wait
	done   chan struct{}
}

// Start starts cmd. Its standard output and error, unless already set, are collected together.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	file, err := os.CreateTemp("", "output")
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	t.Cleanup(func() { _ = os.Remove(file.Name()) })
	if cmd.Stdout == nil {
		cmd.Stdout = file
	}
	if cmd.Stderr == nil {
		cmd.Stderr = file
	}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = !cmd.SysProcAttr.Setsid
	cmd.WaitDelay = time.Second
	p := &Process{Patience: Patience, t: t, cmd: cmd, name: describe(cmd), output: file.Name(), done: make(chan struct{})}
	require.NoError(t, cmd.Start(), "starting %s", p.name)
	go func() {
		_ = cmd.Wait() // the outcome is in cmd.ProcessState
		close(p.done)
	}()
	t.Cleanup(func() {
		p.Kill()
		if Checking() && strings.Contains(p.Output(), "check: error") {
			t.Errorf("%s has not passed the check", p.name)
		}
		if t.Failed() {
			t.Logf("--- %s (%v)\n%s", p.name, cmd.ProcessState, shorten(p.Output()))
		}
	})
	return p
}

// Run runs cmd, requires it to succeed, and returns its output.
func Run(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	return Start(t, cmd).Finish()
}

// Pid returns the id of the command itself, even on a Host: entering one forks nothing.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Done is closed once the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Output returns what the process has written so far.
func (p *Process) Output() string {
	out, _ := os.ReadFile(p.output)
	return string(out)
}

// Wait waits for the process and returns its exit status, or 128 plus the signal that ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(p.Patience):
		p.t.Fatalf("%s still runs after %v", p.name, p.Patience)
	}
	if status, ok := p.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal())
	}
	return p.cmd.ProcessState.ExitCode()
}

// Finish waits for the process, requires it to succeed, and returns its output.
func (p *Process) Finish() string {
	p.t.Helper()
	if status := p.Wait(); status != 0 {
		p.t.Fatalf("%s ended with status %d", p.name, status)
	}
	return p.Output()
}

// WaitOutput waits until the output contains text, and returns all of it. A C program buffers
// its standard output here unless it flushes or runs under stdbuf.
func (p *Process) WaitOutput(text string) string {
	p.t.Helper()
	for deadline := time.Now().Add(p.Patience); ; time.Sleep(2 * time.Millisecond) {
		over := p.Exited() || time.Now().After(deadline)
		if out := p.Output(); strings.Contains(out, text) {
			return out
		}
		if over {
			p.t.Fatalf("%s never printed %q", p.name, text)
		}
	}
}

// Signal sends sig to the process alone.
func (p *Process) Signal(sig os.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(sig), "signalling %s", p.name)
}

// Kill kills the process and its group, and waits for the process.
func (p *Process) Kill() {
	_ = syscall.Kill(-p.Pid(), syscall.SIGKILL)
	_ = p.cmd.Process.Kill() // it may have left its group
	<-p.done
}

// Unprivileged returns a command line that runs args as user 1000 with no capabilities, in a user
// namespace. Files of the test's own user stay readable, wherever the checkout is.
func Unprivileged(args ...string) []string {
	return append([]string{"unshare", "--map-user=1000", "--map-group=1000", "--"}, args...)
}

// describe names a command without the words that enter its host.
func describe(cmd *exec.Cmd) string {
	if args := cmd.Args; len(args) > 4 && strings.HasPrefix(args[2], enterScript) {
		return args[3] + ": " + strings.Join(args[4:], " ")
	}
	return strings.Join(cmd.Args, " ")
}

func shorten(s string) string {
	if len(s) <= 2*shownBytes {
		return s
	}
	return s[:shownBytes] + "\n[...]\n" + s[len(s)-shownBytes:]
}
