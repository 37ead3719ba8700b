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

// speed returns the link speed in Mbit/s, or 0. It asks the driver, since /sys
// may show another network namespace.
func speed(name string) int {
	fd, err := fds.Open(func() (int, error) { return unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0) })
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
