package qp

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Sources returns the GID that has an index in the port's table, or zero.
type Sources func(index uint8) verbs.GID

// Resolve returns the GIDs between which an address vector leads. One with only a LID needs an SGIDIndex too.
func (s Sources) Resolve(ah *verbs.AHAttr) (own, peer verbs.GID, err error) {
	var none verbs.GID
	own = s(ah.SGIDIndex)
	switch {
	case ah.Port > 1:
		err = fault.Invalid("ah_attr.port_num is %d, and the only port is 1", ah.Port)
	case own == none:
		err = fault.Invalid("sgid_index is %d, where the port has no GID; ibv_devinfo -v lists them", ah.SGIDIndex)
	case ah.Global && ah.GID != none:
		if peer = like.Plain(ah.GID); !peer.IsMulticast() && peer.Addr().Is4() != own.Addr().Is4() {
			err = fault.New(syscall.ENETUNREACH, "%v cannot be reached from the device's address, %v", peer, own)
		}
	case ah.LID == 0:
		err = fault.Invalid("the address has neither a GID nor a LID")
	case !own.Addr().Is4():
		err = fault.Invalid("on IPv6 an address needs a GID, and not only a LID; most programs take a GID index of 0")
	case ah.LID == own.LID():
		peer = own
	default:
		addr := own.Addr().As4()
		binary.BigEndian.PutUint16(addr[2:], ah.LID)
		peer = verbs.GIDOf(netip.AddrFrom4(addr))
	}
	return own, peer, err
}
