package launch

import (
	"debug/elf"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// oldestGlibc is the minor version that the libraries are built for. Built on a later system, they may need more.
const oldestGlibc = 28

var oldestKernel = []int{4, 18}

// Kernel returns the running kernel's release, and an error if that is too old.
func Kernel() (release string, err error) {
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only for a bad pointer
	release = unix.ByteSliceToString(name.Release[:])
	version := make([]int, 2)
	if _, unread := fmt.Sscanf(release, "%d.%d", &version[0], &version[1]); unread == nil && slices.Compare(version, oldestKernel) < 0 {
		err = fmt.Errorf("this is Linux %s, and tcpverbs needs %d.%d or later", release, oldestKernel[0], oldestKernel[1])
	}
	return release, err
}

// A LibcError reports a program whose C library cannot load ours.
type LibcError struct {
	program, has string
	needs        int
}

func (e *LibcError) Error() string {
	return fmt.Sprintf("%s runs on %s, and tcpverbs needs glibc 2.%d or later", e.program, e.has, e.needs)
}

// Advice says what can be done, a line at a time.
func (e *LibcError) Advice() []string {
	return []string{"Use a system or a container image that has it. Go programs on package provider need no C library."}
}

// checkLibc judges a program by its loader, beside which glibc keeps libc.
func checkLibc(program, loader string, libs Libraries) error {
	needs := max(oldestGlibc, newestGlibcVersion(libs.Path(Front), needed))
	if strings.HasPrefix(filepath.Base(loader), "ld-musl") {
		return &LibcError{program, "musl", needs}
	}
	loader, _ = filepath.EvalSymlinks(loader) // exec reports one that is missing
	if loader == "" {
		return nil
	}
	if has := newestGlibcVersion(filepath.Join(filepath.Dir(loader), "libc.so.6"), defined); has > 0 && has < needs {
		return &LibcError{program, fmt.Sprint("glibc 2.", has), needs}
	}
	return nil
}

// newestGlibcVersion returns the greatest N of a library's versions GLIBC_2.N, or 0 if it cannot be read.
func newestGlibcVersion(path string, versions func(*elf.File) []string) (newest int) {
	library, err := elf.Open(path)
	if err != nil {
		return 0
	}
	defer library.Close()
	for _, version := range versions(library) {
		var minor int
		_, _ = fmt.Sscanf(version, "GLIBC_2.%d", &minor) // others count as 0
		newest = max(newest, minor)
	}
	return newest
}

func defined(library *elf.File) (names []string) {
	versions, _ := library.DynamicVersions() // it need have none
	for _, v := range versions {
		names = append(names, v.Name)
	}
	return names
}

func needed(library *elf.File) (names []string) {
	files, _ := library.DynamicVersionNeeds() // it need have none
	for _, file := range files {
		for _, v := range file.Needs {
			names = append(names, v.Dep)
		}
	}
	return names
}
