package ibpacket

import (
	"encoding/binary"
	"hash/crc32"
	"sync"
)

// The ICRC covers the packet and its IP and UDP headers, with ones in place of what a router may change (annex
// A17.3.3). On IPv4 that includes the identification, which a UDP socket neither sets nor shows.
//
// A socket that is not connected, and sets Don't Fragment, sends 0, and segmentation offload counts up from there.
// On input the identification is solved for, since a CRC is linear. That leaves 16 bits of the check.

// Flow is the rest of what the ICRC covers. It remembers a little from one packet to the next, so it has one user at a time.
type Flow struct {
	from, to [16]byte
	port     uint16
	is4      bool

	recent  [2]prefix // for data, and for its acknowledgements
	scratch [8 * block]byte
}

type prefix struct {
	length int
	sum    uint32
}

// Set names the addresses, which on IPv4 are in their mapped form, and the UDP source port.
func (f *Flow) Set(from, to *[16]byte, port uint16) {
	if f.from != *from || f.to != *to || f.port != port {
		f.from, f.to, f.port, f.recent = *from, *to, port, [2]prefix{}
		f.is4 = [12]byte(from[:]) == [12]byte{10: 0xFF, 11: 0xFF}
	}
}

// headers returns what precedes a packet of n bytes.
func (f *Flow) headers(n int, id uint16) []byte {
	const udp, dontFragment, ones = 17, 0x4000, 1<<64 - 1
	be := binary.BigEndian
	b := be.AppendUint64(f.scratch[:0], ones)
	if f.is4 {
		b = be.AppendUint64(b, 0x45FF<<48|uint64(28+n)<<32|uint64(id)<<16|dontFragment)
		b = append(append(append(b, 0xFF, udp, 0xFF, 0xFF), f.from[12:]...), f.to[12:]...)
	} else {
		b = be.AppendUint64(b, 0x6FFFFFFF<<32|uint64(8+n)<<16|udp<<8|0xFF)
		b = append(append(b, f.from[:]...), f.to[:]...)
	}
	return be.AppendUint64(b, uint64(f.port)<<48|Port<<32|uint64(8+n)<<16|0xFFFF)
}

// afterID is how many bytes of the IPv4 and UDP headers follow the identification.
const afterID = 22

// idTerms has what each small identification adds to the CRC of those headers.
var idTerms = func() (terms [MaxSegments]uint32) {
	factor := uint32(one)
	for range 8 * (2 + afterID) {
		factor = multiply(one>>1, factor)
	}
	for id := range terms {
		terms[id] = multiply(uint32(id)<<8, factor)
	}
	return terms
}()

// prefix returns the CRC of what precedes a packet of n bytes, with an identification of 0.
func (f *Flow) prefix(n int) uint32 {
	if f.recent[0].length != n {
		f.recent[0], f.recent[1] = f.recent[1], f.recent[0]
	}
	last := &f.recent[0]
	if last.length != n {
		last.length, last.sum = n, crc32.ChecksumIEEE(f.headers(n, 0))
	}
	return last.sum
}

// Package crc32 is quickest on whole blocks, and at least four. Otherwise it reads tables, which a system call has
// just pushed out of the cache.
const block, leastBlocks = 16, 4 * 16

// sum copies the packet's start, so as to mask it, and to put zeros before it that make whole blocks. Those leave an
// empty register empty, and the prefix can be added to the first word in place of the register.
func (f *Flow) sum(packet []byte, index int) uint32 {
	covered, register := packet[:len(packet)-ICRCSize], ^f.prefix(len(packet))
	if f.is4 {
		register ^= idTerms[index%MaxSegments]
	}
	n := len(covered)
	if n > len(f.scratch) {
		n = block + n%block
	}
	padded := f.scratch[:max(leastBlocks, (n+block-1)&^(block-1))]
	start := padded[len(padded)-n:]
	clear(padded[:leastBlocks])
	copy(start, covered)
	binary.LittleEndian.PutUint64(start, binary.LittleEndian.Uint64(covered)^uint64(register)|0xFF<<32)
	sum := crc32.Update(1<<32-1, crc32.IEEETable, padded)
	if n < len(covered) {
		sum = crc32.Update(sum, crc32.IEEETable, covered[n:])
	}
	return sum
}

// Seal sets the ICRC of a whole packet. Its index among the segments of one send is 0 if it goes alone.
func (f *Flow) Seal(packet []byte, index int) {
	binary.LittleEndian.PutUint32(packet[len(packet)-ICRCSize:], f.sum(packet, index))
}

// Check reports whether a datagram has a packet's size and a right ICRC. It is quickest if the sender gave that index
// to Seal.
func (f *Flow) Check(packet []byte, index int) bool {
	n := len(packet)
	if n < BTHSize+ICRCSize || n > MaxSize || n%4 != 0 {
		return false
	}
	residue := f.sum(packet, index) ^ binary.LittleEndian.Uint32(packet[n-ICRCSize:])
	return residue == 0 || f.is4 && multiply(residue, rewinds()[n/4])>>16 == 0
}

// Polynomials are written as package crc32 has them: the top bit is x⁰.
const one = 1 << 31

// rewinds has, for a packet of each number of words, the factor that takes a CRC's register back to the identification.
// A difference there is then in its low 16 bits.
var rewinds = sync.OnceValue(func() *[MaxSize/4 + 1]uint32 {
	factors, factor := new([MaxSize/4 + 1]uint32), uint32(one)
	back := func(bytes int) {
		for range 8 * bytes {
			factor = factor<<1 ^ (factor>>31)*(crc32.IEEE<<1&(1<<32-1)|1)
		}
	}
	back(2 + afterID - ICRCSize)
	for i := range factors {
		factors[i] = factor
		back(4)
	}
	return factors
})

// multiply does so modulo the CRC's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}
