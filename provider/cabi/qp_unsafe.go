package main

// #include "abi.h"
import "C"

import (
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// sendOps has, for each transport, the ibv_wr_* calls that a QP may ask for.
var sendOps = func() map[uint32]C.uint64_t {
	const (
		ud = C.IBV_QP_EX_WITH_SEND | C.IBV_QP_EX_WITH_SEND_WITH_IMM
		uc = ud | C.IBV_QP_EX_WITH_RDMA_WRITE | C.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
			C.IBV_QP_EX_WITH_LOCAL_INV | C.IBV_QP_EX_WITH_BIND_MW | C.IBV_QP_EX_WITH_SEND_WITH_INV
		rc = uc | C.IBV_QP_EX_WITH_RDMA_READ | C.IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
			C.IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | C.IBV_QP_EX_WITH_ATOMIC_WRITE
		flush = 1 << 11
	)
	return map[uint32]C.uint64_t{
		C.IBV_QPT_RC: rc | flush, C.IBV_QPT_XRC_SEND: rc, C.IBV_QPT_UC: uc, C.IBV_QPT_UD: ud,
		C.IBV_QPT_RAW_PACKET: C.IBV_QP_EX_WITH_SEND | C.IBV_QP_EX_WITH_TSO,
	}
}()

func createFlags(c *C.struct_ibv_qp_init_attr_ex) C.uint32_t {
	if c.comp_mask&C.IBV_QP_INIT_ATTR_CREATE_FLAGS == 0 {
		return 0
	} else if c.qp_type == C.IBV_QPT_RAW_PACKET { // it never hears itself
		return c.create_flags &^ C.IBV_QP_CREATE_BLOCK_SELF_MCAST_LB
	}
	return c.create_flags
}

// checkQPInit refuses what only C can ask for.
func checkQPInit(context *C.struct_tv_context, c *C.struct_ibv_qp_init_attr_ex) error {
	const known = C.IBV_QP_INIT_ATTR_PD | C.IBV_QP_INIT_ATTR_CREATE_FLAGS | C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS |
		C.IBV_QP_INIT_ATTR_MAX_TSO_HEADER | hashAttrs
	ops, ok := sendOps[c.qp_type]
	switch {
	case !ok:
		return absent("QP type %d", c.qp_type)
	case c.comp_mask&^known != 0:
		return absent("comp_mask %#x", c.comp_mask&^known)
	case createFlags(c)&^C.IBV_QP_CREATE_CVLAN_STRIPPING != 0:
		return absent("create_flags %#x", c.create_flags)
	case c.comp_mask&C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 && c.send_ops_flags&^ops != 0:
		return absent("send_ops_flags %#x on %v", c.send_ops_flags&^ops, verbs.QPType(c.qp_type))
	case c.comp_mask&C.IBV_QP_INIT_ATTR_PD == 0 || c.pd == nil:
		return fault.Invalid("no protection domain is given")
	case c.pd.context != &context.verbs.context:
		return fault.Invalid("the protection domain is of another context")
	case c.comp_mask&hashAttrs != 0:
	case c.send_cq == nil || c.recv_cq == nil && c.qp_type != C.IBV_QPT_XRC_SEND:
		return fault.Invalid("send_cq or recv_cq is NULL")
	}
	return nil
}

func capOf(c *C.struct_ibv_qp_cap) verbs.QPCap {
	return verbs.QPCap{
		MaxSendWR: uint32(c.max_send_wr), MaxRecvWR: uint32(c.max_recv_wr),
		MaxSendSGE: uint32(c.max_send_sge), MaxRecvSGE: uint32(c.max_recv_sge), MaxInline: uint32(c.max_inline_data),
	}
}

func cCap(c verbs.QPCap) C.struct_ibv_qp_cap {
	return C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(c.MaxSendWR), max_recv_wr: C.uint32_t(c.MaxRecvWR),
		max_send_sge: C.uint32_t(c.MaxSendSGE), max_recv_sge: C.uint32_t(c.MaxRecvSGE), max_inline_data: C.uint32_t(c.MaxInline),
	}
}

//export tv_go_create_qp
func tv_go_create_qp(context *C.struct_tv_context, c *C.struct_tv_qp, init *C.struct_ibv_qp_init_attr_ex) C.int {
	const verb = "ibv_create_qp"
	d := deviceOf(context)
	if err := checkQPInit(context, init); err != nil {
		return d.errno(verb, err)
	}
	qp, err := createQP(pdOf(cast[C.struct_tv_pd](init.pd)).obj, c, init)
	if err != nil {
		return d.errno(verb, err)
	}
	holdQP(d, qp, c, init.send_cq)
	init.cap, c.signal_all = c.cap, init.sq_sig_all
	return 0
}

func createQP(pd *provider.PD, c *C.struct_tv_qp, init *C.struct_ibv_qp_init_attr_ex) (*provider.QP, error) {
	if init.comp_mask&hashAttrs != 0 {
		return createHashQP(pd, init)
	}
	attr := provider.QPInitAttr{
		Type: verbs.QPType(init.qp_type), Cap: capOf(&init.cap), SignalAll: init.sq_sig_all != 0,
		SendCQ: cqOf(cast[C.struct_tv_cq](init.send_cq)).obj, StripVLAN: createFlags(init) != 0,
	}
	if init.comp_mask&C.IBV_QP_INIT_ATTR_MAX_TSO_HEADER != 0 {
		attr.MaxTSOHeader = uint32(init.max_tso_header)
	}
	if cq := c.ibv.qp_base.recv_cq; cq != nil {
		attr.RecvCQ = cqOf(cast[C.struct_tv_cq](cq)).obj
	}
	if srq := c.ibv.qp_base.srq; srq != nil {
		attr.SRQ = srqOf(cast[C.struct_tv_srq](srq)).obj
	}
	return pd.CreateQP(attr)
}

