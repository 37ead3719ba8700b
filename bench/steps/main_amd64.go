package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

var (
	profile = flag.Bool("profile", false, "also print where the instructions are spent")
	peer    = flag.Int("peer", 0, "the `pid` of the other end")
	warmUp  = flag.Int("warm-up", 70, "messages to step through first, in which a library that adapts gets over being stopped")
	counted = flag.Int("messages", 32, "messages to count")
)

func main() {
	flag.Parse()
	runtime.LockOSThread() // A tracer is a thread.
	if err := run(flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "steps:", err)
		os.Exit(1)
	}
}

func run(command []string) error {
	if len(command) == 0 || *peer < 1 || *warmUp < 1 || *counted < 1 {
		return errors.New("give a command, -peer, and 1 or more for -warm-up and -messages")
	}
	began := readClocks()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	defer func() { _ = cmd.Process.Kill() }()

	const attempts = 50
	var err error
	for range attempts {
		if err = awaitTraffic(cmd.Process.Pid); err != nil {
			return err
		}
		var messages []message
		if messages, err = trace(cmd.Process.Pid, *peer, began, *warmUp+*counted); err == nil {
			return show(cmd.Process.Pid, messages[*warmUp:])
		}
		if !errors.Is(err, errBadMoment) {
			break
		}
	}
	return err
}

func show(pid int, messages []message) error {
	total := 0
	for _, m := range messages {
		total += len(m.pcs)
	}
	fmt.Printf("instructions=%.1f\n", float64(total)/float64(len(messages)))
	if !*profile {
		return nil
	}
	return printProfile(pid, messages)
}

// awaitTraffic returns once enough has crossed the namespace for the program to have warmed up.
func awaitTraffic(pid int) error {
	const enough = 4000
	first, err := segments(pid)
	for now := first; err == nil && now-first < enough; now, err = segments(pid) {
		time.Sleep(20 * time.Millisecond)
	}
	if err != nil {
		return fmt.Errorf("the program ended before it could be counted: %w", err)
	}
	return nil
}

// segments gives the TCP segments that the process's namespace has received.
func segments(pid int) (int, error) {
	snmp, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/snmp", pid))
	if err != nil {
		return 0, err
	}
	_, tcp, _ := strings.Cut(string(snmp), "\nTcp:")
	names, values, _ := strings.Cut(tcp, "\nTcp:")
	column := slices.Index(strings.Fields(names), "InSegs")
	if column < 0 {
		return 0, errors.New("no InSegs in /proc/net/snmp")
	}
	return strconv.Atoi(strings.Fields(values)[column])
}
