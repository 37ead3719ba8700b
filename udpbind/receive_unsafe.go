package udpbind

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
)

const (
	// batchSize is how many datagrams one system call takes.
	batchSize = 8
	// After a datagram of bulkFrom bytes the next is read alone, which spares it two copies.
	bulkFrom    = 8 << 10
	maxDatagram = ibpacket.MaxRecord - ibpacket.HeadSize
)

// message is struct mmsghdr.
type message struct {
	unix.Msghdr
	length uint32
}

// reader is the arguments of recvmmsg, and what it knows from the last.
type reader struct {
	messages [batchSize]message
	parts    [batchSize]unix.Iovec
	names    [batchSize]unix.RawSockaddrInet6
	controls [batchSize][160 / 8]uint64
	buffers  *[batchSize][maxDatagram]byte

	crowded bool     // the last look found a small datagram
	owned   [16]byte // the last destination that was the device's
	flow    ibpacket.Flow
}

func (r *reader) init() {
	r.buffers, r.owned = new([batchSize][maxDatagram]byte), [16]byte{0: 0xFF}
	for i := range r.messages {
		m := &r.messages[i]
		r.parts[i] = unix.Iovec{Base: &r.buffers[i][0], Len: maxDatagram}
		m.Name, m.Iov, m.Iovlen, m.Control = (*byte)(unsafe.Pointer(&r.names[i])), &r.parts[i], 1, (*byte)(unsafe.Pointer(&r.controls[i]))
		r.rearm(i)
	}
}

func (r *reader) rearm(i int) {
	r.messages[i].Namelen, r.messages[i].Controllen = unix.SizeofSockaddrInet6, uint64(unsafe.Sizeof(r.controls[i]))
}

// read looks at the socket once, and reports whether there was anything. If the first datagram is all for own, which
// may be nil, it becomes a record of n bytes in p. The caller holds s.reading.
func (s *Socket) read(own *Link, p []byte) (n int, found bool) {
	r, first := &s.reader, s.reader.buffers[0][:]
	if own != nil {
		first = p[ibpacket.HeadSize:ibpacket.MaxRecord]
	}
	r.parts[0].Base = &first[0]
	s.reads.Add(1)
	count := r.receive(s.config.FD)
	r.crowded = count > 0 && r.messages[count-1].length < bulkFrom
	for i := range count {
		var head ibpacket.Head
		datagram, port, segment := r.describe(i, &head)
		if i == 0 {
			datagram = first[:len(datagram)]
		}
		if s.sort(own, &head, port, segment, datagram) {
			n = len(head.Append(p[:0], segment)) + len(datagram)
			ibpacket.Record(p[:n]).SetLength()
		}
		own = nil
		r.rearm(i)
	}
	return n, count > 0
}

func (r *reader) receive(fd int) int {
	first := unsafe.Pointer(&r.messages)
	if r.crowded {
		if count, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(first), batchSize, unix.MSG_DONTWAIT, 0, 0); errno == 0 {
			return int(count)
		}
	} else if n, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(first), unix.MSG_DONTWAIT); errno == 0 {
		r.messages[0].length = uint32(n)
		return 1
	}
	return 0
}

// describe reads what the kernel has said of a datagram: its addresses and source port, and the size of its packets.
func (r *reader) describe(i int, head *ibpacket.Head) (datagram []byte, port uint16, segment int) {
	m, name := &r.messages[i], &r.names[i]
	port, head.From, segment = binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&name.Port))[:]), name.Addr, int(m.length)
	if name.Family == unix.AF_INET {
		head.From = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(name)).Addr).As16()
	}
	for control := unsafe.Slice(m.Control, m.Controllen); len(control) >= unix.SizeofCmsghdr; {
		h, data := (*unix.Cmsghdr)(unsafe.Pointer(&control[0])), control[unix.SizeofCmsghdr:]
		switch [2]int32{h.Level, h.Type} {
		case [2]int32{unix.SOL_UDP, unix.UDP_GRO}:
			segment = min(segment, int(binary.NativeEndian.Uint32(data)))
		case [2]int32{unix.SOL_IP, unix.IP_PKTINFO}:
			head.To = netip.AddrFrom4([4]byte(data[8:])).As16()
		case [2]int32{unix.SOL_IPV6, unix.IPV6_PKTINFO}:
			head.To = [16]byte(data)
		case [2]int32{unix.SOL_IP, unix.IP_TOS}:
			head.TrafficClass = data[0]
		case [2]int32{unix.SOL_IPV6, unix.IPV6_TCLASS}:
			head.TrafficClass = uint8(binary.NativeEndian.Uint32(data))
		}
		control = control[min(len(control), int(h.Len+7)&^7):]
	}
	return r.buffers[i][:m.length], port, segment
}

// sort puts a datagram's good packets in their links' inboxes. If all are for own it leaves them, and says so.
func (s *Socket) sort(own *Link, head *ibpacket.Head, port uint16, segment int, datagram []byte) (kept bool) {
	r := &s.reader
	if segment < ibpacket.BTHSize || head.To != r.owned && !s.config.Owns(netip.AddrFrom16(head.To).Unmap()) {
		s.bad.Add(1)
		return false
	}
	r.owned = head.To
	r.flow.Set(&head.From, &head.To, port)
	var run *Link // has the packets from start on
	start := 0
	for index, at := 0, 0; at < len(datagram); index, at = index+1, at+segment {
		to := s.addressee(run, datagram[at:min(at+segment, len(datagram))], index)
		if to != run && run != nil {
			run.put(head, segment, datagram[start:at])
		}
		if to != run {
			run, start = to, at
		}
	}
	if kept = run != nil && run == own && start == 0; !kept && run != nil {
		run.put(head, segment, datagram[start:])
	}
	return kept
}

// addressee returns the link of a packet, which is likely that of the one before, or nil for a bad one.
func (s *Socket) addressee(likely *Link, packet []byte, index int) *Link {
	if !s.reader.flow.Check(packet, index) {
		likely = nil
	} else if qpn := ibpacket.DestQPN(packet); likely == nil || likely.qpn != qpn {
		likely = s.links[qpn]
	}
	if likely == nil {
		s.bad.Add(1)
	}
	return likely
}
