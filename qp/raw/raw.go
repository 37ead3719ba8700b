// Package raw is the protocol of a raw packet QP: each message is an Ethernet frame. It is for a packet
// link that carries package ethernet's records.
//
// It is no promised API, and may change in any release.
package raw

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Port is what a raw packet QP asks of its interface.
type Port interface {
	MTU() int
	// Up is false while frames are to be dropped.
	Up() bool
	// Rate is the QP's pacing limit in bits a second, or 0.
	Rate() uint64
	// Age is the time since a frame arrived.
	Age(arrived int64) time.Duration
	// Carried says that a frame has come or gone.
	Carried()
}

// Spread is the work queues of a hash QP. Each is a raw packet QP that has no protocol, under the same lock.
type Spread struct {
	Hasher *ethernet.Hasher
	Queues []*qp.QP // a power of two long
}

// Protocol is a raw packet QP's link.Protocol.
type Protocol struct {
	qp.Passive
	Rules  ethernet.Receiver
	Spread *Spread // or nil

	q       *qp.QP
	port    Port
	headers ethernet.Headers
	partial []byte        // a record that a read has cut
	due     time.Duration // when pacing lets the next frame go
	paced   bool          // it waits for that
}

// New gives a new QP this protocol, on a port.
func New(q *qp.QP, port Port, rules *ethernet.Table) *Protocol {
	s := &Protocol{q: q, port: port, Rules: ethernet.Receiver{Table: rules}}
	q.SetProtocol(s)
	return s
}

// Reset implements qp.Protocol.
func (s *Protocol) Reset() { s.paced = false }

// Expired implements qp.Protocol.
func (s *Protocol) Expired() { s.paced = false }

// Urgency implements link.Protocol.
func (s *Protocol) Urgency() link.Urgency {
	if !s.paced && s.q.Requester.Pending() {
		return link.Frames
	}
	return link.Nothing
}

// Fill implements link.Protocol.
func (s *Protocol) Fill(out *link.Output) {
	r, rate, up, mtu := &s.q.Requester, s.port.Rate(), s.port.Up(), s.port.MTU()
	for !out.Full() && (rate == 0 || r.Pending() && s.mayGo()) {
		w, _, n := r.Next()
		if w == nil {
			break
		}
		start := len(out.Buf)
		if status, err := s.frame(out, w, mtu); err != nil {
			out.Buf = out.Buf[:start]
			r.Fault(status, err)
			break
		}
		r.Advance(w, n)
		if rate != 0 {
			s.due += time.Duration(uint64(len(out.Buf)-start-ethernet.RecordSize) * 8 * uint64(time.Second) / rate)
		}
		if !up {
			out.Buf = out.Buf[:start]
			s.q.Dropped(1)
		}
	}
	if len(out.Buf) == 0 {
		s.Sent()
	} else {
		s.port.Carried()
	}
}

// mayGo paces. A sleeper's timers are coarse, so a QP may catch up on a little time.
func (s *Protocol) mayGo() bool {
	const credit = 4 * time.Millisecond
	now := s.q.Now()
	s.due = max(s.due, now-credit)
	if s.paced = s.due > now; s.paced {
		s.q.SetDeadline(s.due)
	}
	return !s.paced
}

