package port

import (
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// maxRights is how many descriptors one message can carry.
const maxRights = 253

// pool is a Unix socket whose queue keeps some sockets of the group open. Nobody ever takes
// a message from it. The first has the sockets that never move, and lists their indexes.
type pool struct {
	queue   *fds.Socket
	indexes []int // the first is for requests, and the rest are seats
}

func newPool(at map[int]int, all []int) (*pool, error) {
	var pair [2]int
	var err error
	queue, err := fds.Open(func() (int, error) {
		pair, err = unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return -1, os.NewSyscallError("socketpair", err)
		}
		defer unix.Close(pair[1])
		if err := fill(pair[1], at, all); err != nil {
			_ = unix.Close(pair[0])
			return -1, os.NewSyscallError("keeping RoCE's sockets in flight, which \"ulimit -n\" limits", err)
		}
		return pair[0], nil
	})
	if err != nil {
		return nil, err
	}
	return openPool(queue)
}

func fill(fd int, at map[int]int, all []int) error {
	var list []byte
	var fixed []int
	for _, index := range slices.Sorted(maps.Keys(at)) {
		list, fixed = binary.BigEndian.AppendUint16(list, uint16(index)), append(fixed, at[index])
	}
	err := unix.Sendmsg(fd, list, unix.UnixRights(fixed...), nil, unix.MSG_NOSIGNAL)
	for rest := range slices.Chunk(slices.DeleteFunc(slices.Clone(all), func(fd int) bool { return slices.Contains(fixed, fd) }), maxRights) {
		err = errors.Join(err, unix.Sendmsg(fd, []byte{0}, unix.UnixRights(rest...), nil, unix.MSG_NOSIGNAL))
	}
	return err
}

// openPool takes ownership of a pool's queue.
func openPool(queue int) (*pool, error) {
	list := make([]byte, 2*maxRights)
	n, _, err := unix.Recvfrom(queue, list, unix.MSG_PEEK)
	if err != nil || n < 2 {
		_ = fds.Close(queue)
		return nil, errors.Join(errors.New("RoCE's shared sockets have no list"), err)
	}
	p := &pool{queue: fds.NewSocket(queue)}
	for i := 0; i+2 <= n; i += 2 {
		p.indexes = append(p.indexes, int(binary.BigEndian.Uint16(list[i:])))
	}
	return p, nil
}

// socket returns a descriptor for the socket at a position in the list.
func (p *pool) socket(position int) (fd int, err error) {
	err = p.queue.Control(func(queue int) error {
		fd, err = receiveRight(queue, position, unix.MSG_PEEK)
		return err
	})
	return fd, err
}

// receiveRight returns one of the descriptors of the next message.
func receiveRight(from, position, flags int) (int, error) {
	return fds.Open(func() (int, error) {
		control := make([]byte, unix.CmsgSpace(4*(position+1)))
		n, size, _, _, err := unix.Recvmsg(from, make([]byte, 1), control, flags|unix.MSG_CMSG_CLOEXEC)
		if err != nil || n == 0 {
			return -1, errNoAnswer
		}
		var rights []int
		if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) > 0 {
			rights, _ = unix.ParseUnixRights(&messages[0])
		}
		for i, fd := range rights {
			if i != position {
				_ = unix.Close(fd)
			}
		}
		if position >= len(rights) {
			return -1, os.NewSyscallError("receiving RoCE's socket", unix.EMFILE)
		}
		return rights[position], nil
	})
}

// seat returns a free seat, which then owns the pool. If it returns none, it has closed the pool.
func (p *pool) seat() (*Seat, error) {
	for position := 1; position < len(p.indexes); position++ {
		index := p.indexes[position]
		name, err := fds.ListenUnix(seatName(index))
		if errors.Is(err, unix.EADDRINUSE) {
			continue
		}
		s := &Seat{pool: p, index: index, name: name}
		if err == nil {
			if s.fd, err = p.socket(position); err != nil {
				_ = name.Close()
			}
		}
		if err != nil {
			p.close()
			return nil, err
		}
		discard(s.fd)
		_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1) // its last holder may have cleared it
		go name.ServeUnix(p.handOver)
		return s, nil
	}
	p.close()
	return nil, nil
}

// discard drops what came for an earlier holder. It has a bound, since more may keep coming.
func discard(fd int) {
	for range 1 << 16 {
		if _, err := unix.Read(fd, make([]byte, 1)); err != nil {
			return
		}
	}
}

func (p *pool) close() { _ = p.queue.Close() }
