package packetbind

import (
	"cmp"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ethernet"
)

// The ring is of version 2, which hands over each frame at once: version 3 waits for a block to
// fill. A frame that is too long for a slot waits whole in the socket's ordinary queue.
const slotSize, slots, blockSize, queueSize = 2048, 2048, 64 << 10, 4 << 20

type receiver struct {
	ring    []byte
	next    int
	long    []byte
	pending []byte // records that the last call had no room for; their slot is kept, so the socket stays readable
}

func (l *Link) mapRing() (err error) {
	if unix.SetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueSize) != nil {
		_ = unix.SetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueSize) // cut to net.core.rmem_max
	}
	request := unix.TpacketReq{Block_size: blockSize, Block_nr: slots * slotSize / blockSize, Frame_size: slotSize, Frame_nr: slots}
	if err := cmp.Or(l.set(unix.PACKET_COPY_THRESH, 1), unix.SetsockoptTpacketReq(l.fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &request)); err != nil {
		return err
	}
	if l.ring, err = unix.Mmap(l.fd, 0, slots*slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		_ = unix.SetsockoptTpacketReq(l.fd, unix.SOL_PACKET, unix.PACKET_RX_RING, new(unix.TpacketReq))
		return err
	}
	return unix.Madvise(l.ring, unix.MADV_DONTFORK) // a child's copy would keep the socket open
}

// Receive implements link.Receiver. It makes no system call for frames that fit the ring.
func (l *Link) Receive(p []byte) (int, unix.Errno) {
	out := l.pending
	if len(out) == 0 {
		out = p[:0:len(p)]
		for more := l.ring != nil; more; {
			if out, more = l.take(out); more && len(out) <= len(p) {
				l.release()
			}
			more = more && len(out)+slotSize <= len(p)
		}
		if len(out) == 0 {
			return 0, unix.EAGAIN
		} else if len(out) <= len(p) {
			return len(out), 0
		}
	}
	n := copy(p, out)
	l.pending = out[n:]
	if len(l.pending) == 0 {
		l.release()
	}
	return n, 0
}

// Scatter implements link.Receiver. It follows the poller's word, which may have been of an error.
func (l *Link) Scatter(parts [][]byte) (int, unix.Errno) {
	n, errno := l.Receive(parts[0])
	if n == 0 {
		_, _ = unix.GetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_ERROR) // clears it: the interface went down
	}
	return n, errno
}

// take appends the records of the next slot, and reports whether the kernel had filled it.
func (l *Link) take(out []byte) (_ []byte, filled bool) {
	slot := l.ring[l.next*slotSize:][:slotSize]
	h := (*unix.Tpacket2Hdr)(unsafe.Pointer(&slot[0]))
	status := atomic.LoadUint32(&h.Status)
	if status&unix.TP_STATUS_USER == 0 {
		return out, false
	}
	a := ethernet.Arrival{
		Frame: slot[h.Mac:][:h.Snaplen], Offload: *(*ethernet.Offload)(unsafe.Pointer(&slot[h.Mac-ethernet.OffloadSize])),
		Tagged: status&unix.TP_STATUS_VLAN_VALID != 0, TagProtocol: h.Vlan_tpid, Tag: h.Vlan_tci, Time: int64(h.Sec)*int64(time.Second) + int64(h.Nsec),
	}
	if status&unix.TP_STATUS_COPY != 0 {
		a.Frame = l.readLong(int(h.Len))
	}
	ok := len(a.Frame) == int(h.Len)
	if ok {
		out, ok = a.AppendTo(out)
	}
	if !ok {
		l.lost++
	}
	return out, true
}

func (l *Link) status() *uint32 {
	return &(*unix.Tpacket2Hdr)(unsafe.Pointer(&l.ring[l.next*slotSize])).Status
}

func (l *Link) release() {
	atomic.StoreUint32(l.status(), unix.TP_STATUS_KERNEL)
	l.next = (l.next + 1) % slots
}

// Pending reports whether there is input.
func (l *Link) Pending() bool {
	return l.ring != nil && atomic.LoadUint32(l.status())&unix.TP_STATUS_USER != 0
}

func (l *Link) readLong(length int) []byte {
	length += ethernet.OffloadSize
	if len(l.long) < length {
		l.long = make([]byte, 2*length)
	}
	n, err := unix.Read(l.fd, l.long)
	if err == unix.ENETDOWN { // which came in place of the frame
		n, _ = unix.Read(l.fd, l.long)
	}
	return l.long[ethernet.OffloadSize:max(n, ethernet.OffloadSize)]
}
