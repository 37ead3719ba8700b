package netif

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

const discardPort = 9

// Hop is the first step on the way to an address.
type Hop struct {
	Source netip.Addr // the address that the kernel would send from
	Next   netip.Addr // the neighbour; invalid if the address is this machine's, or the kernel will not say
	Link   int
}

// ask sends one request with a fixed header of 12 bytes and the attributes that are not empty,
// and returns the answer's.
func ask(kind uint16, header [12]byte, request attributes) ([]byte, attributes, error) {
	ne := binary.NativeEndian
	message := append(make([]byte, unix.NLMSG_HDRLEN), header[:]...)
	for name, value := range request {
		if len(value) > 0 { // each is a multiple of 4 bytes
			message = append(ne.AppendUint16(ne.AppendUint16(message, uint16(unix.SizeofRtAttr+len(value))), name), value...)
		}
	}
	_, _ = binary.Encode(message, ne, unix.NlMsghdr{Len: uint32(len(message)), Type: kind, Flags: unix.NLM_F_REQUEST})
	fd, err := openNetlink()
	if err != nil {
		return nil, nil, err
	}
	defer fds.Close(fd)
	reply, n := make([]byte, 4096), 0
	if _, err = unix.Write(fd, message); err == nil { // the kernel answers before that returns
		n, err = unix.Read(fd, reply)
	}
	messages, _ := syscall.ParseNetlinkMessage(reply[:max(n, 0)])
	switch {
	case len(messages) == 0 || len(messages[0].Data) < len(header):
		return nil, nil, cmp.Or[error](err, unix.EPROTO)
	case messages[0].Header.Type == unix.NLMSG_ERROR:
		return nil, nil, unix.Errno(-int32(ne.Uint32(messages[0].Data)))
	}
	messages[0].Header.Type = unix.RTM_NEWROUTE // whose header is as long as a neighbour's
	list, err := syscall.ParseNetlinkRouteAttr(&messages[0])
	answer := attributes{}
	for _, a := range list {
		answer[a.Attr.Type] = a.Value
	}
	return messages[0].Data, answer, err
}

func familyOf(addr netip.Addr) byte {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// RouteTo asks the kernel for its way to an address, from a source if that is valid.
// A link-local address carries its interface as its zone.
func RouteTo(from, to netip.Addr) (Hop, error) {
	request := attributes{unix.RTA_DST: to.AsSlice(), unix.RTA_SRC: from.AsSlice()}
	index := zoneIndex(to.Zone())
	if to.Zone() != "" {
		request[unix.RTA_OIF] = binary.NativeEndian.AppendUint32(nil, uint32(index))
	}
	header, route, err := ask(unix.RTM_GETROUTE, [12]byte{familyOf(to), byte(to.BitLen()), byte(from.BitLen())}, request)
	if forbidden(err) {
		if from, err = sourceFor(from, to, index); err == nil {
			return Hop{Source: from}, nil
		}
	}
	if err != nil {
		return Hop{}, fmt.Errorf("no route to %v: %w", to, err)
	}
	hop := Hop{Source: cmp.Or(from, route.addr(unix.RTA_PREFSRC), to), Link: int(route.number(unix.RTA_OIF, 0))}
	if kind := header[7]; kind == unix.RTN_UNICAST && route[unix.RTA_VIA] == nil {
		hop.Next = cmp.Or(route.addr(unix.RTA_GATEWAY), to.WithZone(""))
	}
	return hop, nil
}

// zoneIndex returns the interface that a zone names or numbers, or 0.
func zoneIndex(zone string) int {
	index, err := strconv.Atoi(zone)
	if zone == "" || err == nil {
		return index
	}
	fd, err := ioctlSocket()
	if err != nil {
		return 0
	}
	defer fds.Close(fd)
	return named(zone).number(fd, unix.SIOCGIFINDEX)
}

// Neighbour is what the kernel knows of a hop's link-layer address.
type Neighbour uint8

// The states. Where the kernel will not say, or the link has no such addresses, a neighbour is Present.
const (
	Present Neighbour = iota
	Unasked
	Pending
	Absent
)

// Neighbour looks the hop's neighbour up.
func (h Hop) Neighbour() Neighbour {
	if !h.Next.IsValid() {
		return Present
	}
	request := [12]byte{familyOf(h.Next)}
	binary.NativeEndian.PutUint32(request[4:], uint32(h.Link))
	header, _, err := ask(unix.RTM_GETNEIGH, request, attributes{unix.NDA_DST: h.Next.AsSlice()})
	if err == unix.ENOENT { //nolint:errorlint // the bare errno
		return Unasked
	} else if err != nil {
		return Present
	}
	// The states are those of the constants after Present, in their order.
	return Neighbour(1 + slices.Index([]uint16{unix.NUD_NONE, unix.NUD_INCOMPLETE, unix.NUD_FAILED}, binary.NativeEndian.Uint16(header[8:])))
}

// Solicit has the kernel look for the neighbour. Without privileges that takes a packet for it,
// so it sends an empty datagram to the discard port.
func (h Hop) Solicit() {
	to := netip.AddrPortFrom(h.Next, discardPort)
	if h.Next.IsLinkLocalUnicast() {
		to = netip.AddrPortFrom(h.Next.WithZone(strconv.Itoa(h.Link)), discardPort)
	}
	fds.Briefly(func() {
		if conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to)); err == nil {
			_, _ = conn.Write(nil)
			_ = conn.Close()
		}
	})
}
