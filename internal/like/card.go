// Package like reads the output of "ibv_devinfo -v", for devices that are to pose as the cards that it describes.
package like

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A Limit is a number that a card has, by ibv_devinfo's name for it.
type Limit string

// The limits.
const (
	MaxMRSize    Limit = "max_mr_size"
	MaxQP        Limit = "max_qp"
	MaxQPWR      Limit = "max_qp_wr"
	MaxSGE       Limit = "max_sge"
	MaxReadSGE   Limit = "max_sge_rd"
	MaxCQ        Limit = "max_cq"
	MaxCQE       Limit = "max_cqe"
	MaxMR        Limit = "max_mr"
	MaxPD        Limit = "max_pd"
	MaxServed    Limit = "max_qp_rd_atom"
	MaxIssued    Limit = "max_qp_init_rd_atom"
	MaxMW        Limit = "max_mw"
	MaxGroups    Limit = "max_mcast_grp"
	MaxMembers   Limit = "max_mcast_qp_attach"
	MaxAttached  Limit = "max_total_mcast_qp_attach"
	MaxAH        Limit = "max_ah"
	MaxSRQ       Limit = "max_srq"
	MaxSRQWR     Limit = "max_srq_wr"
	MaxSRQSGE    Limit = "max_srq_sge"
	DeviceMemory Limit = "maximum available device memory"
	Vectors      Limit = "num_comp_vectors"
	Ports        Limit = "phys_port_cnt"
	MaxMTU       Limit = "max_mtu"
	ActiveMTU    Limit = "active_mtu"
	MaxMessage   Limit = "max_msg_sz"
	PKeyTable    Limit = "pkey_tbl_len"
	GIDTable     Limit = "gid_tbl_len"
	deviceFlags  Limit = "device_cap_flags"
)

// Limits lists them, in ibv_devinfo's order.
var Limits = []Limit{
	Ports, MaxMRSize, MaxQP, MaxQPWR, deviceFlags, MaxSGE, MaxReadSGE, MaxCQ, MaxCQE, MaxMR, MaxPD, MaxServed, MaxIssued, MaxMW, MaxGroups, MaxMembers, MaxAttached,
	MaxAH, MaxSRQ, MaxSRQWR, MaxSRQSGE, DeviceMemory, Vectors, MaxMTU, ActiveMTU, MaxMessage, PKeyTable, GIDTable,
}

// A Feature is something of ours that a card may lack.
type Feature string

// The features.
const (
	Atomics   Feature = "atomics"
	OnDemand  Feature = "on-demand paging"
	Windows   Feature = "memory windows"
	XRC       Feature = "XRC"
	SRQResize Feature = "resizing of SRQs"
)

// featureFlags has those that are in enum ibv_device_cap_flags.
var featureFlags = map[Feature]uint64{SRQResize: 1 << 13, Windows: 1 << 17, XRC: 1 << 20}

// A Card is a real device, with one of its ports. A nil Card limits nothing.
type Card struct {
	Name string // or empty, if the text has none
	// Values has what the text gives, and no more.
	Values     map[Limit]uint64
	GIDs       []GID // by index, up to the last
	Down       bool  // and another card is not
	InfiniBand bool
	// Notes says what of the text has been left out.
	Notes []string

	noAtomics, noPaging bool
}

// Bound returns the lesser of the card's limit and ours.
func (c *Card) Bound(limit Limit, ours uint64) uint64 {
	if c == nil {
		return ours
	} else if theirs, ok := c.Values[limit]; ok {
		return min(ours, theirs)
	}
	return ours
}

// Check refuses to give more of something than the card has.
func (c *Card) Check(limit Limit, what string, asked uint64) error {
	if most := c.Bound(limit, asked); most < asked {
		return fault.Invalid("%s is %d, and the card of TCPVERBS_LIKE has a %s of %d", what, asked, limit, most)
	}
	return nil
}

// Lacks reports whether the card is known not to have a feature.
func (c *Card) Lacks(f Feature) bool {
	if c == nil {
		return false
	}
	flags, known := c.Values[deviceFlags]
	return known && featureFlags[f]&^flags != 0 || f == Atomics && c.noAtomics || f == OnDemand && c.noPaging
}

// Need refuses a feature that the card lacks. Programs try for these, and do without.
func (c *Card) Need(f Feature) error {
	if c.Lacks(f) {
		return fault.Limit(syscall.EOPNOTSUPP, "the card of TCPVERBS_LIKE has no %s", f)
	}
	return nil
}

// MTU returns MaxMTU or ActiveMTU.
func (c *Card) MTU(which Limit) verbs.MTU {
	mtu := verbs.MTU4096
	for uint64(mtu.Bytes()) > c.Bound(which, 4096) {
		mtu--
	}
	return mtu
}

// IsDown reports whether there is a card, and it is Down.
func (c *Card) IsDown() bool { return c != nil && c.Down }

// TakesLIDs reports whether a LID alone names a peer of the card's.
func (c *Card) TakesLIDs() bool { return c != nil && c.InfiniBand }

// Condense returns one line that Parse reads as the same cards, less their Notes.
func Condense(cards []*Card) string {
	var b strings.Builder
	add := func(wanted bool, format string, args ...any) {
		if wanted {
			fmt.Fprintf(&b, format+" ", args...)
		}
	}
	for _, c := range cards {
		add(true, "%s: %s", nameKey, c.Name)
		for _, limit := range slices.Sorted(maps.Keys(c.Values)) {
			add(true, "%s: %d", limit, c.Values[limit])
		}
		add(c.noAtomics, "atomic_cap: ATOMIC_NONE")
		add(c.noPaging, "general_odp_caps: rc_odp_caps:")
		add(c.Down, "state: PORT_DOWN")
		add(!c.Down, "state: PORT_ACTIVE")
		add(c.InfiniBand, "link_layer: InfiniBand")
		for i, gid := range c.GIDs {
			add(gid.Scope != Empty, "GID[%d]: %s, RoCE %s", i, examples[gid.Scope], map[bool]string{true: "v1", false: "v2"}[gid.V1])
		}
	}
	return strings.TrimSpace(b.String())
}
