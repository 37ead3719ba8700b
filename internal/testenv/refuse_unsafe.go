package testenv

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Refuse makes a system call fail for good, in the whole process and in the programs that it starts.
// With args it does so only if each matches: they are pairs of an argument's index and its low 32 bits.
func Refuse(errno unix.Errno, call uint32, args ...[2]uint32) error {
	return refuse(unix.SECCOMP_FILTER_FLAG_TSYNC, errno, call, args)
}

// RefuseOnThread is Refuse for one thread, to which the goroutine must stay locked until it ends.
func RefuseOnThread(errno unix.Errno, call uint32, args ...[2]uint32) error {
	return refuse(0, errno, call, args)
}

func refuse(flags uintptr, errno unix.Errno, call uint32, args [][2]uint32) error {
	const firstArg = 16 // in struct seccomp_data, after the call's number at 0
	var filter []unix.SockFilter
	match := func(offset, value uint32, left int) {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jf: uint8(2*left + 1)})
	}
	match(0, call, len(args))
	for i, arg := range args {
		match(firstArg+8*arg[0], arg[1], len(args)-1-i)
	}
	filter = append(filter,
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if failure != 0 {
		return os.NewSyscallError("seccomp", failure)
	}
	return nil
}
