package main

// #include "abi.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"math"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/version"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/discovery"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// The vendor is a locally administered OUI, so it is nobody's. Both spell "tv".
	vendorID, partID = 0x027476, 0x7476

	defaultPKey     = 0xFFFF
	linkOff, linkUp = 3, 5 // a port's physical states
)

var _ [settings.MaxDevices]byte = [C.TV_MAX_DEVICES]byte{}

//export tv_go_list_devices
func tv_go_list_devices(list *C.struct_tv_device_list) C.int {
	devices, err := findDevices()
	if err != nil {
		return cannotOpen("ibv_get_device_list", err)
	}
	list.count = C.int(len(devices))
	for i, h := range devices {
		name := &list.names[i]
		copy(unsafe.Slice(cast[byte](name), len(name)), h.Name+"\x00")
	}
	return 0
}

//export tv_go_device_guid
func tv_go_device_guid(name *C.char, guid *C.uint64_t) C.int {
	devices, err := findDevices()
	for _, h := range devices {
		if h.Name == C.GoString(name) {
			*guid = C.uint64_t(h.GUID())
			return 0
		}
	}
	return cannotOpen("ibv_get_device_guid", cmp.Or(err, error(syscall.ENODEV)))
}

// cannotOpen logs at the highest level, since the program can do nothing more.
func cannotOpen(verb string, err error) C.int {
	processLog().Errorf("%s: %v", verb, err)
	return C.int(fault.Errno(err))
}

//export tv_go_open_device
func tv_go_open_device(context *C.struct_tv_context, name *C.char) C.int {
	dev, err := openProvider(C.GoString(name))
	if err != nil {
		return cannotOpen("ibv_open_device", err)
	}
	inner := bridge.Device(dev)
	events, err := inner.Events.FD()
	var node fds.Loan
	if err == nil { // programs expect a device behind cmd_fd
		node, err = fds.Lend(func() (int, error) {
			if fd, err := syscall.Open(os.DevNull, syscall.O_RDWR|syscall.O_CLOEXEC, 0); err == nil {
				return fd, nil
			}
			fd, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC) // in a bare chroot, anything inert will do
			return fd, os.NewSyscallError("making the context's descriptor", err)
		})
	}
	if err != nil {
		_ = dev.Close()
		return cannotOpen("ibv_open_device", err)
	}
	d := &device{Device: dev, log: inner.Host().Log, limits: dev.Attr(), node: node, xrcds: map[fileID]*sharedXRCD{}}
	d.inheritedPDs = countDomains(context._go)
	inner.AtExit(func() { bridge.ReportLeftovers(dev, "the process exits", d.inheritedPDs) })
	hold(d, dev, nil, &context._go)
	context.checked = C.bool(inner.Host().Checker.Checks())
	context.verbs.context.async_fd, context.verbs.context.cmd_fd = C.int(events), C.int(node.FD())
	context.verbs.context.num_comp_vectors = C.int(runtime.NumCPU())
	if card := inner.Host().Card; card != nil && card.Values[like.Vectors] != 0 { // they have no effect, so any number will do
		context.verbs.context.num_comp_vectors = C.int(card.Bound(like.Vectors, math.MaxInt32))
	}
	return 0
}

//export tv_go_close_device
func tv_go_close_device(context *C.struct_tv_context) C.int {
	d := deviceOf(context)
	bridge.ReportLeftovers(d.Device, "the device is closed", d.inheritedPDs)
	if err := d.Close(); err != nil {
		return d.errno("ibv_close_device", err)
	}
	d.node.Close()
	for _, x := range d.xrcds {
		x.releaseFile()
	}
	if !bool(context.checked) || d.newest.previous == nil { // or else the check will hear of those that are destroyed too late
		d.releaseAll()
		context._go = nil
	}
	return 0
}

