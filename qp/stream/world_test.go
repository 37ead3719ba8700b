package stream

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// node is a QP, with what package kmodshim would be to it: a socket and a timer.
type node struct {
	t      require.TestingT
	qp     *qp.QP
	stream *Connected
	peer   *node
	domain *mem.Domain
	sends  *queue.CQ
	recvs  *queue.CQ

	socket
	further  []*socket // lanes
	lanes    *Lanes
	relaxed  bool // its regions have relaxed ordering
	ended    bool
	closed   bool // the connection is over for good
	now, due time.Duration
	engines  []*engine // for regions out of the CPU's reach; those that are nil stand for the host
	jobs     [][2]func()
	warnings []error
	carried  int // bytes
	events   []verbs.EventType
}

// socket is one end of a connection.
type socket struct {
	protocol interface {
		link.Protocol
		link.Placer
	}
	out  link.Output
	busy bool   // out has not all left
	wire []byte // has left, and not yet reached the peer
}

func (n *node) sockets() []*socket { return append([]*socket{&n.socket}, n.further...) }

// spread gives both ends of a new connection room for lanes.
func (n *node) spread(sizes Sizes) {
	for _, end := range []*node{n, n.peer} {
		end.lanes, end.further = end.stream.Spread(sizes), nil
		end.protocol = end.lanes
	}
}

func (n *node) addLane() {
	for _, end := range []*node{n, n.peer} {
		end.further = append(end.further, &socket{protocol: end.lanes.Join()})
	}
}

func (n *node) Raise(e verbs.EventType)   { n.events = append(n.events, e) }
func (n *node) Failed(error)              {}
func (n *node) Warn(what error)           { n.warnings = append(n.warnings, what) }
func (n *node) Now() time.Duration        { return n.now }
func (n *node) Ended()                    { n.ended = true }
func (n *node) StartTimer(time.Duration)  {}
func (n *node) SetTimer(at time.Duration) { n.due = at }
func (n *node) Notify()                   {}
func (n *node) Arrived()                  {}
func (n *node) Overrun()                  { n.t.FailNow() }
func (n *node) Withheld()                 {}

func (n *node) Background(work, done func()) { n.jobs = append(n.jobs, [2]func(){work, done}) }

// expire lets the time pass that the QP has asked for, and returns it.
func (n *node) expire() time.Duration {
	wait := max(n.due-n.now, 0)
	n.now += wait
	n.qp.Timer()
	return wait
}

func newNode(t require.TestingT, kind verbs.QPType, tune func(*verbs.QPAttr)) *node {
	n := newNodeWith(t, qp.Config{Type: kind})
	n.climb(kind, tune)
	return n
}

// newNodeWith returns a node in RESET. It supplies whatever the configuration lacks.
func newNodeWith(t require.TestingT, c qp.Config) *node {
	n := &node{t: t, domain: cmp.Or(c.Domain, new(mem.Table).NewDomain(nil))}
	n.sends, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	n.recvs, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	c.Sources, c.SendCQ, c.RecvCQ, c.Domain = func(uint8) verbs.GID { return verbs.GID{15: 1} }, n.sends, cmp.Or(c.RecvCQ, n.recvs), n.domain
	c.Cap = cmp.Or(c.Cap, verbs.QPCap{MaxSendWR: 512, MaxRecvWR: 512, MaxSendSGE: 3, MaxRecvSGE: 3})
	var err error
	n.qp, err = qp.New(c, n)
	require.NoError(t, err)
	n.stream = NewConnected(n.qp)
	n.protocol = n.stream
	return n
}

// climb takes the node from RESET to RTS.
func (n *node) climb(kind verbs.QPType, tune func(*verbs.QPAttr)) {
	attr := verbs.QPAttr{
		Port: 1, Access: verbs.AccessRemote, AH: verbs.AHAttr{Global: true, GID: verbs.GID{15: 1}}, PathMTU: verbs.MTU1024,
		MaxRdAtomic: framing.MaxReads, RNRRetry: 7, MinRNRTimer: 1, SQPSN: 77, RQPSN: 77,
	}
	if tune != nil {
		tune(&attr)
	}
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		n.modify(attr, qp.Needs(kind, attr.State))
	}
}

