package roce

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const latency = 20 * time.Microsecond

var home = verbs.GID{15: 1}

// world is two QPs and the network between them, in virtual time.
type world struct {
	t     require.TestingT
	a, b  *node
	now   time.Duration
	dice  *rand.Rand
	wire  []transit
	watch func(from *node, h *ibpacket.Header) (drop bool) // sees each packet that is sent, if set

	loss, duplicates, reordering, marks float64
}

type transit struct {
	at     time.Duration
	to     *node
	record []byte
}

// node is a QP, with what package kmodshim would be to it.
type node struct {
	*world
	qp           *qp.QP
	roce         *Connected
	peer         *node
	domain       *mem.Domain
	sends, recvs *queue.CQ

	inbox    []byte
	due      time.Duration
	ending   bool
	jobs     []func()
	copies   []func() // that a GPU has still to make
	copyErr  error
	rate     uint64
	patience time.Duration
}

func (n *node) Raise(verbs.EventType)        {}
func (n *node) Failed(error)                 {}
func (n *node) Warn(error)                   {}
func (n *node) Ended()                       { n.ending = true }
func (n *node) Now() time.Duration           { return n.now }
func (n *node) SetTimer(at time.Duration)    { n.due = at }
func (n *node) Background(work, done func()) { n.jobs = append(n.jobs, work, done) }
func (n *node) StartTimer(time.Duration)     {}
func (n *node) Notify()                      {}
func (n *node) Arrived()                     {}
func (n *node) Overrun()                     { n.t.FailNow() }
func (n *node) Withheld()                    {}
func (n *node) Up() bool                     { return true }
func (n *node) Rate() uint64                 { return n.rate }
func (n *node) TrafficClass() uint8          { return 0 }
func (n *node) Patience() time.Duration      { return n.patience }
func (n *node) Unread() bool                 { return len(n.inbox) > 0 }
func (n *node) Carried()                     {}
func (n *node) MTU() verbs.MTU               { return verbs.MTU1024 }
func (n *node) Route(*verbs.Dest) verbs.GID  { return home }
func (n *node) Admit(verbs.GID) bool         { return true }

// newWorld returns one with a perfect network. Both QPs have the attributes that tune, which may be nil, leaves.
func newWorld(t require.TestingT, kind verbs.QPType, tune func(*verbs.QPAttr)) *world {
	w := &world{t: t, now: time.Second, dice: rand.New(rand.NewPCG(1, 1))}
	attr := verbs.QPAttr{
		Port: 1, Access: verbs.AccessRemote, AH: verbs.AHAttr{Global: true, GID: home}, PathMTU: verbs.MTU256, DestQPN: 5,
		MaxRdAtomic: 4, MaxDestRdAtomic: 4, Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 1, SQPSN: 77, RQPSN: 77,
	}
	if tune != nil {
		tune(&attr)
	}
	w.a, w.b = w.newNode(kind, attr), w.newNode(kind, attr)
	w.a.peer, w.b.peer = w.b, w.a
	return w
}

func (w *world) newNode(kind verbs.QPType, attr verbs.QPAttr) *node {
	n := &node{world: w, domain: new(mem.Table).NewDomain(nil), patience: time.Hour}
	n.sends, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	n.recvs, _ = queue.NewCQ(queue.CQConfig{Size: 1024}, n)
	var err error
	n.qp, err = qp.New(qp.Config{
		Num: 5, Type: kind, Sources: func(uint8) verbs.GID { return home }, SendCQ: n.sends, RecvCQ: n.recvs, Domain: n.domain, SignalAll: true,
		Cap: verbs.QPCap{MaxSendWR: 256, MaxRecvWR: 256, MaxSendSGE: 2, MaxRecvSGE: 2},
	}, n)
	require.NoError(w.t, err)
	n.roce = NewConnected(n.qp, n)
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		next, err := n.qp.Check(attr, qp.Needs(kind, attr.State))
		require.NoError(w.t, err)
		n.qp.Apply(next)
	}
	return n
}

// farMemory is a GPU's: its copies finish later.
type farMemory struct {
	n     *node
	bytes []byte
}

func (m *farMemory) Begin(bool) bool { return false }
func (m *farMemory) End(bool)        {}
func (m *farMemory) Close()          {}
func (m *farMemory) Engine() any     { return m.n }

func (m *farMemory) Start(c *mem.Copy) {
	at := m.bytes[c.Addr-mem.RangeOf(m.bytes).Addr:][:len(c.Bytes)]
	m.n.copies = append(m.n.copies, func() {
		if c.Store {
			copy(at, c.Bytes)
		} else {
			copy(c.Bytes, at)
		}
		if c.Change != nil {
			binary.NativeEndian.PutUint64(at, c.Change(binary.NativeEndian.Uint64(at)))
		}
		c.Finish(m.n.copyErr)
	})
}

// buffer is registered memory.
type buffer struct {
	verbs.SGE
	bytes  []byte
	region *mem.Region
}

// buffer returns one that is full of noise.
func (n *node) buffer(size int, far bool) buffer {
	bytes := make([]byte, size+8)
	for i := range bytes {
		bytes[i] = byte(n.dice.Uint32())
	}
	span := mem.RangeOf(bytes)
	if far {
		span.Backing = &farMemory{n, bytes}
	}
	region, err := n.domain.Register(span, verbs.AccessRemote|verbs.AccessFlushGlobal)
	require.NoError(n.t, err)
	return buffer{verbs.SGE{Addr: span.IOVA, Length: uint32(size), LKey: region.Key()}, bytes[:size], region}
}

