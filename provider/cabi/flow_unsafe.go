package main

// #include "abi.h"
import "C"

import (
	"math/bits"
	"sync"
	"syscall"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// ntohs is for amd64 and arm64, which are both little-endian.
func ntohs(v C.uint16_t) uint16 { return bits.ReverseBytes16(uint16(v)) }

func ethOf(c *C.struct_ibv_flow_eth_filter) verbs.EthFields {
	return verbs.EthFields{Dst: *cast[[6]byte](&c.dst_mac), Src: *cast[[6]byte](&c.src_mac), EtherType: ntohs(c.ether_type), VLAN: ntohs(c.vlan_tag)}
}

func ipv4Of(c *C.struct_ibv_flow_ipv4_filter) verbs.IPv4Fields {
	return verbs.IPv4Fields{Src: *cast[[4]byte](&c.src_ip), Dst: *cast[[4]byte](&c.dst_ip)}
}

func ipv4ExtOf(c *C.struct_ibv_flow_ipv4_ext_filter) verbs.IPv4Fields {
	f := ipv4Of(cast[C.struct_ibv_flow_ipv4_filter](c))
	f.Protocol, f.TOS, f.TTL, f.Flags = uint8(c.proto), uint8(c.tos), uint8(c.ttl), uint8(c.flags)
	return f
}

func ipv6Of(c *C.struct_ibv_flow_ipv6_filter) verbs.IPv6Fields {
	return verbs.IPv6Fields{
		Src: *cast[[16]byte](&c.src_ip), Dst: *cast[[16]byte](&c.dst_ip), FlowLabel: bits.ReverseBytes32(uint32(c.flow_label)),
		NextHeader: uint8(c.next_hdr), TrafficClass: uint8(c.traffic_class), HopLimit: uint8(c.hop_limit),
	}
}

func portsOf(c *C.struct_ibv_flow_tcp_udp_filter) verbs.Ports {
	return verbs.Ports{Src: ntohs(c.src_port), Dst: ntohs(c.dst_port)}
}

// spec is one of the specifications that follow a struct ibv_flow_attr.
type spec = C.struct_ibv_flow_spec_action_drop

var errSpecSize = fault.Invalid("a specification's size is too small for its type")

// readSpec copies a specification that is long enough. A program packs them with no regard to alignment.
func readSpec[T any](s *spec) (full T, err error) {
	if uintptr(s.size) < unsafe.Sizeof(full) {
		return full, errSpecSize
	}
	copy(unsafe.Slice(cast[byte](&full), unsafe.Sizeof(full)), unsafe.Slice(cast[byte](s), s.size))
	return full, nil
}

func setSpec[Filter, T any](field **verbs.Masked[T], s *spec, convert func(*Filter) T) error {
	full, err := readSpec[struct {
		_           uint32
		_           uint16
		value, mask Filter
	}](s)
	if *field != nil {
		return fault.Invalid("two specifications are for one header")
	}
	*field = &verbs.Masked[T]{Value: convert(&full.value), Mask: convert(&full.mask)}
	return err
}

func flowOf(c *C.struct_ibv_flow_attr) (f verbs.Flow, counters *C.struct_ibv_counters, err error) {
	f = verbs.Flow{Type: narrow[verbs.FlowType](c._type), Priority: uint16(c.priority), DontTrap: c.flags&C.IBV_FLOW_ATTR_FLAGS_DONT_TRAP != 0}
	switch {
	case c.comp_mask != 0 || c.port != 1:
		err = fault.Invalid("comp_mask is %#x and port is %d, which must be 0 and 1", c.comp_mask, c.port)
	case c.flags&^C.IBV_FLOW_ATTR_FLAGS_DONT_TRAP != 0:
		err = absent("flags %#x", c.flags&^C.IBV_FLOW_ATTR_FLAGS_DONT_TRAP)
	}
	at := unsafe.Add(unsafe.Pointer(c), unsafe.Sizeof(*c))
	for left := c.num_of_specs; left > 0 && err == nil; left-- {
		s := (*spec)(at)
		switch s._type {
		case C.IBV_FLOW_SPEC_ETH:
			err = setSpec(&f.Eth, s, ethOf)
		case C.IBV_FLOW_SPEC_IPV4:
			err = setSpec(&f.IPv4, s, ipv4Of)
		case C.IBV_FLOW_SPEC_IPV4_EXT:
			err = setSpec(&f.IPv4, s, ipv4ExtOf)
		case C.IBV_FLOW_SPEC_IPV6:
			err = setSpec(&f.IPv6, s, ipv6Of)
		case C.IBV_FLOW_SPEC_TCP:
			err = setSpec(&f.TCP, s, portsOf)
		case C.IBV_FLOW_SPEC_UDP:
			err = setSpec(&f.UDP, s, portsOf)
		case C.IBV_FLOW_SPEC_ACTION_DROP:
			_, err = readSpec[spec](s)
			f.Drop = true
		case C.IBV_FLOW_SPEC_ACTION_TAG:
			var action C.struct_ibv_flow_spec_action_tag
			action, err = readSpec[C.struct_ibv_flow_spec_action_tag](s)
			f.Tag = uint32(action.tag_id)
		case C.IBV_FLOW_SPEC_ACTION_COUNT:
			var action C.struct_ibv_flow_spec_counter_action
			if action, err = readSpec[C.struct_ibv_flow_spec_counter_action](s); err == nil && action.counters == nil {
				err = fault.Invalid("the count action has no counters")
			}
			counters = action.counters
		default:
			err = absent("a specification of type %#x", s._type)
		}
		at = unsafe.Add(at, s.size)
	}
	return f, counters, err
}

//export tv_go_create_flow
func tv_go_create_flow(cqp *C.struct_tv_qp, c *C.struct_tv_flow, attr *C.struct_ibv_flow_attr) C.int {
	const verb = "ibv_create_flow"
	qp := qpOf(cqp)
	rule, cCounters, err := flowOf(attr)
	var counters *provider.Counters
	switch {
	case err != nil:
		return qp.dev.errno(verb, err)
	case cCounters == nil:
	case cCounters.context != c.ibv.context:
		return qp.dev.errno(verb, fault.Invalid("the counters are of another context"))
	default:
		counters = countersOf(cast[C.struct_tv_counters](cCounters)).obj.Counters
	}
	flow, err := qp.obj.CreateFlow(rule, counters)
	if err == nil {
		c.ibv.handle = hold(qp.dev, flow, &c.ibv.context, &c._go)
	}
	return qp.dev.errno(verb, err)
}

//export tv_go_destroy_flow
func tv_go_destroy_flow(c *C.struct_tv_flow) C.int {
	return (*handle[*provider.Flow])(c._go).destroy("ibv_destroy_flow")
}

// counterPoints is a set of counters, with the indexes at which a program reads them.
type counterPoints struct {
	*provider.Counters
	mu     sync.Mutex
	points map[C.struct_ibv_counter_attach_attr]struct{}
}

func countersOf(c *C.struct_tv_counters) *handle[*counterPoints] {
	return (*handle[*counterPoints])(c._go)
}

//export tv_go_create_counters
func tv_go_create_counters(context *C.struct_tv_context, c *C.struct_tv_counters, attr *C.struct_ibv_counters_init_attr) C.int {
	const verb = "ibv_create_counters"
	d := deviceOf(context)
	if attr.comp_mask != 0 {
		return d.errno(verb, absent("comp_mask %#x", attr.comp_mask))
	}
	counters, err := d.CreateCounters()
	if err == nil {
		hold(d, &counterPoints{Counters: counters, points: map[C.struct_ibv_counter_attach_attr]struct{}{}}, &c.ibv.context, &c._go)
	}
	return d.errno(verb, err)
}

//export tv_go_attach_counter
func tv_go_attach_counter(c *C.struct_tv_counters, attr *C.struct_ibv_counter_attach_attr, flow *C.struct_ibv_flow) C.int {
	h := countersOf(c)
	if flow != nil || attr.comp_mask != 0 || attr.counter_desc > C.IBV_COUNTER_BYTES {
		return h.dev.errno("ibv_attach_counters_point_flow",
			fault.Limit(syscall.EOPNOTSUPP, "it takes packets or bytes, and no flow: counters join a flow by IBV_FLOW_SPEC_ACTION_COUNT"))
	}
	h.obj.mu.Lock()
	defer h.obj.mu.Unlock()
	h.obj.points[*attr] = struct{}{}
	return 0
}

//export tv_go_read_counters
func tv_go_read_counters(c *C.struct_tv_counters, out *C.uint64_t, count, flags C.uint32_t) C.int {
	h := countersOf(c)
	if flags&^C.IBV_READ_COUNTERS_ATTR_PREFER_CACHED != 0 || out == nil {
		return h.dev.errno("ibv_read_counters", fault.Invalid("unknown flags in %#x, or no array", flags))
	}
	var counts [2]uint64
	counts[C.IBV_COUNTER_PACKETS], counts[C.IBV_COUNTER_BYTES] = h.obj.Read()
	values := unsafe.Slice(out, count)
	clear(values)
	h.obj.mu.Lock()
	defer h.obj.mu.Unlock()
	for point := range h.obj.points {
		if point.index < count {
			values[point.index] += C.uint64_t(counts[point.counter_desc])
		}
	}
	return 0
}

//export tv_go_destroy_counters
func tv_go_destroy_counters(c *C.struct_tv_counters) C.int {
	return countersOf(c).destroy("ibv_destroy_counters")
}
