package host

import (
	"fmt"
	"hash/crc32"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/netif"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
)

// This file has the devices' limits, and the cards of TCPVERBS_LIKE that they pose as.

// MaxQP leaves out the indexes that could make QP number 0, 1 or 0xFFFFFF.
const MaxQP = 1<<framing.IndexBits - 3

var ownLimits = map[like.Limit]uint64{
	like.Ports: 1, like.PKeyTable: 1, like.GIDTable: like.MaxGIDs,
	like.MaxQP: MaxQP, like.MaxCQ: 1 << 16, like.MaxSRQ: 1 << 16, like.MaxPD: 1 << 16,
	like.MaxMR: mem.MaxKeys / 2, like.MaxMW: mem.MaxKeys / 2, like.MaxAH: 1 << 20,
	like.MaxQPWR: qp.MaxWR, like.MaxSRQWR: qp.MaxWR, like.MaxCQE: queue.MaxCQE,
	like.MaxSGE: qp.MaxSGE, like.MaxReadSGE: qp.MaxSGE, like.MaxSRQSGE: qp.MaxSGE,
	like.MaxServed: framing.MaxReads, like.MaxIssued: framing.MaxReads,
	like.MaxGroups: 1024, like.MaxMembers: 1024, like.MaxAttached: 1024,
	like.MaxMessage: framing.MaxMessage, like.MaxMRSize: math.MaxUint64, like.DeviceMemory: 4 << 20,
}

// Limit returns the device's: ours, or its card's if that is lower.
func (h *Host) Limit(limit like.Limit) uint64 { return h.Card.Bound(limit, ownLimits[limit]) }

// devices returns copies of common: one for each card, and one for each interface that no card is on.
// The cards that are up take the interfaces in turn.
func devices(common Host, table *netif.Table, ifaces []netif.Interface) (all []*Host, err error) {
	var cards []*like.Card
	if source := common.Settings.Like; source != "" {
		if cards, err = like.Load(source); err != nil {
			return nil, fmt.Errorf("TCPVERBS_LIKE: %w", err)
		}
	}
	for turn := 0; (len(all) < len(cards) || turn < len(ifaces)) && len(all) < settings.MaxDevices; {
		h := common
		h.Iface, h.view = ifaces[turn%len(ifaces)], new(view)
		h.Addr = h.Iface.Addr
		if len(all) < len(cards) {
			h.Card, h.Name = cards[len(all)], cards[len(all)].Name
		}
		for n := len(all); h.Name == ""; n++ {
			if name := fmt.Sprint("tcpverbs", n); !slices.ContainsFunc(all, func(other *Host) bool { return other.Name == name }) {
				h.Name = name
			}
		}
		if h.Card.IsDown() {
			h.HoldDown(1)
		} else {
			turn++
		}
		h.see(table, h.Iface)
		all = append(all, &h)
	}
	return all, nil
}

// Unmatched says how the devices of s differ from their cards, in a line for each difference.
func Unmatched(s settings.Settings) (lines []string, err error) {
	cards, err := like.Load(s.Like)
	if err != nil {
		return nil, fmt.Errorf("TCPVERBS_LIKE: %w", err)
	}
	table, err := netif.Read()
	if err != nil {
		return nil, err
	}
	ifaces, err := table.Devices(s.Addr)
	if err != nil { // the settings may be for another machine
		ifaces = []netif.Interface{{Addr: netip.IPv4Unspecified(), MTU: math.MaxUint16}}
	}
	all, err := devices(Host{Settings: s}, table, ifaces)
	names := map[string][]string{}
	for _, h := range all {
		for _, line := range h.unmatched() {
			if names[line] == nil {
				lines = append(lines, line)
			}
			names[line] = append(names[line], h.Name)
		}
	}
	for i, line := range lines {
		lines[i] = strings.Join(names[line], ", ") + ": " + line
	}
	if len(cards) > settings.MaxDevices {
		lines = append(lines, fmt.Sprintf("only the first %d of the file's %d devices are here", settings.MaxDevices, len(cards)))
	}
	return lines, err
}

func (h *Host) unmatched() (lines []string) {
	card := h.Card
	if card == nil {
		return nil
	}
	var lower []string
	for _, limit := range like.Limits {
		if ours, ok := ownLimits[limit]; ok && card.Values[limit] > ours {
			lower = append(lower, fmt.Sprintf("%s %d, not %d", limit, ours, card.Values[limit]))
		}
	}
	if mtu := card.MTU(like.ActiveMTU); h.ActiveMTU() < mtu && card.Values[like.ActiveMTU] != 0 {
		lower = append(lower, fmt.Sprintf("%s %d, not %d", like.ActiveMTU, h.ActiveMTU().Bytes(), mtu.Bytes()))
	}
	if lower != nil {
		lines = append(lines, "cannot match the card, and has "+strings.Join(lower, "; "))
	}
	if card.InfiniBand {
		lines = append(lines, "the link layer is Ethernet, not InfiniBand")
	}
	var ipv6 []string
	for i, gid := range card.GIDs {
		if gid.Scope == like.IPv4 && h.GID(i).Addr.Is6() {
			ipv6 = append(ipv6, fmt.Sprint(i))
		}
	}
	if ipv6 != nil {
		lines = append(lines, fmt.Sprintf("GID %s is IPv6, since the device has no IPv4 address", strings.Join(ipv6, " and ")))
	}
	return append(lines, card.Notes...)
}

// ToldVariable is no setting. A command that has printed what Unmatched says sets it to Told, for its processes.
const ToldVariable = "_TCPVERBS_TOLD"

// Told stands for a value of TCPVERBS_LIKE, which may be long.
func Told(source string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(source))) }

// told has the values of TCPVERBS_LIKE for which this process has printed that.
var told sync.Map

func (h *Host) tellUnmatched() {
	source := h.Settings.Like
	if _, again := told.LoadOrStore(source, true); again || source == "" || Told(source) == os.Getenv(ToldVariable) {
		return
	}
	lines, _ := Unmatched(h.Settings) // All has read the file
	for _, line := range lines {
		h.Log.Noticef("%s", line)
	}
}
