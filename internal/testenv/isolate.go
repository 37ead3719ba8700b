// Package testenv gives tests a machine of their own: private namespaces, hosts on a bridge,
// the built product, and child processes that end with the test.
//
// A test package opts in with
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The test binary runs three times over: a supervisor outside the namespaces, which cleans up;
// their init process, which reaps orphans and whose exit kills whatever is left; and the tests.
const (
	stageVar   = "TESTENV_STAGE"
	stageInit  = "init"
	stageTests = "tests"

	// refusalFile, in the run's temporary directory, is how init says that it could not set up.
	refusalFile = "testenv-refused"
)

// errNotIsolated says why the tests share the machine's network. It is nil when they do not.
var errNotIsolated = errors.New("TestMain does not call testenv.Main")

// Main runs the tests in new network, mount and PID namespaces, inside a user namespace unless
// the caller is root, and exits. Only loopback is up there, so packages can run side by side.
// Where namespaces are forbidden the tests run in place, and those that need them skip.
func Main(m *testing.M) {
	isolate()
	os.Exit(m.Run())
}

// MainOnLinks is Main that runs the tests once for each link within a host.
func MainOnLinks(m *testing.M) {
	isolate()
	for _, link := range Links {
		_ = os.Setenv("TCPVERBS_LOCAL", link)
		if code := m.Run(); code != 0 {
			fmt.Println("That was with TCPVERBS_LOCAL=" + link)
			os.Exit(code)
		}
	}
}

// isolate returns only in the process that is to run the tests.
func isolate() {
	runRole()
	switch os.Getenv(stageVar) {
	case stageTests:
		errNotIsolated = nil
	case stageInit:
		syscall.Exit(runInit()) // not os.Exit: the race detector would sleep for a second
	default:
		prepareEnviron()
		code, err := supervise()
		if err == nil {
			syscall.Exit(code)
		}
		errNotIsolated = err
	}
}

// NeedNamespaces skips the test unless it runs in namespaces of its own, where it may change the
// firewall, sysctls and mounts.
func NeedNamespaces(t testing.TB) {
	t.Helper()
	if errNotIsolated != nil {
		Skip(t, "no private namespaces: %v", errNotIsolated)
	}
}

// prepareEnviron drops the developer's own settings, and finds ip and nft for ordinary users.
func prepareEnviron() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "TCPVERBS_") {
			_ = os.Unsetenv(name)
		}
	}
	_ = os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0 "+os.Getenv("GORACE"))
}

// supervise runs init under the strongest isolation allowed. An error means that no test ran.
func supervise() (code int, err error) {
	tmp, err := os.MkdirTemp("", "tv")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(tmp) }()
	if err := os.Chmod(tmp, 0o777|os.ModeSticky); err != nil {
		return 0, err
	}
	runtime.LockOSThread() // the death signal follows the thread that forked
	defer runtime.UnlockOSThread()
	for _, attr := range isolations() {
		cmd := stageCommand(stageInit, "TMPDIR="+tmp)
		cmd.SysProcAttr = attr
		if err = cmd.Start(); err != nil {
			err = fmt.Errorf("creating namespaces: %w", err)
			continue
		}
		code = waitForwarding(cmd.Process)
		refusal := filepath.Join(tmp, refusalFile)
		reason, readErr := os.ReadFile(refusal)
		if readErr != nil {
			return code, nil
		}
		err = errors.Join(errors.New(string(reason)), os.Remove(refusal))
	}
	return 0, err
}

// isolations lists what to try, best first. A container that masks parts of /proc forbids
// mounting it afresh, which a PID namespace needs.
func isolations() []*syscall.SysProcAttr {
	var list []*syscall.SysProcAttr
	for _, flags := range []uintptr{unix.CLONE_NEWPID, 0} {
		flags |= unix.CLONE_NEWNET | unix.CLONE_NEWNS
		if os.Geteuid() == 0 {
			list = append(list, &syscall.SysProcAttr{Cloneflags: flags, Pdeathsig: unix.SIGKILL})
		}
		list = append(list, &syscall.SysProcAttr{
			Cloneflags:  flags | unix.CLONE_NEWUSER,
			Pdeathsig:   unix.SIGKILL,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		})
	}
	return list
}

func runInit() int {
	runtime.LockOSThread()
	cmd := stageCommand(stageTests)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	err := setUpNamespaces()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		_ = os.WriteFile(filepath.Join(os.TempDir(), refusalFile), []byte(err.Error()), 0o600)
		return 1
	}
	return waitForwarding(cmd.Process)
}

func setUpNamespaces() error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	if os.Getpid() == 1 {
		if err := unix.Mount("proc", "/proc", "proc", flags, ""); err != nil {
			return fmt.Errorf("mounting /proc: %w", err)
		}
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bringing loopback up: %w", err)
	}
	return nil
}

func stageCommand(stage string, env ...string) *exec.Cmd {
	cmd := exec.Command(self(), os.Args[1:]...)
	cmd.Env = append(append(os.Environ(), env...), stageVar+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

// waitForwarding passes signals on to child and reaps every process until child has ended.
func waitForwarding(child *os.Process) int {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP)
	defer close(signals)
	defer signal.Stop(signals)
	go func() {
		for s := range signals {
			_ = child.Signal(s)
		}
	}()
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 1
		case pid == child.Pid && status.Signaled():
			return 128 + int(status.Signal())
		case pid == child.Pid:
			return status.ExitStatus()
		}
	}
}

func self() string {
	if path, err := os.Executable(); err == nil {
		return path
	}
	return os.Args[0]
}
