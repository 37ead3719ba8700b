package tcpbind

import (
	"cmp"
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Info is the kernel's view of a connection. Under MPTCP the amounts are summed
// over the subflows, and the rest describes the one that was heard last.
type Info struct {
	RTT         time.Duration // smoothed
	SinceHeard  time.Duration // since data or an acknowledgement last came from the peer's kernel
	Window      uint32        // congestion window, in segments
	Retransmits uint32        // segments sent again, in all
	Unacked     uint32        // segments in flight
	Probes      uint32        // keepalive or zero-window probes not yet answered
	Backoff     uint32        // times the retransmission or probe timer has doubled
	Unsent      uint32        // bytes written and not yet sent
	CC          string
	Multipath   bool // both ends agreed on MPTCP
}

// ReadInfo asks the kernel about a connected socket.
func ReadInfo(fd int) (Info, error) {
	flows := subflows(fd)
	multipath := len(flows) > 0
	if !multipath {
		flow, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return Info{}, os.NewSyscallError("getsockopt", err)
		}
		flows = []unix.TCPInfo{*flow}
	}
	best := slices.MinFunc(flows, func(a, b unix.TCPInfo) int { return cmp.Compare(sinceHeard(&a), sinceHeard(&b)) })
	info := Info{
		RTT:        time.Duration(best.Rtt) * time.Microsecond,
		SinceHeard: sinceHeard(&best),
		Probes:     uint32(best.Probes),
		Backoff:    uint32(best.Backoff),
		Multipath:  multipath,
	}
	var window uint64
	for i := range flows {
		window += uint64(flows[i].Snd_cwnd)
		info.Retransmits += flows[i].Total_retrans
		info.Unacked += flows[i].Unacked
	}
	info.Window = uint32(min(window, math.MaxUint32))
	info.Unsent, _ = unix.IoctlGetUint32(fd, unix.SIOCOUTQNSD) // TCP_INFO misses what MPTCP has not scheduled
	info.CC, _ = unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
	return info, nil
}

func sinceHeard(flow *unix.TCPInfo) time.Duration {
	if flow.State == unix.BPF_TCP_SYN_SENT { // a subflow still joining has heard nothing
		return math.MaxInt64
	}
	return time.Duration(min(flow.Last_ack_recv, flow.Last_data_recv)) * time.Millisecond
}
