package lab

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// InOwnCgroup calls f, whose programs start in a new cgroup.
func (l *Lab) InOwnCgroup(f func() error) error {
	const mount = "/run/cgroup"
	if os.Mkdir(mount, 0o755) == nil {
		if err := unix.Mount("none", mount, "cgroup2", 0, ""); err != nil {
			return os.NewSyscallError("mounting cgroup2", err)
		}
	}
	dir, err := os.MkdirTemp(mount, "tcpverbs-bench")
	if err != nil {
		return err
	}
	if l.cgroup, err = os.Open(dir); err == nil {
		err = errors.Join(f(), l.cgroup.Close())
	}
	l.cgroup = nil
	return errors.Join(err, os.Remove(dir))
}
