package qp

import (
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// A trace is made by looking at the queues before and after each batch, so that the predicted
// paths need not know of it. Completions are recorded by their CQ.

// traceState has the first requests of which there is no such record yet.
type traceState struct {
	posted, sent uint64
	// A receive is timed by its doorbell. A stream could not afford one each, so they are rationed.
	bells      int
	bellsSince int64
}

const bellsPerMillisecond = 64

func (q *QP) tracer() *trace.Writer {
	if q.probe == nil {
		return nil
	}
	return q.probe.Trace
}

// Stream returns the stream for a connection of an RC or UC queue pair.
func (q *QP) Stream() Stream {
	if q.tracer() != nil {
		return tracedStream{q}
	}
	return q
}

type tracedStream struct{ *QP }

func (q tracedStream) Fill(out *Output) {
	q.TracePosts()
	q.QP.Fill(out)
	if p := q.probe; p.sent < q.req.next {
		first := q.sq.At(max(p.sent, q.sq.Head())).MSN
		q.traceMessages(trace.Sent, q.attr.DestQPN, first, uint32(q.msnAt(q.req.next)-first))
	}
	q.probe.sent = q.req.next
}

func (q tracedStream) Receive(p []byte) (int, error) {
	q.TracePosts()
	before := q.resp.expect
	n, err := q.QP.Receive(p)
	if q.probe.sent = min(q.probe.sent, q.req.next); q.config.Type == verbs.RC && q.resp.expect > before {
		q.traceMessages(trace.Arrived, q.attr.DestQPN, framing.MSN(before), uint32(q.resp.expect-before))
	}
	return n, err
}

func (q *QP) traceMessages(kind trace.Kind, peer uint32, first framing.MSN, count uint32) {
	if t := q.tracer(); t != nil && count > 0 {
		serial := t.Reserve(1)
		t.Guard(func() {
			r := t.Begin(serial, kind, q.config.Num, peer)
			r.MSN, r.Count, r.Serial = uint16(first), count, serial
		})
	}
}

// TracePosts reads the clock, and records the requests and receives that have been posted, if there is a trace.
func (q *QP) TracePosts() {
	t, p := q.tracer(), q.probe
	if t == nil {
		return
	}
	t.Tick()
	q.traceReceives(t)
	if p.posted = max(p.posted, q.sq.Head()); p.posted == q.sq.Tail() {
		return
	}
	t.Guard(func() {
		for serial := t.Reserve(q.sq.Tail() - p.posted); p.posted != q.sq.Tail(); p.posted, serial = p.posted+1, serial+1 {
			w := q.sq.At(p.posted)
			r := t.Begin(serial, trace.PostSend, q.config.Num, q.attr.DestQPN)
			r.ID, r.Op, r.Flags, r.Length, r.MSN = w.ID, uint8(w.Op), w.Flags, uint32(w.Total), uint16(w.MSN)
			if q.config.Type == verbs.UD {
				r.Peer = w.Dest().QPN
			} else if operationOf(w).completion != verbs.WCSend && w.Op != verbs.OpTSO && w.Class != local {
				r.Addr, r.Key = w.Addr, uint16(w.Key)
			}
			if w.Class == carrying && w.Count == 0 && w.Total > 0 {
				r.Flags |= 1 << 3 // IBV_SEND_INLINE
			}
			r.Serial = serial
		}
	})
}

func (q *QP) traceReceives(t *trace.Writer) {
	rq, qpn := q.rq, q.config.Num
	if p, now := q.probe, t.Now(); now-p.bellsSince > int64(time.Millisecond) {
		p.bells, p.bellsSince = 0, now
	}
	if rq.lock(); rq.shared {
		qpn = 0
	} else if q.probe.bells < bellsPerMillisecond {
		rq.ring.Listen()
	}
	end := rq.ring.Posted()
	if rq.traced = max(rq.traced, end-uint64(rq.ring.Len())); rq.traced < end {
		t.Guard(func() {
			for serial := t.Reserve(end - rq.traced); rq.traced != end; rq.traced, serial = rq.traced+1, serial+1 {
				w, r := rq.ring.At(rq.traced), t.Begin(serial, trace.PostRecv, qpn, 0)
				for _, sge := range w.List() {
					r.Length += sge.Length
				}
				r.ID, r.Serial = w.ID, serial
			}
		})
	}
	rq.unlock()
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

func (q *QP) noteState(next verbs.QPState) {
	if t := q.tracer(); t != nil && next != q.attr.State {
		q.TracePosts()
		t.Notef("QP %#x state %v -> %v", q.config.Num, q.attr.State, next)
	}
}
