package diag

import (
	"errors"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// kernelSigsetSize is the size of the kernel's sigset_t, which is shorter
// than the C library's.
const kernelSigsetSize = 8

// stderr writes to descriptor 2 without raising SIGPIPE or SIGXFSZ. os.Stderr would end
// the host program when the reader of its pipe has gone, or its file has met "ulimit -f".
type stderr struct{}

func (stderr) Write(p []byte) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var fatal, before unix.Sigset_t
	fatal.Val[0] = 1<<(unix.SIGPIPE-1) | 1<<(unix.SIGXFSZ-1)
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &fatal, &before); err != nil {
		return 0, err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }()

	n, err := writeAll(unix.Stderr, p)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EFBIG) {
		// Take the signal that the write left pending on this thread.
		var now unix.Timespec
		_, _, _ = unix.Syscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&fatal)), 0,
			uintptr(unsafe.Pointer(&now)), kernelSigsetSize, 0, 0)
	}
	return n, err
}

func writeAll(fd int, p []byte) (int, error) {
	done := 0
	for done < len(p) {
		n, err := unix.Write(fd, p[done:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return done, err
		}
		done += n
	}
	return done, nil
}