// newWorld returns two connected nodes whose MSNs start at first.
func newWorld(t require.TestingT, first uint64, tune func(*verbs.QPAttr)) (a, b *node) {
	a, b = newNode(t, verbs.RC, tune), newNode(t, verbs.RC, tune)
	a.peer, b.peer = b, a
	for _, n := range []*node{a, b} {
		n.qp.Requester.Renumber(framing.MSN(first))
		n.qp.Responder.Seek(first)
		n.stream.acked = framing.MSN(first)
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
	if len(n.engines) > 0 {
		n.engines = append(n.engines[1:], n.engines[0])
		if e := n.engines[0]; e != nil {
			span.Backing = &farMemory{e, buf}
		}
	}
	access := verbs.AccessRemote
	if n.relaxed {
		access |= verbs.AccessRelaxedOrdering
	}
	region, err := n.domain.Register(span, access)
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
		n.copy(1 << 30) // its completions wait for that
		if !n.busy {
			n.out.Reset(1)
		}
		if n.lanes == nil {
			n.stream.Farewell(&n.out)
		} else {
			n.lanes.Farewell(&n.out)
		}
		for _, s := range n.further {
			if s.busy {
				s.wire, s.busy = append(s.wire, slices.Concat(s.out.Parts()...)...), false
			}
		}
		n.wire, n.busy, n.closed = append(n.wire, slices.Concat(n.out.Parts()...)...), false, true
	}
	if n.closed && n.qp.Requester.Outstanding() {
		n.qp.Requester.Fail(verbs.RetryExcErr, ErrGoodbye)
	}
}

// transmit puts up to size bytes on the wire, in frames of up to frame bytes.
func (n *node) transmit(size, frame int) { n.transmitOn(0, size, frame) }

func (n *node) transmitOn(lane, size, frame int) {
	s := n.sockets()[lane]
	if n.closed {
		return
	}
	if !s.busy && s.protocol.Urgency() != link.Nothing {
		s.out.Reset(frame)
		s.protocol.Fill(&s.out)
		s.busy = true
	}
	if s.busy {
		bytes := slices.Concat(s.out.Parts()...)
		size = min(size, len(bytes))
		s.wire, n.carried = append(s.wire, bytes[:size]...), n.carried+size
		s.busy = !s.out.Advance(size)
	}
	n.settle()
}

// deliver hands the peer up to size bytes, straight into memory if direct is set and it can.
func (n *node) deliver(size int, direct bool) { n.deliverOn(0, size, direct) }

func (n *node) deliverOn(lane, size int, direct bool) {
	s, to := n.sockets()[lane], n.peer
	wire, protocol := s.wire, to.sockets()[lane].protocol
	p := wire[:min(size, len(wire))]
	s.wire = wire[len(p):]
	if to.closed {
		return
	}
	if parts, _ := protocol.Target(nil); direct && len(parts) > 0 && len(p) > 0 {
		placed := 0
		for _, part := range parts {
			placed += copy(part, p[placed:])
		}
		protocol.Placed(placed)
		p = p[placed:]
	}
	taken, err := protocol.Receive(p)
	if to.closed = errors.Is(err, ErrGoodbye); !to.closed {
		require.NoError(n.t, err)
		require.True(n.t, taken == len(p) || len(to.jobs)+len(to.further) > 0, "it waits for nothing")
		s.wire = wire[len(wire)-len(s.wire)-len(p)+taken:]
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
	a.further, b.further = nil, nil
	if a.closed || b.closed {
		a.closed, b.closed = true, true
	} else {
		aRequests, aResponses := a.stream.Positions()
		bRequests, bResponses := b.stream.Positions()
		require.NoError(n.t, a.stream.Resume(bRequests, bResponses))
		require.NoError(n.t, b.stream.Resume(aRequests, aResponses))
		if a.lanes != nil {
			a.spread(a.lanes.sizes)
		}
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
			for lane, s := range slices.Backward(from.sockets()) {
				from.transmitOn(lane, 1<<30, frame)
				quiet = !from.copy(1<<30) && quiet && len(s.wire) == 0 && (from.closed || s.protocol.Urgency() == link.Nothing)
				from.deliverOn(lane, step, true)
			}
		}
	}
}

func drain(q *queue.CQ) []verbs.WC {
	q.Release()
	wcs := make([]verbs.WC, q.Len())
	return wcs[:q.Poll(wcs)]
}
