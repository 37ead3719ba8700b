package progress

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
)

// nap sleeps without telling the Go runtime. That would take the thread's P, holding a lock on
// which the thread spins when it wakes: for ever, if it has preempted the holder.
func nap() {
	length := unix.NsecToTimespec(int64(pace.Nap))
	_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&length)), 0, 0)
}