//export tv_go_query_device
func tv_go_query_device(context *C.struct_tv_context, ex *C.struct_ibv_device_attr_ex) C.int {
	const (
		flags = C.IBV_DEVICE_CURR_QP_STATE_MOD | C.IBV_DEVICE_SYS_IMAGE_GUID | C.IBV_DEVICE_RC_RNR_NAK_GEN |
			C.IBV_DEVICE_SRQ_RESIZE | C.IBV_DEVICE_MEM_WINDOW | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B |
			C.IBV_DEVICE_MEM_MGT_EXTENSIONS | C.IBV_DEVICE_XRC
		odpMessages = C.IBV_ODP_SUPPORT_SEND | C.IBV_ODP_SUPPORT_RECV | C.IBV_ODP_SUPPORT_SRQ_RECV
		ackDelay    = 11 // 4.096 µs << 11 is above the longest that an acknowledgement is held
	)
	l, h := deviceOf(context).limits, bridge.Device(deviceOf(context).Device).Host()
	var guid C.__be64
	binary.BigEndian.PutUint64(cast[[8]byte](&guid)[:], l.GUID)
	ex.orig_attr = C.struct_ibv_device_attr{
		node_guid: guid, sys_image_guid: guid, vendor_id: vendorID, vendor_part_id: partID,
		device_cap_flags: flags, atomic_cap: C.IBV_ATOMIC_HCA,
		max_mr_size: C.uint64_t(l.MaxMRSize), page_size_cap: ^C.uint64_t(os.Getpagesize() - 1),
		max_qp: C.int(l.MaxQP), max_qp_wr: C.int(l.MaxWR), max_sge: C.int(l.MaxSGE), max_sge_rd: C.int(l.MaxReadSGE),
		max_cq: C.int(l.MaxCQ), max_cqe: C.int(l.MaxCQE),
		max_pd: C.int(l.MaxPD), max_mr: C.int(l.MaxMR), max_mw: C.int(l.MaxMW), max_ah: C.int(l.MaxAH),
		max_qp_rd_atom: C.int(h.Limit(like.MaxServed)), max_qp_init_rd_atom: C.int(h.Limit(like.MaxIssued)),
		max_res_rd_atom: C.int(int(h.Limit(like.MaxServed)) * l.MaxQP),
		max_srq:         C.int(l.MaxSRQ), max_srq_wr: C.int(l.MaxSRQWR), max_srq_sge: C.int(l.MaxSRQSGE),
		max_mcast_grp: C.int(min(int(h.Limit(like.MaxGroups)), l.MaxMcastAttach)), max_mcast_qp_attach: C.int(min(int(h.Limit(like.MaxMembers)), l.MaxMcastAttach)),
		max_total_mcast_qp_attach: C.int(l.MaxMcastAttach),
		max_pkeys:                 1, phys_port_cnt: 1, local_ca_ack_delay: ackDelay,
	}
	firmware := &ex.orig_attr.fw_ver
	copy(unsafe.Slice(cast[byte](firmware), len(firmware)-1), version.String())

	ex.device_cap_flags_ex = flags
	ex.phys_port_cnt_ex, ex.max_dm_size = 1, C.uint64_t(l.MaxDM)
	ex.odp_caps.general_caps = C.IBV_ODP_SUPPORT | C.IBV_ODP_SUPPORT_IMPLICIT
	odp := &ex.odp_caps.per_transport_caps
	odp.ud_odp_caps = odpMessages
	odp.uc_odp_caps = odpMessages | C.IBV_ODP_SUPPORT_WRITE
	odp.rc_odp_caps = odpMessages | C.IBV_ODP_SUPPORT_WRITE | C.IBV_ODP_SUPPORT_READ | C.IBV_ODP_SUPPORT_ATOMIC
	ex.xrc_odp_caps = odp.rc_odp_caps &^ C.IBV_ODP_SUPPORT_RECV
	ex.completion_timestamp_mask = math.MaxInt64
	ex.hca_core_clock = 1_000_000 // in kHz: the clock counts nanoseconds
	ex.cq_mod_caps = C.struct_ibv_cq_moderation_caps{max_cq_count: math.MaxUint16, max_cq_period: math.MaxUint16}
	ex.packet_pacing_caps = C.struct_ibv_packet_pacing_caps{
		qp_rate_limit_min: 1, qp_rate_limit_max: math.MaxUint32,
		supported_qpts: 1 << C.IBV_QPT_UD, // RC and UC are paced too, but ibv_devinfo knows no such flags
	}
	withdrawCaps(ex, h)
	if l.MaxFlow > 0 {
		addEthernetCaps(ex, &l)
	}
	return deviceOf(context).traced("ibv_query_device", nil, "")
}

