package main

import (
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/cuda"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// findGPU gives a range its backing, if it is a GPU's memory.
func (d *device) findGPU(span *mem.Range, access verbs.Access) (err error) {
	if access&verbs.AccessOnDemand == 0 {
		span.Backing, err = cuda.Find(span.Addr, span.Length, bridge.Device(d.Device).Host().Settings.GPUStaging)
	}
	return err
}

func register(pd *provider.PD, span mem.Range, access verbs.Access) (*provider.MR, error) {
	obj, err := bridge.RegMR(pd, span, access)
	mr, _ := obj.(*provider.MR)
	return mr, err
}

// registerDMABuf reaches a GPU's buffer by its address, which programs give as the iova.
func (d *device) registerDMABuf(pd *provider.PD, fd int, offset, length, iova uint64, access verbs.Access) (*provider.MR, error) {
	span := mem.Range{Addr: uintptr(iova), Length: length, IOVA: iova}
	if fd == -1 && bridge.Device(d.Device).Host().Settings.GPUDirect { // which is how they ask whether that works
		return nil, fault.Limit(syscall.EBADF, "descriptor -1 is not open")
	} else if err := d.findGPU(&span, access); err != nil {
		return nil, err
	} else if span.Backing != nil && fd >= 0 {
		return register(pd, span, access)
	}
	return pd.RegDMABufMR(fd, offset, length, iova, access)
}
