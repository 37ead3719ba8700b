package ethernet

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"
)

// Mark is the socket mark of a raw packet QP's frames, by which the port's other QPs tell them from the host's own.
const Mark = 0x74760000

// Outgoing says which of the frames that leave the interface a filter looks at.
type Outgoing uint8

// The choices.
const (
	NoOutgoing Outgoing = iota
	MarkedOutgoing
	AllOutgoing
)

// The offsets at which classic BPF loads what the kernel knows of a frame.
const (
	ancillary   = 1<<32 - 0x1000
	packetType  = ancillary + 4
	packetMark  = ancillary + 20
	strippedTag = ancillary + 44
	wasStripped = ancillary + 48
)

const (
	load32, load16, load8 = unix.BPF_LD | unix.BPF_W, unix.BPF_LD | unix.BPF_H, unix.BPF_LD | unix.BPF_B
	abs, fromX            = unix.BPF_ABS, unix.BPF_IND
	loadWord, loadLength  = unix.BPF_LD | unix.BPF_MEM, unix.BPF_LD | unix.BPF_LEN
	alu, withX            = unix.BPF_ALU, unix.BPF_X
)

// assembler writes a program whose jumps go forward, to names.
type assembler struct {
	code  []unix.SockFilter
	jumps map[string][]func(target int)
}

func (a *assembler) op(code uint16, k uint32) {
	a.code = append(a.code, unix.SockFilter{Code: code, K: k})
}

// jump goes to one of two labels, by a test of the accumulator. An empty label is the next instruction.
func (a *assembler) jump(test uint16, k uint32, yes, no string) {
	at := len(a.code)
	a.op(unix.BPF_JMP|test, k)
	a.jumps[yes] = append(a.jumps[yes], func(target int) { a.code[at].Jt = uint8(target - at - 1) })
	a.jumps[no] = append(a.jumps[no], func(target int) { a.code[at].Jf = uint8(target - at - 1) })
}

func (a *assembler) goTo(label string) { a.jump(unix.BPF_JEQ, 0, label, label) }

func (a *assembler) label(name string) {
	for _, land := range a.jumps[name] {
		land(len(a.code))
	}
	delete(a.jumps, name)
}

func (a *assembler) store(load uint16, from, word uint32) {
	a.op(load, from)
	a.op(unix.BPF_ST, word)
}

func (a *assembler) addLayer(layer uint32) {
	a.op(loadWord, wordLayers)
	a.store(alu|unix.BPF_OR, layer, wordLayers)
}

// need goes to the rules unless n bytes follow X. A load past the end would drop the frame.
func (a *assembler) need(n uint32) {
	a.op(loadLength, 0)
	a.jump(unix.BPF_JGE|withX, 0, "", "rules")
	a.op(alu|unix.BPF_SUB|withX, 0)
	a.jump(unix.BPF_JGE, n, "", "rules")
}

// Filter returns a socket filter that passes the frames of c.
func (c Cover) Filter(outgoing Outgoing) []unix.SockFilter {
	a := &assembler{jumps: map[string][]func(int){}}
	if outgoing != AllOutgoing {
		a.op(load32|abs, packetType)
		a.jump(unix.BPF_JEQ, unix.PACKET_OUTGOING, "", "start")
		if outgoing == MarkedOutgoing {
			a.op(load32|abs, packetMark)
			a.jump(unix.BPF_JEQ, Mark, "start", "")
		}
		a.op(unix.BPF_RET, 0)
		a.label("start")
	}
	for word := range uint32(wordType) {
		a.store(load32|abs, 4*word, word)
	}
	if slices.ContainsFunc(c, func(m Match) bool { return slices.Max(m.Mask[wordType:]) != 0 }) {
		a.parseTag()
		a.parseIP()
	}
	a.label("rules")
	for _, m := range c {
		for word, mask := range m.Mask {
			if mask != 0 {
				a.op(loadWord, uint32(word))
				a.op(alu|unix.BPF_AND, mask)
				a.jump(unix.BPF_JEQ, m.Value[word], "", "next")
			}
		}
		a.op(unix.BPF_RET, math.MaxUint32)
		a.label("next")
	}
	a.op(unix.BPF_RET, 0)
	return a.code
}

// parseTag leaves X at the network header. The kernel has taken the tag out of a frame that arrives, and not out of one that leaves.
func (a *assembler) parseTag() {
	a.op(unix.BPF_LD|unix.BPF_IMM, 0)
	for word := uint32(wordLayers); word <= wordPorts; word++ {
		a.op(unix.BPF_ST, word)
	}
	a.op(unix.BPF_LDX|unix.BPF_IMM, HeaderSize)
	a.store(load16|abs, 12, wordType)
	a.op(load32|abs, wasStripped)
	a.jump(unix.BPF_JEQ, 0, "in the frame", "")
	a.op(load32|abs, strippedTag)
	a.goTo("tagged")

	a.label("in the frame")
	a.op(loadWord, wordType)
	a.jump(unix.BPF_JEQ, typeVLAN, "has a tag", "")
	a.jump(unix.BPF_JEQ, typeQinQ, "", "network")
	a.label("has a tag")
	a.need(TagSize)
	a.op(unix.BPF_LDX|unix.BPF_IMM, HeaderSize+TagSize)
	a.store(load16|abs, 16, wordType)
	a.op(load16|abs, 14)

	a.label("tagged")
	a.op(alu|unix.BPF_LSH, 16)
	a.store(alu|unix.BPF_OR, tagged, wordLayers)
	a.label("network")
}

// parseIP follows Headers.Parse. The word for the ports holds the protocol until then.
func (a *assembler) parseIP() {
	header := func(size, lowest, highest, layer, protocolAt uint32) {
		a.need(size)
		a.op(load8|fromX, 0)
		a.jump(unix.BPF_JGE, lowest, "", "rules")
		a.jump(unix.BPF_JGT, highest, "rules", "")
		for i := range size / 4 {
			a.store(load32|fromX, 4*i, wordIP+i)
		}
		a.addLayer(layer)
		a.store(load8|fromX, protocolAt, wordPorts)
	}
	a.op(loadWord, wordType)
	a.jump(unix.BPF_JEQ, typeIPv4, "", "not IPv4")
	header(ipv4Size, 0x45, 0x4F, isIPv4, 9)
	a.op(loadWord, wordIP+1)
	a.jump(unix.BPF_JSET, fragmentOffset, "rules", "")
	a.op(load8|fromX, 0)
	a.op(alu|unix.BPF_AND, 0xF)
	a.op(alu|unix.BPF_LSH, 2)
	a.goTo("transport")

	a.label("not IPv4")
	a.jump(unix.BPF_JEQ, typeIPv6, "", "rules")
	header(ipv6Size, 0x60, 0x6F, isIPv6, 6)
	a.op(unix.BPF_LD|unix.BPF_IMM, ipv6Size)

	a.label("transport")
	a.op(alu|unix.BPF_ADD|withX, 0)
	a.op(unix.BPF_MISC|unix.BPF_TAX, 0)
	a.need(4)
	a.op(loadWord, wordPorts)
	a.jump(unix.BPF_JEQ, protoTCP, "", "not TCP")
	a.addLayer(isTCP)
	a.goTo("ports")
	a.label("not TCP")
	a.jump(unix.BPF_JEQ, protoUDP, "", "rules")
	a.addLayer(isUDP)
	a.label("ports")
	a.store(load32|fromX, 0, wordPorts)
}
