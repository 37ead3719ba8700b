package ethernet

import "github.com/tcpverbs/tcpverbs/verbs"

// Hasher computes a Toeplitz hash, a byte at a time.
type Hasher struct {
	fields verbs.HashFields
	terms  [36][256]uint32 // what each value adds at each place of the longest input
}

// NewHasher prepares a hash.
func NewHasher(c verbs.RxHash) *Hasher {
	h := &Hasher{fields: c.Fields}
	for place := range h.terms {
		window := uint64(be.Uint32(c.Key[place:]))<<8 | uint64(c.Key[place+4])
		for bit := range 8 { // from the lowest, which comes last
			for below := range 1 << bit {
				h.terms[place][1<<bit|below] = h.terms[place][below] ^ uint32(window>>(bit+1))
			}
		}
	}
	return h
}

// Sum hashes those of the chosen fields that a frame has: its addresses and then its ports, with the source first.
func (h *Hasher) Sum(k *Key) (sum uint32) {
	place := 0
	add := func(field verbs.HashFields, layer uint32, start, size int) {
		for i := start; i < start+size && h.fields&field != 0 && k.has(layer); i, place = i+1, place+1 {
			sum ^= h.terms[place][byte(k[i/4]>>(24-i%4*8))]
		}
	}
	const ip, ports = 4 * wordIP, 4 * wordPorts
	add(verbs.HashSrcIPv4, isIPv4, ip+12, 4)
	add(verbs.HashDstIPv4, isIPv4, ip+16, 4)
	add(verbs.HashSrcIPv6, isIPv6, ip+8, 16)
	add(verbs.HashDstIPv6, isIPv6, ip+24, 16)
	if !k.fragment() { // the later fragments have no ports, and must follow the first
		add(verbs.HashSrcPortTCP, isTCP, ports, 2)
		add(verbs.HashDstPortTCP, isTCP, ports+2, 2)
		add(verbs.HashSrcPortUDP, isUDP, ports, 2)
		add(verbs.HashDstPortUDP, isUDP, ports+2, 2)
	}
	return sum
}

func (k *Key) fragment() bool {
	return k.has(isIPv4) && k[wordIP+1]&(moreFragments|fragmentOffset) != 0
}
