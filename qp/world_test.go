package qp

import (
	"errors"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// node is a QP, with what package kmodshim would be to it: a socket and a timer.
type node struct {
	t      require.TestingT
	qp     *QP
	peer   *node
	domain *mem.Domain
	sends  *queue.CQ
	recvs  *queue.CQ

	out    Output
	busy   bool   // out has not all left
	wire   []byte // has left, and not yet reached the peer
	ended  bool
	closed bool // the connection is over for good
	waits  []time.Duration
	events []verbs.EventType
}

func (n *node) Raise(e verbs.EventType)    { n.events = append(n.events, e) }
func (n *node) Failed(error)               {}
func (n *node) Warn(error)                 {}
func (n *node) Now() time.Duration         { return 0 }
func (n *node) Ended()                     { n.ended = true }
func (n *node) StartTimer(d time.Duration) { n.waits = append(n.waits, d) }
func (n *node) Notify()                    {}
func (n *node) Arrived()                   {}
func (n *node) Overrun()                   { n.t.FailNow() }
func (n *node) Withheld()                  {}
func (n *node) Route(*verbs.Dest) *Path    { return nil }

func newNode(t require.TestingT, kind verbs.QPType, tune func(*verbs.QPAttr)) *node {
	n := &node{t: t, domain: new(mem.Table).NewDomain(nil)}
	n.sends, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	n.recvs, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	var err error
	n.qp, err = New(Config{
		Sources: func(uint8) verbs.GID { return verbs.GID{15: 1} },
		Type:    kind, SendCQ: n.sends, RecvCQ: n.recvs, Domain: n.domain,
		Cap: verbs.QPCap{MaxSendWR: 512, MaxRecvWR: 512, MaxSendSGE: 3, MaxRecvSGE: 3},
	}, n)
	require.NoError(t, err)
	attr := verbs.QPAttr{
		Port: 1, Access: verbs.AccessRemote, AH: verbs.AHAttr{Global: true, GID: verbs.GID{15: 1}}, PathMTU: verbs.MTU1024,
		MaxRdAtomic: framing.MaxReads, RNRRetry: 7, MinRNRTimer: 1, SQPSN: 77, RQPSN: 77,
	}
	if tune != nil {
		tune(&attr)
	}
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		n.modify(attr, Needs(kind, attr.State))
	}
	return n
}

// newWorld returns two connected nodes whose MSNs start at first.
func newWorld(t require.TestingT, first uint64, tune func(*verbs.QPAttr)) (a, b *node) {
	a, b = newNode(t, verbs.RC, tune), newNode(t, verbs.RC, tune)
	a.peer, b.peer = b, a
	for _, n := range []*node{a, b} {
		n.qp.req.nextMSN, n.qp.resp.expect, n.qp.resp.acked = framing.MSN(first), first, framing.MSN(first)
	}
	return a, b
}

func (n *node) modify(attr verbs.QPAttr, mask verbs.QPAttrMask) {
	next, err := n.qp.Check(attr, mask)
	require.NoError(n.t, err)
	n.qp.Apply(next)
	n.settle()
}

func (n *node) register(buf []byte) (*mem.Region, verbs.SGE) {
	span := mem.RangeOf(buf)
	region, err := n.domain.Register(span, verbs.AccessRemote)
	require.NoError(n.t, err)
	return region, verbs.SGE{Addr: span.IOVA, Length: uint32(len(buf)), LKey: region.Key()}
}

func (n *node) registerAt(buf []byte, iova uint64) verbs.SGE {
	span := mem.RangeOf(buf)
	span.IOVA = iova
	region, err := n.domain.Register(span, verbs.AccessRemote)
	require.NoError(n.t, err)
	return verbs.SGE{Addr: iova, Length: uint32(len(buf)), LKey: region.Key()}
}

func (n *node) post(wr verbs.SendWR) {
	_, _, err := n.qp.PostSend([]verbs.SendWR{wr})
	require.NoError(n.t, err)
	n.qp.TakeSends()
	n.settle()
}

// settle says goodbye for a QP that has ended, and fails what can no longer be sent.
func (n *node) settle() {
	if n.ended && !n.closed {
		if !n.busy {
			n.out.Reset(1)
		}
		n.qp.Farewell(&n.out)
		n.wire, n.busy, n.closed = append(n.wire, slices.Concat(n.out.Parts()...)...), false, true
	}
	if n.closed && n.qp.Outstanding() {
		n.qp.FailSend(verbs.RetryExcErr, ErrGoodbye)
	}
}

// transmit puts up to size bytes on the wire, in frames of up to frame bytes.
func (n *node) transmit(size, frame int) {
	if n.closed {
		return
	}
	if !n.busy && n.qp.Urgency() != Nothing {
		n.out.Reset(frame)
		n.qp.Fill(&n.out)
		n.busy = true
	}
	if n.busy {
		bytes := slices.Concat(n.out.Parts()...)
		size = min(size, len(bytes))
		n.wire = append(n.wire, bytes[:size]...)
		n.busy = !n.out.Advance(size)
	}
	n.settle()
}

// deliver hands the peer up to size bytes, straight into memory if direct is set and it can.
func (n *node) deliver(size int, direct bool) {
	p, to := n.wire[:min(size, len(n.wire))], n.peer
	if n.wire = n.wire[len(p):]; to.closed {
		return
	}
	if parts, _ := to.qp.Target(nil); direct && len(parts) > 0 && len(p) > 0 {
		placed := 0
		for _, part := range parts {
			placed += copy(part, p[placed:])
		}
		to.qp.Placed(placed)
		p = p[placed:]
	}
	taken, err := to.qp.Receive(p)
	if to.closed = errors.Is(err, ErrGoodbye); !to.closed {
		require.NoError(n.t, err)
		require.Equal(n.t, len(p), taken)
	}
	to.settle()
}

// receive posts a receive, and reports whether it had to ring the doorbell.
func (n *node) receive(id uint64, list ...verbs.SGE) bool {
	_, ring, err := n.qp.PostRecv([]verbs.RecvWR{{ID: id, SGList: list}})
	require.NoError(n.t, err)
	if ring {
		n.qp.Replenished()
	}
	n.settle()
	return ring
}

// reconnect loses all that is on its way, and resumes.
func (n *node) reconnect() {
	a, b := n, n.peer
	a.wire, b.wire, a.busy, b.busy = nil, nil, false, false
	if a.closed || b.closed {
		a.closed, b.closed = true, true
	} else {
		aRequests, aResponses := a.qp.Positions()
		bRequests, bResponses := b.qp.Positions()
		require.NoError(n.t, a.qp.Resume(bRequests, bResponses))
		require.NoError(n.t, b.qp.Resume(aRequests, aResponses))
	}
	a.settle()
	b.settle()
}

// run moves bytes both ways, step at a time, until neither side has anything to say.
func (n *node) run(step, frame int) {
	for rounds, quiet := 0, false; !quiet; rounds++ {
		require.Less(n.t, rounds, 1<<20, "they never stop talking")
		quiet = true
		for _, from := range []*node{n, n.peer} {
			from.transmit(1<<30, frame)
			quiet = quiet && len(from.wire) == 0 && (from.closed || from.qp.Urgency() == Nothing)
			from.deliver(step, true)
		}
	}
}

func drain(q *queue.CQ) []verbs.WC {
	q.Release()
	wcs := make([]verbs.WC, q.Len())
	return wcs[:q.Poll(wcs)]
}
