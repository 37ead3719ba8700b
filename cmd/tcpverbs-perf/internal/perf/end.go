package perf

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// A request's id is its lane, and its number there.
	laneShift = 48
	// Small messages signal one request in this many, as perftest's do.
	signalEvery, smallMessage = 64, 8192
	chainLength               = 64
)

var opcodes = map[string]verbs.Opcode{"send": verbs.OpSend, "write": verbs.OpWrite, "read": verbs.OpRead, "atomic": verbs.OpFetchAdd}

// end is a runner on verbs. Each lane has slots that messages leave from, and then
// slots that they arrive in.
type end struct {
	spec            *Spec
	op              verbs.Opcode
	sends, receives bool // it issues requests; it gets completions for the peer's
	leads           bool // it starts each ping-pong
	recvDepth       int
	signalEvery     uint64

	pd    *provider.PD
	cq    *provider.CQ
	mr    *provider.MR
	buf   []byte
	lanes []lane
	peer  *place

	target       uint64 // requests that each lane is to have posted
	unfinished   int    // completions still to come, on all lanes
	wcs          [chainLength]verbs.WC
	chain        [chainLength]verbs.SendWR
	receiveChain [chainLength]verbs.RecvWR
	lists        [chainLength][1]verbs.SGE
}

type lane struct {
	qp                              *provider.QP
	posted, done, offered, received uint64
}

