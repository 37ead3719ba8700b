package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/tcpverbs/tcpverbs/framing"
)

// ownKey covers the peer's memory, which starts at address 0 and takes each SEND at its start.
const ownKey = 7

// peer is one end of an RC session. It has one request out at a time, and does not resume.
type peer struct {
	conn   net.Conn
	memory []byte
	start  uint64 // of the message that is arriving

	sent, acked, served framing.MSN
	response            []byte
	messages            int // SENDs that have come
}

func newPeer(conn net.Conn, psn uint32) (*peer, error) {
	p := &peer{conn: conn, memory: make([]byte, 4<<20)}
	return p, p.send(framing.Header{Opcode: framing.OpStart, PSN: psn}, nil)
}

// open exchanges preambles.
func open(conn net.Conn) error {
	if _, err := conn.Write(framing.Preamble{}.Append(nil)); err != nil {
		return err
	}
	_, err := framing.ReadPreamble(conn)
	return err
}

func (p *peer) send(h framing.Header, payload []byte) error {
	h.Ack, h.Length = p.served, uint32(len(payload))
	_, err := p.conn.Write(append(h.Append(nil), payload...))
	return err
}

// request sends a request of one frame, and returns its response if it has one.
func (p *peer) request(h framing.Header, payload []byte) ([]byte, error) {
	h.MSN, h.Flags, p.response = p.sent, framing.FlagAckWanted, nil
	p.sent++
	err := p.send(h, payload)
	for err == nil && p.acked != p.sent {
		err = p.step()
	}
	return p.response, err
}

// step handles one frame. The end of the session is io.EOF.
func (p *peer) step() error {
	h, payload, err := framing.ReadFrame(p.conn)
	if err != nil {
		return err
	}
	p.acked = h.Ack
	switch {
	case h.Opcode == framing.OpGoodbye:
		return io.EOF
	case h.Opcode == framing.OpNak:
		return fmt.Errorf("request %d was refused for reason %d", h.MSN, h.Nak)
	case h.Opcode.IsRequest():
		return p.serve(&h, payload)
	case h.Opcode == framing.OpAtomicAck:
		p.response, p.acked = binary.BigEndian.AppendUint64(nil, h.Value), h.MSN+1
	case h.Opcode >= framing.OpReadRespFirst && h.Opcode <= framing.OpReadRespOnly:
		p.response = append(p.response, payload...)
		if h.Opcode.Ends() {
			p.acked = h.MSN + 1
		}
	}
	return nil
}

func (p *peer) serve(h *framing.Header, payload []byte) (err error) {
	isSend := h.Opcode < framing.OpWriteFirst
	if h.Opcode.Begins() {
		p.start = h.Addr
		if !isSend && h.Key != ownKey || h.Addr > uint64(len(p.memory))-8 || uint64(h.Total) > uint64(len(p.memory))-h.Addr {
			return errors.Join(errors.New("the QP went beyond its rights"), p.send(framing.Header{Opcode: framing.OpNak, MSN: h.MSN, Nak: framing.NakAccess}, nil))
		}
	}
	switch at := p.memory[p.start:]; h.Opcode {
	case framing.OpRead:
		err = p.answer(at[:h.Total])
	case framing.OpFetchAdd, framing.OpCompareSwap:
		old := binary.NativeEndian.Uint64(at)
		if h.Opcode == framing.OpFetchAdd {
			binary.NativeEndian.PutUint64(at, old+h.Value)
		} else if old == h.Compare {
			binary.NativeEndian.PutUint64(at, h.Value)
		}
		err = p.send(framing.Header{Opcode: framing.OpAtomicAck, MSN: h.MSN, Value: old}, nil)
	default:
		copy(at[min(int(h.Offset), len(at)):], payload)
	}
	if err != nil || !h.Opcode.Ends() {
		return err
	}
	p.served++
	if isSend {
		p.messages++
	}
	return p.send(framing.Header{Opcode: framing.OpAck}, nil)
}

func (p *peer) answer(data []byte) (err error) {
	forms := map[[2]bool]framing.Opcode{
		{true, true}: framing.OpReadRespOnly, {true, false}: framing.OpReadRespFirst,
		{false, false}: framing.OpReadRespMid, {false, true}: framing.OpReadRespLast,
	}
	for offset := 0; err == nil && (offset == 0 || offset < len(data)); offset += framing.MaxPayload {
		end := min(offset+framing.MaxPayload, len(data))
		err = p.send(framing.Header{Opcode: forms[[2]bool{offset == 0, end == len(data)}], MSN: p.served, Offset: uint32(offset)}, data[offset:end])
	}
	return err
}