// frame adds a request's record, or returns its fault.
func (s *Protocol) frame(out *link.Output, w *queue.SendWQE, mtu int) (verbs.Status, error) {
	q, record, limit := s.q, len(out.Buf), mtu+ethernet.HeaderSize+ethernet.TagSize
	var header []byte
	if w.Op == verbs.OpTSO {
		header, limit = q.Requester.TSOHeader(w), ethernet.MaxTSO
	}
	if w.Total > uint64(limit) || len(header)+int(w.Total) < ethernet.HeaderSize {
		return verbs.LocLenErr, fmt.Errorf("its %d bytes are not from %d to %d", w.Total, ethernet.HeaderSize, limit)
	}
	out.Buf = append(ethernet.BeginRecord(out.Buf), header...)
	source := q.Requester.Source(w)
	err := source.CopyTo(out, 0, uint32(w.Total))
	if err != nil {
		return verbs.LocProtErr, err
	}
	b, start, headers := out.Buf, record+ethernet.RecordSize, len(header)
	if w.Has(verbs.SendVLAN) {
		b, headers = ethernet.InsertTag(b, start, 0, uint16(w.Value)), headers+ethernet.TagSize
	}
	var offload ethernet.Offload
	h, longest := &s.headers, len(b)-start
	h.Parse(b[start:])
	if w.Op == verbs.OpTSO {
		if offload, err = h.Segmented(b[start:], headers, int(w.Key)); err != nil {
			return verbs.LocQPOpErr, err
		}
		longest = min(longest, headers+int(w.Key))
	} else if w.Has(verbs.SendIPCsum) {
		offload = h.Seal(b[start:])
	}
	if ethernet.HasCustomerTag(b[start:]) {
		longest -= ethernet.TagSize
	}
	if longest-ethernet.HeaderSize > mtu {
		return verbs.LocLenErr, fmt.Errorf("a frame would carry %d bytes, and the interface's MTU is %d", longest-ethernet.HeaderSize, mtu)
	}
	if offload.Segmentation == 0 {
		b = append(b, make([]byte, max(0, start+ethernet.MinFrame-len(b)))...)
	}
	offload.Put(b[start-ethernet.OffloadSize:])
	out.Buf = ethernet.EndRecord(b, record)
	return verbs.Success, nil
}

// Sent implements link.Protocol.
func (s *Protocol) Sent() { s.q.Requester.CompleteSent() }

// Receive implements link.Protocol.
func (s *Protocol) Receive(p []byte) (done int, _ error) {
	s.Rules.Table.RLock()
	defer s.Rules.Table.RUnlock()
	s.port.Carried()
	for up := s.port.Up(); done < len(p); {
		record, had := p[done:], len(s.partial)
		if had > 0 {
			s.partial = append(s.partial, record...)
			record = s.partial
		}
		length := ethernet.RecordLength(record)
		if length > len(record) {
			s.partial = append(s.partial[:0], record...)
			return len(p), nil
		}
		if up && !s.steer(record[ethernet.RecordSize:length], ethernet.ArrivalTime(record)) {
			s.partial = s.partial[:had]
			break
		}
		done, s.partial = done+length-had, s.partial[:0]
	}
	return done, nil
}

// steer sees to a frame, unless that is to wait for a receive.
func (s *Protocol) steer(frame []byte, arrived int64) bool {
	h, to := &s.headers, s.q
	h.Parse(frame)
	tag, gets := s.Rules.Steer(&h.Key)
	if spread := s.Spread; gets && spread != nil {
		to = spread.Queues[int(spread.Hasher.Sum(&h.Key))&(len(spread.Queues)-1)]
		s.q.Responder.PassImpatience(&to.Responder)
	}
	const patience = 2 * time.Millisecond // with one work queue, since the others wait too
	if gets && to.Responder.MustWait() && (to == s.q || s.port.Age(arrived) < patience) {
		return false
	}
	s.Rules.Count(len(frame))
	if gets {
		deliver(to, h, frame, &queue.CQE{FlowTag: tag, Timestamp: time.Duration(arrived)})
	}
	return true
}

func deliver(to *qp.QP, h *ethernet.Headers, frame []byte, e *queue.CQE) {
	const addresses = 12
	before, after := frame[:0], frame
	if vlan, tagged := h.Tag(); tagged && to.StripsVLAN() {
		before, after, e.VLAN = frame[:addresses], frame[addresses+ethernet.TagSize:], vlan
	}
	if h.Verify(frame) {
		e.Flags = uint32(verbs.WCIPCsumOK)
	}
	to.Responder.DeliverFrame(before, after, e)
}