func newEnd(dev *provider.Device, spec *Spec, client bool) (_ runner, err error) {
	e := &end{spec: spec, op: opcodes[spec.verb()], leads: client, buf: make([]byte, spec.memory()), signalEvery: 1, recvDepth: spec.slots()}
	if spec.Test == "write_bw" && spec.Verify {
		e.op = verbs.OpWriteImm // so that the target sees each, and frees its slot
	}
	e.sends = client || spec.Both || spec.pingPong()
	e.receives = (e.op == verbs.OpSend || e.op == verbs.OpWriteImm) && (!client || spec.Both || spec.pingPong())
	if spec.Streams() && !spec.Verify {
		e.recvDepth = 2 * spec.Depth
		if spec.Size <= smallMessage {
			e.signalEvery = uint64(max(1, min(signalEvery, spec.Depth/2)))
		}
	}
	if err = e.create(dev); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (e *end) create(dev *provider.Device) (err error) {
	if e.pd, err = dev.AllocPD(); err != nil {
		return err
	}
	if e.mr, err = e.pd.RegMR(e.buf, verbs.AccessRemote); err != nil {
		return err
	}
	if e.cq, err = dev.CreateCQ(e.spec.QPs * (e.spec.Depth + e.recvDepth)); err != nil {
		return err
	}
	limits := verbs.QPCap{MaxSendWR: uint32(e.spec.Depth), MaxRecvWR: uint32(e.recvDepth)}
	for i := range e.spec.QPs {
		qp, err := e.pd.CreateQP(provider.QPInitAttr{Cap: limits, SendCQ: e.cq, RecvCQ: e.cq})
		if err != nil {
			return err
		}
		e.lanes = append(e.lanes, lane{qp: qp})
		for slot := 0; e.op != verbs.OpFetchAdd && slot < e.spec.slots(); slot++ {
			fill(e.bytes(e.outbox(i, uint64(slot))), uint64(slot)) // also so that the pages are real
		}
	}
	return nil
}

func (e *end) close() {
	for _, l := range e.lanes {
		_ = l.qp.Close()
	}
	if e.cq != nil {
		_ = e.cq.Close()
	}
	if e.mr != nil {
		_ = e.mr.Close()
	}
	if e.pd != nil {
		_ = e.pd.Close()
	}
}

func (e *end) link() verbs.Link { return e.lanes[0].qp.Stats().Link }

func (e *end) place() *place {
	p := &place{Addr: e.mr.Addr(), RKey: e.mr.RKey()}
	for _, l := range e.lanes {
		p.QPs = append(p.QPs, l.qp.Endpoint())
	}
	return p
}

func (e *end) connect(peer *place) error {
	e.peer = peer
	if len(peer.QPs) != len(e.lanes) {
		return errors.New("the other end has another number of QPs")
	}
	for i, l := range e.lanes {
		if err := errors.Join(l.qp.Connect(peer.QPs[i]), e.offer(i)); err != nil {
			return err
		}
	}
	return nil
}

// outbox and inbox return the offsets of the slots that a lane's message n uses.
func (e *end) outbox(lane int, n uint64) int {
	slots := e.spec.slots()
	if slots > 1 {
		return (2*lane*slots + int(n%uint64(slots))) * e.spec.stride()
	}
	return 2 * lane * e.spec.stride()
}

func (e *end) inbox(lane int, n uint64) int {
	return e.outbox(lane, n) + e.spec.slots()*e.spec.stride()
}

func (e *end) bytes(offset int) []byte { return e.buf[offset : offset+e.spec.Size] }

// offer tops up a lane's receives.
func (e *end) offer(i int) error {
	for l := &e.lanes[i]; e.receives && l.offered-l.received < uint64(e.recvDepth); {
		n := 0
		for ; n < chainLength && l.offered-l.received < uint64(e.recvDepth); n++ {
			e.lists[n][0] = e.mr.SGE(e.inbox(i, l.offered), e.spec.Size)
			e.receiveChain[n] = verbs.RecvWR{ID: uint64(i) << laneShift, SGList: e.lists[n][:]}
			l.offered++
		}
		if err := l.qp.PostRecv(e.receiveChain[:n]...); err != nil {
			return err
		}
	}
	return nil
}

// post tops up a lane's requests.
func (e *end) post(i int) error {
	l := &e.lanes[i]
	for limit := min(e.target, l.done+uint64(e.spec.Depth)); l.posted < limit; {
		n := 0
		for ; n < chainLength && l.posted < limit; n++ {
			e.describe(&e.chain[n], &e.lists[n], i, l.posted)
			l.posted++
		}
		if err := l.qp.PostSend(e.chain[:n]...); err != nil {
			return err
		}
	}
	return nil
}

func (e *end) describe(wr *verbs.SendWR, list *[1]verbs.SGE, lane int, n uint64) {
	local, remote := e.outbox(lane, n), e.inbox(lane, n)
	switch e.op {
	case verbs.OpRead:
		local, remote = remote, local
	case verbs.OpFetchAdd:
		local, remote = remote, e.outbox(lane, 0)
	default:
		if e.spec.Verify {
			fill(e.bytes(local), n)
		}
		if e.spec.Test == "write_lat" {
			e.buf[local+e.spec.Size-1] = flag(n)
		}
	}
	list[0] = e.mr.SGE(local, e.spec.Size)
	wr.ID, wr.Opcode, wr.SGList, wr.Flags = uint64(lane)<<laneShift|(n+1), e.op, list[:], 0
	wr.RemoteAddr, wr.RKey, wr.CompareAdd = e.peer.Addr+uint64(remote), e.peer.RKey, 1
	if (n+1)%e.signalEvery == 0 || n+1 == e.target {
		wr.Flags = verbs.SendSignaled
	}
}

// flag is the last byte of write n. It differs from the one before, and from zero.
func flag(n uint64) byte { return byte(n%255) + 1 }

// reap takes some completions, or after a wait none, and posts what they make room for.
func (e *end) reap(ctx context.Context) (err error) {
	n := 0
	if e.spec.Events {
		n, err = e.cq.Wait(ctx, e.wcs[:])
	} else if n = e.cq.Poll(e.wcs[:]); n == 0 {
		err = ctx.Err()
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	for j := range n {
		wc := &e.wcs[j]
		i := int(wc.ID >> laneShift)
		if wc.Status != verbs.Success {
			return e.lanes[i].qp.Err()
		}
		if err := e.account(i, wc); err != nil {
			return err
		}
		if j == n-1 || int(e.wcs[j+1].ID>>laneShift) != i {
			if err := errors.Join(e.offer(i), e.post(i)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *end) account(i int, wc *verbs.WC) error {
	l := &e.lanes[i]
	if wc.Opcode&verbs.WCRecv != 0 {
		l.received++
		e.unfinished--
		return e.check(e.bytes(e.inbox(i, l.received-1)), l.received-1)
	}
	done := wc.ID & (1<<laneShift - 1)
	e.unfinished -= int(done - l.done)
	l.done = done
	switch result := e.bytes(e.inbox(i, done-1)); {
	case e.op == verbs.OpRead:
		return e.check(result, (done-1)%uint64(e.spec.slots()))
	case e.op == verbs.OpFetchAdd && e.spec.Verify && binary.NativeEndian.Uint64(result) != done-1:
		return fmt.Errorf("wrong data: atomic %d found %d", done-1, binary.NativeEndian.Uint64(result))
	}
	return nil
}

// check compares p with message n, and clears it so that it cannot pass twice.
func (e *end) check(p []byte, n uint64) error {
	if !e.spec.Verify {
		return nil
	}
	defer clear(p)
	return compare(p, n)
}

// issue lets each lane post n more requests.
func (e *end) issue(n int) error {
	e.target += uint64(n)
	e.unfinished += n * len(e.lanes)
	for i := range e.lanes {
		if err := e.post(i); err != nil {
			return err
		}
	}
	return nil
}

func (e *end) reapUntil(ctx context.Context, done func() bool) (err error) {
	for err == nil && !done() {
		err = e.reap(ctx)
	}
	return err
}

func (e *end) finished() bool { return e.unfinished <= 0 }

func (e *end) run(ctx context.Context, n int, sample func(time.Duration)) (err error) {
	if e.receives {
		e.unfinished += n * len(e.lanes)
	}
	switch {
	case !e.sends:
	case e.spec.Streams():
		err = e.issue(n)
	case e.spec.pingPong():
		err = timed(n, 2, sample, func() error { return e.bounce(ctx) })
	default:
		err = timed(n, 1, sample, func() error { return errors.Join(e.issue(1), e.reapUntil(ctx, e.finished)) })
	}
	if err != nil {
		return err
	}
	return e.reapUntil(ctx, e.finished)
}

// bounce is one round trip of a ping-pong.
func (e *end) bounce(ctx context.Context) error {
	l, n := &e.lanes[0], e.target
	if e.leads {
		if err := e.issue(1); err != nil {
			return err
		}
	}
	inbox := e.bytes(e.inbox(0, n))
	err := e.reapUntil(ctx, func() bool {
		return l.done == e.target && (l.received > n || !e.receives && inbox[len(inbox)-1] == flag(n))
	})
	if err == nil && !e.receives {
		err = e.check(inbox[:len(inbox)-1], n)
	}
	if err != nil || e.leads {
		return err
	}
	return e.issue(1)
}
