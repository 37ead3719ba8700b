package packetbind

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ethernet"
)

// sender is the arguments of sendmmsg. A transmit ring would save a copy, but veth and loopback then
// make one of their own into a new page, and its frames cannot be as long as TSO's.
type sender struct {
	messages [64]struct {
		unix.Msghdr
		sent uint32
	}
	frames [64]unix.Iovec
}

// Send implements link.Sender. It is given whole records, and takes whole records.
func (l *Link) Send(p []byte) (done int, _ unix.Errno) {
	const skip = ethernet.RecordSize - ethernet.OffloadSize
	for retried := false; done < len(p); {
		count := 0
		for at := done; at < len(p) && count < len(l.frames); count++ {
			length := ethernet.RecordLength(p[at:])
			l.frames[count] = unix.Iovec{Base: &p[at+skip], Len: uint64(length - skip)}
			l.messages[count].Iov, l.messages[count].Iovlen = &l.frames[count], 1
			at += length
		}
		sent, errno := l.send(count)
		switch {
		case errno == unix.EAGAIN && done == 0:
			return 0, errno
		case errno == unix.EAGAIN:
			return done, 0
		case errno == unix.ENETDOWN && !retried: // it may be old news
			sent, retried = 0, true
		case errno != 0: // as a port that is down or overrun does
			sent, l.lost = 1, l.lost+1
		}
		for i := range sent {
			done += skip + int(l.frames[i].Len)
		}
	}
	return done, 0
}

// send returns how many of the first frames have left. For one alone, the kernel need copy no headers or vectors.
func (l *Link) send(count int) (sent uintptr, errno unix.Errno) {
	if f := &l.frames[0]; count == 1 {
		_, _, errno = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(l.fd), uintptr(unsafe.Pointer(f.Base)), uintptr(f.Len), unix.MSG_DONTWAIT, 0, 0)
		return 1, errno
	}
	sent, _, errno = unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(l.fd), uintptr(unsafe.Pointer(&l.messages)), uintptr(count), unix.MSG_DONTWAIT, 0, 0)
	return sent, errno
}

// Gather implements link.Sender.
func (l *Link) Gather(parts [][]byte) (int, unix.Errno) { return l.Send(parts[0]) }
