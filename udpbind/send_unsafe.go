package udpbind

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
)

// envelope is what a message points to.
type envelope struct {
	name     unix.RawSockaddrInet6
	part     unix.Iovec
	controls [2]struct {
		unix.Cmsghdr
		value [8]byte
	}
}

// Send implements link.Sender. It is given whole records, and takes whole records. It writes their ICRCs in place.
// What the kernel refuses for good is lost, as on any network.
func (l *Link) Send(p []byte) (done int, _ unix.Errno) {
	for done < len(p) {
		first := ibpacket.First(p[done:])
		if o := originOf(first); l.sender == nil || l.sender.origin != o {
			var err error
			if l.sender, err = l.socket.senderFor(o); err != nil {
				l.drop(first, err)
				done += len(first)
				continue
			}
		}
		n, errno := 0, unix.EIO
		if !l.sender.singly.Load() {
			n, errno = l.sendRecords(p[done:])
		}
		if errno == unix.EIO { // the interface has no checksum offload, or the route has IPsec
			l.sender.singly.Store(true)
			n, errno = len(first), l.sendSingly(first)
		}
		switch full := errno == unix.EAGAIN || errno == unix.ENOBUFS; {
		case full && done == 0:
			return 0, unix.ENOBUFS
		case full:
			return done, 0
		case errno == unix.EINVAL && len(first.Packets()) > first.Segment(): // so older kernels say it of segments
			errno = unix.EMSGSIZE
		}
		if errno != 0 {
			l.drop(first, errno)
			n = len(first)
		}
		done += n
	}
	return done, 0
}

// Gather implements link.Sender.
func (l *Link) Gather(parts [][]byte) (int, unix.Errno) { return l.Send(parts[0]) }

// sendRecords sends those at the start of p that have l's sender, and returns their length.
func (l *Link) sendRecords(p []byte) (n int, _ unix.Errno) {
	if first := ibpacket.First(p); len(first) == len(p) {
		return len(p), l.sendOne(first, first.Packets())
	}
	var messages [batchSize]message
	var envelopes [batchSize]envelope
	count := 0
	for at := 0; at < len(p) && count < batchSize && originOf(p[at:]) == l.sender.origin; count++ {
		record := ibpacket.First(p[at:])
		messages[count].Msghdr = l.address(&envelopes[count], record, record.Packets())
		at += len(record)
	}
	sent, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(l.sender.fd), uintptr(unsafe.Pointer(&messages)), uintptr(count), unix.MSG_DONTWAIT, 0, 0)
	for i := 0; errno == 0 && i < int(sent); i++ {
		n += len(ibpacket.First(p[n:]))
	}
	return n, errno
}

// sendSingly sends each packet of a record by itself. Once one has left, the rest count as sent.
func (l *Link) sendSingly(r ibpacket.Record) unix.Errno {
	packet, rest := ibpacket.Cut(r.Packets(), r.Segment())
	errno := l.sendOne(r, packet)
	for errno == 0 && len(rest) > 0 {
		if packet, rest = ibpacket.Cut(rest, r.Segment()); l.sendOne(r, packet) != 0 {
			l.lost.Add(1)
		}
	}
	return errno
}

// sendOne sends some of a record's packets as one datagram. With no controls, the kernel need copy no header or vector.
func (l *Link) sendOne(r ibpacket.Record, packets []byte) (errno unix.Errno) {
	var e envelope
	if h, fd := l.address(&e, r, packets), uintptr(l.sender.fd); h.Controllen == 0 {
		_, _, errno = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&packets[0])), uintptr(len(packets)), unix.MSG_DONTWAIT,
			uintptr(unsafe.Pointer(&e.name)), uintptr(h.Namelen))
	} else {
		_, _, errno = unix.RawSyscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&h)), unix.MSG_DONTWAIT)
	}
	return errno
}

// address seals some of a record's packets, and returns the header that sends them as one datagram.
func (l *Link) address(e *envelope, r ibpacket.Record, packets []byte) unix.Msghdr {
	segment := r.Segment()
	l.flow.Set(r.From(), r.To(), l.sender.port)
	for index, at := 0, 0; at < len(packets); index, at = index+1, at+segment {
		l.flow.Seal(packets[at:min(at+segment, len(packets))], index)
	}
	e.part.Base, e.part.Len = &packets[0], uint64(len(packets))
	h := unix.Msghdr{Name: (*byte)(unsafe.Pointer(&e.name)), Namelen: unix.SizeofSockaddrInet6, Iov: &e.part, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&e.controls))}
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&e.name.Port))[:], ibpacket.Port)
	class := unix.Cmsghdr{Level: unix.SOL_IPV6, Type: unix.IPV6_TCLASS, Len: unix.SizeofCmsghdr + 4}
	if l.sender.is4 {
		e.name.Family, h.Namelen, class.Level, class.Type = unix.AF_INET, unix.SizeofSockaddrInet4, unix.SOL_IP, unix.IP_TOS
		(*unix.RawSockaddrInet4)(unsafe.Pointer(&e.name)).Addr = [4]byte(r.To()[12:])
	} else {
		e.name.Family, e.name.Addr, e.name.Scope_id = unix.AF_INET6, *r.To(), uint32(l.socket.config.Zone)
	}
	controls := 0
	if len(packets) > segment {
		e.controls[0].Cmsghdr = unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT, Len: unix.SizeofCmsghdr + 2}
		binary.NativeEndian.PutUint16(e.controls[0].value[:], uint16(segment))
		controls++
	}
	if r.TrafficClass() != ibpacket.ECT {
		e.controls[controls].Cmsghdr = class
		binary.NativeEndian.PutUint32(e.controls[controls].value[:], uint32(r.TrafficClass()))
		controls++
	}
	h.Controllen = uint64(controls) * uint64(unsafe.Sizeof(e.controls[0]))
	return h
}