// withdrawCaps takes away what the wire or the card lacks.
func withdrawCaps(ex *C.struct_ibv_device_attr_ex, h *host.Host) {
	var flags C.uint
	if h.Settings.Wire == settings.WireRoCE || h.Card.Lacks(like.XRC) {
		flags, ex.xrc_odp_caps = C.IBV_DEVICE_XRC, 0
	}
	if h.Card.Lacks(like.Windows) {
		flags, ex.orig_attr.max_mw = flags|C.IBV_DEVICE_MEM_WINDOW|C.IBV_DEVICE_MEM_WINDOW_TYPE_2B, 0
	}
	if h.Card.Lacks(like.SRQResize) {
		flags |= C.IBV_DEVICE_SRQ_RESIZE
	}
	if h.Card.Lacks(like.Atomics) {
		ex.orig_attr.atomic_cap = C.IBV_ATOMIC_NONE
	}
	if h.Card.Lacks(like.OnDemand) {
		ex.odp_caps, ex.xrc_odp_caps = C.struct_ibv_odp_caps{}, 0
	}
	ex.orig_attr.device_cap_flags &^= flags
	ex.device_cap_flags_ex &^= C.uint64_t(flags)
}

func addEthernetCaps(ex *C.struct_ibv_device_attr_ex, l *verbs.DeviceAttr) {
	const raw, flags = 1 << C.IBV_QPT_RAW_PACKET, C.IBV_DEVICE_RAW_IP_CSUM | C.IBV_DEVICE_MANAGED_FLOW_STEERING
	ex.orig_attr.device_cap_flags |= flags
	ex.device_cap_flags_ex |= flags
	ex.packet_pacing_caps.supported_qpts |= raw
	ex.raw_packet_caps = C.IBV_RAW_PACKET_CAP_CVLAN_STRIPPING | C.IBV_RAW_PACKET_CAP_IP_CSUM
	ex.tso_caps, ex.max_wq_type_rq = C.struct_ibv_tso_caps{max_tso: C.uint32_t(l.MaxTSO), supported_qpts: raw}, C.uint32_t(l.MaxWQ)
	ex.rss_caps = C.struct_ibv_rss_caps{
		supported_qpts: raw, max_rwq_indirection_tables: C.uint32_t(l.MaxIndirectionTables), max_rwq_indirection_table_size: C.uint32_t(l.MaxIndirectionTableSize),
		rx_hash_fields_mask: C.uint64_t(verbs.HashAll), rx_hash_function: C.IBV_RX_HASH_FUNC_TOEPLITZ,
	}
}

// checkPort checks a port number and an index into one of its tables. Programs find the ends of these by trying.
func checkPort(port C.uint32_t, index, length int64) error {
	switch {
	case port != 1:
		return fault.Limit(syscall.EINVAL, "there is no port %d, only port 1", port)
	case index < 0 || index >= length:
		return fault.Limit(syscall.EINVAL, "there is no index %d in a table of %d", index, length)
	}
	return nil
}