func holdQP(d *device, qp *provider.QP, c *C.struct_tv_qp, sendCQ *C.struct_ibv_cq) {
	setStruct(qp, c)
	shareQueues(bridge.QP(qp), c, sendCQ)
	base := &c.ibv.qp_base
	base.handle, base.qp_num, c.cap = hold(d, qp, &base.context, &c._go), C.uint32_t(qp.Num()), cCap(qp.Cap())
}

//export tv_go_modify_qp
func tv_go_modify_qp(cqp *C.struct_tv_qp, c *C.struct_ibv_qp_attr, mask C.int) C.int {
	const verb = "ibv_modify_qp"
	qp := qpOf(cqp)
	if mask&C.IBV_QP_AV != 0 && c.ah_attr.port_num == 0 {
		return qp.dev.errno(verb, errPortZero)
	}
	attr := verbs.QPAttr{
		State: narrow[verbs.QPState](c.qp_state), CurState: narrow[verbs.QPState](c.cur_qp_state), Cap: capOf(&c.cap),
		Port: uint8(c.port_num), PKeyIndex: uint16(c.pkey_index), Access: verbs.Access(c.qp_access_flags), QKey: uint32(c.qkey),
		AH: ahAttrOf(&c.ah_attr), PathMTU: narrow[verbs.MTU](c.path_mtu),
		DestQPN: uint32(c.dest_qp_num), RQPSN: uint32(c.rq_psn), SQPSN: uint32(c.sq_psn),
		MaxRdAtomic: uint8(c.max_rd_atomic), MaxDestRdAtomic: uint8(c.max_dest_rd_atomic),
		Timeout: uint8(c.timeout), RetryCount: uint8(c.retry_cnt), RNRRetry: uint8(c.rnr_retry), MinRNRTimer: uint8(c.min_rnr_timer),
		NotifySQDrained: c.en_sqd_async_notify != 0,
	}
	if mask&C.IBV_QP_RATE_LIMIT != 0 { // otherwise the program's struct may end before it
		attr.RateLimit = uint32(c.rate_limit)
	}
	return qp.dev.errno(verb, qp.obj.Modify(attr, verbs.QPAttrMask(mask)))
}

// tv_go_limit_rate leaves the size of bursts to TCP's own pacing.
//
//export tv_go_limit_rate
func tv_go_limit_rate(cqp *C.struct_tv_qp, c *C.struct_ibv_qp_rate_limit_attr) C.int {
	const verb = "ibv_modify_qp_rate_limit"
	qp := qpOf(cqp)
	if c.comp_mask != 0 {
		return qp.dev.errno(verb, fault.Invalid("unknown bits in comp_mask %#x", c.comp_mask))
	}
	return qp.dev.errno(verb, qp.obj.Modify(verbs.QPAttr{RateLimit: uint32(c.rate_limit)}, verbs.AttrRateLimit))
}

//export tv_go_note_full
func tv_go_note_full(c *C.struct_tv_qp) C.int {
	bridge.QP(qpOf(c).obj).NoteFull()
	return 0
}

//export tv_go_query_qp
func tv_go_query_qp(cqp *C.struct_tv_qp, c *C.struct_ibv_qp_attr) C.int {
	a := qpOf(cqp).obj.Query()
	*c = C.struct_ibv_qp_attr{
		qp_state: uint32(a.State), cur_qp_state: uint32(a.State), cap: cqp.cap,
		port_num: C.uint8_t(a.Port), pkey_index: C.uint16_t(a.PKeyIndex), qp_access_flags: C.uint(a.Access), qkey: C.uint32_t(a.QKey),
		ah_attr: cAHAttr(a.AH), path_mtu: uint32(a.PathMTU),
		dest_qp_num: C.uint32_t(a.DestQPN), rq_psn: C.uint32_t(a.RQPSN), sq_psn: C.uint32_t(a.SQPSN),
		max_rd_atomic: C.uint8_t(a.MaxRdAtomic), max_dest_rd_atomic: C.uint8_t(a.MaxDestRdAtomic),
		timeout: C.uint8_t(a.Timeout), retry_cnt: C.uint8_t(a.RetryCount), rnr_retry: C.uint8_t(a.RNRRetry),
		min_rnr_timer: C.uint8_t(a.MinRNRTimer), rate_limit: C.uint32_t(a.RateLimit),
		en_sqd_async_notify: cBool(a.NotifySQDrained), sq_draining: cBool(a.SQDraining),
	}
	return qpOf(cqp).dev.traced("ibv_query_qp", nil, "QP %#x, qp_state=%v", cqp.ibv.qp_base.qp_num, a.State)
}

//export tv_go_destroy_qp
func tv_go_destroy_qp(c *C.struct_tv_qp) C.int { return qpOf(c).destroy("ibv_destroy_qp") }

//export tv_go_attach_mcast
func tv_go_attach_mcast(c *C.struct_tv_qp, gid *C.union_ibv_gid) C.int {
	qp := qpOf(c)
	return qp.dev.errno("ibv_attach_mcast", qp.obj.AttachMcast(verbs.GID(*gid)))
}

//export tv_go_detach_mcast
func tv_go_detach_mcast(c *C.struct_tv_qp, gid *C.union_ibv_gid) C.int {
	qp := qpOf(c)
	return qp.dev.errno("ibv_detach_mcast", qp.obj.DetachMcast(verbs.GID(*gid)))
}
