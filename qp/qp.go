// Package qp is a queue pair as the verbs define it: its states and attributes, its queues, and what
// requests do to memory and to completion queues. It has no sockets, goroutines or clock, and one
// caller at a time may use a QP and its completion queues.
//
// A protocol, in a package below this one, carries the QP's messages. It takes requests from the
// [Requester], and hands the peer's to the [Responder]. Strict mode, faults and traces act inside
// those calls, so every protocol has them.
//
// It is no promised API, and may change in any release.
package qp

import (
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Remote is what a protocol has learnt of the peer's QP.
type Remote struct {
	PathMTU         verbs.MTU // or 0, if this and the next are not known
	MaxDestRdAtomic uint8
	DeepReads       bool // both sides allow framing.MaxDeepReads
}

// QP is one queue pair.
type QP struct {
	Requester Requester
	Responder Responder

	config   Config // with RC as the Type of XRC
	typ      verbs.QPType
	owner    Owner
	protocol Protocol
	user     mem.User
	stats    verbs.QPStats
	reported uint32 // a bit for each warning that has been given

	running   []*mem.Copy // those that may not have finished,
	unawaited int         // of which nobody waits yet for so many at the end

	// The rest lasts until RESET.
	attr         verbs.QPAttr
	source, peer verbs.GID // whence and where attr.AH leads
	remote       Remote
	cause        error
	deadline     time.Duration // the protocol's, or 0
	plain        bool          // the shortcuts may be taken
	copies       bool          // see Faulted
	check        *check.QP     // or nil
	probe        *probe        // or nil

	// Counts lasts for the QP's life. Its protocol adds what only that sees.
	Counts hw.Counts
}

// New returns a QP in RESET.
func New(c Config, owner Owner) (*QP, error) {
	q := &QP{config: c, typ: c.Type, owner: owner, protocol: Passive{}, user: mem.User{Domain: c.Domain}}
	if err := q.config.grant(); err != nil {
		return nil, err
	}
	send, recv, limits := &q.Requester, &q.Responder, q.config.Cap
	fail := func(why error) { send.Fail(verbs.LocProtErr, why) }
	send.q, send.result = q, Sink{failed: fail, steps: steps{q: q, failed: fail}}
	recv.q, recv.sink = q, Sink{failed: recv.misplaced, steps: steps{q: q, failed: recv.unplaced}}
	recv.rq, recv.user = q.config.SRQ, &q.user
	if err := send.sq.Init(limits, c.MaxTSOHeader, c.SendCQ); err != nil {
		return nil, err
	}
	if recv.rq == nil {
		recv.rq = &RecvQueue{user: q.user, plain: true}
		if err := recv.rq.ring.Init(limits.MaxRecvWR, limits.MaxRecvSGE); err != nil {
			send.sq.Close()
			return nil, err
		}
	}
	if c.XRCD != nil {
		c.XRCD.targets[q] = struct{}{}
	}
	q.clear()
	return q, nil
}

// clear gives q the state of a new QP. It keeps its queues and counters.
func (q *QP) clear() {
	q.attr, q.source, q.peer, q.remote = verbs.QPAttr{}, verbs.GID{}, verbs.GID{}, Remote{}
	q.cause, q.deadline, q.plain, q.copies = nil, 0, q.typ == verbs.RC && q.config.bounds.atomics, false
	q.Requester.clear()
	q.Responder.clear()
	if old := q.probe; old != nil {
		q.probe, q.check = nil, nil
		q.Probe(old.Probes)
	}
	q.protocol.Reset()
}

// Reset drops all work and completions, and returns the QP to RESET. A receive
// taken from a shared queue goes back there.
func (q *QP) Reset() {
	q.probe.traceState(verbs.StateReset)
	q.endCheck(true)
	if q.config.XRCD == nil { // or else they are its SRQs'
		q.config.SendCQ.Purge(q.config.Num)
		q.config.RecvCQ.Purge(q.config.Num)
	}
	q.clear()
}

// Close frees the queues of a QP in RESET.
func (q *QP) Close() {
	if d := q.config.XRCD; d != nil {
		delete(d.targets, q)
	}
	q.Requester.sq.Close()
	if rq := q.Responder.rq; !rq.shared {
		rq.Close()
	}
}

// Rings returns what posters share with the QP. The second is nil if it has an SRQ.
func (q *QP) Rings() (send, recv *queue.WorkRing) {
	if rq := q.Responder.rq; !rq.shared {
		recv = rq.ring.Shared
	}
	return q.Requester.sq.Shared, recv
}

// Num returns the QP's number.
func (q *QP) Num() uint32 { return q.config.Num }

// Type returns the QP's transport service, which for XRC is RC.
func (q *QP) Type() verbs.QPType { return q.config.Type }

// SendsXRC reports whether each request names an SRQ of the peer's.
func (q *QP) SendsXRC() bool { return q.typ == verbs.XRCSend }

// ReceivesXRC reports whether each of the peer's names one of ours.
func (q *QP) ReceivesXRC() bool { return q.typ == verbs.XRCRecv }

// RecvCQ returns where receives complete. An XRC target's is that of the SRQ which was named last.
func (q *QP) RecvCQ() *queue.CQ { return q.config.RecvCQ }

// Cap returns the sizes that were granted.
func (q *QP) Cap() verbs.QPCap { return q.config.Cap }

// Attr returns the QP's attributes, which the caller must not change.
func (q *QP) Attr() *verbs.QPAttr { return &q.attr }

// State returns the QP's state.
func (q *QP) State() verbs.QPState { return q.attr.State }

// Receiving reports whether the QP is in a state that takes messages.
func (q *QP) Receiving() bool {
	return q.attr.State >= verbs.StateRTR && q.attr.State != verbs.StateErr
}

// Err returns the fault that ended the QP or its send queue, or nil.
func (q *QP) Err() error { return q.cause }

// Peer returns the QP that this one is aimed at, from RTR on.
func (q *QP) Peer() (verbs.GID, uint32) { return q.peer, q.attr.DestQPN }

// Source returns the GID that it uses for that.
func (q *QP) Source() verbs.GID { return q.source }

// SetRemote tells the QP about its peer.
func (q *QP) SetRemote(r Remote) {
	r.DeepReads = r.DeepReads && !q.Strict()
	q.remote = r
}

// ReadDepth returns how many reads and atomics may await their responses, each way.
func (q *QP) ReadDepth() int {
	if q.remote.DeepReads {
		return framing.MaxDeepReads
	}
	return framing.MaxReads
}

// StripsVLAN reports whether the VLAN tags of received frames go to their completions.
func (q *QP) StripsVLAN() bool { return q.config.StripVLAN }

// SetStripping changes that.
func (q *QP) SetStripping(on bool) { q.config.StripVLAN = on }

// Stats returns the counters, and what the QP knows of its own state.
func (q *QP) Stats() verbs.QPStats {
	s, sq := q.stats, &q.Requester.sq
	s.QPN, s.Type, s.State, s.Cap = q.config.Num, q.typ, q.attr.State, q.config.Cap
	s.PeerGID, s.PeerQPN = q.Peer()
	s.SendQueued, s.RecvQueued = int(sq.Posted()-sq.Head()), q.Responder.rq.Len()
	if q.attr.State >= verbs.StateRTS { // or else the queue may have been freed
		s.SendSlots = sq.Taken()
	}
	return s
}

// Dropped counts messages that were lost below the QP.
func (q *QP) Dropped(n uint64) { q.stats.Dropped += n }

// report records a fault, which may be of the oldest request, and returns it as an error that matches its status.
func (q *QP) report(status verbs.Status, why error, ofOldest bool) error {
	if q.check != nil {
		q.check.Failed(why, ofOldest)
	}
	err := fmt.Errorf("%w: %w", status, why)
	q.stats.LastError = err.Error()
	q.owner.Failed(err)
	return err
}

// Abort ends the QP for a reason outside it.
func (q *QP) Abort(why error) {
	if q.attr.State != verbs.StateErr {
		q.cause, q.stats.LastError = why, why.Error()
		q.enterError()
	}
}

func (q *QP) enterError() {
	if q.attr.State == verbs.StateErr {
		return
	}
	q.probe.traceState(verbs.StateErr)
	q.endCheck(false)
	q.attr.State = verbs.StateErr
	q.openQueues()
	q.Requester.flush()
	q.Responder.Abandon()
	q.Responder.flushLandings()
	q.Responder.ahead.clear()
	q.Responder.flush()
	if rq := q.Responder.rq; rq.shared {
		rq.leave(q)
		q.owner.Raise(verbs.EventLastWQEReached)
	}
	q.owner.Ended()
}
