package launch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
)

// An ExecError reports a command that could not be started.
type ExecError struct {
	Command string
	Err     error
}

func (e *ExecError) Error() string { return e.Command + ": " + e.Err.Error() }
func (e *ExecError) Unwrap() error { return e.Err }

// ExitStatus returns what a shell would: 127 if the command was not found, and
// 126 if it could not be run.
func (e *ExecError) ExitStatus() int {
	if errors.Is(e.Err, exec.ErrNotFound) || errors.Is(e.Err, fs.ErrNotExist) {
		return 127
	}
	return 126
}

// LookPath finds a command as a shell does.
func LookPath(command string) (string, error) {
	path, err := exec.LookPath(command)
	if err == nil || errors.Is(err, exec.ErrDot) { // the user put "." on PATH
		return path, nil
	}
	for errors.Unwrap(err) != nil { // the wrappers only repeat the name
		err = errors.Unwrap(err)
	}
	return "", &ExecError{command, err}
}

// Exec replaces this process with the program at path, with vars added to the
// environment. It returns only if that fails.
func Exec(path string, args []string, vars []Variable) error {
	return start(path, args, vars, syscall.Exec) // which also restores the descriptor limit that Go raised
}

func start(path string, args []string, vars []Variable, run func(path string, args, env []string) error) error {
	// The front tells AddressSanitizer this too, but cannot in a program with
	// default options of its own. Those that come later in the list win.
	const asan = "verify_asan_link_order=0"
	if old := os.Getenv("ASAN_OPTIONS"); !strings.Contains(old, asan) {
		vars = append(slices.Clip(vars), Variable{"ASAN_OPTIONS", strings.TrimSuffix(asan+":"+old, ":")})
	}
	env := os.Environ()
	for _, v := range vars {
		env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, v.Name+"=") })
		env = append(env, v.Name+"="+v.Value)
	}
	err := run(path, args, env)
	if errors.Is(err, syscall.ENOEXEC) && !bytes.ContainsRune(head(path), 0) {
		// A script with no #! line, which execvp gives to the shell.
		err = run("/bin/sh", append([]string{"sh", "--", path}, args[1:]...), env)
	}
	if err == nil {
		return nil
	}
	if errors.Is(err, syscall.ENOENT) {
		err = fmt.Errorf("its interpreter is missing: %w", err)
	}
	return &ExecError{args[0], err}
}

// head returns as much of a file as the kernel reads to choose its format.
func head(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	buf := make([]byte, 256)
	n, _ := io.ReadFull(f, buf) // a short file is no fault
	return buf[:n]
}
