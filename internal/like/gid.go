package like

import (
	"net/netip"
	"strings"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// MaxGIDs is what sgid_index can name.
const MaxGIDs = 256

// A GID is what carries over of an entry in a card's table.
type GID struct {
	Scope Scope
	V1    bool // its type is IB or RoCE v1
}

// Scope is a kind of address.
type Scope uint8

// The scopes.
const (
	Empty Scope = iota
	IPv4
	LinkLocal // IPv6
	Global    // IPv6
)

var examples = [...]string{IPv4: "::ffff:192.0.2.1", LinkLocal: "fe80::1", Global: "2001:db8::1"}

// ScopeOf returns that of an address.
func ScopeOf(addr netip.Addr) Scope {
	switch {
	case addr.Is4():
		return IPv4
	case addr.IsLinkLocalUnicast():
		return LinkLocal
	}
	return Global
}

var mapped = pattern(`^(::|(0+:){5})ffff:`)

// scopeIn looks only at the start of a GID's text, since people blot out the rest.
func scopeIn(text string) Scope {
	switch text = strings.ToLower(text); {
	case strings.Trim(text, "0:") == "":
		return Empty
	case mapped().MatchString(text):
		return IPv4
	case strings.HasPrefix(text, "fe80:"):
		return LinkLocal
	}
	return Global
}

// aliasPrefix is link-local, with our OUI, and without the ff:fe of an address that is made from a MAC.
var aliasPrefix = [12]byte{0xFE, 0x80, 9: 0x74, 0x76}

// Alias returns an IPv6 GID that stands for an IPv4 address, on a host that has no other.
func Alias(ipv4 netip.Addr) verbs.GID {
	gid := verbs.GIDOf(ipv4)
	copy(gid[:], aliasPrefix[:])
	return gid
}

// Plain undoes Alias, and leaves any other GID as it is.
func Plain(gid verbs.GID) verbs.GID {
	if [12]byte(gid[:]) == aliasPrefix {
		return verbs.GIDOf(netip.AddrFrom4([4]byte(gid[12:])))
	}
	return gid
}
