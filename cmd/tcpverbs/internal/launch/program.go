package launch

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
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

// Unreachable says why the dynamic loader will not put libs into the program
// at path, or returns "" if nothing shows that. A script is judged by its
// interpreter.
func Unreachable(path string, libs Libraries) string {
	const maxInterpreters = 4 // the kernel's limit
	for range maxInterpreters {
		line, _, _ := strings.Cut(string(head(path)), "\n")
		rest, script := strings.CutPrefix(line, "#!")
		words := strings.Fields(rest)
		if !script || len(words) == 0 {
			break
		}
		path = words[0]
	}
	why := privileged(path)
	if why == "" {
		why = foreign(path, libs)
	}
	if why == "" {
		return ""
	}
	return path + " " + why
}

// privileged looks for what makes the loader ignore its variables.
func privileged(path string) string {
	var file unix.Stat_t
	var mount unix.Statfs_t
	if unix.Stat(path, &file) != nil || unix.Statfs(path, &mount) != nil || mount.Flags&unix.ST_NOSUID != 0 {
		return ""
	}
	if on, err := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0); err == nil && on == 1 {
		return ""
	}
	const setgid = unix.S_ISGID | unix.S_IXGRP
	switch {
	case file.Mode&unix.S_ISUID != 0 && int(file.Uid) != os.Getuid():
		return "is setuid"
	case file.Mode&setgid == setgid && int(file.Gid) != os.Getgid():
		return "is setgid"
	}
	if n, err := unix.Getxattr(path, "security.capability", nil); err == nil && n > 0 && os.Getuid() != 0 {
		return "has file capabilities"
	}
	return ""
}

// foreign looks for a program that has no loader, or one that cannot load libs.
func foreign(path string, libs Libraries) string {
	if !bytes.HasPrefix(head(path), []byte(elf.ELFMAG)) {
		return ""
	}
	program, err := elf.Open(path)
	if err != nil {
		return ""
	}
	defer program.Close()
	if front, err := elf.Open(libs.Path(Front)); err == nil {
		defer front.Close()
		if front.Machine != program.Machine || front.Class != program.Class {
			return "is built for another architecture"
		}
	}
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			loader, _ := io.ReadAll(io.LimitReader(segment.Open(), unix.PathMax)) // exec reports a damaged file
			if bytes.Contains(loader, []byte("ld-musl")) {
				return "is built for musl, not glibc"
			}
			return ""
		}
	}
	if names, _ := program.DynString(elf.DT_SONAME); len(names) > 0 {
		return "" // the loader itself
	}
	return "is statically linked"
}
