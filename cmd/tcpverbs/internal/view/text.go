package view

import (
	"bufio"
	"fmt"
	"io"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Text writes a line for each entry.
func (j *Job) Text(w io.Writer) error {
	out := bufio.NewWriter(w)
	for i := range j.Entries {
		e := &j.Entries[i]
		fmt.Fprintln(out, time.Unix(0, e.Time).Format("15:04:05.000000"), j.Processes[e.Process], e)
	}
	return out.Flush()
}

func (e *Entry) queue() string {
	if e.QPN == 0 {
		return "SRQ"
	}
	return fmt.Sprintf("QP %#x", e.QPN)
}

func (e *Entry) String() string {
	if e.Kind == 0 {
		return e.Note
	}
	return e.queue() + " " + e.title() + " " + e.details()
}

func (e *Entry) title() string {
	switch e.Kind {
	case trace.PostSend:
		return "post " + verbs.Opcode(e.Op).String()
	case trace.PostRecv:
		return "post RECV"
	case trace.Sent:
		return "sent"
	case trace.Arrived:
		return "arrived"
	}
	return "completed " + verbs.WCOpcode(e.Op).String()
}

func (e *Entry) flags() []string {
	names := []string{}
	for bit, name := range []string{"fence", "signaled", "solicited", "inline"} {
		if e.Flags&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return names
}

func (e *Entry) details() string {
	request := fmt.Sprintf("wr_id=%#x length=%d", e.ID, e.Length)
	if e.Local != 0 {
		request += fmt.Sprintf(" addr=%#x", e.Local)
	}
	switch e.Kind {
	case trace.PostSend:
		request += fmt.Sprintf(" msn=%d to=%#x", e.MSN, e.Peer)
		if e.Addr != 0 || e.Key != 0 {
			request += fmt.Sprintf(" remote_addr=%#x rkey=0x..%04x", e.Addr, e.Key)
		}
		for _, name := range e.flags() {
			request += " " + name
		}
	case trace.Sent, trace.Arrived:
		msns := fmt.Sprint("msn=", e.MSN)
		if e.Count > 1 {
			msns += fmt.Sprint("..", e.MSN+uint16(e.Count-1))
		}
		return fmt.Sprintf("%s peer=%#x", msns, e.Peer)
	case trace.Completion:
		request += " " + verbs.Status(e.Status).String()
	}
	return request
}
