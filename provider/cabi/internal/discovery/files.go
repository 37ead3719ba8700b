package discovery

import (
	"fmt"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
	"github.com/tcpverbs/tcpverbs/internal/version"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The names and forms here are those of the kernel's Documentation/ABI/stable/sysfs-class-infiniband.

// A tree maps each path to its one line or, after linkTo, to where it leads.
type tree map[string]string

const linkTo = "-> "

// CapMask is the port's capabilities: IBV_PORT_CM_SUP and IBV_PORT_IP_BASED_GIDS.
const CapMask = 1<<16 | 1<<26

const symbols = "proc/kallsyms"

// gpuDirect is what nvidia-peermem shows. NCCL and UCX look for either of the first two. libfabric looks for these two
// symbols, and with the second, after version 2.6, takes a device whose name it does not know.
var gpuDirect = tree{
	"sys/kernel/mm/memory_peers/nv_mem/version": "1.0",
	"sys/module/nvidia_peermem/version":         "1.0",
	symbols:                                     "0000000000000000 t ib_register_peer_memory_client\n0000000000000000 t ib_umem_dmabuf_get",
}

var quietCounters = strings.Fields(`symbol_error link_error_recovery link_downed port_rcv_errors port_rcv_remote_physical_errors
	port_rcv_switch_relay_errors port_xmit_discards port_xmit_constraint_errors port_rcv_constraint_errors local_link_integrity_errors
	excessive_buffer_overrun_errors VL15_dropped port_xmit_wait`)

// busAddress names the node of device number i. The front knows our paths by it.
func busAddress(i int) string { return fmt.Sprint("tcpverbs", i) }

func portFolder(i int, h *host.Host) string {
	return "sys/devices/platform/" + busAddress(i) + "/infiniband/" + h.Name + "/ports/1/"
}

// add describes device number i, with only those empty GIDs that are wanted: a card has hundreds.
func (t tree) add(i int, h *host.Host, wanted func(index int) bool) {
	node, uverbs := "devices/platform/"+busAddress(i), fmt.Sprint("uverbs", i)
	device, verbsNode := "sys/"+node+"/infiniband/"+h.Name+"/", "sys/"+node+"/infiniband_verbs/"+uverbs+"/"
	port, p, guid := portFolder(i, h), h.Port(), inFours(fmt.Sprintf("%016x", h.GUID()))
	state, physical := "4: ACTIVE", "5: LinkUp"
	if !p.Up {
		state, physical = "1: DOWN", "3: Disabled"
	}
	_, _, link := p.Link()
	toNode := linkTo + "../../../" + busAddress(i) // programs take the last word for the bus address
	for path, line := range (tree{
		"sys/class/infiniband/" + h.Name:                                 linkTo + "../../" + node + "/infiniband/" + h.Name,
		"sys/class/infiniband_verbs/" + uverbs:                           linkTo + "../../" + node + "/infiniband_verbs/" + uverbs,
		"sys/class/net/" + h.Iface.Name + "/device/infiniband/" + h.Name: linkTo + "../../../../infiniband/" + h.Name,
		"sys/class/infiniband_verbs/abi_version":                         "6",
		"dev/infiniband/" + uverbs:                                       linkTo + "/dev/null",
		"dev/infiniband/rdma_cm":                                         linkTo + "/dev/null",

		"sys/" + node + "/numa_node":                         "-1",
		"sys/" + node + "/net/" + h.Iface.Name + "/dev_port": "0",
		verbsNode + "ibdev":                                  h.Name, verbsNode + "abi_version": "1", verbsNode + "device": toNode,

		device + "device": toNode, device + "parent": h.Iface.Name,
		device + "node_type": "1: CA", device + "node_desc": "tcpverbs", device + "node_guid": guid, device + "sys_image_guid": guid,
		device + "fw_ver": version.String(), device + "hw_rev": "0", device + "hca_type": "tcpverbs", device + "board_id": "tcpverbs",

		// The interface's own "device" link must stay its driver's, so programs cannot match the two by those.
		port + "net/" + h.Iface.Name + "/dev_port": "0",

		port + "state": state, port + "phys_state": physical, port + "link_layer": "Ethernet",
		port + "rate":     fmt.Sprintf("%g Gb/sec (%s)", float64(p.Speed())/1000, link),
		port + "cap_mask": fmt.Sprintf("0x%08x", CapMask),
		port + "lid":      fmt.Sprintf("%#x", verbs.GIDOf(h.Addr).LID()), port + "lid_mask_count": "0",
		port + "sm_lid": "0x0", port + "sm_sl": "0", port + "pkeys/0": "0xffff",
	}) {
		t[path] = line
	}
	for index, e := range p.GIDs {
		if !e.Addr.IsValid() && !wanted(index) {
			continue
		}
		kind, iface := fmt.Sprint(port, "gid_attrs/types/", index), fmt.Sprint(port, "gid_attrs/ndevs/", index)
		t[fmt.Sprint(port, "gids/", index)], t[kind], t[iface] = inFours(fmt.Sprintf("%x", [16]byte(e.GID()))), absent, absent
		if e.Addr.IsValid() {
			t[kind], t[iface] = map[bool]string{true: "IB/RoCE v1", false: "RoCE v2"}[e.V1], h.InterfaceOf(e.Addr).Name
		}
	}
	t[port+"counters/link_downed"], t[port+"hw_counters/lifespan"] = "0", "0" // so that the folders are always there
}

// addCounters sums this user's openings of a device. A message counts as a packet, and data in words of four bytes.
func (t tree) addCounters(port string, h *host.Host) {
	label := stat.Label(h.Name, h.Addr.String())
	sum := stat.Retired(label)
	for _, process := range collect.Here().Processes {
		for _, d := range process.Devices {
			if stat.Label(d.Name, d.Addr) == label {
				sum.Add(d.Traffic)
			}
		}
	}
	for name, n := range map[string]uint64{
		"port_xmit_data": sum.SentBytes / 4, "port_xmit_packets": sum.SentMessages,
		"port_rcv_data": sum.ReceivedBytes / 4, "port_rcv_packets": sum.ReceivedMessages,
	} {
		t[port+"counters/"+name] = fmt.Sprint(n)
	}
	for _, name := range quietCounters {
		t[port+"counters/"+name] = "0"
	}
	for name, n := range sum.HW.ByName() {
		t[port+"hw_counters/"+name] = fmt.Sprint(n)
	}
	for _, name := range hw.Quiet {
		t[port+"hw_counters/"+name] = "0"
	}
}

// inFours puts a colon between each four digits.
func inFours(digits string) string {
	var groups []string
	for ; digits != ""; digits = digits[4:] {
		groups = append(groups, digits[:4])
	}
	return strings.Join(groups, ":")
}
