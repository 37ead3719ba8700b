package netif

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// refuseNetlink does to this thread what RestrictAddressFamilies does to a service.
func refuseNetlink() error {
	const load, equals, give = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	const call, firstArg = 0, 16 // in struct seccomp_data
	filter := []unix.SockFilter{
		{Code: load, K: call}, {Code: equals, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArg}, {Code: equals, K: unix.AF_NETLINK, Jf: 1},
		{Code: give, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)}, {Code: give, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}
