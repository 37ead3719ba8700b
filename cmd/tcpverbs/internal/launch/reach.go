package launch

import (
	"bytes"
	"debug/elf"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Inspect looks for what would keep the program at path from the device. A script is judged by its interpreter.
// The warning is about a program that runs without the device, and the error about one that libs keep from starting.
func Inspect(path string, libs Libraries) (warning string, err error) {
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
		why, err = foreign(path, libs)
	}
	if why == "" {
		return "", err
	}
	return path + " " + why + ", so tcpverbs cannot take the place of its libibverbs, and it will find no tcpverbs device", nil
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

// foreign looks for a program that has no loader, one that cannot load libs, or a libibverbs inside it.
func foreign(path string, libs Libraries) (why string, err error) {
	if !bytes.HasPrefix(head(path), []byte(elf.ELFMAG)) {
		return "", nil
	}
	program, damaged := elf.Open(path)
	if damaged != nil {
		return "", nil //nolint:nilerr // exec reports it
	}
	defer program.Close()
	if front, err := elf.Open(libs.Path(Front)); err == nil {
		defer front.Close()
		if front.Machine != program.Machine || front.Class != program.Class {
			return "is built for another architecture", nil
		}
	}
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			loader, _ := io.ReadAll(io.LimitReader(segment.Open(), unix.PathMax)) // exec reports a damaged file
			if err := checkLibc(path, unix.ByteSliceToString(loader), libs); err != nil || !holdsLibibverbs(program) {
				return "", err
			}
			return "is linked with the static libibverbs.a", nil
		}
	}
	if names, _ := program.DynString(elf.DT_SONAME); len(names) > 0 {
		return "", nil // the loader itself
	}
	return "is statically linked", nil
}

// holdsLibibverbs looks for one of that library's messages, which stripping leaves.
// A huge program is not searched to its end.
func holdsLibibverbs(program *elf.File) bool {
	const limit = 32 << 20
	section := program.Section(".rodata")
	if section == nil {
		return false
	}
	mark, window := []byte("libibverbs: Warning: fork()-safety requested"), make([]byte, 64<<10)
	for at := int64(0); at < limit && section.ReaderAt != nil; at += int64(len(window) - len(mark)) {
		n, err := section.ReadAt(window, at)
		if found := bytes.Contains(window[:n], mark); found || err != nil {
			return found
		}
	}
	return false
}
