package ethernet

import (
	"math/bits"
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Match is the frames whose keys have some bits. Value has none outside Mask.
type Match struct{ Value, Mask Key }

func (k *Key) under(mask *Key) (masked Key) {
	for i := range k {
		masked[i] = k[i] & mask[i]
	}
	return masked
}

func (k *Key) put(word int, p []byte) {
	for i := 0; i < len(p); i += 4 {
		k[word+i/4] = be.Uint32(p[i:])
	}
}

func (k *Key) putEth(f verbs.EthFields) {
	k.put(0, slices.Concat(f.Dst[:], f.Src[:]))
	k[wordType], k[wordLayers] = uint32(f.EtherType), uint32(f.VLAN)<<16
}

func (k *Key) putIPv4(f verbs.IPv4Fields) {
	k.put(wordIP, slices.Concat([]byte{1: f.TOS, 6: f.Flags << 5, 8: f.TTL, 9: f.Protocol, 11: 0}, f.Src[:], f.Dst[:]))
}

func (k *Key) putIPv6(f verbs.IPv6Fields) {
	k[wordIP], k[wordIP+1] = uint32(f.TrafficClass)<<20|f.FlowLabel&(1<<20-1), uint32(f.NextHeader)<<8|uint32(f.HopLimit)
	k.put(wordIP+2, slices.Concat(f.Src[:], f.Dst[:]))
}

func (k *Key) putPorts(p verbs.Ports) { k[wordPorts] = uint32(p.Src)<<16 | uint32(p.Dst) }

func specify[T any](m *Match, spec *verbs.Masked[T], layer uint32, put func(*Key, T)) {
	if spec != nil {
		put(&m.Value, spec.Value)
		put(&m.Mask, spec.Mask)
		m.Value[wordLayers] |= layer
		m.Mask[wordLayers] |= layer
	}
}

// MatchOf checks a rule, and returns the frames that it could take.
func MatchOf(f *verbs.Flow) (m Match, err error) {
	var vlan uint32
	if f.Eth != nil && f.Eth.Mask.VLAN != 0 {
		vlan = tagged
	}
	specify(&m, f.Eth, vlan, (*Key).putEth)
	specify(&m, f.IPv4, isIPv4, (*Key).putIPv4)
	specify(&m, f.IPv6, isIPv6, (*Key).putIPv6)
	specify(&m, f.TCP, isTCP, (*Key).putPorts)
	specify(&m, f.UDP, isUDP, (*Key).putPorts)
	m.Value = m.Value.under(&m.Mask)
	switch {
	case f.Type > verbs.FlowSniffer:
		err = fault.Invalid("there is no flow of type %d", f.Type)
	case f.IPv4 != nil && f.IPv6 != nil, f.TCP != nil && f.UDP != nil:
		err = fault.Invalid("no frame is both IPv4 and IPv6, or both TCP and UDP")
	case f.Type != verbs.FlowNormal && m != Match{}:
		err = fault.Invalid("a flow of type %v takes no header specification", f.Type)
	case f.Drop && (f.DontTrap || f.Type == verbs.FlowSniffer):
		err = fault.Invalid("a flow that takes only copies cannot drop")
	case f.Type == verbs.FlowMcDefault:
		m.Value[0], m.Mask[0] = 1<<24, 1<<24
	}
	return m, err
}

// widen returns the narrowest match that has all the frames of both.
func (m Match) widen(other Match) Match {
	for i := range m.Mask {
		m.Mask[i] &= other.Mask[i] &^ (m.Value[i] ^ other.Value[i])
	}
	m.Value = m.Value.under(&m.Mask)
	return m
}

func (m *Match) bits() (n int) {
	for _, word := range m.Mask {
		n += bits.OnesCount32(word)
	}
	return n
}

// MaxCover bounds the time that a filter takes over each frame.
const MaxCover = 16

// A Cover is a few matches that have all the frames of any number, and up to MaxCover have no others.
type Cover []Match

// With returns a cover that has m too. It leaves c as it is.
func (c Cover) With(m Match) Cover {
	nearest, loss := 0, 1<<30
	for i := range c {
		wide := c[i].widen(m)
		if wide == c[i] {
			return c
		}
		if lost := c[i].bits() + m.bits() - 2*wide.bits(); lost < loss {
			nearest, loss = i, lost
		}
	}
	c = slices.Clone(c)
	if len(c) < MaxCover {
		return append(c, m)
	}
	c[nearest] = c[nearest].widen(m)
	return c
}

// Wider returns a cover of half as many matches that has all the frames of c. After one match comes
// the cover of every frame, and after that none.
func (c Cover) Wider() (wider Cover, ok bool) {
	if len(c) == 1 {
		return Cover{{}}, c[0] != Match{}
	}
	for pair := range slices.Chunk(c, 2) {
		wider = append(wider, pair[0].widen(pair[len(pair)-1]))
	}
	return wider, len(c) > 0
}
