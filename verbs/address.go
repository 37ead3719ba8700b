package verbs

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// GID is a port's global identifier: its IP address, with IPv4 in mapped form.
type GID [16]byte

// GIDOf returns the GID of an IP address.
func GIDOf(addr netip.Addr) GID { return addr.As16() }

// Addr returns the IP address that g stands for.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// LID returns the local identifier of the port that has this GID: its low 16
// bits, or 0xFFFF where those are zero, since no port has LID 0.
func (g GID) LID() uint16 {
	if lid := binary.BigEndian.Uint16(g[14:]); lid != 0 {
		return lid
	}
	return 0xFFFF
}

// IsMulticast reports whether g names a multicast group.
func (g GID) IsMulticast() bool { return g.Addr().IsMulticast() }

func (g GID) String() string { return g.Addr().String() }

// AHAttr is an address vector: the way to another port.
type AHAttr struct {
	// Global says that GID names the port. Otherwise LID does, completed with
	// the upper 16 bits of the device's own IPv4 address.
	Global bool
	GID    GID
	LID    uint16

	TrafficClass uint8 // becomes the IP traffic class
	SL           uint8 // becomes the socket's priority

	Port      uint8 // 1, or 0 for the same
	SGIDIndex uint8 // which of the port's GIDs is the source

	// These are kept for queries, and have no effect.
	FlowLabel   uint32
	HopLimit    uint8
	SrcPathBits uint8
	StaticRate  uint8
}

// Endpoint is what a peer must know of a QP to connect to it. As text it is
// "address/qpn/psn", so it can travel in JSON or on a command line.
type Endpoint struct {
	GID GID
	QPN uint32
	PSN uint32
}

func (e Endpoint) String() string { return fmt.Sprintf("%s/%d/%d", e.GID, e.QPN, e.PSN) }

// MarshalText implements encoding.TextMarshaler.
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (e *Endpoint) UnmarshalText(text []byte) error {
	if parts := strings.SplitN(strings.TrimSpace(string(text)), "/", 3); len(parts) == 3 {
		addr, addrErr := netip.ParseAddr(parts[0])
		qpn, qpnErr := strconv.ParseUint(parts[1], 10, 24)
		psn, psnErr := strconv.ParseUint(parts[2], 10, 24)
		if addrErr == nil && qpnErr == nil && psnErr == nil {
			*e = Endpoint{GID: GIDOf(addr), QPN: uint32(qpn), PSN: uint32(psn)}
			return nil
		}
	}
	return fmt.Errorf("endpoint %.80q is not address/qpn/psn, with numbers of 24 bits", text)
}
