package main

// #include "abi.h"
import "C"

import (
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// errPortZero is ours to raise, because the Go API reads port 0 as port 1.
var errPortZero = fault.Invalid("ah_attr.port_num is 0, and the only port is 1")

func ahAttrOf(c *C.struct_ibv_ah_attr) verbs.AHAttr {
	a := verbs.AHAttr{
		LID: uint16(c.dlid), SL: uint8(c.sl), Port: uint8(c.port_num),
		SrcPathBits: uint8(c.src_path_bits), StaticRate: uint8(c.static_rate),
	}
	if c.is_global != 0 {
		a.Global, a.GID, a.SGIDIndex = true, verbs.GID(c.grh.dgid), uint8(c.grh.sgid_index)
		a.TrafficClass, a.FlowLabel, a.HopLimit = uint8(c.grh.traffic_class), uint32(c.grh.flow_label), uint8(c.grh.hop_limit)
	}
	return a
}

func cAHAttr(a verbs.AHAttr) C.struct_ibv_ah_attr {
	return C.struct_ibv_ah_attr{
		dlid: C.uint16_t(a.LID), sl: C.uint8_t(a.SL), port_num: C.uint8_t(a.Port), is_global: cBool(a.Global),
		src_path_bits: C.uint8_t(a.SrcPathBits), static_rate: C.uint8_t(a.StaticRate),
		grh: C.struct_ibv_global_route{
			dgid: C.union_ibv_gid(a.GID), sgid_index: C.uint8_t(a.SGIDIndex), traffic_class: C.uint8_t(a.TrafficClass),
			flow_label: C.uint32_t(a.FlowLabel), hop_limit: C.uint8_t(a.HopLimit),
		},
	}
}

func cBool(b bool) C.uint8_t {
	if b {
		return 1
	}
	return 0
}

//export tv_go_create_ah
func tv_go_create_ah(cpd *C.struct_tv_pd, c *C.struct_tv_ah, attr *C.struct_ibv_ah_attr) C.int {
	const verb = "ibv_create_ah"
	pd := pdOf(cpd)
	if attr.port_num == 0 {
		return pd.dev.errno(verb, errPortZero)
	}
	ah, err := pd.obj.CreateAH(ahAttrOf(attr))
	if err == nil {
		c.ibv.handle = hold(pd.dev, ah, &c.ibv.context, &c._go)
		*cast[verbs.Dest](&c.destination) = ah.Dest(0, 0)
		c.destination.handle = C.uint8_t(c.ibv.handle%255 + 1)
		countHandle(c, 1)
	}
	return pd.dev.errno(verb, err)
}

//export tv_go_destroy_ah
func tv_go_destroy_ah(c *C.struct_tv_ah) C.int {
	countHandle(c, -1)
	return ahOf(c).destroy("ibv_destroy_ah")
}
