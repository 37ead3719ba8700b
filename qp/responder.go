package qp

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Responder is the receiving half of a QP. A protocol puts the peer's requests in order, and gives each to
// Begin. The payload of a send or a write then goes to Sink, and Finish follows.
type Responder struct {
	q     *QP
	rq    *RecvQueue
	user  *mem.User // whose keys the peer may use: on XRC, those of the SRQ that it named
	sink  Sink      // open while a send or a write is arriving
	ahead readAhead

	receives, targets mem.Finder
	arrivals
}

// arrivals is what a responder forgets at RESET.
type arrivals struct {
	count       uint64 // requests carried out
	established bool   // a request has come

	op           verbs.Opcode // of the last to begin,
	takesReceive bool         // and whether it has one
	target       [1]verbs.SGE // of a write
	held         receive
	holding      bool

	landings fifo.Queue[landing]
	lag      int // those of them that are in count

	refusal   *Refusal
	starved   bool // a request was NotReady, and no receive has been posted since
	stall     stall
	impatient bool // no message may wait for a receive until one is posted
}

// Request is the start of a request of the peer's.
type Request struct {
	Op             verbs.Opcode // OpSend for any send, whose Ending says more
	Addr           uint64
	Key, Length    uint32
	Value, Compare uint64 // as in queue.SendWQE
	SRQN           uint32 // on XRC
}

// Verdict is what has become of a Request.
type Verdict uint8

// The verdicts.
const (
	Accepted Verdict = iota // its payload goes to Sink
	Done                    // it has been carried out, but see Lag
	NotReady                // RC only: there is no receive, so the peer must send it again
	Refused                 // it has been dropped, or else there is a Refusal
)

// Ending is what the end of a send or a write brings.
type Ending struct {
	Imm, Key                       uint32
	HasImm, Invalidates, Solicited bool
	MSN                            framing.MSN // the sender's
}

func (r *Responder) clear() {
	if r.rq.shared {
		r.rq.leave(r.q)
	} else {
		r.rq.ring.Shared.Takes.Store(0)
		r.rq.clear()
		r.held.claim.Drop()
	}
	r.arrivals = arrivals{}
	r.sink.close()
	r.sink.steps.cancel()
	r.ahead.clear()
	if d := r.q.config.XRCD; d != nil {
		r.turnTo(d.nowhere)
	}
}

// Count returns how many requests have been carried out.
func (r *Responder) Count() uint64 { return r.count }

// Abandon forgets the request that has begun. A receive that it took serves the next.
func (r *Responder) Abandon() {
	r.takesReceive, r.starved = false, false
	r.sink.close()
}

// Seek is Abandon that also sets Count.
func (r *Responder) Seek(count uint64) {
	r.Abandon()
	r.count, r.lag = count, 0
	r.ahead.clear()
}

// Begin checks a request that is not Blocked, and carries it out unless it has a payload. The answer to a read or an atomic goes to response.
func (r *Responder) Begin(req *Request, response *Response) Verdict {
	q := r.q
	r.Abandon()
	if !r.established && q.attr.State == verbs.StateRTR {
		q.owner.Raise(verbs.EventCommEst)
	}
	r.op, r.established = req.Op, true
	if err := r.admit(req); err != nil {
		return r.refuse(framing.NakInvalidRequest, 0, err)
	}
	if q.check != nil && req.Op != verbs.OpSend {
		r.serving(req)
	}
	switch req.Op {
	case verbs.OpSend, verbs.OpWrite, verbs.OpWriteImm:
		return r.beginPayload(req)
	case verbs.OpRead:
		q.Counts[hw.RxReads]++
		return r.read(req, response)
	case verbs.OpFlush:
		return r.persist(req)
	}
	q.Counts[hw.RxAtomics]++
	return r.atomic(req, response)
}

// admit finds what makes a request invalid, whatever it asks for.
func (r *Responder) admit(req *Request) error {
	q := r.q
	if q.config.XRCD != nil {
		if err := r.choose(req.SRQN); err != nil {
			return err
		}
	}
	if q.Strict() {
		if err := q.probe.checkArrival(req); err != nil {
			return err
		}
	}
	if operations[req.Op].class == Fetching && q.protocol.Answering() >= q.ReadDepth() {
		return framing.CauseDepth.Errorf("the peer has more than %d reads and atomics in flight", q.ReadDepth())
	}
	return nil
}

