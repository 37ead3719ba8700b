// Package launch starts other programs on tcpverbs: it finds the libraries,
// works out the environment that loads them, and knows what that cannot reach.
package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The files in the libraries' folder.
const (
	Front  = "libibverbs.so.1"
	Engine = "libtcpverbs-engine.so"

	// alias is a link to Front under a name that no other folder has.
	alias = "libtcpverbs.so"
)

// Libraries is the folder that holds Front and Engine.
type Libraries string

// Path returns the path of one of the files.
func (l Libraries) Path(file string) string { return filepath.Join(string(l), file) }

// Find returns the libraries that belong to the running executable: those in
// ../lib/tcpverbs, so that an installed tree can be moved. If they are not
// there, the error says how to get them, on several lines.
func Find() (Libraries, error) {
	exe, err := os.Executable() // on Linux, with links resolved
	if err != nil {
		return "", fmt.Errorf("cannot find the libraries, since /proc does not show this executable: %w", err)
	}
	return findUnder(filepath.Dir(filepath.Dir(exe)))
}

func findUnder(prefix string) (Libraries, error) {
	libs := Libraries(filepath.Join(prefix, "lib", "tcpverbs"))
	for _, file := range []string{Front, Engine} {
		f, err := os.Open(libs.Path(file))
		if os.IsNotExist(err) {
			return "", &MissingError{File: libs.Path(file), Prefix: prefix}
		}
		if err != nil {
			return "", err
		}
		_ = f.Close() // only opened
	}
	for _, special := range []string{":", ";", "$ORIGIN", "$LIB", "$PLATFORM", "${"} {
		if strings.Contains(string(libs), special) {
			return "", fmt.Errorf("the dynamic loader cannot take a path with %q in it: move %s elsewhere", special, prefix)
		}
	}
	return libs, nil
}

// A MissingError reports a command that was installed without its libraries.
type MissingError struct{ File, Prefix string }

func (e *MissingError) Error() string { return e.File + " is missing" }

// Advice says how to get the libraries, a line at a time.
func (e *MissingError) Advice() []string {
	return []string{
		`"go install" builds the command but not its C libraries. To get them, run this`,
		"in the tcpverbs source tree (it needs gcc and Debian's libibverbs-dev):",
		"    make install PREFIX=" + QuoteShell(e.Prefix),
		`Or run "make deb" there, install that package, and use /usr/bin/tcpverbs.`,
	}
}

// KernelDevices returns the names of the kernel's RDMA devices, which the libraries hide.
func KernelDevices() (names []string) {
	paths, _ := filepath.Glob("/sys/class/infiniband/*") // the pattern is good
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}
