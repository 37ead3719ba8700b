package probe

import (
	"strconv"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
)

// RoCE is the flags that put a run on that wire, which takes no congestion control of TCP's.
var RoCE = []string{"--wire", "roce", "--cc="}

// UDP is programs/udp.c on loopback, in the mode "spin" or "stream".
func UDP(mode string, size int) Probe {
	return paired("UDP "+mode, lab.Loopback, mode == "stream", size, func(l *lab.Lab, s lab.Side, count string) []string {
		return append([]string{l.Built("udp"), mode, strconv.Itoa(size), count, s.Port}, s.Peer...)
	}, parseNamed)
}
