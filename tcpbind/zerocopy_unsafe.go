package tcpbind

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// zeroCopy counts one socket's MSG_ZEROCOPY sends, and the kernel's notices that
// it has released their memory. Those come on the socket's error queue, where any
// thread can read them; the notices of io_uring's SEND_ZC belong to one thread.
type zeroCopy struct {
	enabled, off   bool
	sent, released uint32 // both wrap
}

// MayPin implements link.Pinner.
func (l *Link) MayPin() bool {
	if !l.enabled && !l.off {
		l.enabled = setInt(l.fd, unix.SOL_SOCKET, unix.SO_ZEROCOPY, 1) == nil
		l.off = !l.enabled
	}
	return !l.off
}

// Pinned implements link.Pinner. The kernel refuses past the memlock limit, or for memory that cannot be pinned.
func (l *Link) Pinned(accepted bool) {
	if accepted {
		l.sent++
	} else {
		l.off = true
	}
}

// Revoke implements link.Pinner. It waits for the packets that are on their way to the NIC.
func (l *Link) Revoke(limit time.Duration) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(l.fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	// That also drops the notices, so ask what the socket still has in the kernel.
	for start := time.Now(); time.Since(start) < limit; time.Sleep(50 * time.Microsecond) {
		var info [unix.SK_MEMINFO_VARS]uint32
		size := uint32(unsafe.Sizeof(info))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(l.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 || info[unix.SK_MEMINFO_WMEM_ALLOC] == 0 {
			break
		}
	}
}

// Released implements link.Pinner. Where the kernel had to copy after all,
// as on loopback and veth, it gives zero copy up.
func (l *Link) Released() bool {
	for l.sent != l.released {
		var notice struct {
			header unix.Cmsghdr
			err    unix.SockExtendedErr
			_      [unix.SizeofSockaddrInet6]byte
		}
		msg := unix.Msghdr{Control: (*byte)(unsafe.Pointer(&notice))}
		msg.SetControllen(int(unsafe.Sizeof(notice)))
		_, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(l.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if errno != 0 {
			return false
		}
		if notice.err.Origin == unix.SO_EE_ORIGIN_ZEROCOPY {
			l.released += notice.err.Data - notice.err.Info + 1 // a range of sends
			l.off = l.off || notice.err.Code&unix.SO_EE_CODE_ZEROCOPY_COPIED != 0
		}
	}
	return true
}
