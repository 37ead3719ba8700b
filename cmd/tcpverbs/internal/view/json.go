package view

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"

	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/verbs"
)

type object = map[string]any

// hex keeps a number of 64 bits from readers that would round it.
func hex(n uint64) string { return fmt.Sprintf("%#x", n) }

// JSON writes an object on a line for each entry.
func (j *Job) JSON(w io.Writer) error {
	out := bufio.NewWriter(w)
	encoder := json.NewEncoder(out)
	for i := range j.Entries {
		e := &j.Entries[i]
		p, fields := j.Processes[e.Process], e.fields()
		maps.Copy(fields, object{"time_ns": fmt.Sprint(e.Time), "host": p.Host, "command": p.Command, "pid": p.PID})
		if err := encoder.Encode(fields); err != nil {
			return err
		}
	}
	return out.Flush()
}

func (e *Entry) fields() object {
	o := object{"qpn": e.QPN, "wr_id": hex(e.ID), "length": e.Length}
	if e.Local != 0 {
		o["addr"] = hex(e.Local)
	}
	switch e.Kind {
	case 0:
		return object{"kind": "note", "text": e.Note}
	case trace.Sent, trace.Arrived:
		return object{"kind": e.title(), "qpn": e.QPN, "peer_qpn": e.Peer, "msn": e.MSN, "count": e.Count}
	case trace.PostSend:
		maps.Copy(o, object{"kind": "post_send", "opcode": verbs.Opcode(e.Op).String(), "peer_qpn": e.Peer, "msn": e.MSN, "flags": e.flags()})
		if e.Addr != 0 || e.Key != 0 {
			o["remote_addr"], o["rkey_low"] = hex(e.Addr), e.Key
		}
	case trace.PostRecv:
		o["kind"] = "post_recv"
	default:
		maps.Copy(o, object{"kind": "completion", "opcode": verbs.WCOpcode(e.Op).String(), "status": verbs.Status(e.Status).String()})
	}
	return o
}
