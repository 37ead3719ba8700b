package main

// #include "abi.h"
import "C"

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
)

//export tv_go_create_channel
func tv_go_create_channel(context *C.struct_tv_context, c *C.struct_tv_channel) C.int {
	const verb = "ibv_create_comp_channel"
	d := deviceOf(context)
	channel, err := d.CreateCompChannel()
	if err != nil {
		return d.errno(verb, err)
	}
	fd, err := bridge.Channel(channel).FD()
	if err != nil {
		_ = channel.Close()
		return d.errno(verb, err)
	}
	hold(d, channel, &c.ibv.context, &c._go)
	c.ibv.fd = C.int(fd)
	return 0
}

//export tv_go_destroy_channel
func tv_go_destroy_channel(c *C.struct_tv_channel) C.int {
	return channelOf(c).destroy("ibv_destroy_comp_channel")
}

func cqAttrOf(context *C.struct_tv_context, c *C.struct_ibv_cq_init_attr_ex) (provider.CQInitAttr, error) {
	const (
		stamps = C.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | C.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
		fields = C.IBV_WC_STANDARD_FLAGS | stamps | C.IBV_WC_EX_WITH_CVLAN | C.IBV_WC_EX_WITH_FLOW_TAG
		flags  = C.IBV_CREATE_CQ_ATTR_SINGLE_THREADED | C.IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN
	)
	attr := provider.CQInitAttr{Size: int(int32(c.cqe)), Timestamps: c.wc_flags&stamps != 0}
	if c.channel != nil {
		attr.Channel = channelOf(cast[C.struct_tv_channel](c.channel)).obj
	}
	if c.comp_mask&C.IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
		if c.flags&^flags != 0 {
			return attr, absent("flags %#x", c.flags&^flags)
		}
		attr.IgnoreOverrun = c.flags&C.IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0
	}
	switch vectors := context.verbs.context.num_comp_vectors; {
	case c.comp_mask&^(C.IBV_CQ_INIT_ATTR_MASK_FLAGS|C.IBV_CQ_INIT_ATTR_MASK_PD) != 0:
		return attr, fault.Invalid("unknown bits in comp_mask %#x", c.comp_mask)
	case c.wc_flags&^fields != 0:
		return attr, absent("wc_flags %#x", c.wc_flags&^fields)
	case c.comp_vector >= C.uint32_t(vectors):
		return attr, fault.Invalid("comp_vector %d is not one of the device's %d", int32(c.comp_vector), vectors)
	}
	return attr, nil
}

//export tv_go_create_cq
func tv_go_create_cq(context *C.struct_tv_context, c *C.struct_tv_cq, init *C.struct_ibv_cq_init_attr_ex) C.int {
	const verb = "ibv_create_cq"
	d := deviceOf(context)
	attr, err := cqAttrOf(context, init)
	if err != nil {
		return d.errno(verb, err)
	}
	cq, err := d.CreateCQEx(attr)
	if err != nil {
		return d.errno(verb, err)
	}
	setStruct(cq, c)
	share(&c.driver, bridge.CQ(cq))
	share(&c.ring, bridge.CQ(cq).Ring())
	c.ibv.handle, c.ibv.cqe = hold(d, cq, &c.ibv.context, &c._go), C.int(cq.Size())
	return 0
}

//export tv_go_resize_cq
func tv_go_resize_cq(c *C.struct_tv_cq, size C.int) C.int {
	cq := cqOf(c)
	err := cq.obj.Resize(int(size))
	c.ibv.cqe = C.int(cq.obj.Size())
	return cq.dev.errno("ibv_resize_cq", err)
}

//export tv_go_modify_cq
func tv_go_modify_cq(c *C.struct_tv_cq, attr *C.struct_ibv_modify_cq_attr) C.int {
	const verb = "ibv_modify_cq"
	cq := cqOf(c)
	if attr.attr_mask != C.IBV_CQ_ATTR_MODERATE {
		return cq.dev.errno(verb, fault.Invalid("attr_mask is %#x, not IBV_CQ_ATTR_MODERATE", attr.attr_mask))
	}
	period := time.Duration(attr.moderate.cq_period) * time.Microsecond
	return cq.dev.errno(verb, cq.obj.Moderate(int(attr.moderate.cq_count), period))
}

//export tv_go_destroy_cq
func tv_go_destroy_cq(c *C.struct_tv_cq) C.int { return cqOf(c).destroy("ibv_destroy_cq") }
