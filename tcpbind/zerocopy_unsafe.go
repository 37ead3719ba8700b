package tcpbind

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ZeroCopy counts one socket's MSG_ZEROCOPY sends, and the kernel's notices that
// it has let go of their memory. Those come on the socket's error queue, where any
// thread can read them; the notices of io_uring's SEND_ZC belong to one thread.
type ZeroCopy struct {
	enabled, off   bool
	Sent, Released uint32 // both wrap
}

// Usable reports whether the next send may ask for zero copy.
func (z *ZeroCopy) Usable(fd int) bool {
	if !z.enabled && !z.off {
		z.enabled = setInt(fd, unix.SOL_SOCKET, unix.SO_ZEROCOPY, 1) == nil
		z.off = !z.enabled
	}
	return !z.off
}

// Stop makes Usable false from now on.
func (z *ZeroCopy) Stop() { z.off = true }

// Busy reports whether the kernel still holds the memory of some send.
func (z *ZeroCopy) Busy() bool { return z.Sent != z.Released }

// Revoke takes back the memory of sends that are still out, by resetting the
// connection and waiting, up to limit, for the packets on their way to the NIC.
func (z *ZeroCopy) Revoke(fd int, limit time.Duration) {
	if z.Reap(fd); !z.Busy() {
		return
	}
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	// That also drops the notices, so ask what the socket still has in the kernel.
	for start := time.Now(); time.Since(start) < limit; time.Sleep(50 * time.Microsecond) {
		var info [unix.SK_MEMINFO_VARS]uint32
		size := uint32(unsafe.Sizeof(info))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 || info[unix.SK_MEMINFO_WMEM_ALLOC] == 0 {
			break
		}
	}
	z.Released = z.Sent
}

// Reap reads the notices that have come. Where the kernel had to copy after all,
// as on loopback and veth, it gives zero copy up.
func (z *ZeroCopy) Reap(fd int) {
	for z.Busy() {
		var notice struct {
			header unix.Cmsghdr
			err    unix.SockExtendedErr
			_      [unix.SizeofSockaddrInet6]byte
		}
		msg := unix.Msghdr{Control: (*byte)(unsafe.Pointer(&notice))}
		msg.SetControllen(int(unsafe.Sizeof(notice)))
		_, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if errno != 0 {
			return
		}
		if notice.err.Origin == unix.SO_EE_ORIGIN_ZEROCOPY {
			z.Released += notice.err.Data - notice.err.Info + 1 // a range of sends
			z.off = z.off || notice.err.Code&unix.SO_EE_CODE_ZEROCOPY_COPIED != 0
		}
	}
}
