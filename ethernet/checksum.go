package ethernet

import "math/bits"

// sum adds p, which starts at an even place, to a ones'-complement sum.
func sum(total uint64, p []byte) uint16 {
	var carry uint64
	for ; len(p) >= 8; p = p[8:] {
		total, carry = bits.Add64(total, be.Uint64(p), carry)
	}
	total = total>>32 + total&(1<<32-1) + carry
	for i, b := range p {
		total += uint64(b) << (8 - i%2*8)
	}
	for total > 0xFFFF {
		total = total>>16 + total&0xFFFF
	}
	return uint16(total)
}

// segment returns a frame's whole TCP segment or UDP datagram and the place of its checksum, or nil.
func (h *Headers) segment(frame []byte) (_ []byte, checksumAt int) {
	end, least := h.network+int(h.Key[wordIP]&0xFFFF), tcpSize
	if h.has(isIPv6) {
		end = h.transport + int(h.Key[wordIP+1]>>16)
	}
	checksumAt = 16
	if h.has(isUDP) {
		checksumAt, least = 6, udpSize
	}
	if !h.has(isTCP|isUDP) || h.fragment() || end > len(frame) || end < h.transport+least {
		return nil, 0
	}
	return frame[h.transport:end], checksumAt
}

func (h *Headers) pseudoHeader(frame []byte, length int) uint64 {
	addresses, protocol := frame[h.network+12:h.network+ipv4Size], protoTCP
	if h.has(isIPv6) {
		addresses = frame[h.network+8 : h.network+ipv6Size]
	}
	if h.has(isUDP) {
		protocol = protoUDP
	}
	return uint64(sum(uint64(protocol+length), addresses))
}

// Verify reports whether a frame is TCP or UDP, and has no wrong checksum.
func (h *Headers) Verify(frame []byte) bool {
	segment, at := h.segment(frame)
	switch {
	case segment == nil, h.has(isIPv4) && sum(0, frame[h.network:h.transport]) != 0xFFFF:
		return false
	case h.has(isUDP) && be.Uint16(segment[at:]) == 0: // there is none, which only IPv4 allows
		return h.has(isIPv4)
	}
	return sum(h.pseudoHeader(frame, len(segment)), segment) == 0xFFFF
}

// Seal fills in a frame's IPv4 checksum, and begins that of TCP or UDP. It returns what is left to do.
func (h *Headers) Seal(frame []byte) Offload {
	if h.has(isIPv4) && h.transport <= len(frame) {
		header := frame[h.network:h.transport]
		be.PutUint16(header[10:], 0)
		be.PutUint16(header[10:], ^sum(0, header))
	}
	segment, at := h.segment(frame)
	if segment == nil {
		return Offload{}
	}
	be.PutUint16(segment[at:], uint16(h.pseudoHeader(frame, len(segment))))
	if h.transport+len(segment) < len(frame) { // the kernel would add in what follows
		finish(segment, at)
		return Offload{}
	}
	return Offload{Flags: needsChecksum, ChecksumStart: uint16(h.transport), ChecksumOffset: uint16(at)}
}

// finish completes a checksum whose field holds the sum of the pseudo-header.
func finish(segment []byte, at int) {
	value := ^sum(0, segment)
	if value == 0 && at == 6 { // to UDP that would mean none
		value = 0xFFFF
	}
	be.PutUint16(segment[at:], value)
}
