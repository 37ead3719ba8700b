// Package process asks the kernel what this process is called, and what it may do.
package process

import (
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Command returns its name, or "" where there is no /proc.
func Command() string {
	text, _ := fds.ReadFile("/proc/self/comm")
	return strings.TrimSuffix(string(text), "\n")
}

// UnderSeccomp reports whether the calling thread has a seccomp filter. One may answer
// an unusual system call by killing the process, and cannot be asked first.
func UnderSeccomp() bool {
	mode, _ := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0)
	return mode > 0
}

var inFirstUserNamespace = sync.OnceValue(func() bool {
	text, err := fds.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(text)), []string{"0", "0", "4294967295"})
})

// Capable reports whether the process has a capability over the whole machine, and not only in a user namespace.
func Capable(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0 && inFirstUserNamespace()
}
