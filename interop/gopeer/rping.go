package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/tcpverbs/tcpverbs/framing"
)

const (
	rpingPort = 7174
	ownQPN    = 100 // in slot 0
	ownPSN    = 5
	// Where docs/rdma-cm.md puts that port, with the default TCPVERBS_PORTS.
	slots  = 1024
	cmPort = framing.DefaultBasePort + slots + (rpingPort+int(framing.CMSpaceTCP))%slots
)

// accept takes one connection, and answers its greeting.
func accept(l net.Listener) (net.Conn, error) {
	conn, err := l.Accept()
	if err == nil {
		err = open(conn)
	}
	if err != nil {
		return nil, err
	}
	theirs, err := framing.ReadGreeting(conn)
	if err == nil {
		_, err = conn.Write(framing.Greeting{
			Kind: theirs.Kind, Verdict: framing.Accepted, SrcQPN: theirs.DstQPN, DstQPN: theirs.SrcQPN,
			Session: session, PeerSession: theirs.Session, Epoch: theirs.Epoch,
		}.Append(nil))
	}
	return conn, err
}

func answerRping(host string) error {
	addr, err := netip.ParseAddr(host)
	if err != nil {
		return err
	}
	qps, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, framing.DefaultBasePort)))
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, uint16(cmPort))))
	if err != nil {
		return err
	}
	fmt.Println("listening")
	cm, err := accept(listener)
	if err != nil {
		return err
	}
	defer cm.Close()
	if err := reply(cm, addr); err != nil {
		return err
	}
	conn, err := accept(qps)
	if err != nil {
		return err
	}
	p, err := newPeer(conn, ownPSN)
	for err == nil {
		err = echo(p)
	}
	return err
}

func reply(cm net.Conn, addr netip.Addr) error {
	var request framing.CMMessage
	_, payload, err := framing.ReadFrame(cm)
	if err = errors.Join(err, request.UnmarshalBinary(payload)); err != nil {
		return err
	}
	answer := framing.CMMessage{
		Type: framing.CMReply, Space: request.Space, GID: addr, QPN: ownQPN, PSN: ownPSN, ResponderResources: 1, InitiatorDepth: 1, RNRRetryCount: 7,
	}
	if payload, err = answer.AppendBinary(nil); err == nil {
		h := framing.Header{Opcode: framing.OpCM, Length: uint32(len(payload))}
		_, err = cm.Write(append(h.Append(nil), payload...))
	}
	return err
}

// echo is one ping: rping names a buffer to read, and then one to write that to.
func echo(p *peer) error {
	var data []byte
	for _, opcode := range []framing.Opcode{framing.OpRead, framing.OpWriteOnly} {
		for p.messages == 0 {
			if err := p.step(); err != nil {
				return err
			}
		}
		p.messages--
		be, err := binary.BigEndian, error(nil)
		data, err = p.request(framing.Header{Opcode: opcode, Addr: be.Uint64(p.memory), Key: be.Uint32(p.memory[8:]), Total: be.Uint32(p.memory[12:])}, data)
		if err == nil {
			_, err = p.request(framing.Header{Opcode: framing.OpSendOnly}, make([]byte, 16))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
