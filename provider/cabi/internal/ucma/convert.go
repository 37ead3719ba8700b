package ucma

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// sockaddr is a struct sockaddr_in6, or a struct sockaddr_in and padding.
type sockaddr [28]byte

// addrPort returns the zero value for AF_UNSPEC. A scope becomes a numeric zone.
func (s sockaddr) addrPort() (netip.AddrPort, error) {
	port := binary.BigEndian.Uint16(s[2:])
	switch family := binary.NativeEndian.Uint16(s[:]); family {
	case syscall.AF_UNSPEC:
		return netip.AddrPort{}, nil
	case syscall.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port), nil
	case syscall.AF_INET6:
		addr := netip.AddrFrom16([16]byte(s[8:]))
		if scope := binary.NativeEndian.Uint32(s[24:]); scope != 0 {
			addr = addr.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
		return netip.AddrPortFrom(addr, port), nil
	default:
		return netip.AddrPort{}, fault.New(syscall.EAFNOSUPPORT, "address family %d is neither IPv4 nor IPv6", family)
	}
}

// required is addrPort for an address that must be there.
func (s sockaddr) required() (netip.AddrPort, error) {
	addr, err := s.addrPort()
	if err == nil && !addr.IsValid() {
		err = fault.Invalid("the address has no family")
	}
	return addr, err
}

func sockaddrOf(ap netip.AddrPort) (s sockaddr) {
	addr := ap.Addr()
	binary.BigEndian.PutUint16(s[2:], ap.Port())
	switch {
	case addr.Is4():
		binary.NativeEndian.PutUint16(s[:], syscall.AF_INET)
		copy(s[4:], addr.AsSlice())
	case addr.Is6():
		binary.NativeEndian.PutUint16(s[:], syscall.AF_INET6)
		copy(s[8:], addr.AsSlice())
		scope, _ := strconv.ParseUint(addr.Zone(), 10, 32)
		binary.NativeEndian.PutUint32(s[24:], uint32(scope))
	}
	return s
}

func (p *connParam) params() cm.Params {
	return cm.Params{
		QPN: p.QPNum, ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount, SRQ: p.SRQ != 0, FlowControl: p.FlowControl != 0,
		PrivateData: p.PrivateData[:p.PrivateDataLen],
	}
}

func ahAttrOf(a verbs.AHAttr) ahAttr {
	return ahAttr{DGID: a.GID, SGIDIndex: a.SGIDIndex, HopLimit: a.HopLimit, TrafficClass: a.TrafficClass, IsGlobal: bit(a.Global), PortNum: a.Port}
}

func qpAttrOf(a verbs.QPAttr, mask verbs.QPAttrMask) qpAttr {
	return qpAttr{
		Mask: uint32(mask), State: uint32(a.State), PathMTU: uint32(a.PathMTU), QKey: a.QKey, RQPSN: a.RQPSN, SQPSN: a.SQPSN,
		DestQPN: a.DestQPN, Access: uint32(a.Access), AH: ahAttrOf(a.AH), MaxRdAtomic: a.MaxRdAtomic,
		MaxDestRdAtomic: a.MaxDestRdAtomic, MinRNRTimer: a.MinRNRTimer, PortNum: a.Port, Timeout: a.Timeout,
		RetryCount: a.RetryCount, RNRRetry: a.RNRRetry,
	}
}

func (s *Server) routeResp(r cm.Route) queryRouteResp {
	const (
		exactly  = 2
		noIndex  = 1<<32 - 1 // librdmacm then finds the device by its GUID
		lifeTime = 13        // half of the QP's timeout, in the same code
	)
	resp := queryRouteResp{Src: sockaddrOf(r.Local), Dst: sockaddrOf(r.Remote), DeviceIndex: noIndex}
	copy(resp.Dst[:2], resp.Src[:2]) // a bound id's peer has a family before it has an address
	if !r.Attached {
		return resp
	}
	binary.BigEndian.PutUint64(resp.NodeGUID[:], s.guids[r.Device])
	resp.PortNum = 1
	resp.Route[0] = pathRec{
		DGID: r.Path.GID, SGID: r.GID, Reversible: 1, MTU: uint32(r.MTU), PKey: [2]byte{0xFF, 0xFF},
		HopLimit: r.Path.HopLimit, TrafficClass: r.Path.TrafficClass, NumbPath: 1,
		MTUSelector: exactly, RateSelector: exactly, LifeTimeSelector: exactly, LifeTime: lifeTime,
	}
	if r.Resolved {
		resp.NumPaths = 1
	}
	return resp
}

// eventRespOf encodes an event, all but its uid and id.
func eventRespOf(e cm.Event, space framing.CMSpace) eventResp {
	resp, peer := eventResp{Event: uint32(e.Type), Status: e.Status}, e.Peer
	if e.Type == cm.Rejected {
		peer.Type = framing.CMReject // even where no peer sent one
	}
	// Hardware does not carry the length of private data, so programs are used
	// to the whole field, padded with zeros, and some read all of it.
	var data [256]byte
	copy(data[:], peer.PrivateData)
	length := uint8(peer.MaxPrivateData())

	// Depths are shown from the receiver's side: it must serve what the peer issues.
	var param any = connParam{
		QPNum: peer.QPN, PrivateData: data, PrivateDataLen: length, SRQ: bit(peer.SRQ), FlowControl: bit(peer.FlowControl),
		ResponderResources: peer.InitiatorDepth, InitiatorDepth: peer.ResponderResources,
		RetryCount: peer.RetryCount, RNRRetryCount: peer.RNRRetryCount,
	}
	if space == framing.CMSpaceUDP {
		param = udParam{QPNum: peer.QPN, QKey: peer.QKey, AH: ahAttrOf(e.Path), PrivateData: data, PrivateDataLen: length}
	}
	_, _ = binary.Encode(resp.Param[:], binary.NativeEndian, param) // either fits
	return resp
}

func bit(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}
