// Gopeer is an RC peer on net.Conn and package framing, with no verbs.
//
//	gopeer HOST BASE_PORT QPN OWN_QPN PSN ADDRESS KEY   does as ../pypeer/peer.py does
//	gopeer rping HOST                                   answers one "rping -c" at HOST
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"

	"github.com/tcpverbs/tcpverbs/framing"
)

const session = 0x5E55

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "rping":
		err = answerRping(args[1])
	case len(args) == 7:
		var n [6]uint64
		for i := 0; i < len(n) && err == nil; i++ {
			n[i], err = strconv.ParseUint(args[i+1], 10, 64)
		}
		if err == nil {
			err = visit(args[0], int(n[0]), uint32(n[1]), uint32(n[2]), uint32(n[3]), n[4], uint32(n[5]))
		}
	default:
		err = errors.New("usage: gopeer HOST BASE_PORT QPN OWN_QPN PSN ADDRESS KEY, or gopeer rping HOST")
	}
	if err != nil && !errors.Is(err, io.EOF) {
		log.Fatal(err)
	}
}

func dial(host string, base int, qpn, own uint32) (net.Conn, error) {
	conn, err := net.Dial("tcp", net.JoinHostPort(host, strconv.Itoa(base+framing.Slot(qpn))))
	if err == nil {
		err = open(conn)
	}
	if err == nil {
		_, err = conn.Write(framing.Greeting{Kind: framing.KindRC, SrcQPN: own, DstQPN: qpn, Session: session, Epoch: 1}.Append(nil))
	}
	if err != nil {
		return nil, err
	}
	if answer, err := framing.ReadGreeting(conn); err != nil || answer.Verdict != framing.Accepted {
		return nil, errors.Join(errors.New("the QP did not accept us"), err)
	}
	return conn, nil
}

func visit(host string, base int, qpn, own, psn uint32, addr uint64, key uint32) error {
	const text = "written by a socket"
	conn, err := dial(host, base, qpn, own)
	if err != nil {
		return err
	}
	p, err := newPeer(conn, psn)
	for _, step := range []struct {
		h             framing.Header
		payload, want string
	}{
		{framing.Header{Opcode: framing.OpWriteOnly, Addr: addr + 8, Key: key, Total: uint32(len(text))}, text, ""},
		{framing.Header{Opcode: framing.OpRead, Addr: addr + 8, Key: key, Total: uint32(len(text))}, "", text},
		{framing.Header{Opcode: framing.OpFetchAdd, Addr: addr, Key: key, Value: 40}, "", "\x00\x00\x00\x00\x00\x00\x00\x00"},
		{framing.Header{Opcode: framing.OpCompareSwap, Addr: addr, Key: key, Value: 42, Compare: 40}, "", "\x00\x00\x00\x00\x00\x00\x00\x28"},
		{framing.Header{Opcode: framing.OpSendOnly}, "your turn", ""},
	} {
		if got, failure := p.request(step.h, []byte(step.payload)); failure != nil || string(got) != step.want {
			return fmt.Errorf("%v gave %q, and the error %v", step.h.Opcode, got, failure) //nolint:errorlint // io.EOF is a failure here
		}
	}
	for err == nil {
		err = p.step()
	}
	return err
}
