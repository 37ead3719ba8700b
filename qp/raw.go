package qp

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// MaxTSOHeader bounds the headers of a request for segmentation.
const MaxTSOHeader = 256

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

// Spread is the work queues of a hash QP. Each is a raw packet QP that has no stream, under the same lock.
type Spread struct {
	Hasher *ethernet.Hasher
	Queues []*QP // a power of two long
}

// FrameStream is the Stream of a raw packet QP, which is of package ethernet's records.
type FrameStream struct {
	Rules  ethernet.Receiver
	Spread *Spread // or nil

	q       *QP
	port    Port
	headers ethernet.Headers
	partial []byte        // a record that the stream has cut
	due     time.Duration // when pacing lets the next frame go
}

// NewFrameStream returns the QP's stream on a port.
func (q *QP) NewFrameStream(port Port, rules *ethernet.Table) *FrameStream {
	return &FrameStream{q: q, port: port, Rules: ethernet.Receiver{Table: rules}}
}

// RateLimit returns that attribute.
func (q *QP) RateLimit() uint32 { return q.attr.RateLimit }

// SetStripping says whether the VLAN tags of received frames go to their completions.
func (q *QP) SetStripping(on bool) { q.config.StripVLAN = on }

// Urgency implements Stream.
func (s *FrameStream) Urgency() Urgency {
	if s.q.sendable() != nil {
		return Frames
	}
	return Nothing
}

// Fill implements Stream.
func (s *FrameStream) Fill(out *Output) {
	q, r, rate, up, mtu := s.q, &s.q.req, s.port.Rate(), s.port.Up(), s.port.MTU()
	for w := q.sendable(); w != nil && !out.Full() && (rate == 0 || s.mayGo()); w = q.sendable() {
		if q.probe != nil && q.injectIntoRequest(w) {
			continue
		}
		start := len(out.buf)
		if r.status, r.why = s.frame(out, w, mtu); r.why != nil {
			out.buf = out.buf[:start]
			break
		}
		if r.next, r.begun = r.next+1, r.next+1; rate != 0 {
			s.due += time.Duration(uint64(len(out.buf)-start-ethernet.RecordSize) * 8 * uint64(time.Second) / rate)
		}
		if q.traceMessages(trace.Sent, 0, w.MSN, 1); !up {
			out.buf, q.stats.Dropped = out.buf[:start], q.stats.Dropped+1
		}
	}
	if len(out.buf) == 0 {
		s.Sent()
	} else {
		s.port.Carried()
	}
}

// mayGo paces. Timers are coarse, so a QP may catch up on a little time.
func (s *FrameStream) mayGo() bool {
	const credit = 4 * time.Millisecond
	now := s.q.owner.Now()
	if s.due = max(s.due, now-credit); s.due > now {
		s.q.req.waiting = true
		s.q.owner.StartTimer(s.due - now)
	}
	return s.due <= now
}

// frame adds a request's record, or returns its fault.
func (s *FrameStream) frame(out *Output, w *queue.SendWQE, mtu int) (verbs.Status, error) {
	q, record, limit := s.q, len(out.buf), mtu+ethernet.HeaderSize+ethernet.TagSize
	var header []byte
	if w.Op == verbs.OpTSO {
		header, limit = q.sq.Header(w), ethernet.MaxTSO
	}
	if w.Total > uint64(limit) || len(header)+int(w.Total) < ethernet.HeaderSize {
		return verbs.LocLenErr, fmt.Errorf("its %d bytes are not from %d to %d", w.Total, ethernet.HeaderSize, limit)
	}
	b, err := q.gather(append(ethernet.BeginRecord(out.buf), header...), w)
	if err != nil {
		return verbs.LocProtErr, err
	}
	start, headers := record+ethernet.RecordSize, len(header)
	if w.Has(verbs.SendVLAN) {
		b, headers = ethernet.InsertTag(b, start, 0, uint16(w.Value)), headers+ethernet.TagSize
	}
	var offload ethernet.Offload
	h, longest := &s.headers, len(b)-start
	if h.Parse(b[start:]); w.Op == verbs.OpTSO {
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
	out.buf = ethernet.EndRecord(b, record)
	return verbs.Success, nil
}

// Sent implements Stream.
func (s *FrameStream) Sent() { s.q.completeSent() }

// Target implements Stream. Frames are too short for it.
func (s *FrameStream) Target(parts [][]byte) ([][]byte, bool) { return parts, false }

// Placed implements Stream.
func (s *FrameStream) Placed(int) {}

// Receive implements Stream.
func (s *FrameStream) Receive(p []byte) (done int, _ error) {
	s.Rules.Table.RLock()
	defer s.Rules.Table.RUnlock()
	s.q.TracePosts()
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
func (s *FrameStream) steer(frame []byte, arrived int64) bool {
	h, to := &s.headers, s.q
	h.Parse(frame)
	tag, gets := s.Rules.Steer(&h.Key)
	if spread := s.Spread; gets && spread != nil {
		if to = spread.Queues[int(spread.Hasher.Sum(&h.Key))&(len(spread.Queues)-1)]; s.q.impatient {
			s.q.impatient = false
			to.StopWaiting()
		}
		to.TracePosts()
	}
	const patience = 2 * time.Millisecond // with one work queue, since the others wait too
	if gets && to.wouldOutrun() && (to == s.q || s.port.Age(arrived) < patience) {
		return false
	}
	if s.Rules.Count(len(frame)); gets {
		to.deliverFrame(h, frame, tag, arrived)
	}
	return true
}

func (q *QP) deliverFrame(h *ethernet.Headers, frame []byte, flowTag uint32, arrived int64) {
	const addresses = 12
	before, after := frame[:0], frame
	vlan, strip := h.Tag()
	if strip = strip && q.config.StripVLAN; strip {
		before, after = frame[:addresses], frame[addresses+ethernet.TagSize:]
	}
	length := len(before) + len(after)
	if !q.admit(q.attr.QKey, length) || !q.placeWhole(before, after) {
		return
	}
	e := q.finishReceive(verbs.WCRecv, uint32(length), 0)
	if e.FlowTag, e.Timestamp = flowTag, time.Duration(arrived); strip {
		e.VLAN = vlan
	}
	if h.Verify(frame) {
		e.Flags = uint32(verbs.WCIPCsumOK)
	}
	q.config.RecvCQ.Commit(e, false)
	q.carriedOut(0, uint32(length))
}
