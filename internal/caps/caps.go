// Package caps reads the process's capabilities.
package caps

import (
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

var inFirstUserNamespace = sync.OnceValue(func() bool {
	text, err := fds.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(text)), []string{"0", "0", "4294967295"})
})

// Global reports whether the process has a capability over the whole machine, and not only in a user namespace.
func Global(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0 && inFirstUserNamespace()
}
