package option

import (
	"errors"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/process"
)

// Check says which privileges the process lacks, if any.
func Check() error {
	var lacking []string
	for _, c := range []struct {
		name string
		bit  int
	}{{"CAP_BPF", unix.CAP_BPF}, {"CAP_PERFMON", unix.CAP_PERFMON}, {"CAP_NET_ADMIN", unix.CAP_NET_ADMIN}} {
		if !process.Capable(c.bit) && !process.Capable(unix.CAP_SYS_ADMIN) {
			lacking = append(lacking, c.name)
		}
	}
	if lacking != nil {
		return fault.New(unix.EPERM, "the process lacks %s; those of a user namespace do not count", strings.Join(lacking, ", "))
	}
	return nil
}

// ownCgroup returns the folder of the process's cgroup, of version 2.
func ownCgroup() (string, error) {
	groups, _ := fds.ReadFile("/proc/self/cgroup")
	mounts, _ := fds.ReadFile("/proc/self/mountinfo")
	_, own, _ := strings.Cut("\n"+string(groups), "\n0::")
	own, _, _ = strings.Cut(own, "\n")
	for line := range strings.Lines(string(mounts)) {
		const root, point = 3, 4
		if fields := strings.Fields(line); strings.Contains(line, " - cgroup2 ") {
			var fs unix.Statfs_t
			below, ok := strings.CutPrefix(own+"/", strings.TrimSuffix(fields[root], "/")+"/")
			if dir := path.Join(fields[point], below); ok && unix.Statfs(dir, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC {
				return dir, nil
			}
		}
	}
	return "", errors.New("no cgroup2 file system that has the process's cgroup is mounted")
}