func (r *Responder) beginPayload(req *Request) Verdict {
	if req.Op != verbs.OpWrite {
		if verdict := r.needReceive(); verdict != Accepted {
			return verdict
		}
	}
	switch {
	case req.Op != verbs.OpSend && req.Length > 0 && r.q.attr.Access&verbs.AccessRemoteWrite == 0:
		return r.forbid(verbs.AccessRemoteWrite)
	case req.Op != verbs.OpSend:
		r.target[0] = verbs.SGE{Addr: req.Addr, Length: req.Length, LKey: req.Key}
		r.sink.begin(r.user, r.target[:], req.Length, verbs.AccessRemoteWrite)
		if c := r.q.check; c != nil && c.Scatters(req.Length) {
			r.sink.stepwise, r.sink.scatters = true, true
		}
	case uint64(req.Length) > r.held.room:
		return r.refuse(framing.NakInvalidRequest, verbs.LocLenErr,
			framing.CauseLength.Errorf("a message of %d bytes does not fit the %d of the receive with wr_id %#x", req.Length, r.held.room, r.held.id))
	default:
		r.sink.begin(&r.rq.user, r.held.list(), req.Length, verbs.AccessLocalWrite)
		r.sink.claimFor(r.held.claim, r.q.config.RecvCQ)
	}
	if !r.sink.open {
		return Refused
	}
	return Accepted
}

// needReceive takes a receive, or else turns the request away for now.
func (r *Responder) needReceive() Verdict {
	q := r.q
	r.takesReceive = r.takeReceive()
	switch {
	case r.takesReceive && q.probe != nil:
		return q.probe.strikesArrival(r.op)
	case r.takesReceive:
		return Accepted
	case q.config.Type == verbs.UC:
		q.drop(noReceive, func() error { return errNoReceive })
		return Refused
	}
	q.stats.RNRRefusals++
	q.Counts[hw.OutOfBuffer]++
	r.warnIfStalled()
	r.starved = true
	return NotReady
}

// Arriving reports whether a send or a write has been Accepted and is not yet finished or refused. If so it
// returns its opcode, how many bytes have come, and its length.
func (r *Responder) Arriving() (op verbs.Opcode, done, length uint32, ok bool) {
	if !r.sink.open {
		return 0, 0, 0, false
	}
	return r.op, r.sink.done, r.sink.total, true
}

// Sink returns where that message's payload goes.
func (r *Responder) Sink() *Sink { return &r.sink }

// Finish delivers that message, once all of it has been placed.
func (r *Responder) Finish(end *Ending) Verdict {
	q := r.q
	r.sink.open = false
	e := queue.CQE{Opcode: uint32(verbs.WCRecv), ByteLen: r.sink.total, SrcQPN: q.attr.DestQPN}
	var invalidate func() error
	if user, key := r.user, end.Key; end.Invalidates {
		invalidate = func() error { return user.Invalidate(key, true) }
		e.SetInvalidated(key)
	} else if end.HasImm {
		e.SetImm(end.Imm)
	}
	if r.op != verbs.OpSend {
		q.Counts[hw.RxWrites]++
	}
	if r.op == verbs.OpWriteImm {
		e.Opcode = uint32(verbs.WCRecvWriteImm)
	}
	if q.config.Type == verbs.UC { // its sender's MSNs are not ours
		q.probe.traceMessages(trace.Arrived, q.attr.DestQPN, end.MSN, 1)
	}
	if !r.sink.steps.idle() {
		r.carriedOut(r.sink.total)
		r.land(&step{call: invalidate}, &e, end.Solicited)
		return Done
	}
	if invalidate != nil {
		if err := invalidate(); err != nil {
			return r.refuse(framing.NakAccess, verbs.LocAccessErr, fmt.Errorf("refused the peer's invalidation: %w", err))
		}
	}
	if r.takesReceive {
		r.complete(&e, end.Solicited)
	}
	r.takesReceive = false
	return r.carriedOut(r.sink.total)
}

func (r *Responder) carriedOut(bytes uint32) Verdict {
	r.count++
	r.q.stats.ReceivedMessages++
	r.q.stats.ReceivedBytes += uint64(bytes)
	return Done
}
