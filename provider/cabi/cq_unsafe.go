package main

// #include "abi.h"
import "C"

import (
	"encoding/binary"
	"time"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/bridge"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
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
	hold(d, channel, &c._go)
	c.ibv.fd = C.int(fd)
	return 0
}

//export tv_go_destroy_channel
func tv_go_destroy_channel(c *C.struct_tv_channel) C.int {
	return channelOf(c).destroy("ibv_destroy_comp_channel")
}

// tv_go_spin_channel returns 0 if it has won the caller the right to one event.
//
//export tv_go_spin_channel
func tv_go_spin_channel(c *C.struct_tv_channel) C.int {
	if bridge.Channel(channelOf(c).obj).Spin() {
		return 0
	}
	return C.EAGAIN
}

//export tv_go_take_cq_event
func tv_go_take_cq_event(c *C.struct_tv_channel, out **C.struct_tv_cq) C.int {
	cq, ok := bridge.Channel(channelOf(c).obj).Take()
	if !ok {
		return C.EAGAIN
	}
	*cast[uintptr](out) = structOf(cq.Owner)
	return 0
}

func cqAttrOf(context *C.struct_tv_context, c *C.struct_ibv_cq_init_attr_ex) (provider.CQInitAttr, error) {
	const (
		stamps = C.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | C.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
		fields = C.IBV_WC_STANDARD_FLAGS | stamps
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
	shareShelf(cq, c)
	c.ibv.handle, c.ibv.cqe = hold(d, cq, &c._go), C.int(cq.Size())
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

//export tv_go_arm_cq
func tv_go_arm_cq(c *C.struct_tv_cq, solicitedOnly C.int) C.int {
	cq := cqOf(c)
	return cq.dev.errno("ibv_req_notify_cq", cq.obj.ReqNotify(solicitedOnly != 0))
}

// Completions are polled straight into the program's array and rewritten where
// they lie, so ours must be no larger than C's. This does not compile otherwise.
const _ = unsafe.Sizeof(C.struct_ibv_wc{}) - unsafe.Sizeof(verbs.WC{})

//export tv_go_poll_cq
func tv_go_poll_cq(c *C.struct_tv_cq, room C.int, out *C.struct_ibv_wc) C.int {
	cq := cqOf(c)
	if room < 0 || room > 0 && out == nil {
		return -cq.dev.errno("ibv_poll_cq", fault.Invalid("num_entries is negative, or the array is NULL"))
	}
	ours, theirs := unsafe.Slice(cast[verbs.WC](out), room), unsafe.Slice(out, room)
	n := cq.obj.Poll(ours)
	for i := n - 1; i >= 0; i-- {
		putWC(&theirs[i], &ours[i])
	}
	return C.int(n)
}

//export tv_go_poll_cq_ex
func tv_go_poll_cq_ex(c *C.struct_tv_cq) C.int {
	current := &c.current
	ours := unsafe.Slice(cast[verbs.WC](&current.wc), 1)
	if cqOf(c).obj.Poll(ours) == 0 {
		return C.ENOENT
	}
	current.timestamp = C.uint64_t(ours[0].Timestamp)
	putWC(&current.wc, &ours[0])
	return 0
}

// putWC reads all of wc before it writes to c, since the two may overlap.
func putWC(c *C.struct_ibv_wc, wc *verbs.WC) {
	id, status, opcode, length, flags := wc.ID, wc.Status, wc.Opcode, wc.ByteLen, wc.Flags
	qpn, source, lid, imm, key := wc.QPN, wc.SrcQPN, wc.SLID, wc.Imm, wc.InvalidatedRKey
	*c = C.struct_ibv_wc{}
	c.wr_id, c.status, c.opcode, c.byte_len = C.uint64_t(id), uint32(status), uint32(opcode), C.uint32_t(length)
	c.qp_num, c.src_qp, c.wc_flags, c.slid = C.uint32_t(qpn), C.uint32_t(source), C.uint(flags), C.uint16_t(lid)
	if flags&verbs.WCWithInv != 0 {
		binary.NativeEndian.PutUint32(c.anon0[:], key)
	} else {
		binary.BigEndian.PutUint32(c.anon0[:], imm)
	}
}
