package provider

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// AH is an address handle: a checked way to a port or a multicast group. A Go
// program may as well fill in a verbs.Dest itself.
type AH struct {
	object
	dest verbs.Dest
}

// CreateAH returns an address handle. It connects nothing. From then on the
// address may send datagrams here, whatever [WithAllow] says.
func (pd *PD) CreateAH(attr verbs.AHAttr) (*AH, error) {
	ah := &AH{dest: verbs.Dest{TrafficClass: attr.TrafficClass, SL: attr.SL}}
	ah.describe = func() string { return fmt.Sprintf("%+v", attr) }
	return made(ah, pd.dev.create(&ah.object, kindAH, []*object{&pd.object}, func() (_ func() error, err error) {
		if h := pd.dev.shim.Host(); !attr.Global {
			if h.Settings.Strict && !h.Card.TakesLIDs() {
				return nil, qp.ErrNoGRH
			}
			attr.SGIDIndex = h.FirstIndex()
		}
		ah.dest.SGIDIndex = attr.SGIDIndex
		_, ah.dest.GID, err = qp.Sources(pd.dev.shim.SourceGID).Resolve(&attr)
		if err == nil {
			pd.dev.shim.Host().Invite(ah.dest.GID.Addr())
			pd.dev.check.CountHandle(check.Handle{To: ah.dest.GID}, 1)
		}
		return always(func() { pd.dev.check.CountHandle(check.Handle{To: ah.dest.GID}, -1) }), err
	}))
}

// Dest returns the destination of datagrams for one QP at the address.
func (ah *AH) Dest(qpn, qkey uint32) verbs.Dest {
	dest := ah.dest
	dest.QPN, dest.QKey = qpn, qkey
	return dest
}

// Close closes the handle.
func (ah *AH) Close() error { return ah.close() }
