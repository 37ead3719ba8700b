package gsi

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

// queueSize is asked for each socket that MADs come to, since connections start and end in bursts.
const queueSize = 4 << 20

// dropped counts the process's packets for QP 1 that were no good.
var dropped atomic.Uint64

// Dropped returns how many packets for QP 1 this process has found malformed, or from a peer that is not allowed.
func Dropped() uint64 { return dropped.Load() }

// route is the two ends of a MAD's way.
type route struct{ ours, theirs netip.Addr }

// arrival is a MAD that has come.
type arrival struct {
	route
	mad.Message
}

// sender is a socket with a port of its own, so that ICMP's errors come back to this process.
type sender struct {
	*fds.Socket
	host *host.Host
	port uint16
	psn  atomic.Uint32
}

func newSender(h *host.Host) (*sender, error) {
	fd, family, err := port.Socket()
	if err != nil {
		return nil, err
	}
	s := &sender{Socket: fds.NewSocket(fd), host: h}
	var at unix.Sockaddr = &unix.SockaddrInet4{}
	if family == unix.AF_INET6 {
		at = &unix.SockaddrInet6{}
	}
	if err = unix.Bind(fd, at); err == nil {
		at, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = s.Close()
		return nil, os.NewSyscallError("bind", err)
	}
	s.port = fds.AddrPort(at).Port()
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, queueSize) // the kernel cuts it to its limit
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_RECVERR, 1)        // without these, silence tells the same later
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVERR, 1)
	return s, nil
}

// send never waits. What cannot leave counts as lost.
func (s *sender) send(r route, m mad.Message) {
	h := ibpacket.Header{
		Opcode: ibpacket.UD | ibpacket.SendOnly, DestQPN: mad.QPN, SrcQPN: mad.QPN, QKey: mad.QKey, PSN: ibpacket.PSN(s.psn.Add(1) & (1<<24 - 1)),
	}
	packet := ibpacket.End(m.Append(h.Append(nil, mad.Size)), mad.Size)
	var flow ibpacket.Flow
	flow.Set(new(r.ours.As16()), new(r.theirs.As16()), s.port)
	flow.Seal(packet, 0)

	to6 := &unix.SockaddrInet6{Addr: r.theirs.As16(), Port: port.Number}
	if r.ours.IsLinkLocalUnicast() || r.theirs.IsLinkLocalUnicast() {
		to6.ZoneId = uint32(s.host.InterfaceOf(r.ours).Index)
	}
	var to unix.Sockaddr = to6
	from := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: r.ours.As16()})
	if r.ours.Is4() && r.theirs.Is4() {
		to = &unix.SockaddrInet4{Addr: r.theirs.As4(), Port: port.Number}
		from = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: r.ours.As4()})
	}
	err := s.Control(func(fd int) error {
		if unix.Sendmsg(fd, packet, from, to, 0) == nil {
			return nil
		}
		return unix.Sendmsg(fd, packet, from, to, 0) // that may have been an earlier packet's error
	})
	if err != nil {
		s.host.Log.Debugf("rdma_cm: sending to %v: %v", r.theirs, err)
	}
}

// refusals yields each MAD of ours that found the UDP port closed, until the sender is. Its route lacks our end.
func (s *sender) refusals(yield func(arrival) bool) {
	for d := range datagrams(s.Socket, unix.MSG_ERRQUEUE) {
		for _, c := range d.control {
			isError := c.Header.Level == unix.IPPROTO_IP && c.Header.Type == unix.IP_RECVERR ||
				c.Header.Level == unix.IPPROTO_IPV6 && c.Header.Type == unix.IPV6_RECVERR
			if !isError || unix.Errno(binary.NativeEndian.Uint32(c.Data)) != unix.ECONNREFUSED {
				continue
			}
			if m, err := unwrap(d.data); err == nil && !yield(arrival{route{theirs: d.peer.Addr()}, m}) {
				return
			}
		}
	}
}

type datagram struct {
	peer    netip.AddrPort
	data    []byte
	control []unix.SocketControlMessage
}

// datagrams yields what a socket receives until it is closed. Each lasts until the next.
func datagrams(s *fds.Socket, flags int) func(func(datagram) bool) {
	return func(yield func(datagram) bool) {
		data, control := make([]byte, 2*mad.Size), make([]byte, 512)
		for {
			var d datagram
			err := s.WhenReadable(func(fd int) error {
				n, size, _, from, err := unix.Recvmsg(fd, data, control, flags)
				if err == nil {
					d.peer, d.data = fds.AddrPort(from), data[:n]
					d.control, _ = unix.ParseSocketControlMessage(control[:size])
				}
				return err
			})
			switch {
			case errors.Is(err, net.ErrClosed), errors.Is(err, unix.EBADF), errors.Is(err, unix.ENOTSOCK):
				return
			case err != nil:
				time.Sleep(firstPause)
			case !yield(d):
				return
			}
		}
	}
}

func unwrap(packet []byte) (mad.Message, error) {
	var h ibpacket.Header
	payload, err := h.Parse(packet)
	if err != nil {
		return mad.Message{}, err
	}
	if h.Opcode != ibpacket.UD|ibpacket.SendOnly || h.DestQPN != mad.QPN || h.QKey != mad.QKey {
		return mad.Message{}, errors.New("it is no MAD")
	}
	return mad.Parse(payload)
}

// decode checks a datagram that has come to one of the port's sockets.
func decode(d datagram) (a arrival, err error) {
	a.theirs = d.peer.Addr()
	for _, c := range d.control {
		switch {
		case c.Header.Level == unix.IPPROTO_IP && c.Header.Type == unix.IP_PKTINFO:
			a.ours = netip.AddrFrom4([4]byte(c.Data[8:]))
		case c.Header.Level == unix.IPPROTO_IPV6 && c.Header.Type == unix.IPV6_PKTINFO:
			a.ours = netip.AddrFrom16([16]byte(c.Data)).Unmap()
		}
	}
	var flow ibpacket.Flow
	flow.Set(new(a.theirs.As16()), new(a.ours.As16()), d.peer.Port())
	if !flow.Check(d.data, 0) {
		return a, errors.New("its ICRC is wrong")
	}
	a.Message, err = unwrap(d.data)
	return a, err
}

// inbox takes ownership of a descriptor of one of the port's sockets, for MADs.
func inbox(fd int) *fds.Socket {
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 0)          // it was set, so it can be
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueSize) // the kernel cuts it to its limit
	return fds.NewSocket(fd)
}

// arrivals yields the good MADs of an inbox until it is closed.
func arrivals(in *fds.Socket, h *host.Host) func(func(arrival) bool) {
	return func(yield func(arrival) bool) {
		for d := range datagrams(in, 0) {
			a, err := decode(d)
			if err != nil {
				dropped.Add(1)
				h.Log.Debugf("rdma_cm: dropping a packet from %v: %v", a.theirs, err)
			} else if !yield(a) {
				return
			}
		}
	}
}
