// Package packetbind is the link of a raw packet QP: a packet socket, as a stream of package
// ethernet's records.
//
// It is no promised API, and may change in any release.
package packetbind

import (
	"cmp"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Link is a packet socket on one interface. It has one caller at a time.
type Link struct {
	fd, index int
	loopback  bool
	lost      uint64

	receiver
	sender
}

// Open returns a link that sends, and receives nothing until it has a filter.
func Open(index int) (*Link, error) {
	fd, err := fds.Open(func() (int, error) {
		return unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	})
	if errors.Is(err, unix.EPERM) {
		return nil, fault.New(unix.EPERM, "a raw packet QP needs CAP_NET_RAW; run as root, or on interfaces of your own under \"unshare -rn\"")
	} else if err != nil {
		return nil, os.NewSyscallError("making a packet socket", err)
	}
	l := &Link{fd: fd, index: index}
	if err := l.setUp(); err != nil {
		_ = fds.Close(fd)
		return nil, err
	}
	return l, nil
}

func (l *Link) setUp() error {
	if err := cmp.Or(l.set(unix.PACKET_VNET_HDR, 1), l.set(unix.PACKET_VERSION, unix.TPACKET_V2), l.bind(0)); err != nil {
		return os.NewSyscallError("setting up a packet socket", err)
	}
	name, _ := unix.Getsockname(l.fd)
	addr, ok := name.(*unix.SockaddrLinklayer)
	if !ok || addr.Hatype != unix.ARPHRD_ETHER && addr.Hatype != unix.ARPHRD_LOOPBACK {
		return fault.New(unix.EOPNOTSUPP, "the device's interface does not carry Ethernet frames; name another in TCPVERBS_ADDR")
	}
	l.loopback = addr.Hatype == unix.ARPHRD_LOOPBACK
	// Before Linux 5.17 this needs CAP_NET_ADMIN. Without it only sniffers see our frames leave.
	_ = unix.SetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_MARK, ethernet.Mark)
	return nil
}

func (l *Link) set(option, value int) error {
	return unix.SetsockoptInt(l.fd, unix.SOL_PACKET, option, value)
}

func (l *Link) bind(protocol uint16) error {
	return unix.Bind(l.fd, &unix.SockaddrLinklayer{Ifindex: l.index, Protocol: protocol<<8 | protocol>>8})
}

// Filter has the kernel pass the frames of a cover, and as few others as it has room to tell apart.
// Only a sniffer sees what the host's own stack sends.
func (l *Link) Filter(cover ethernet.Cover, sniffer bool) error {
	outgoing := ethernet.MarkedOutgoing
	if l.loopback { // each frame comes back in
		outgoing = ethernet.NoOutgoing
	} else if sniffer {
		outgoing = ethernet.AllOutgoing
	}
	widened, err := l.attach(cover, outgoing)
	if err == nil && widened {
		_, err = l.attach(cover, outgoing) // in the room that the old filter has left
	}
	if err == nil && l.ring == nil {
		err = l.mapRing()
	}
	if err == nil {
		err = l.bind(unix.ETH_P_ALL)
	}
	return os.NewSyscallError("filtering a packet socket", err)
}

// attach replaces the filter. The old and the new must fit in net.core.optmem_max together, which is
// 20 KiB before Linux 6.9, so it may have to settle for a wider cover.
func (l *Link) attach(cover ethernet.Cover, outgoing ethernet.Outgoing) (widened bool, err error) {
	for {
		code := cover.Filter(outgoing)
		err := unix.SetsockoptSockFprog(l.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]})
		wider, ok := cover.Wider()
		if !errors.Is(err, unix.ENOMEM) || !ok {
			return widened, err
		}
		cover, widened = wider, true
	}
}

// Membership is frames that the interface's own filter might keep out: those of a PACKET_MR_ type.
type Membership struct {
	Type uint16
	MAC  [6]byte
}

// Subscribe has the interface let such frames in, or takes one such request back.
func (l *Link) Subscribe(m Membership, on bool) error {
	request, option := unix.PacketMreq{Ifindex: int32(l.index), Type: m.Type, Alen: uint16(len(m.MAC))}, unix.PACKET_DROP_MEMBERSHIP
	copy(request.Address[:], m.MAC[:])
	if on {
		option = unix.PACKET_ADD_MEMBERSHIP
	}
	return os.NewSyscallError("changing the interface's address filter", unix.SetsockoptPacketMreq(l.fd, unix.SOL_PACKET, option, &request))
}

// Lost returns how many frames have been dropped below the QP, either way.
func (l *Link) Lost() uint64 {
	if stats, err := unix.GetsockoptTpacketStats(l.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil { // which clears them
		l.lost += uint64(stats.Drops)
	}
	return l.lost
}

// FD implements link.Link.
func (l *Link) FD() int { return l.fd }

// Abort implements link.Link.
func (l *Link) Abort() { l.Close(nil, 0) }

// Close implements link.Link. It drops the frames that have not left. The kernel takes milliseconds to close a packet socket.
func (l *Link) Close([]byte, time.Duration) <-chan struct{} {
	fd, ring, closed := l.fd, l.ring, make(chan struct{})
	l.fd, l.ring = -1, nil
	go func() {
		defer close(closed)
		_ = fds.Close(fd)
		if ring != nil {
			_ = unix.Munmap(ring) // it is whole, and ours
		}
	}()
	return closed
}
