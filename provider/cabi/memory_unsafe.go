package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

//export tv_go_alloc_pd
func tv_go_alloc_pd(context *C.struct_tv_context, c *C.struct_tv_pd) C.int {
	d := deviceOf(context)
	pd, err := d.AllocPD()
	if err == nil {
		c.ibv.handle = hold(d, pd, &c.ibv.context, &c._go)
	}
	return d.errno("ibv_alloc_pd", err)
}

//export tv_go_alloc_parent_domain
func tv_go_alloc_parent_domain(of, c *C.struct_tv_pd) C.int {
	inner := pdOf(of)
	pd, err := bridge.ParentDomain(inner.obj)
	if err == nil {
		c.ibv.handle = hold(inner.dev, pd.(*provider.PD), &c.ibv.context, &c._go)
	}
	return inner.dev.errno("ibv_alloc_parent_domain", err)
}

//export tv_go_dealloc_pd
func tv_go_dealloc_pd(c *C.struct_tv_pd) C.int { return pdOf(c).destroy("ibv_dealloc_pd") }

//export tv_go_reg_mr
func tv_go_reg_mr(cpd *C.struct_tv_pd, c *C.struct_tv_mr, iova C.uint64_t, access C.unsigned) C.int {
	pd := pdOf(cpd)
	span := mem.Range{Addr: *cast[uintptr](&c.ibv.addr), Length: uint64(c.ibv.length), IOVA: uint64(iova)}
	if err := pd.dev.findGPU(&span, verbs.Access(access)); err != nil {
		return pd.dev.errno("ibv_reg_mr", err)
	}
	mr, err := register(pd.obj, span, verbs.Access(access))
	return pd.dev.holdMR("ibv_reg_mr", c, mr, err)
}

func (d *device) holdMR(verb string, c *C.struct_tv_mr, mr *provider.MR, err error) C.int {
	if err == nil {
		c.ibv.handle = hold(d, mr, &c.ibv.context, &c._go)
		c.ibv.lkey, c.ibv.rkey = C.uint32_t(mr.LKey()), C.uint32_t(mr.RKey())
	}
	return d.errno(verb, err)
}

//export tv_go_alloc_null_mr
func tv_go_alloc_null_mr(cpd *C.struct_tv_pd, c *C.struct_tv_mr) C.int {
	pd := pdOf(cpd)
	mr, err := pd.obj.AllocNullMR()
	if err == nil {
		c.ibv.handle, c.ibv.lkey = hold(pd.dev, mr, &c.ibv.context, &c._go), C.uint32_t(mr.LKey())
	}
	return pd.dev.errno("ibv_alloc_null_mr", err)
}

//export tv_go_rereg_mr
func tv_go_rereg_mr(c *C.struct_tv_mr, flags C.int, cpd *C.struct_tv_pd, addr C.uintptr_t, length C.size_t, access C.unsigned) C.int {
	const verb = "ibv_rereg_mr"
	mr := mrOf(c)
	var pd any
	var span *mem.Range
	var rights *verbs.Access
	if flags&^C.IBV_REREG_MR_FLAGS_SUPPORTED != 0 {
		return mr.dev.errno(verb, fault.Invalid("unknown flags in %#x", flags))
	}
	if flags&C.IBV_REREG_MR_CHANGE_PD != 0 {
		if cpd == nil {
			return mr.dev.errno(verb, fault.Invalid("the new protection domain is NULL"))
		}
		pd = pdOf(cpd).obj
	}
	if flags&C.IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
		if addr == 0 || length == 0 {
			return mr.dev.errno(verb, fault.Invalid("the new range is NULL or empty"))
		}
		span = &mem.Range{Addr: uintptr(addr), Length: uint64(length), IOVA: uint64(addr)}
	}
	if flags&C.IBV_REREG_MR_CHANGE_ACCESS != 0 {
		rights = new(verbs.Access(access))
	} else if access != 0 {
		return mr.dev.errno(verb, fault.Invalid("access is set, but flags lack IBV_REREG_MR_CHANGE_ACCESS"))
	}
	return mr.dev.errno(verb, bridge.Rereg(mr.obj, pd, span, rights))
}

//export tv_go_dereg_mr
func tv_go_dereg_mr(c *C.struct_tv_mr) C.int { return mrOf(c).destroy("ibv_dereg_mr") }

//export tv_go_advise_mr
func tv_go_advise_mr(c *C.struct_tv_pd, advice, flags C.uint32_t, list *C.struct_ibv_sge, count C.uint32_t) C.int {
	pd := pdOf(c)
	var err error
	switch {
	case advice > C.IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT:
		err = absent("advice %d", advice)
	case flags&^C.IBV_ADVISE_MR_FLAG_FLUSH != 0:
		err = fault.Invalid("unknown flags in %#x", flags)
	case list == nil || count == 0:
		err = fault.Invalid("the list is empty")
	default:
		err = pd.obj.Prefetch(advice == C.IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, unsafe.Slice(cast[verbs.SGE](list), count)...)
	}
	return pd.dev.errno("ibv_advise_mr", err)
}

//export tv_go_alloc_mw
func tv_go_alloc_mw(cpd *C.struct_tv_pd, c *C.struct_tv_mw) C.int {
	pd := pdOf(cpd)
	mw, err := pd.obj.AllocMW(narrow[verbs.MWType](c.ibv._type))
	if err == nil {
		c.ibv.handle, c.ibv.rkey = hold(pd.dev, mw, &c.ibv.context, &c._go), C.uint32_t(mw.RKey())
	}
	return pd.dev.errno("ibv_alloc_mw", err)
}

//export tv_go_dealloc_mw
func tv_go_dealloc_mw(c *C.struct_tv_mw) C.int { return mwOf(c).destroy("ibv_dealloc_mw") }