func (n *node) post(op verbs.Opcode, local, remote buffer) {
	n.postWR(verbs.SendWR{Opcode: op, SGList: []verbs.SGE{local.SGE}, RemoteAddr: remote.Addr, RKey: remote.LKey, CompareAdd: 1})
}

func (n *node) postWR(wr verbs.SendWR) {
	_, _, err := n.qp.PostSend([]verbs.SendWR{wr})
	require.NoError(n.t, err)
	n.qp.TakeSends()
}

func (n *node) postRecv(list ...verbs.SGE) {
	_, _, err := n.qp.PostRecv([]verbs.RecvWR{{SGList: list}})
	require.NoError(n.t, err)
	n.qp.Replenished()
}

func poll(cq *queue.CQ) []verbs.WC {
	wcs := make([]verbs.WC, cq.Len())
	return wcs[:cq.Poll(wcs)]
}

func statuses(cq *queue.CQ) (all []verbs.Status) {
	for _, wc := range poll(cq) {
		all = append(all, wc.Status)
	}
	return all
}

// drive offers the QP its input, and sends its output.
func (n *node) drive() {
	done, err := n.roce.Receive(n.inbox)
	require.NoError(n.t, err)
	n.inbox = n.inbox[done:]
	for more := true; more; {
		var out link.Output
		out.Reset(16 << 10)
		if n.ending {
			n.ending = false
			n.sends.Release()
			n.recvs.Release()
			n.roce.Farewell(&out)
		} else if n.roce.Urgency() != link.Nothing {
			n.roce.Fill(&out)
			n.roce.Sent()
		}
		more = len(out.Buf) > 0 || n.ending
		for p := out.Buf; len(p) > 0; p = p[len(ibpacket.First(p)):] {
			n.transmit(ibpacket.First(p))
		}
	}
}

// transmit puts a record's packets on the network, which keeps them together until it harms one.
func (n *node) transmit(record ibpacket.Record) {
	var run []byte
	for packet, rest := []byte(nil), record.Packets(); len(rest) > 0; {
		packet, rest = ibpacket.Cut(rest, record.Segment())
		var h ibpacket.Header
		_, err := h.Parse(packet)
		require.NoError(n.t, err)
		dropped := n.watch != nil && n.watch(n, &h) || n.dice.Float64() < n.loss
		if n.dice.Float64() < n.duplicates {
			n.launch(packet, len(packet), time.Duration(n.dice.Int64N(int64(20*time.Millisecond))))
		}
		if late := n.dice.Float64() < n.reordering; late && !dropped {
			n.launch(packet, len(packet), time.Duration(n.dice.Int64N(int64(5*latency))))
		} else if !dropped {
			run = append(run, packet...)
			continue
		}
		n.launch(run, record.Segment(), 0)
		run = nil
	}
	n.launch(run, record.Segment(), 0)
}

func (n *node) launch(packets []byte, segment int, delay time.Duration) {
	if len(packets) == 0 {
		return
	}
	head := ibpacket.Head{From: home, To: home, TrafficClass: ibpacket.ECT}
	if n.dice.Float64() < n.marks {
		head.TrafficClass = ibpacket.CE
	}
	record := append(head.Append(nil, segment), packets...)
	ibpacket.Record(record).SetLength()
	next := transit{n.now + latency + delay, n.peer, record}
	at, _ := slices.BinarySearchFunc(n.wire, next.at+1, func(t transit, at time.Duration) int { return int(t.at - at) })
	n.wire = slices.Insert(n.wire, at, next)
}

// forge has a packet of any content come from the node.
func (n *node) forge(h ibpacket.Header, payload []byte) {
	packet := ibpacket.End(append(h.Append(nil, len(payload)), payload...), len(payload))
	n.launch(packet, len(packet), 0)
}

// step lets the next thing happen, and reports whether there was one.
func (w *world) step() bool {
	next := time.Duration(0)
	consider := func(at time.Duration) {
		if at != 0 && (next == 0 || at < next) {
			next = at
		}
	}
	nodes := []*node{w.a, w.b}
	for _, n := range nodes {
		n.drive()
		if len(n.jobs)+len(n.inbox) > 0 {
			consider(w.now + latency)
		}
		consider(n.due)
	}
	if len(w.wire) > 0 {
		consider(w.wire[0].at)
	}
	w.now = max(w.now, next)
	for ; len(w.wire) > 0 && w.wire[0].at <= w.now; w.wire = w.wire[1:] {
		w.wire[0].to.inbox = append(w.wire[0].to.inbox, w.wire[0].record...)
	}
	for _, n := range nodes {
		if n.due != 0 && n.due <= w.now {
			n.due = 0
			n.qp.Timer()
		}
		if w.dice.IntN(3) == 0 {
			work := slices.Concat(n.copies, n.jobs)
			n.copies, n.jobs = nil, nil
			for _, f := range work {
				f()
			}
		}
	}
	return next != 0
}

// run goes on until nothing more can happen.
func (w *world) run() {
	for steps := 0; w.step(); steps++ {
		require.Less(w.t, steps, 1_000_000, "it never ends")
	}
}

func (w *world) runFor(d time.Duration) {
	for end := w.now + d; w.now < end && w.step(); {
	}
}