//export tv_go_query_port
func tv_go_query_port(context *C.struct_tv_context, port C.uint32_t, attr *C.struct_ibv_port_attr, mbps *C.uint64_t) C.int {
	d := deviceOf(context)
	if err := checkPort(port, 0, 1); err != nil {
		return d.errno("ibv_query_port", err)
	}
	h := bridge.Device(d.Device).Host()
	*attr = C.struct_ibv_port_attr{
		state: C.IBV_PORT_ACTIVE, phys_state: linkUp, link_layer: C.IBV_LINK_LAYER_ETHERNET,
		max_mtu: uint32(h.Card.MTU(like.MaxMTU)), active_mtu: uint32(d.Attr().MTU), max_msg_sz: C.uint32_t(d.limits.MaxMessage),
		port_cap_flags: discovery.CapMask,
		lid:            C.uint16_t(d.GID().LID()), gid_tbl_len: C.int(h.GIDTable()), pkey_tbl_len: 1, max_vl_num: 1,
	}
	p := h.Port()
	width, speed, _ := p.Link()
	attr.active_width, attr.active_speed = C.uint8_t(width), C.uint8_t(speed)
	if !p.Up {
		attr.state, attr.phys_state = C.IBV_PORT_DOWN, linkOff
	}
	if d.Addr().Is6() || h.Settings.Strict && !h.Card.TakesLIDs() {
		attr.flags = C.IBV_QPF_GRH_REQUIRED
	}
	*mbps = C.uint64_t(p.Speed())
	return d.traced("ibv_query_port", nil, "state=%d active_mtu=%d", attr.state, 128<<attr.active_mtu)
}

//export tv_go_query_gid
func tv_go_query_gid(context *C.struct_tv_context, port, index C.uint32_t, entry *C.struct_ibv_gid_entry) C.int {
	d := deviceOf(context)
	h := bridge.Device(d.Device).Host()
	if err := checkPort(port, int64(index), int64(h.GIDTable())); err != nil {
		return d.errno("ibv_query_gid", err)
	}
	e := h.GID(int(index))
	if !e.Addr.IsValid() || !h.Owns(e.Addr) {
		return C.ENODATA
	}
	*entry = C.struct_ibv_gid_entry{
		gid: C.union_ibv_gid(e.GID()), gid_index: index, port_num: port, gid_type: C.IBV_GID_TYPE_ROCE_V2,
		ndev_ifindex: C.uint32_t(h.InterfaceOf(e.Addr).Index),
	}
	if e.V1 {
		entry.gid_type = C.IBV_GID_TYPE_ROCE_V1
	}
	return d.traced("ibv_query_gid", nil, "index=%d gid=%v", index, e.GID())
}

//export tv_go_find_gid
func tv_go_find_gid(context *C.struct_tv_context, gid *C.union_ibv_gid, index *C.uint8_t) C.int {
	*index = C.uint8_t(bridge.Device(deviceOf(context).Device).Host().IndexOf(verbs.GID(*gid).Addr()))
	return 0
}

//export tv_go_query_pkey
func tv_go_query_pkey(context *C.struct_tv_context, port C.uint32_t, index C.int, pkey *C.uint16_t) C.int {
	*pkey = defaultPKey
	return deviceOf(context).traced("ibv_query_pkey", checkPort(port, int64(index), 1), "index=%d", index)
}

//export tv_go_query_clock
func tv_go_query_clock(context *C.struct_tv_context, ticks *C.uint64_t) C.int {
	*ticks = C.uint64_t(deviceOf(context).Clock())
	return 0
}

//export tv_go_take_async_event
func tv_go_take_async_event(context *C.struct_tv_context, out *C.struct_ibv_async_event) C.int {
	event, ok := bridge.Device(deviceOf(context).Device).Events.Take()
	if !ok {
		return C.EAGAIN
	}
	*out = C.struct_ibv_async_event{event_type: uint32(event.Type)}
	*cast[C.int](&out.element) = 1 // the port's number
	if event.Owner != nil {
		*cast[uintptr](&out.element) = structOf(event.Owner)
	}
	return 0
}

// valued is a CQ, QP, SRQ or work queue. Its value is the address of its C struct.
type valued interface {
	SetValue(any)
	Value() any
}

func setStruct[T any](obj valued, c *T) { obj.SetValue(uintptr(unsafe.Pointer(c))) }

func structOf(obj any) uintptr { return obj.(valued).Value().(uintptr) }
