package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"slices"
	"sync"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A request is a slot, and its immediate says what to do. The reply is the value,
// and its immediate is an index into outcomes.
const opGet, opPut = 0, 1

var outcomes = []error{nil, errNotFound, errFull, errTooLong}

var messages = provider.BlockingAttr{MaxMessage: slotSize}

type server struct {
	mu    sync.Mutex
	table []byte
}

func serve(ctx context.Context, pd *provider.PD, listener *provider.Listener) error {
	s := &server{table: make([]byte, slots*slotSize)}
	mr, err := pd.RegMR(s.table, verbs.AccessRemoteRead)
	if err != nil {
		return err
	}
	where, _ := binary.Append(nil, binary.BigEndian, mr.Remote())
	for {
		conn, err := listener.Accept(ctx, provider.ConnAttr{Blocking: messages, PrivateData: where})
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			if err := s.answer(ctx, conn); !errors.Is(err, io.EOF) && !errors.Is(err, provider.ErrClosed) {
				log.Printf("client %v: %v", conn.RemoteAddr(), err)
			}
		}()
	}
}

// answer serves one client until its connection ends.
func (s *server) answer(ctx context.Context, conn *provider.Conn) error {
	buf := make([]byte, slotSize)
	for {
		request, err := conn.RecvMsg(ctx, buf)
		if err != nil {
			return err
		}
		if request.Written || request.Len != slotSize {
			return errors.New("a request is no slot")
		}
		value, outcome := s.carryOut(request.Imm, buf)
		if err := conn.SendImm(ctx, []byte(value), uint32(slices.Index(outcomes, outcome))); err != nil {
			return err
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
	offset, value, err := find(key, func(offset int) ([]byte, error) { return s.table[offset:][:slotSize], nil })
	if op == opPut && !errors.Is(err, errFull) {
		copy(s.table[offset:], request)
		return "", nil
	}
	return value, err
}
