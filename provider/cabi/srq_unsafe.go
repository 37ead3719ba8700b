package main

// #include "abi.h"
import "C"

import (
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

//export tv_go_create_srq
func tv_go_create_srq(cpd *C.struct_tv_pd, c *C.struct_tv_srq, attr *C.struct_ibv_srq_attr) C.int {
	pd := pdOf(cpd)
	// The manual page says that srq_limit is ignored here.
	srq, err := pd.obj.CreateSRQ(verbs.SRQAttr{MaxWR: uint32(attr.max_wr), MaxSGE: uint32(attr.max_sge)})
	if err != nil {
		return pd.dev.errno("ibv_create_srq", err)
	}
	holdSRQ(pd.dev, srq, c, attr)
	return 0
}

func holdSRQ(d *device, srq *provider.SRQ, c *C.struct_tv_srq, attr *C.struct_ibv_srq_attr) {
	setStruct(srq, c)
	share(&c.receives.ring, bridge.SRQ(srq).Ring())
	share(&c.receives.doorbell, bridge.SRQ(srq))
	c.ibv.handle, c.number = hold(d, srq, &c.ibv.context, &c._go), C.uint32_t(srq.Num())
	granted := srq.Query()
	attr.max_wr, attr.max_sge = C.uint32_t(granted.MaxWR), C.uint32_t(granted.MaxSGE)
}

//export tv_go_modify_srq
func tv_go_modify_srq(c *C.struct_tv_srq, attr *C.struct_ibv_srq_attr, mask C.int) C.int {
	const verb = "ibv_modify_srq"
	srq := srqOf(c)
	if mask&^(C.IBV_SRQ_MAX_WR|C.IBV_SRQ_LIMIT) != 0 {
		return srq.dev.errno(verb, fault.Invalid("unknown bits in the mask %#x", mask))
	}
	var maxWR, limit *uint32
	if mask&C.IBV_SRQ_MAX_WR != 0 {
		maxWR = new(uint32(attr.max_wr))
	}
	if mask&C.IBV_SRQ_LIMIT != 0 {
		limit = new(uint32(attr.srq_limit))
	}
	return srq.dev.traced(verb, bridge.SRQ(srq.obj).Modify(maxWR, limit), "max_wr=%d srq_limit=%d mask=%#x", attr.max_wr, attr.srq_limit, mask)
}

//export tv_go_query_srq
func tv_go_query_srq(c *C.struct_tv_srq, attr *C.struct_ibv_srq_attr) C.int {
	a := srqOf(c).obj.Query()
	*attr = C.struct_ibv_srq_attr{max_wr: C.uint32_t(a.MaxWR), max_sge: C.uint32_t(a.MaxSGE), srq_limit: C.uint32_t(a.Limit)}
	return srqOf(c).dev.traced("ibv_query_srq", nil, "%+v", a)
}

//export tv_go_destroy_srq
func tv_go_destroy_srq(c *C.struct_tv_srq) C.int { return srqOf(c).destroy("ibv_destroy_srq") }
