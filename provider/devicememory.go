package provider

import (
	"fmt"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the regions whose memory is not the program's own.

// RegDMABufMR registers length bytes at offset in a dma-buf that the CPU can map. Requests name the
// first as iova. The region keeps the buffer, so fd may be closed.
func (pd *PD) RegDMABufMR(fd int, offset, length, iova uint64, access verbs.Access) (*MR, error) {
	span, err := mem.MapDMABuf(fd, offset, length, iova, access&(verbs.AccessLocalWrite|verbs.AccessMWBind) != 0)
	if err != nil {
		return nil, pd.dev.traced(err, "ibv_reg_dmabuf_mr(fd=%d offset=%d length=%d)", fd, offset, length)
	}
	mr, err := pd.register(span, access)
	if err != nil {
		span.Backing.Close()
	}
	return mr, err
}

// DM is device memory, which a program reaches only by copies and through regions.
type DM struct {
	object
	lock  mem.Locked
	bytes []byte
}

// AllocDM returns length zeroed bytes of the device's verbs.DeviceAttr.MaxDM.
func (d *Device) AllocDM(length int) (*DM, error) {
	dm := new(DM)
	dm.describe = func() string { return fmt.Sprint("length=", length) }
	return made(dm, d.create(&dm.object, kindDM, nil, func() (func() error, error) {
		const unit = 64 // so that atomics find it aligned
		taken, maxDM := (length+unit-1)&^(unit-1), d.limit(like.DeviceMemory)
		if length < 1 || length > maxDM {
			return nil, fault.Limit(syscall.EINVAL, "device memory comes in 1 to %d bytes, not %d", maxDM, length)
		} else if taken > maxDM-d.dmTaken {
			return nil, fault.Limit(syscall.ENOMEM, "only %d bytes of device memory are free", maxDM-d.dmTaken)
		}
		dm.bytes, d.dmTaken = make([]byte, length, taken), d.dmTaken+taken
		return always(func() { d.dmTaken -= taken }), nil
	}))
}

func (dm *DM) part(offset int64, length int) ([]byte, error) {
	switch size := int64(len(dm.bytes)); {
	case dm.closed.Load():
		return nil, ErrClosed
	case offset < 0 || length < 0 || offset > size || int64(length) > size-offset:
		return nil, fault.New(syscall.EFAULT, "%d bytes at %d are outside the %d of the device memory", length, offset, size)
	}
	return dm.bytes[offset:][:length], nil
}

// window is part for a copy, which as on a card moves whole words of four bytes.
func (dm *DM) window(offset int64, length int) ([]byte, error) {
	if offset%4 != 0 || length%4 != 0 {
		return nil, fault.Invalid("an offset of %d and a length of %d are not both multiples of 4", offset, length)
	}
	return dm.part(offset, length)
}

// WriteAt copies all of p into the memory, or nothing. Its length and offset are multiples of 4.
func (dm *DM) WriteAt(p []byte, offset int64) (int, error) {
	part, err := dm.window(offset, len(p))
	dm.lock.Lock()
	defer dm.lock.Unlock()
	return copy(part, p), err
}

// ReadAt is WriteAt the other way.
func (dm *DM) ReadAt(p []byte, offset int64) (int, error) {
	part, err := dm.window(offset, len(p))
	dm.lock.Lock()
	defer dm.lock.Unlock()
	return copy(p, part), err
}

// Close frees memory that no region has.
func (dm *DM) Close() error { return dm.close() }

// RegDMMR registers part of some device memory. Access must have verbs.AccessZeroBased.
func (pd *PD) RegDMMR(dm *DM, offset int64, length int, access verbs.Access) (*MR, error) {
	part, err := dm.part(offset, length)
	span := mem.RangeOf(part)
	span.Backing = &dm.lock
	return pd.newMR(span, access, func() (*mem.Region, error) {
		if err != nil {
			return nil, fault.Invalid("%v", err)
		} else if access&verbs.AccessZeroBased == 0 {
			return nil, fault.Invalid("a region of device memory needs IBV_ACCESS_ZERO_BASED")
		}
		return pd.domain.Register(span, access)
	}, &dm.object)
}
