package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func wqOf(c *C.struct_tv_wq) *handle[*provider.WQ] { return (*handle[*provider.WQ])(c._go) }

func tableOf(c *C.struct_tv_wq_table) *handle[*provider.IndirectionTable] {
	return (*handle[*provider.IndirectionTable])(c._go)
}

//export tv_go_create_wq
func tv_go_create_wq(context *C.struct_tv_context, c *C.struct_tv_wq, init *C.struct_ibv_wq_init_attr) C.int {
	const verb = "ibv_create_wq"
	d := deviceOf(context)
	var flags C.uint32_t
	if init.comp_mask&C.IBV_WQ_INIT_ATTR_FLAGS != 0 {
		flags = init.create_flags
	}
	switch {
	case init.wq_type != C.IBV_WQT_RQ || init.pd == nil || init.cq == nil || init.pd.context != c.ibv.context:
		return d.errno(verb, fault.Invalid("it takes the type IBV_WQT_RQ, and a pd and a cq of this context"))
	case init.comp_mask&^C.IBV_WQ_INIT_ATTR_FLAGS != 0 || flags&^C.IBV_WQ_FLAGS_CVLAN_STRIPPING != 0:
		return d.errno(verb, absent("comp_mask %#x with create_flags %#x", init.comp_mask, flags))
	}
	wq, err := pdOf(cast[C.struct_tv_pd](init.pd)).obj.CreateWQ(provider.WQInitAttr{
		CQ: cqOf(cast[C.struct_tv_cq](init.cq)).obj, MaxWR: uint32(init.max_wr), MaxSGE: uint32(init.max_sge), StripVLAN: flags != 0,
	})
	if err != nil {
		return d.errno(verb, err)
	}
	setStruct(wq, c)
	bridge.WQ(wq).With(func(m *qp.QP) {
		_, receives := m.Rings()
		share(&c.receives.ring, receives)
		init.max_sge = C.uint32_t(m.Cap().MaxRecvSGE)
	})
	share(&c.receives.doorbell, bridge.WQ(wq))
	c.ibv.handle, c.ibv.wq_num = hold(d, wq, &c.ibv.context, &c._go), C.uint32_t(wq.Num())
	return 0
}

//export tv_go_modify_wq
func tv_go_modify_wq(c *C.struct_tv_wq, attr *C.struct_ibv_wq_attr) C.int {
	wq, has := wqOf(c), func(bit C.uint32_t) bool { return attr.attr_mask&bit != 0 }
	var err error
	switch {
	case attr.attr_mask >= C.IBV_WQ_ATTR_RESERVED:
		err = fault.Invalid("unknown bits in attr_mask %#x", attr.attr_mask)
	case has(C.IBV_WQ_ATTR_FLAGS) && attr.flags&attr.flags_mask&^C.IBV_WQ_FLAGS_CVLAN_STRIPPING != 0:
		err = absent("flags %#x", attr.flags)
	case has(C.IBV_WQ_ATTR_CURR_STATE) && attr.curr_wq_state != uint32(wq.obj.State()):
		err = fault.Invalid("curr_wq_state is not the queue's state")
	case has(C.IBV_WQ_ATTR_STATE):
		err = wq.obj.SetState(narrow[verbs.WQState](attr.wq_state))
		c.ibv.state = uint32(wq.obj.State())
	}
	if err == nil && has(C.IBV_WQ_ATTR_FLAGS) && attr.flags_mask&C.IBV_WQ_FLAGS_CVLAN_STRIPPING != 0 {
		wq.obj.SetStripVLAN(attr.flags&C.IBV_WQ_FLAGS_CVLAN_STRIPPING != 0)
	}
	return wq.dev.errno("ibv_modify_wq", err)
}

//export tv_go_destroy_wq
func tv_go_destroy_wq(c *C.struct_tv_wq) C.int { return wqOf(c).destroy("ibv_destroy_wq") }

//export tv_go_create_table
func tv_go_create_table(context *C.struct_tv_context, c *C.struct_tv_wq_table, init *C.struct_ibv_rwq_ind_table_init_attr) C.int {
	const verb = "ibv_create_rwq_ind_table"
	d := deviceOf(context)
	size := 1 << min(init.log_ind_tbl_size, 30)
	if init.comp_mask != 0 || init.ind_tbl == nil || size > d.limits.MaxIndirectionTableSize {
		return d.errno(verb, fault.Invalid("it takes no comp_mask, and up to %d work queues", d.limits.MaxIndirectionTableSize))
	}
	var queues []*provider.WQ
	for i, wq := range unsafe.Slice(init.ind_tbl, size) {
		if wq == nil || wq.context != c.ibv.context {
			return d.errno(verb, fault.Invalid("entry %d is no work queue of this context", i))
		}
		queues = append(queues, wqOf(cast[C.struct_tv_wq](wq)).obj)
	}
	table, err := d.CreateIndirectionTable(queues...)
	if err == nil {
		c.ibv.ind_tbl_handle = C.int(hold(d, table, &c.ibv.context, &c._go))
		c.ibv.ind_tbl_num = c.ibv.ind_tbl_handle
	}
	return d.errno(verb, err)
}

//export tv_go_destroy_table
func tv_go_destroy_table(c *C.struct_tv_wq_table) C.int {
	return tableOf(c).destroy("ibv_destroy_rwq_ind_table")
}

const hashAttrs = C.IBV_QP_INIT_ATTR_IND_TABLE | C.IBV_QP_INIT_ATTR_RX_HASH

func createHashQP(pd *provider.PD, c *C.struct_ibv_qp_init_attr_ex) (*provider.QP, error) {
	conf := &c.rx_hash_conf
	hash := verbs.RxHash{Fields: verbs.HashFields(conf.rx_hash_fields_mask)}
	switch {
	case c.qp_type != C.IBV_QPT_RAW_PACKET || conf.rx_hash_function != C.IBV_RX_HASH_FUNC_TOEPLITZ || createFlags(c) != 0:
		return nil, absent("a hash QP that is not a plain raw packet one with Toeplitz's function")
	case c.comp_mask&hashAttrs != hashAttrs || c.rwq_ind_tbl == nil || conf.rx_hash_key == nil || int(conf.rx_hash_key_len) != len(hash.Key):
		return nil, fault.Invalid("a hash QP needs a table, and a key of %d bytes", len(hash.Key))
	case c.send_cq != nil || c.recv_cq != nil || c.srq != nil:
		return nil, fault.Invalid("a hash QP has no queues of its own, and so no CQ or SRQ")
	}
	hash.Key = *cast[[40]byte](conf.rx_hash_key)
	return pd.CreateHashQP(tableOf(cast[C.struct_tv_wq_table](c.rwq_ind_tbl)).obj, hash)
}
