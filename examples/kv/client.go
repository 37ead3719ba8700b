package main

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

type client struct {
	conn     *provider.Conn
	inbox    *provider.MR
	tableKey uint32
}

func dial(ctx context.Context, pd *provider.PD, address string) (c client, err error) {
	if c.inbox, err = pd.RegMR(make([]byte, slotSize), verbs.AccessLocalWrite); err != nil {
		return c, err
	}
	if c.conn, err = pd.Dial(ctx, address, provider.ConnAttr{QP: limits}); err == nil {
		_, err = binary.Decode(c.conn.PeerData(), binary.BigEndian, &c.tableKey)
	}
	return c, err
}

func (c client) post(ctx context.Context, wr verbs.SendWR) error {
	err := c.conn.PostSend(wr)
	if err == nil {
		_, err = c.conn.SendCQ().Next(ctx)
	}
	return err
}

// call has the server's program do the work.
func (c client) call(ctx context.Context, op uint32, key, value string) (string, error) {
	request, err := pack(key, value)
	if err == nil {
		err = c.conn.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{c.inbox.SGE(0, slotSize)}})
	}
	if err == nil {
		err = c.post(ctx, verbs.SendWR{Opcode: verbs.OpSendImm, Imm: op, Inline: request})
	}
	if err != nil {
		return "", err
	}
	reply, err := c.conn.RecvCQ().Next(ctx)
	if err != nil || int(reply.Imm) >= len(outcomes) {
		return "", errors.Join(errors.New("the server gave no proper reply"), err)
	}
	return string(c.inbox.Bytes()[:reply.ByteLen]), outcomes[reply.Imm]
}

func (c client) getBySend(ctx context.Context, key string) (string, error) {
	return c.call(ctx, opGet, key, "")
}

// getByRead walks the table itself, and the server's program never knows.
func (c client) getByRead(ctx context.Context, key string) (string, error) {
	_, value, err := find(key, func(offset int) ([]byte, error) {
		return c.inbox.Bytes(), c.post(ctx, verbs.SendWR{
			Opcode: verbs.OpRead, SGList: []verbs.SGE{c.inbox.SGE(0, slotSize)}, RemoteAddr: uint64(offset), RKey: c.tableKey,
		})
	})
	return value, err
}
