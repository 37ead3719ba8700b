package kmodshim

import (
	"log/slog"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// LogAttrs implements diag.Subject, as do the parts that stand for a QP in messages.
func (q *QP) LogAttrs() []slog.Attr {
	attrs := []slog.Attr{slog.Uint64("qpn", uint64(q.num))}
	if gid, qpn := q.Machine.Peer(); gid != (verbs.GID{}) {
		attrs = append(attrs, slog.String("peer", gid.String()), slog.Uint64("peer_qpn", uint64(qpn)))
	}
	return attrs
}

func (q *progressOwner) LogAttrs() []slog.Attr { return (*QP)(q).LogAttrs() }

func (c *connected) LogAttrs() []slog.Attr { return c.q.LogAttrs() }
