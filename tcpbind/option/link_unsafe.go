package option

import (
	"cmp"
	"encoding/binary"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// Link is a socket whose segments carry the option. Each frame is a message with MSG_EOR, so that none shares a segment.
type Link struct {
	link.Link
	writer *Writer
	index  int
	table  *table

	sent, listed uint32 // positions
	// Frames from oldest may be unacknowledged, and those from next are not wholly sent.
	oldest, next, tail uint32

	messages [batch]struct {
		unix.Msghdr
		sent uint32
	}
	vectors []unix.Iovec
}

const batch = 32

// NewLink takes over a socket that was marked. It is to be sent a greeting of so many bytes, and then only frames.
func (w *Writer) NewLink(fd, greeting int) (*Link, error) {
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
	position, segments, err2 := written(fd)
	if err = cmp.Or(err, err2); err != nil {
		return nil, err
	}
	l := &Link{Link: tcpbind.NewLink(fd), writer: w, sent: position, listed: position}
	if l.index, err = w.claim(); err != nil {
		return nil, err
	}
	l.table = &w.tables[l.index]
	*l.table = table{}
	for i := range l.table.frames {
		l.table.frames[i].start = position
	}
	if greeting > 0 {
		l.list(uint32(greeting), [8]byte{})
	}
	l.table.counted.Store(segments)
	l.table.cookie.Store(cookie)
	if err := w.setMark(fd, uint32(l.index)+1); err != nil {
		w.release(l.index)
		return nil, err
	}
	return l, nil
}

// written returns the position of a socket's next byte, and how many data segments it has sent.
func written(fd int) (position, segments uint32, err error) {
	for acked := ^uint64(0); ; {
		queued, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		info, err2 := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err = cmp.Or(err, err2); err != nil {
			return 0, 0, err
		} else if info.Bytes_acked == acked { // so the two agree
			return uint32(acked) + uint32(queued), info.Data_segs_out, nil
		}
		acked = info.Bytes_acked
	}
}

// NoRoom returns how many data segments have left without the option, since others had taken its room.
func (l *Link) NoRoom() uint32 {
	info, err := unix.GetsockoptTCPInfo(l.FD(), unix.IPPROTO_TCP, unix.TCP_INFO)
	count := l.table.noRoom.Load()
	if err == nil && l.table.hadRoom.Load() == 0 {
		count += uint32(max(0, int32(info.Data_segs_out-l.table.counted.Load())))
	}
	return count
}

func (l *Link) frame(i uint32) *entry { return &l.table.frames[i%entries] }

func (l *Link) list(length uint32, fields [8]byte) {
	*l.frame(l.tail) = entry{l.listed, length, fields}
	l.listed, l.tail = l.listed+length, l.tail+1
	l.table.tail.Store(l.tail)
}

// hasRoom reports whether the table can take a frame. No event tells of the acknowledgement that makes room.
func (l *Link) hasRoom() bool {
	if l.tail-l.oldest == window-1 {
		queued, _ := unix.IoctlGetInt(l.FD(), unix.SIOCOUTQ)
		for l.oldest != l.next && l.sent-l.frame(l.oldest).start-l.frame(l.oldest).length >= uint32(queued) {
			l.oldest++
		}
	}
	return l.tail-l.oldest < window-1
}

// cursor is a place in some parts.
type cursor struct {
	parts [][]byte
	at    int
}

// take passes over up to n bytes of one part, and returns them.
func (c *cursor) take(n uint32) []byte {
	p := c.parts[0][c.at:]
	if int(n) < len(p) {
		c.at += int(n)
		return p[:n]
	}
	c.parts, c.at = c.parts[1:], 0
	return p
}

// Send implements link.Sender.
func (l *Link) Send(p []byte) (int, unix.Errno) { return l.Gather([][]byte{p}) }

// Gather implements link.Sender. The parts end with a frame, and cut no header that is new.
func (l *Link) Gather(parts [][]byte) (done int, _ unix.Errno) {
	for c := (cursor{parts: parts}); len(c.parts) > 0; {
		count, offered := l.prepare(&c)
		sent, errno := uintptr(0), unix.ENOBUFS
		if count > 0 {
			sent, _, errno = unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(l.FD()), uintptr(unsafe.Pointer(&l.messages)), uintptr(count), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
		}
		if errno != 0 && done == 0 {
			return 0, errno
		} else if errno != 0 {
			break
		}
		for i := range sent {
			n, f := l.messages[i].sent, l.frame(l.next)
			done, offered, l.sent = done+int(n), offered-int(n), l.sent+n
			if l.sent == f.start+f.length {
				l.next++
			}
		}
		if offered > 0 {
			break
		}
	}
	return done, 0
}

// prepare makes a message of each of the next frames, and lists those that are new.
func (l *Link) prepare(c *cursor) (count, bytes int) {
	var firsts [batch + 1]int
	l.vectors = l.vectors[:0]
	for at := l.sent; count < batch && len(c.parts) > 0; count++ {
		if at == l.listed {
			if !l.hasRoom() {
				break
			}
			h := c.parts[0][c.at:]
			headers := framing.HeaderSize + h[14]
			l.list(uint32(headers)+binary.BigEndian.Uint32(h[8:]), [8]byte{h[0], h[2], h[3], h[5], h[6], h[7], h[4], headers})
		}
		for f := l.frame(l.next + uint32(count)); at != f.start+f.length; {
			p := c.take(f.start + f.length - at)
			l.vectors = append(l.vectors, unix.Iovec{Base: &p[0], Len: uint64(len(p))})
			at, bytes = at+uint32(len(p)), bytes+len(p)
		}
		firsts[count+1] = len(l.vectors)
	}
	for i := range count {
		l.messages[i].Msghdr = unix.Msghdr{Iov: &l.vectors[firsts[i]], Iovlen: uint64(firsts[i+1] - firsts[i]), Flags: unix.MSG_EOR}
	}
	return count, bytes
}

// Abort implements link.Link.
func (l *Link) Abort() {
	l.Link.Abort()
	l.writer.release(l.index)
}

// Close implements link.Link. What the socket has no room for now leaves later, without the option.
func (l *Link) Close(rest []byte, limit time.Duration) <-chan struct{} {
	if len(rest) > 0 {
		n, _ := l.Send(rest)
		rest = rest[n:]
	}
	delivered := l.Link.Close(rest, limit)
	go func() {
		<-delivered
		l.writer.release(l.index)
	}()
	return delivered
}
