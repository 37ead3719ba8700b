package qp

import (
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A trace is made by looking at the queues before and after each batch, so that neither protocols
// nor the shortcuts need know of it. Completions are recorded by their CQ.

// traceCursor has the first requests of which there is no such record yet.
type traceCursor struct {
	posted, sent uint64
	// A receive is timed by its doorbell. A stream could not afford one each, so they are rationed.
	bells      int
	bellsSince int64
}

const bellsPerMillisecond = 64

func (p *probe) tracing() bool { return p != nil && p.Trace != nil }

// Observed returns what drives a protocol of the QP on a link: itself, unless there is a trace.
func (q *QP) Observed(protocol link.Protocol) link.Protocol {
	if q.probe.tracing() {
		return observed{protocol, q}
	}
	return protocol
}

type observed struct {
	link.Protocol
	q *QP
}

func (o observed) Fill(out *link.Output) {
	o.q.TracePosts()
	o.Protocol.Fill(out)
	q, p, r := o.q, o.q.probe, &o.q.Requester
	if first := max(p.sent, r.sq.Head()); first < r.next {
		msn := r.sq.At(first).MSN
		p.traceMessages(trace.Sent, q.attr.DestQPN, msn, uint32(r.msnAt(r.next)-msn))
	}
	p.sent = r.next
}

func (o observed) Receive(b []byte) (int, error) {
	q := o.q
	q.TracePosts()
	before := q.Responder.count
	n, err := o.Protocol.Receive(b)
	q.probe.sent = min(q.probe.sent, q.Requester.next)
	if after := q.Responder.count; q.config.Type == verbs.RC && after > before {
		q.probe.traceMessages(trace.Arrived, q.attr.DestQPN, framing.MSN(before), uint32(after-before))
	}
	return n, err
}

func (p *probe) traceMessages(kind trace.Kind, peer uint32, first framing.MSN, count uint32) {
	if p.tracing() && count > 0 {
		serial := p.Trace.Reserve(1)
		p.Trace.Guard(func() {
			r := p.Trace.Begin(serial, kind, p.q.config.Num, peer)
			r.MSN, r.Count, r.Serial = uint16(first), count, serial
		})
	}
}

// TracePosts reads the clock, and records the requests and receives that have been posted, if there is a trace.
func (q *QP) TracePosts() {
	if p := q.probe; p.tracing() {
		p.Trace.Tick()
		p.traceReceives()
		p.traceSends()
	}
}

func (p *probe) traceSends() {
	t, q, sq := p.Trace, p.q, &p.q.Requester.sq
	p.posted = max(p.posted, sq.Head())
	if p.posted == sq.Tail() {
		return
	}
	t.Guard(func() {
		for serial := t.Reserve(sq.Tail() - p.posted); p.posted != sq.Tail(); p.posted, serial = p.posted+1, serial+1 {
			w := sq.At(p.posted)
			r := t.Begin(serial, trace.PostSend, q.config.Num, q.attr.DestQPN)
			r.ID, r.Op, r.Flags, r.Length, r.MSN = w.ID, uint8(w.Op), w.Flags, uint32(w.Total), uint16(w.MSN)
			if q.config.Type == verbs.UD {
				r.Peer = w.Dest().QPN
			} else if operationOf(w).completion != verbs.WCSend && w.Op != verbs.OpTSO && w.Class != local {
				r.Addr, r.Key = w.Addr, uint16(w.Key)
			}
			if w.Class != local && w.Count > 0 {
				r.Local = w.First().Addr
			} else if w.Class == Carrying && w.Total > 0 {
				r.Flags |= 1 << 3 // IBV_SEND_INLINE
			}
			r.Serial = serial
		}
	})
}

func (p *probe) traceReceives() {
	t, rq, qpn := p.Trace, p.q.Responder.rq, p.q.config.Num
	if now := t.Now(); now-p.bellsSince > int64(time.Millisecond) {
		p.bells, p.bellsSince = 0, now
	}
	rq.lock()
	if rq.shared {
		qpn = 0
	} else if p.bells < bellsPerMillisecond {
		rq.ring.Listen()
	}
	end := rq.ring.Posted()
	if rq.traced = max(rq.traced, rq.ring.Head()); rq.traced < end {
		t.Guard(func() {
			for serial := t.Reserve(end - rq.traced); rq.traced != end; rq.traced, serial = rq.traced+1, serial+1 {
				w, r := rq.ring.At(rq.traced), t.Begin(serial, trace.PostRecv, qpn, 0)
				for _, sge := range w.List() {
					r.Length += sge.Length
				}
				if w.Count > 0 {
					r.Local = w.First().Addr
				}
				r.ID, r.Serial = w.ID, serial
			}
		})
	}
	rq.unlock()
}

func (p *probe) traceDoorbell() {
	if p.tracing() {
		p.bells++
		p.q.TracePosts()
	}
}

// TraceCompletions returns what records those of one CQ.
func TraceCompletions(t *trace.Writer) func(*queue.CQE) {
	var serials trace.Stock
	return func(e *queue.CQE) {
		if op := verbs.WCOpcode(e.Opcode); e.Status != 0 || op == verbs.WCBindMW || op == verbs.WCLocalInv { // no batch has read the clock
			t.Tick()
		}
		serial := serials.Take(t)
		t.Guard(func() {
			r := t.Begin(serial, trace.Completion, e.QPN, e.SrcQPN)
			r.ID, r.Op, r.Status, r.Length, r.Serial = e.ID, uint8(e.Opcode), uint8(e.Status), e.ByteLen, serial
		})
	}
}

func (p *probe) traceState(next verbs.QPState) {
	if p.tracing() && next != p.q.attr.State {
		p.q.TracePosts()
		p.Trace.Notef("QP %#x state %v -> %v", p.q.config.Num, p.q.attr.State, next)
	}
}
