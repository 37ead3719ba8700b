package tcpbind

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/netif"
)

// multicastBuffer is the socket buffer asked for. The kernel cuts it to
// net.core.rmem_max or wmem_max.
const multicastBuffer = 4 << 20

// Multicast is a UDP socket for one IP multicast group on one interface.
// Datagrams stay on the link, and reach members on this machine too.
type Multicast struct {
	socket *fds.Socket
	group  netip.AddrPort
	source []byte // a control message that sets the interface and source address
}

// OpenMulticast opens a socket that sends to group. With join it also receives
// what is sent there; any number of sockets may.
func OpenMulticast(iface netif.Interface, group netip.AddrPort, join bool) (*Multicast, error) {
	addr := group.Addr().Unmap()
	if !addr.IsMulticast() || addr.Is4() != iface.Addr.Is4() {
		return nil, fmt.Errorf("%s is not a multicast group that %s can reach: %w", addr, iface.Addr, unix.EINVAL)
	}
	fd, err := open(addr, unix.SOCK_DGRAM, unix.IPPROTO_UDP)
	if err != nil {
		return nil, err
	}
	m := &Multicast{group: netip.AddrPortFrom(addr.WithZone(strconv.Itoa(iface.Index)), group.Port())}
	if addr.Is4() {
		m.source = unix.PktInfo4(&unix.Inet4Pktinfo{Ifindex: int32(iface.Index), Spec_dst: iface.Addr.As4()})
	} else {
		m.source = unix.PktInfo6(&unix.Inet6Pktinfo{Ifindex: uint32(iface.Index), Addr: iface.Addr.As16()})
	}
	err = setInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, multicastBuffer)
	if err == nil && join {
		err = joinGroup(fd, iface.Index, m.group)
	}
	if err != nil {
		_ = fds.Close(fd)
		return nil, fmt.Errorf("multicast group %s on %s: %w", addr, iface.Name, err)
	}
	m.socket = fds.NewSocket(fd)
	return m, nil
}

func joinGroup(fd, index int, group netip.AddrPort) error {
	err := errors.Join(
		setInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		setInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, multicastBuffer),
		os.NewSyscallError("bind", unix.Bind(fd, sockaddr(group))),
	)
	if err != nil {
		return err
	}
	// MULTICAST_ALL would let in the same group from other interfaces.
	if addr := group.Addr(); addr.Is6() {
		request := &unix.IPv6Mreq{Multiaddr: addr.As16(), Interface: uint32(index)}
		_ = setInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL, 0) // from Linux 4.20
		return os.NewSyscallError("join", unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, request))
	}
	request := &unix.IPMreqn{Multiaddr: group.Addr().As4(), Ifindex: int32(index)}
	return errors.Join(
		setInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0),
		os.NewSyscallError("join", unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, request)),
	)
}

// Send sends one datagram. It never blocks: with no room it returns EAGAIN, and
// the datagram is lost.
func (m *Multicast) Send(p []byte) error {
	return m.socket.Control(func(fd int) error {
		return unix.Sendmsg(fd, p, m.source, sockaddr(m.group), unix.MSG_NOSIGNAL)
	})
}

// Receive waits for a datagram that fits in p, dropping longer ones. After Close
// it returns [net.ErrClosed].
func (m *Multicast) Receive(p []byte) (n int, from netip.AddrPort, err error) {
	for {
		var sa unix.Sockaddr
		err = m.socket.WhenReadable(func(fd int) (err error) {
			n, sa, err = unix.Recvfrom(fd, p, unix.MSG_TRUNC)
			return err
		})
		if err != nil {
			return 0, from, err
		}
		if n <= len(p) {
			return n, fds.AddrPort(sa), nil
		}
	}
}

// Close leaves the group and wakes Receive.
func (m *Multicast) Close() error { return m.socket.Close() }
