package fds

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DialUnix connects to a listener from [ListenUnix], without waiting. Errors are bare errnos.
func DialUnix(to unix.Sockaddr) (int, error) {
	return Open(func() (int, error) {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return -1, err
		}
		if err := unix.Connect(fd, to); err != nil {
			_ = unix.Close(fd)
			return -1, err
		}
		return fd, nil
	})
}

// SameUser reports whether the peer of a Unix connection is known to be of our own user.
func SameUser(conn int) bool {
	peer, err := unix.GetsockoptUcred(conn, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid() && !standsForOthers(peer.Uid)
}

// standsForOthers reports whether uid is also how this process sees every user from outside its user namespace.
func standsForOthers(uid uint32) bool {
	overflow, err := ReadFile("/proc/sys/kernel/overflowuid")
	if err != nil {
		overflow = []byte("65534")
	}
	if strconv.FormatUint(uint64(uid), 10) != strings.TrimSpace(string(overflow)) {
		return false
	}
	mapped, _ := ReadFile("/proc/self/uid_map")
	return !slices.Equal(strings.Fields(string(mapped)), []string{"0", "0", "4294967295"})
}
