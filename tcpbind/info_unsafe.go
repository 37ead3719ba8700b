package tcpbind

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// mptcpTCPInfo is MPTCP_TCPINFO of <linux/mptcp.h>.
const mptcpTCPInfo = 2

// subflowData is struct mptcp_subflow_data, with room for its elements.
type subflowData struct {
	headerSize, count, kernelSize, userSize uint32

	flows [16]unix.TCPInfo
}

// subflows returns TCP_INFO for each subflow, or nothing if the connection is
// plain TCP or has fallen back to it.
func subflows(fd int) []unix.TCPInfo {
	if !isMultipath(fd) {
		return nil
	}
	d := new(subflowData)
	d.headerSize, d.userSize = uint32(unsafe.Offsetof(d.flows)), unix.SizeofTCPInfo
	size := uint32(unsafe.Sizeof(*d))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_MPTCP, mptcpTCPInfo,
		uintptr(unsafe.Pointer(d)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return nil
	}
	// An older kernel packs the elements at its own, smaller size.
	packed := unsafe.Slice((*byte)(unsafe.Pointer(&d.flows)), unsafe.Sizeof(d.flows))
	flows := make([]unix.TCPInfo, min(int(d.count), len(d.flows)))
	for i := range flows {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&flows[i])), d.userSize), packed[i*int(d.userSize):])
	}
	return flows
}
