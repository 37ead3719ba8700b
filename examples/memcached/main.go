// Memcached answers memcached's UDP "get" and "set" from a raw packet QP, so that no request or
// reply goes through a socket of its own. It needs CAP_NET_RAW, and serves IPv4 with one frame for a reply.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"net"
	"slices"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	port, slots, slotSize = 11211, 128, 2048
	// Where each header starts. Memcached has one of its own before the text.
	ip, udp, text = 14, 34, 42 + 8
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	dev := must(provider.Open())
	defer dev.Close()
	pd := must(dev.AllocPD())
	mr := must(pd.RegMR(make([]byte, slots*slotSize), verbs.AccessLocalWrite))
	qp := must(pd.CreateQP(provider.QPInitAttr{Type: verbs.RawPacket}))
	check(qp.Ready(0))
	receive := func(slot int) {
		check(qp.PostRecv(verbs.RecvWR{ID: uint64(slot), SGList: []verbs.SGE{mr.SGE(slot*slotSize, slotSize)}}))
	}
	for slot := range slots {
		receive(slot)
	}
	must(qp.CreateFlow(verbs.Flow{
		IPv4: &verbs.Masked[verbs.IPv4Fields]{Value: verbs.IPv4Fields{Dst: dev.Addr().As4()}, Mask: verbs.IPv4Fields{Dst: [4]byte{255, 255, 255, 255}}},
		UDP:  &verbs.Masked[verbs.Ports]{Value: verbs.Ports{Dst: port}, Mask: verbs.Ports{Dst: 0xFFFF}},
	}, nil))
	// The host's stack sees each request too. With a socket that nobody reads, it does not answer "port unreachable".
	defer must(net.ListenUDP("udp4", &net.UDPAddr{IP: dev.Addr().AsSlice(), Port: port})).Close()
	// A reply fits one frame, and is a few bytes longer than the request that stored its item.
	maxItem := min(ip+must(net.InterfaceByName(dev.Attr().Interface)).MTU, slotSize) - text - 16
	fmt.Printf("serving at %v:%d\n", dev.Addr(), port)

	for items, ctx := (store{}), context.Background(); ; {
		wc := must(qp.RecvCQ().Next(ctx))
		start := int(wc.ID) * slotSize
		if frame := mr.Bytes()[start:][:wc.ByteLen]; wc.Flags&verbs.WCIPCsumOK != 0 && frame[ip] == 0x45 && len(frame) > text {
			frame = turnRound(append(frame[:text], items.answer(frame[text:], maxItem)...))
			check(qp.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled | verbs.SendIPCsum, SGList: []verbs.SGE{mr.SGE(start, len(frame))}}))
			must(qp.SendCQ().Next(ctx))
		}
		receive(int(wc.ID))
	}
}

// turnRound makes a request's headers those of its reply, but for the checksums.
func turnRound(frame []byte) []byte {
	for _, field := range []struct{ at, size int }{{0, 6}, {ip + 12, 4}, {udp, 2}} {
		both := frame[field.at:][:2*field.size]
		copy(both, slices.Concat(both[field.size:], both[:field.size]))
	}
	binary.BigEndian.PutUint16(frame[ip+2:], uint16(len(frame)-ip))
	binary.BigEndian.PutUint16(frame[udp+4:], uint16(len(frame)-udp))
	return frame
}

// store has the reply to a "get" of each key, less its last line.
type store map[string][]byte

func (s store) answer(request []byte, maxItem int) []byte {
	line, data, _ := bytes.Cut(request, []byte("\r\n"))
	switch words := bytes.Split(bytes.TrimSpace(line), []byte(" ")); {
	case len(words) == 2 && string(words[0]) == "get":
		return slices.Concat(s[string(words[1])], []byte("END\r\n"))
	case len(words) == 5 && string(words[0]) == "set" && len(request) <= maxItem:
		value := data[:max(0, bytes.LastIndex(data, []byte("\r\n")))]
		s[string(words[1])] = fmt.Appendf(nil, "VALUE %s %s %d\r\n%s\r\n", words[1], words[2], len(value), value)
		return []byte("STORED\r\n")
	}
	return []byte("ERROR\r\n")
}
