package session_test

import (
	"encoding/binary"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/qp/stream"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	depth       = 256 // more than a run posts
	messageSize = 96
)

// program sends numbered messages, adds to a counter at the peer, and checks what completes.
type program struct {
	cq     *queue.CQ
	memory []byte // the counter, then a slot for each request, then one for each receive
	region verbs.SGE

	posted, completed int
	messages, adds    uint64 // those that it has posted
	added             uint64 // adds that have completed
	received          uint64 // the number of the peer's last message

	mayFail  bool
	failedAt session.Instant
}

// qpOwner is a node as its QP sees it.
type qpOwner struct{ n *node }

func (o qpOwner) Raise(verbs.EventType)     {}
func (o qpOwner) Failed(err error)          { o.n.t.Logf("%v: %v", o.n, err) }
func (o qpOwner) Now() time.Duration        { return o.n.now }
func (o qpOwner) Warn(why error)            { o.n.t.Logf("%v: %v", o.n, why) }
func (o qpOwner) Ended()                    { o.n.ended = true }
func (o qpOwner) SetTimer(at time.Duration) { o.n.later(max(at-o.n.now, 0), o.n.qp.Timer) }
func (o qpOwner) Background(_, _ func())    { o.n.t.FailNow() }

// cqOwner hears of nothing, since the program only polls.
type cqOwner struct{ queue.CQOwner }

func (cqOwner) Withheld() {}

func (w *world) newNode(self session.Address) *node {
	n := &node{world: w, self: self}
	n.memory = make([]byte, (1+2*depth)*messageSize)
	domain, span := new(mem.Table).NewDomain(nil), mem.RangeOf(n.memory)
	region, err := domain.Register(span, verbs.AccessRemote)
	require.NoError(w.t, err)
	n.region = verbs.SGE{Addr: span.IOVA, LKey: region.Key()}
	n.cq, err = queue.NewCQ(queue.CQConfig{Size: 2 * depth}, cqOwner{})
	require.NoError(w.t, err)
	n.qp, err = qp.New(qp.Config{
		Num: self.QPN, Sources: func(uint8) verbs.GID { return self.GID }, Type: w.transport, SignalAll: true, SendCQ: n.cq, RecvCQ: n.cq, Domain: domain,
		Cap: verbs.QPCap{MaxSendWR: depth, MaxRecvWR: depth},
	}, qpOwner{n})
	require.NoError(w.t, err)
	kind := map[verbs.QPType]framing.Kind{verbs.RC: framing.KindRC, verbs.UC: framing.KindUC}[w.transport]
	n.stream = stream.NewConnected(n.qp)
	n.session = session.New(session.Config{QP: n.qp, Stream: n.stream, Kind: kind, QPN: self.QPN, Timeout: w.timeout, Log: n}, n)
	return n
}

func (n *node) postSend(wr verbs.SendWR) {
	_, _, err := n.qp.PostSend([]verbs.SendWR{wr})
	require.NoError(n.t, err)
	n.qp.TakeSends()
}

func (n *node) postRecv(wr verbs.RecvWR) {
	_, _, err := n.qp.PostRecv([]verbs.RecvWR{wr})
	require.NoError(n.t, err)
	n.qp.Replenished()
}

func (n *node) completions() []verbs.WC {
	n.cq.Release()
	wcs := make([]verbs.WC, n.cq.Len())
	return wcs[:n.cq.Poll(wcs)]
}

func (n *node) modify(to verbs.QPState) {
	mask := verbs.AttrState
	if to >= verbs.StateInit && to <= verbs.StateRTS {
		mask = qp.Needs(n.transport, to)
	}
	next, err := n.qp.Check(verbs.QPAttr{
		State: to, Port: 1, Access: verbs.AccessRemote, PathMTU: verbs.MTU1024, MaxRdAtomic: framing.MaxReads, RNRRetry: 7,
		AH: verbs.AHAttr{Global: true, GID: n.peer.self.GID}, DestQPN: n.peer.self.QPN, Timeout: n.retryCode, RetryCount: 7,
	}, mask)
	require.NoError(n.t, err)
	if to == verbs.StateReset {
		n.endSession()
	}
	n.qp.Apply(next)
	if to == verbs.StateRTR {
		n.session.Begin(n.now)
	}
	n.progress()
}

// start takes the QP from RESET to RTS, unless it is further.
func (n *node) start() {
	if n.qp.State() != verbs.StateReset {
		return
	}
	n.modify(verbs.StateInit)
	for slot := 1 + depth; slot < 1+2*depth; slot++ {
		n.postRecv(verbs.RecvWR{ID: uint64(slot), SGList: n.list(slot, messageSize)})
	}
	n.modify(verbs.StateRTR)
	n.modify(verbs.StateRTS)
}

func (n *node) slot(i int) []byte { return n.memory[i*messageSize:][:messageSize] }

func (n *node) list(slot int, size uint32) []verbs.SGE {
	return []verbs.SGE{{Addr: n.region.Addr + uint64(slot*messageSize), Length: size, LKey: n.region.LKey}}
}

func message(number uint64) (p []byte) {
	for i := uint64(0); len(p) < messageSize; i++ {
		p = binary.NativeEndian.AppendUint64(p, number+i<<32)
	}
	return p
}

func (n *node) send() {
	n.posted++
	n.messages++
	copy(n.slot(n.posted), message(n.messages))
	n.postSend(verbs.SendWR{ID: uint64(n.posted), Opcode: verbs.OpSend, SGList: n.list(n.posted, messageSize)})
	n.kick()
}

// post posts a request of any kind that the transport has.
func (n *node) post() {
	n.start()
	if n.transport == verbs.UC || n.random.IntN(2) == 0 {
		n.send()
		return
	}
	n.posted++
	n.adds++
	n.postSend(verbs.SendWR{
		ID: uint64(n.posted), Opcode: verbs.OpFetchAdd, SGList: n.list(n.posted, 8),
		RemoteAddr: n.peer.region.Addr, RKey: n.peer.region.LKey, CompareAdd: 1,
	})
	n.kick()
}

func (n *node) poll() {
	for _, wc := range n.completions() {
		first := binary.NativeEndian.Uint64(n.slot(int(wc.ID)))
		if wc.ID <= depth {
			n.completed++
			require.EqualValues(n.t, n.completed, wc.ID, "%v: a request completed twice, or out of order", n)
		}
		switch {
		case wc.Status != verbs.Success:
			require.True(n.t, n.mayFail, "%v failed a live peer: %v", n, n.qp.Err())
			if wc.Status != verbs.WRFlushErr {
				require.Equal(n.t, verbs.RetryExcErr, wc.Status)
				require.Zero(n.t, n.failedAt, "only the oldest request fails")
				n.failedAt = n.now
			}
		case wc.Opcode == verbs.WCRecv:
			require.Equal(n.t, message(first), n.slot(int(wc.ID)))
			require.True(n.t, first == n.received+1 || n.transport == verbs.UC && first > n.received, "%v: message %d came after %d", n, first, n.received)
			n.received = first
		case wc.Opcode == verbs.WCFetchAdd:
			require.Equal(n.t, n.added, first, "%v: an add was lost or repeated", n)
			n.added++
		case n.transport == verbs.RC:
			require.GreaterOrEqual(n.t, n.peer.received, first, "%v: a message completed that had not arrived", n)
		}
	}
}

func (n *node) idle() bool { return n.completed == n.posted }

// counter returns how many of the peer's adds have been carried out.
func (n *node) counter() uint64 { return binary.NativeEndian.Uint64(n.memory) }
