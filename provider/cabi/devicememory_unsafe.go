package main

// #include "abi.h"
import "C"

import (
	"math"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func dmOf(c *C.struct_tv_dm) *handle[*provider.DM] { return (*handle[*provider.DM])(c._go) }

//export tv_go_reg_dmabuf_mr
func tv_go_reg_dmabuf_mr(cpd *C.struct_tv_pd, c *C.struct_tv_mr, fd C.int, iova C.uint64_t, access C.unsigned) C.int {
	pd := pdOf(cpd)
	mr, err := pd.dev.registerDMABuf(pd.obj, int(fd), *cast[uint64](&c.ibv.addr), uint64(c.ibv.length), uint64(iova), verbs.Access(access))
	return pd.dev.holdMR("ibv_reg_dmabuf_mr", c, mr, err)
}

// tv_go_alloc_dm passes over log_align_req, since a program sees only offsets.
//
//export tv_go_alloc_dm
func tv_go_alloc_dm(context *C.struct_tv_context, c *C.struct_tv_dm, attr *C.struct_ibv_alloc_dm_attr) C.int {
	const verb = "ibv_alloc_dm"
	d := deviceOf(context)
	if attr.comp_mask != 0 {
		return d.errno(verb, fault.Invalid("unknown bits in comp_mask %#x", attr.comp_mask))
	}
	dm, err := d.AllocDM(int(attr.length))
	if err == nil {
		c.ibv.handle = hold(d, dm, &c.ibv.context, &c._go)
	}
	return d.errno(verb, err)
}

//export tv_go_copy_dm
func tv_go_copy_dm(c *C.struct_tv_dm, offset C.uint64_t, host unsafe.Pointer, length C.size_t, writes C.int) C.int {
	dm := dmOf(c)
	verb, move := "ibv_memcpy_from_dm", dm.obj.ReadAt
	if writes != 0 {
		verb, move = "ibv_memcpy_to_dm", dm.obj.WriteAt
	}
	if host == nil && length > 0 {
		return dm.dev.errno(verb, fault.Invalid("the host address is NULL"))
	}
	_, err := move(unsafe.Slice((*byte)(host), min(length, math.MaxInt32)), int64(offset))
	return dm.dev.traced(verb, err, "dm_offset=%d length=%d", offset, length)
}

//export tv_go_reg_dm_mr
func tv_go_reg_dm_mr(cpd *C.struct_tv_pd, c *C.struct_tv_mr, dm *C.struct_tv_dm, offset C.uint64_t, access C.unsigned) C.int {
	pd := pdOf(cpd)
	mr, err := pd.obj.RegDMMR(dmOf(dm).obj, int64(offset), int(c.ibv.length), verbs.Access(access))
	return pd.dev.holdMR("ibv_reg_dm_mr", c, mr, err)
}

//export tv_go_free_dm
func tv_go_free_dm(c *C.struct_tv_dm) C.int { return dmOf(c).destroy("ibv_free_dm") }
