package netif

import (
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// ethtoolCmd is struct ethtool_cmd.
type ethtoolCmd struct {
	cmd     uint32
	_       [8]byte
	speedLo uint16
	_       [14]byte
	speedHi uint16
	_       [14]byte
}

// ifreqData is struct ifreq holding a pointer.
type ifreqData struct {
	name [unix.IFNAMSIZ]byte
	data unsafe.Pointer
	_    [16]byte
}

// ioctlSocket returns a socket through which to ask about interfaces. A sandbox may forbid either family.
func ioctlSocket() (int, error) {
	return fds.Open(func() (int, error) {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if forbidden(err) {
			return unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		}
		return fd, err
	})
}

// ifreq is struct ifreq holding a number or a struct sockaddr.
type ifreq struct {
	name  [unix.IFNAMSIZ]byte
	value [24]byte
}

// ask returns the value that an ioctl makes of a copy of r.
func (r ifreq) ask(fd int, request uintptr) ([]byte, bool) {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(&r)))
	return r.value[:], errno == 0
}

// listIPv4 returns every IPv4 address with its label, which starts with its interface's name.
func listIPv4(fd int) ([]ifreq, error) {
	for room := 64; ; room *= 4 {
		list := make([]ifreq, room)
		conf := struct { // struct ifconf
			size  int32
			first *ifreq
		}{int32(room) * int32(unsafe.Sizeof(list[0])), &list[0]}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCGIFCONF, uintptr(unsafe.Pointer(&conf))); errno != 0 {
			return nil, errno
		}
		if n := int(conf.size) / int(unsafe.Sizeof(list[0])); n < room {
			return list[:n], nil
		}
	}
}

// speed returns the link speed in Mbit/s, or 0. It asks the driver, since /sys
// may show another network namespace.
func speed(name string) int {
	fd, err := ioctlSocket()
	if err != nil {
		return 0
	}
	defer fds.Close(fd)

	cmd := ethtoolCmd{cmd: unix.ETHTOOL_GSET}
	req := ifreqData{data: unsafe.Pointer(&cmd)}
	copy(req.name[:unix.IFNAMSIZ-1], name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&req)))
	mbps := uint32(cmd.speedHi)<<16 | uint32(cmd.speedLo)
	if errno != 0 || mbps > math.MaxInt32 { // SPEED_UNKNOWN is -1
		return 0
	}
	return int(mbps)
}
