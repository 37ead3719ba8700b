package udpbind

import (
	"errors"
	"net/netip"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

// origin picks a sender. Packets for two processes of a host leave from two UDP ports: receive offload joins
// those of one flow, and the host steers by the first.
type origin struct {
	addr [16]byte
	seat uint32
}

func originOf(r ibpacket.Record) origin {
	return origin{*r.From(), ibpacket.DestQPN(r.Packets()) / port.QPs}
}

// sender is a socket that only sends. It is never connected, since that would give its packets IP identifications.
type sender struct {
	origin
	fd     int
	port   uint16
	is4    bool
	singly atomic.Bool // the kernel will not segment for it
}

func (s *Socket) senderFor(o origin) (*sender, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from := s.senders[o]; from != nil {
		return from, nil
	}
	addr := netip.AddrFrom16(o.addr).Unmap()
	from := &sender{origin: o, is4: addr.Is4()}
	family, level, fragments, class := unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_TCLASS
	var at unix.Sockaddr = &unix.SockaddrInet6{Addr: o.addr, ZoneId: uint32(s.config.Zone)}
	if from.is4 {
		family, level, fragments, class, at = unix.AF_INET, unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_TOS, &unix.SockaddrInet4{Addr: addr.As4()}
	}
	fd, err := fds.Open(func() (int, error) {
		return unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	})
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, level, fragments, unix.IP_PMTUDISC_DO), unix.SetsockoptInt(fd, level, class, ibpacket.ECT),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, bufferSize), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0),
		unix.Bind(fd, at),
	)
	if err == nil {
		at, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = fds.Close(fd)
		return nil, err
	}
	from.fd = fd
	if from.is4 {
		from.port = uint16(at.(*unix.SockaddrInet4).Port)
	} else {
		from.port = uint16(at.(*unix.SockaddrInet6).Port)
	}
	s.senders[o] = from
	return from, nil
}

// drop counts a record that cannot be sent, and explains the first of each cause.
func (l *Link) drop(r ibpacket.Record, why error) {
	l.lost.Add(uint64((len(r.Packets()) + r.Segment() - 1) / r.Segment()))
	s := l.socket
	errno, _ := errors.AsType[unix.Errno](why)
	s.mu.Lock()
	news := !s.warned[errno]
	s.warned[errno] = true
	s.mu.Unlock()
	if to := netip.AddrFrom16(*r.To()).Unmap(); news && errno == unix.EMSGSIZE {
		s.config.Log.Warnf("a RoCE packet of %d bytes is too long for the path to %v; lower the QP's path_mtu, or the interface's MTU", r.Segment(), to)
	} else if news {
		s.config.Log.Warnf("cannot send RoCE packets to %v: %v", to, why)
	}
}
