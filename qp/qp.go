// Package qp is a queue pair as a state machine. Work requests and stream bytes
// go in; stream bytes and completions come out. It has no sockets, goroutines or
// clock, and one caller at a time may use a QP and its completion queues.
//
// It is no promised API, and may change in any release.
package qp

import (
	"fmt"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The limits of a queue pair.
const (
	MaxWR     = 1 << 14 // well under the 32,768 requests that an MSN can order
	MaxSGE    = 32
	MaxInline = 512
)

// Owner hears from a QP, during the call that causes it, and must not call back.
type Owner interface {
	// Raise delivers an asynchronous event.
	Raise(verbs.EventType)
	// Failed reports a fault that has completed a request in error or ended the QP.
	Failed(err error)
	// Warn reports what a program is unlikely to intend, once for each kind of cause.
	Warn(what error)
	// Now reads a monotonic clock.
	Now() time.Duration
	// Ended says that the QP has entered ERR. The owner must send Farewell, and
	// detach any Output, before the program can poll.
	Ended()
	// StartTimer asks for a call of QP.Timer after d, in place of any earlier request.
	StartTimer(d time.Duration)
	// Route returns the path that takes a datagram, or nil to drop it.
	Route(dest *verbs.Dest) *Path
}

// Sources returns the GID that has an index in the port's table, or zero.
type Sources func(index uint8) verbs.GID

// Config is what a QP is made with.
type Config struct {
	Num            uint32
	Sources        Sources
	Type           verbs.QPType
	Cap            verbs.QPCap
	SignalAll      bool
	SendCQ, RecvCQ *queue.CQ
	SRQ            *RecvQueue // or nil
	Domain         *mem.Domain
	XRCD           *XRCDomain // of XRCRecv, in place of the last three

	// These are for RawPacket.
	MaxTSOHeader uint32
	StripVLAN    bool
	Hashes       bool // it only feeds work queues, and takes no requests
}

// QP is one queue pair.
type QP struct {
	config       Config // with RC as the Type of XRC
	typ          verbs.QPType
	owner        Owner
	user         mem.User
	attr         verbs.QPAttr
	source, peer verbs.GID // whence and where attr.AH leads
	cause        error
	stats        verbs.QPStats

	sq queue.Send
	rq *RecvQueue

	req        requester
	resp       responder
	decoder    framing.Decoder
	frame      frameKind // where the payload of the frame being read goes
	midway     bool      // the decoder is inside a frame
	bulk       bool      // the last payload was worth placing directly
	features   uint32    // see Agree
	peerMTU    verbs.MTU
	peerServes uint8
	general    bool // nothing is predicted
	wary       bool // see Faulted

	queued    int    // bytes of datagrams in this QP's paths
	impatient bool   // no message may wait for a receive until one is posted
	reported  uint32 // a bit for each warning that has been given
	probe     *probe // or nil
}

// New returns a QP in RESET.
func New(c Config, owner Owner) (*QP, error) {
	typ := c.Type
	if typ == verbs.XRCSend || typ == verbs.XRCRecv {
		c.Type, c.Cap.MaxRecvWR = verbs.RC, 0
	}
	if c.XRCD != nil {
		c.SRQ = c.XRCD.nowhere.SRQ
	}
	if c.SRQ != nil {
		c.Cap.MaxRecvWR, c.Cap.MaxRecvSGE = 0, 0
	}
	switch limits := c.Cap; {
	case c.Type != verbs.RC && c.Type != verbs.UC && c.Type != verbs.UD && c.Type != verbs.RawPacket, typ == verbs.XRCRecv && c.XRCD == nil:
		return nil, fault.Limit(syscall.EOPNOTSUPP, "%v is not supported", typ)
	case max(limits.MaxSendWR, limits.MaxRecvWR) > MaxWR:
		return nil, fault.Limit(syscall.EINVAL, "a queue takes at most %d requests, not %d", MaxWR, max(limits.MaxSendWR, limits.MaxRecvWR))
	case max(limits.MaxSendSGE, limits.MaxRecvSGE) > MaxSGE:
		return nil, fault.Limit(syscall.EINVAL, "a request takes at most %d elements, not %d", MaxSGE, max(limits.MaxSendSGE, limits.MaxRecvSGE))
	case c.Type != verbs.RawPacket && (c.StripVLAN || c.MaxTSOHeader != 0):
		return nil, fault.Limit(syscall.EOPNOTSUPP, "only a raw packet QP has TSO and VLAN stripping")
	case c.MaxTSOHeader > MaxTSOHeader:
		return nil, fault.Limit(syscall.EINVAL, "max_tso_header is at most %d, not %d", MaxTSOHeader, c.MaxTSOHeader)
	case limits.MaxInline > MaxInline:
		return nil, fault.Limit(syscall.EINVAL, "max_inline_data is at most %d, not %d", MaxInline, limits.MaxInline)
	}
	// Hardware always has room for one element and a little inline data, and programs lean on it.
	const leastInline = 64
	c.Cap.MaxSendSGE, c.Cap.MaxInline = max(c.Cap.MaxSendSGE, 1), max(c.Cap.MaxInline, leastInline)
	q := &QP{config: c, typ: typ, owner: owner, user: mem.User{Domain: c.Domain}, rq: c.SRQ}
	if q.clear(); c.XRCD != nil {
		c.XRCD.targets[q] = struct{}{}
	}
	if err := q.sq.Init(c.Cap, c.MaxTSOHeader, c.SendCQ); err != nil || c.SRQ != nil {
		return q, err
	}
	q.config.Cap.MaxRecvSGE = max(c.Cap.MaxRecvSGE, 1)
	q.rq = &RecvQueue{user: q.user}
	err := q.rq.ring.Init(c.Cap.MaxRecvWR, q.config.Cap.MaxRecvSGE)
	if err != nil {
		q.sq.Close()
	}
	return q, err
}

// clear gives q the state of a new QP. It keeps its queues and counters.
func (q *QP) clear() {
	old := q.probe
	*q = QP{sq: q.sq, config: q.config, typ: q.typ, owner: q.owner, user: q.user, rq: q.rq, stats: q.stats, queued: q.queued, reported: q.reported}
	if q.general = q.typ != verbs.RC; old != nil {
		q.Probe(old.Probes)
	}
	if d := q.config.XRCD; d != nil {
		q.turnTo(d.nowhere)
	}
}

// Close frees the queues of a QP in RESET.
func (q *QP) Close() {
	if d := q.config.XRCD; d != nil {
		delete(d.targets, q)
	}
	if q.sq.Close(); !q.rq.shared {
		q.rq.Close()
	}
}

// Rings returns what posters share with the QP. The second is nil if it has an SRQ.
func (q *QP) Rings() (send, recv *queue.WorkRing) {
	if q.rq.shared {
		return q.sq.Shared, nil
	}
	return q.sq.Shared, q.rq.ring.Shared
}

// RecvCQ returns where receives complete. An XRC target's is that of the SRQ which was named last.
func (q *QP) RecvCQ() *queue.CQ { return q.config.RecvCQ }

// Cap returns the sizes that were granted.
func (q *QP) Cap() verbs.QPCap { return q.config.Cap }

// State returns the QP's state.
func (q *QP) State() verbs.QPState { return q.attr.State }

// Err returns the fault that ended the QP or its send queue, or nil.
func (q *QP) Err() error { return q.cause }

// Peer returns the QP that this one is aimed at, from RTR on.
func (q *QP) Peer() (verbs.GID, uint32) { return q.peer, q.attr.DestQPN }

// Source returns the GID that it uses for that.
func (q *QP) Source() verbs.GID { return q.source }

// Receiving reports whether the QP is in a state that takes messages.
func (q *QP) Receiving() bool {
	return q.attr.State >= verbs.StateRTR && q.attr.State != verbs.StateErr
}

// Stats returns the counters, and what the QP knows of its own state.
func (q *QP) Stats() verbs.QPStats {
	s := q.stats
	s.QPN, s.Type, s.State, s.Cap = q.config.Num, q.typ, q.attr.State, q.config.Cap
	s.PeerGID, s.PeerQPN = q.Peer()
	s.SendQueued, s.RecvQueued = int(q.sq.Posted()-q.sq.Head()), q.rq.Len()
	if q.attr.State >= verbs.StateRTS { // or else the queue may have been freed
		s.SendSlots = q.sq.Taken()
	}
	return s
}

// report records a fault, and returns it as an error that matches its status.
func (q *QP) report(status verbs.Status, why error) error {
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

// FailSend completes the oldest request with a status. That ends an RC or raw packet queue
// pair, and the send queue of any other.
func (q *QP) FailSend(status verbs.Status, why error) {
	if q.sq.Len() == 0 {
		return
	}
	w := q.sq.Front()
	q.cause = q.report(status, fmt.Errorf("%v with wr_id %#x: %w", w.Op, w.ID, why))
	q.finishSend(status)
	if q.config.Type == verbs.RC || q.typ == verbs.RawPacket {
		q.enterError()
		return
	}
	q.noteState(verbs.StateSQE)
	q.attr.State = verbs.StateSQE
	q.flushSends()
}

func (q *QP) enterError() {
	if q.attr.State == verbs.StateErr {
		return
	}
	q.noteState(verbs.StateErr)
	q.attr.State, q.frame = verbs.StateErr, discarded
	q.openQueues()
	q.flushSends()
	q.flushReceives()
	if q.rq.shared {
		q.owner.Raise(verbs.EventLastWQEReached)
	}
	q.owner.Ended()
}

func (q *QP) flushSends() {
	for q.sq.Len() > 0 {
		q.finishSend(verbs.WRFlushErr)
	}
	q.req.next, q.req.begun, q.req.offset = q.sq.Head(), q.sq.Head(), 0
}

func (q *QP) flushReceives() {
	for q.resp.holding || !q.rq.shared && q.takeReceive() {
		q.failReceive(verbs.WRFlushErr)
	}
}

// Reset drops all work and completions, and returns the QP to RESET. A receive
// taken from a shared queue goes back there.
func (q *QP) Reset() {
	q.noteState(verbs.StateReset)
	if q.config.XRCD == nil { // or else they are its SRQs'
		q.config.SendCQ.Purge(q.config.Num)
		q.config.RecvCQ.Purge(q.config.Num)
	}
	q.rq.leave(q)
	q.clear()
	q.dropSends()
}
