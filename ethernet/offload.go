package ethernet

import (
	"encoding/binary"
	"errors"
	"hash/crc32"

	"golang.org/x/sys/unix"
)

// Offload is the work that is left to do on a frame: a struct virtio_net_hdr.
type Offload struct {
	Flags, Segmentation           uint8
	HeaderLength, SegmentSize     uint16
	ChecksumStart, ChecksumOffset uint16
}

const (
	// OffloadSize is its size in bytes.
	OffloadSize = 10
	// MaxTSO bounds the payload of a request for segmentation, so that with any headers it is one IP packet to the kernel.
	MaxTSO = 1<<16 - 1<<10

	needsChecksum = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
)

// Put writes o at the start of p.
func (o Offload) Put(p []byte) {
	p[0], p[1] = o.Flags, o.Segmentation
	for i, field := range [...]uint16{o.HeaderLength, o.SegmentSize, o.ChecksumStart, o.ChecksumOffset} {
		binary.NativeEndian.PutUint16(p[2+2*i:], field)
	}
}

// headerLength returns that of all a TCP or UDP frame's headers, or 0 if it does not have them.
func (h *Headers) headerLength(frame []byte) int {
	length := h.transport + udpSize
	if h.has(isTCP) {
		if len(frame) < h.transport+tcpSize || frame[h.transport+12]>>4 < tcpSize/4 {
			return 0
		}
		length = h.transport + 4*int(frame[h.transport+12]>>4)
	}
	if !h.has(isTCP|isUDP) || h.fragment() || length > len(frame) {
		return 0
	}
	return length
}

// setLength makes the headers say that the packet ends with the frame.
func (h *Headers) setLength(frame []byte) {
	if h.has(isIPv4) {
		be.PutUint16(frame[h.network+2:], uint16(len(frame)-h.network))
	} else {
		be.PutUint16(frame[h.network+4:], uint16(len(frame)-h.transport))
	}
	if h.has(isUDP) {
		be.PutUint16(frame[h.transport+4:], uint16(len(frame)-h.transport))
	}
	h.Parse(frame)
}

// Segmented readies a frame, whose headers take so many bytes, to leave as TCP segments of mss.
func (h *Headers) Segmented(frame []byte, headers, mss int) (Offload, error) {
	if !h.has(isTCP) || headers == 0 || h.headerLength(frame) != headers || mss == 0 {
		return Offload{}, errors.New("TSO needs just the Ethernet, IP and TCP headers in hdr, and an mss above 0")
	}
	h.setLength(frame)
	o := h.Seal(frame)
	if len(frame)-headers > mss {
		o.Segmentation, o.HeaderLength, o.SegmentSize = unix.VIRTIO_NET_HDR_GSO_TCPV4, uint16(headers), uint16(mss)
		if h.has(isIPv6) {
			o.Segmentation = unix.VIRTIO_NET_HDR_GSO_TCPV6
		}
	}
	return o, nil
}

// Arrival is a frame as a packet socket gives it, which may be several that are not yet apart.
type Arrival struct {
	Frame            []byte
	Offload          Offload
	Tagged           bool // the kernel has taken a tag out
	TagProtocol, Tag uint16
	Time             int64
}

// AppendTo appends a record for each frame that the arrival would have been on a wire. It fails
// for one that cannot be taken apart, such as a tunnel's.
func (a *Arrival) AppendTo(b []byte) (_ []byte, ok bool) {
	frame, o := a.Frame, a.Offload
	start, at := int(o.ChecksumStart), int(o.ChecksumOffset)
	switch unfinished := o.Flags&needsChecksum != 0; {
	case len(frame) < HeaderSize, unfinished && start+at+2 > len(frame):
		return b, false
	case o.Segmentation != unix.VIRTIO_NET_HDR_GSO_NONE:
		return a.appendSegments(b)
	case unfinished && at == 8 && start+at+4 <= len(frame): // only SCTP has its checksum there
		clear(frame[start+at:][:4])
		binary.LittleEndian.PutUint32(frame[start+at:], crc32.Checksum(frame[start:], crc32.MakeTable(crc32.Castagnoli)))
	case unfinished:
		finish(frame[start:], at)
	}
	return a.endRecord(append(BeginRecord(b), frame...), len(b)), true
}

func (a *Arrival) endRecord(b []byte, record int) []byte {
	if a.Tagged {
		b = InsertTag(b, record+RecordSize, a.TagProtocol, a.Tag)
	}
	binary.NativeEndian.PutUint64(b[record+RecordSize-8:], uint64(a.Time))
	return EndRecord(b, record)
}

func (a *Arrival) appendSegments(b []byte) (_ []byte, ok bool) {
	const fin, push, cwr = 0x01, 0x08, 0x80
	var h Headers
	h.Parse(a.Frame)
	headers, size := h.headerLength(a.Frame), int(a.Offload.SegmentSize)
	if headers == 0 || size == 0 || a.Offload.Flags&needsChecksum != 0 && int(a.Offload.ChecksumStart) != h.transport {
		return b, false
	}
	payload := a.Frame[headers:]
	for i, done := 0, 0; i == 0 || done < len(payload); i, done = i+1, done+size {
		record := len(b)
		b = append(append(BeginRecord(b), a.Frame[:headers]...), payload[done:min(done+size, len(payload))]...)
		frame := b[record+RecordSize:]
		if id := frame[h.network+4:]; h.has(isIPv4) {
			be.PutUint16(id, be.Uint16(id)+uint16(i))
		}
		if tcp := frame[h.transport:]; h.has(isTCP) {
			be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(done))
			if i > 0 {
				tcp[13] &^= cwr
			}
			if done+size < len(payload) {
				tcp[13] &^= fin | push
			}
		}
		h.setLength(frame)
		if o := h.Seal(frame); o.Flags != 0 {
			finish(frame[h.transport:], int(o.ChecksumOffset))
		}
		b = a.endRecord(b, record)
	}
	return b, true
}
