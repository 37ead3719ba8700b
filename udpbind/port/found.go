package port

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
)

const (
	firstSize = 160 // a process with rdma_cm takes two seats
	leastSize = 32  // of a pool that comes after another
)

var errFull = fault.New(unix.EADDRINUSE, "UDP port %d has no socket left for this process: too many others use RoCE here, "+
	"or a firewall drops the port's packets on the loopback interface", Number)

// founder is a pool in the making.
//
// The kernel fills a closed socket's place in the group with the last one. So if a pool has n sockets, those
// with an index below n never move, whatever becomes of other pools. They are its seats. The rest only keep
// the group long enough.
type founder struct {
	sockets []int
	at      map[int]int // the sockets that never move, by index
}

// found makes a pool.
func found() (*pool, error) {
	f := founder{at: map[int]int{}}
	defer func() {
		for _, fd := range f.sockets {
			_ = fds.Close(fd) // nothing waits to be sent
		}
	}()
	for size := firstSize; len(f.at) < leastSize && len(f.sockets) < Indexes; size = min(size+leastSize, Indexes) {
		first := len(f.sockets)
		for len(f.sockets) < size {
			fd, err := bindSocket()
			if err != nil {
				return nil, err
			}
			f.sockets = append(f.sockets, fd)
		}
		if err := f.locate(first); err != nil {
			return nil, err
		}
	}
	if len(f.at) < 2 {
		return nil, errFull
	}
	return newPool(f.at, f.sockets)
}

func udpSocket(family int) (int, error) {
	return fds.Open(func() (int, error) {
		return unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	})
}

// Socket returns an unbound socket for RoCE's packets, and its family, which is as for [Seat.Family].
// Its packets have Don't Fragment, and so the IP identification 0 while it is not connected.
func Socket() (fd, family int, err error) {
	family = unix.AF_INET6
	if fd, err = udpSocket(family); errors.Is(err, unix.EAFNOSUPPORT) {
		family = unix.AF_INET
		fd, err = udpSocket(family)
	}
	if err != nil {
		return -1, 0, os.NewSyscallError("socket", err)
	}
	err = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO)
	if family == unix.AF_INET6 {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0),
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO))
	}
	if err != nil {
		_ = fds.Close(fd)
		return -1, 0, os.NewSyscallError("setsockopt", err)
	}
	return fd, family, nil
}

// bindSocket adds a socket to the group.
func bindSocket() (int, error) {
	fd, family, err := Socket()
	if err != nil {
		return -1, err
	}
	on := func(level, option int) {
		err = errors.Join(err, os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, 1)))
	}
	on(unix.SOL_SOCKET, unix.SO_REUSEPORT)
	// The kernel asks any socket of the group whether to merge. Before Linux 5.0 it never does.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	on(unix.IPPROTO_IP, unix.IP_PKTINFO)
	var wildcard unix.Sockaddr = &unix.SockaddrInet4{Port: Number}
	if family == unix.AF_INET6 {
		on(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO)
		on(unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX) // RoCE relies on its ICRC
		wildcard = &unix.SockaddrInet6{Port: Number}
	}
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, wildcard))
	}
	if err == nil {
		return fd, nil
	}
	_ = fds.Close(fd)
	if errors.Is(err, unix.EADDRINUSE) {
		err = fault.New(unix.EADDRINUSE, "RoCE needs UDP port %d, and %s has it. Give this program an address of its own: run it in a "+
			"container, or in a network namespace with a macvlan or ipvlan interface", Number, rival())
	}
	return -1, err
}

// locate finds which of the indexes from first on are our sockets. Nothing tells a socket's index, so it sends a probe to each.
func (f *founder) locate(first int) error {
	if err := steer(f.sockets[0], 0); err != nil {
		return err
	}
	sender, err := udpSocket(unix.AF_INET)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer fds.Close(sender)
	// A probe is an empty datagram with a Q_Key of our own. Its QP number is neither 0 nor 1, and it has no ICRC, so others drop it.
	h := ibpacket.Header{Opcode: ibpacket.UD | ibpacket.SendOnly, QKey: rand.Uint32()}
	for index := first; index < len(f.sockets); index++ {
		h.DestQPN = uint32(index)*QPs + 2
		err := unix.Sendto(sender, ibpacket.End(h.Append(nil, 0), 0), 0, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: Number})
		if errors.Is(err, unix.ENETUNREACH) {
			return fmt.Errorf("sharing UDP port %d needs the loopback interface; try \"ip link set lo up\": %w", Number, err)
		}
	}
	f.collect(h.QKey, len(f.at)+len(f.sockets)-first)
	return nil
}

// collect reads probes until it has located so many sockets, or no more come.
func (f *founder) collect(qkey uint32, want int) {
	waits := make([]unix.PollFd, len(f.sockets))
	for i, fd := range f.sockets {
		waits[i] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	}
	for limit := deadline(5 * glance); len(f.at) < want && limit.await(waits); {
		for _, w := range waits {
			if w.Revents == 0 {
				continue
			}
			var h ibpacket.Header
			var p [64]byte
			n, _ := unix.Read(int(w.Fd), p[:])
			if _, err := h.Parse(p[:max(n, 0)]); err == nil && h.Opcode.Service() == ibpacket.UD && h.QKey == qkey {
				f.at[int(h.DestQPN/QPs)] = int(w.Fd)
			}
		}
	}
}
