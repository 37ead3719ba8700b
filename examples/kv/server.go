package main

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A request is a slot, and its immediate says what to do. The reply is the value,
// and its immediate is an index into outcomes.
const opGet, opPut = 0, 1

var outcomes = []error{nil, errNotFound, errFull, errTooLong}

var limits = provider.QPInitAttr{Cap: verbs.QPCap{MaxSendWR: 4, MaxRecvWR: 4, MaxInline: slotSize}, SignalAll: true}

type server struct {
	pd    *provider.PD
	table *provider.MR
	mu    sync.Mutex
}

func serve(ctx context.Context, pd *provider.PD, listener *provider.Listener) (err error) {
	s := &server{pd: pd}
	if s.table, err = pd.RegMR(make([]byte, slots*slotSize), verbs.AccessRemoteRead|verbs.AccessZeroBased); err != nil {
		return err
	}
	for {
		conn, err := listener.Accept(ctx, provider.ConnAttr{QP: limits, PrivateData: binary.BigEndian.AppendUint32(nil, s.table.RKey())})
		if err != nil {
			return err
		}
		go s.answer(ctx, conn)
	}
}

// answer serves one client until its connection ends.
func (s *server) answer(ctx context.Context, conn *provider.Conn) {
	defer conn.Close()
	inbox, err := s.pd.RegMR(make([]byte, slotSize), verbs.AccessLocalWrite)
	if err != nil {
		return
	}
	defer inbox.Close()
	receive := verbs.RecvWR{SGList: []verbs.SGE{inbox.SGE(0, slotSize)}}
	for err = conn.PostRecv(receive); err == nil; {
		var request verbs.WC
		if request, err = conn.RecvCQ().Next(ctx); err != nil {
			return
		}
		value, outcome := s.carryOut(request.Imm, inbox.Bytes())
		reply := verbs.SendWR{Opcode: verbs.OpSendImm, Inline: []byte(value)}
		for !errors.Is(outcome, outcomes[reply.Imm]) {
			reply.Imm++
		}
		if err = errors.Join(conn.PostRecv(receive), conn.PostSend(reply)); err == nil {
			_, err = conn.SendCQ().Next(ctx)
		}
	}
}

func (s *server) carryOut(op uint32, request []byte) (string, error) {
	key, _, whole := unpack(request)
	if !whole || key == "" {
		return "", errTooLong
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	table := s.table.Bytes()
	offset, value, err := find(key, func(offset int) ([]byte, error) { return table[offset:][:slotSize], nil })
	if op == opPut && !errors.Is(err, errFull) {
		copy(table[offset:], request)
		return "", nil
	}
	return value, err
}
