package main

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/tcpverbs/tcpverbs/provider"
)

// A client may be shared by goroutines.
type client struct {
	conn  *provider.Conn
	table provider.Remote
	mu    sync.Mutex // keeps a request and its reply together
}

func dial(ctx context.Context, pd *provider.PD, address string) (*client, error) {
	conn, err := pd.Dial(ctx, address, provider.ConnAttr{Blocking: messages})
	if err != nil {
		return nil, err
	}
	c := &client{conn: conn}
	if _, err := binary.Decode(conn.PeerData(), binary.BigEndian, &c.table); err != nil {
		return nil, errors.Join(errors.New("the server did not say where its table is"), conn.Close())
	}
	return c, nil
}

// call has the server's program do the work.
func (c *client) call(ctx context.Context, op uint32, key, value string) (string, error) {
	buf, err := pack(key, value)
	if err != nil {
		return "", err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var reply provider.Message
	if err = c.conn.SendImm(ctx, buf, op); err == nil {
		reply, err = c.conn.RecvMsg(ctx, buf)
	}
	if err != nil {
		_ = c.conn.Close() // a late reply would pass for the next one
		return "", err
	}
	if reply.Written || reply.Imm >= uint32(len(outcomes)) {
		return "", errors.New("the server gave no proper reply")
	}
	return string(buf[:reply.Len]), outcomes[reply.Imm]
}

func (c *client) getBySend(ctx context.Context, key string) (string, error) {
	return c.call(ctx, opGet, key, "")
}

// getByRead walks the table itself, and the server's program never knows. It needs no lock.
func (c *client) getByRead(ctx context.Context, key string) (string, error) {
	slot := make([]byte, slotSize)
	_, value, err := find(key, func(offset int) ([]byte, error) { return slot, c.conn.Read(ctx, slot, c.table.Add(offset)) })
	return value, err
}
