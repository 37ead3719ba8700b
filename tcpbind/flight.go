package tcpbind

import (
	"time"

	"golang.org/x/sys/unix"
)

// Flight is the part of the kernel's view of a connection that tells of loss. Under MPTCP it is the first subflow's.
type Flight struct {
	Unacked        int // segments
	Unsent, Unread bool
	Losses         uint32        // segments that were resent and needed to be, or that came out of order
	RTT            time.Duration // the least seen
}

// ReadFlight returns the zero value if the kernel will not say.
func ReadFlight(fd int) Flight {
	i, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return Flight{}
	}
	unread, _ := unix.IoctlGetUint32(fd, unix.SIOCINQ)
	return Flight{
		Unacked: int(i.Unacked), Unsent: i.Notsent_bytes > 0, Unread: unread > 0,
		Losses: i.Total_retrans - i.Dsack_dups + i.Rcv_ooopack,
		RTT:    time.Duration(min(i.Min_rtt, i.Rtt)) * time.Microsecond, // with no sample the first is all ones
	}
}
