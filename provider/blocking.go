package provider

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Blocking drives an RC queue pair through calls that return when their work is done. Any number of
// goroutines may call at once: each gets its own result, and those that find the send queue full
// wait their turn. Every [Conn] has these methods, and [NewBlocking] gives them to any other QP.
// The peer may post and poll, in Go or C.
//
// # Buffers
//
// The calls take any slice, and copy it to or from registered memory of their own. So nothing touches
// a slice once its call has returned. Up to 16 MiB of that memory is kept for later requests. [Blocking.Do] spares the copy.
//
// # Cancellation
//
// A call whose context ends returns at once, with an error that matches the context's.
//
//   - A receive has taken nothing. Its message goes to the next one.
//   - A read has left its slice as it was.
//   - Any other call has done nothing, unless [OpError.InFlight] is set. Then its request goes on, whole
//     and ahead of later ones, until it completes or the QP ends.
//
// Other calls are not disturbed, except by a cancelled [Blocking.Do].
//
// # Errors
//
// Once the peer has closed its [Conn], and its last message has been taken, a receive returns [io.EOF]. Every
// other error is an [*OpError]. As on a card, a request that fails ends the QP, and so all calls fail
// from then on, with that first cause. Closing the QP fails the calls that wait, with [ErrClosed].
//
// # Posting and polling
//
// A QP is driven in one way for all its life. After PostSend or PostRecv, these calls fail with [ErrInvalid]. After one of these, so
// do posting, waiting on the QP's CQs and a move to RESET, and [CQ.Poll] finds nothing.
type Blocking struct {
	qp    *QP
	start func() error // takes the QP, the first time
	cause func() error // why the QP's connection has ended, or nil

	closed   atomic.Bool
	sends    sends
	receives receives
}

// BlockingAttr describes the receives that a [Blocking] keeps posted, which take MaxMessage
// bytes each, and at most 4 GiB in all. The zero value will do.
type BlockingAttr struct {
	// MaxMessage is the longest message that the peer may send: 64 KiB if zero. A longer one ends
	// both QPs. Reads and writes have no such limit.
	MaxMessage int
	// Receives is how many messages may wait for a call of Recv, before the peer's sends wait too.
	// If zero it is 16, or the QP's MaxRecvWR if that is less.
	Receives int
}

// NewBlocking takes over an RC queue pair that has left RESET, and posts its receives. The QP must have
// been made with no CQs or SRQ named, and have had nothing posted. Closing it frees the Blocking too.
//
// With no connection manager, nothing says that the peer has closed. A receive waits on, and the next
// request fails with [ErrPeerLost].
func NewBlocking(qp *QP, attr BlockingAttr) (*Blocking, error) {
	b := newBlocking(qp, attr, func() error { return nil })
	return made(b, b.start())
}

func newBlocking(qp *QP, attr BlockingAttr, cause func() error) *Blocking {
	b := &Blocking{qp: qp, cause: cause}
	b.start = sync.OnceValue(func() error { return b.takeOver(attr) })
	return b
}

// How a QP is driven.
const undriven, byPosting, byBlocking = 0, 1, 2

var (
	errIsBlocking = fault.Invalid("the QP is driven by blocking calls, which do all of its posting and polling")
	errIsPosting  = fault.Invalid("the QP has had PostSend or PostRecv, so it takes no blocking calls")
)

// posting notes that the program posts for itself, and reports whether it may.
func (q *QP) posting() bool {
	if q.driven.Load() == undriven {
		q.driven.CompareAndSwap(undriven, byPosting)
	}
	return q.driven.Load() == byPosting
}

func (b *Blocking) takeOver(attr BlockingAttr) error {
	q := b.qp
	size, count := cmp.Or(attr.MaxMessage, 64<<10), cmp.Or(attr.Receives, min(16, int(q.granted.MaxRecvWR)))
	oneQP := [kindCount]int32{kindQP: 1}
	q.dev.mu.Lock()
	defer q.dev.mu.Unlock()
	switch {
	case q.closed.Load():
		return ErrClosed
	case q.typ != verbs.RC:
		return fault.Invalid("blocking calls need an RC queue pair, not %v", q.typ)
	case !q.standsAlone || q.sendCQ.users != oneQP || q.recvCQ.users != oneQP:
		return fault.Invalid("blocking calls need a QP whose queues are its alone; leave SendCQ, RecvCQ and SRQ nil")
	case q.State() == verbs.StateReset:
		return fault.Invalid("the QP is in RESET; connect it first")
	case size < 0 || size > framing.MaxMessage:
		return fault.Invalid("MaxMessage is 1 to %d, not %d", framing.MaxMessage, size)
	case count < 0 || count > int(q.granted.MaxRecvWR):
		return fault.Invalid("the QP has room for %d receives, not %d", q.granted.MaxRecvWR, count)
	case count*size > 4<<30: // Go ends a process that asks for more memory than it can have
		return fault.Invalid("%d receives of %d bytes would take more than 4 GiB; lower Receives or MaxMessage", count, size)
	}
	inbox, err := newStaging(q.domain, count*size)
	if err != nil {
		return err
	}
	if !q.driven.CompareAndSwap(undriven, byBlocking) {
		inbox.free()
		if q.driven.Load() == byBlocking {
			return errIsBlocking
		}
		return errIsPosting
	}
	q.shim.With((*qp.QP).Race)
	q.sendCQ.taken.Store(true)
	q.recvCQ.taken.Store(true)
	q.afterClose = func() {
		b.closed.Store(true)
		b.sends.close()
		inbox.free()
	}
	b.sends.init(q)
	return b.receives.init(q, inbox, count, size)
}

// staging is registered memory of a Blocking's own. The zero value has none.
type staging struct {
	bytes  []byte
	region *mem.Region
}

func newStaging(d *mem.Domain, size int) (staging, error) {
	bytes := make([]byte, size)
	region, err := d.Register(mem.RangeOf(bytes), verbs.AccessLocalWrite)
	return staging{bytes, region}, err
}

func (s staging) sge(offset, length int) verbs.SGE {
	return verbs.SGE{Addr: mem.RangeOf(s.bytes).IOVA + uint64(offset), Length: uint32(length), LKey: s.region.Key()}
}

// free need not wait for the links, as MR.Close does: the memory is never used again, and lives while they point to it.
func (s staging) free() {
	if s.region != nil {
		_ = s.region.Close() // unless the QP's closing came first
	}
}

// Remote is a place in the peer's memory. Package encoding/binary can carry it there.
type Remote struct {
	Addr uint64
	RKey uint32
}

// Add returns the place that is offset bytes further on.
func (r Remote) Add(offset int) Remote { return Remote{r.Addr + uint64(offset), r.RKey} }

// Remote returns what a peer needs to reach the region's first byte.
func (mr *MR) Remote() Remote { return Remote{mr.Addr(), mr.RKey()} }

// Send sends p as one message, and returns once it is in one of the peer's receives. While the peer
// has none posted it waits, and so do the requests behind it.
func (b *Blocking) Send(ctx context.Context, p []byte) error {
	return b.call(ctx, "send", &verbs.SendWR{Opcode: verbs.OpSend}, p, nil)
}

// SendImm is Send with an immediate.
func (b *Blocking) SendImm(ctx context.Context, p []byte, imm uint32) error {
	return b.call(ctx, "send", &verbs.SendWR{Opcode: verbs.OpSendImm, Imm: imm}, p, nil)
}

// Write returns once p is in the peer's memory.
func (b *Blocking) Write(ctx context.Context, p []byte, to Remote) error {
	return b.call(ctx, "write", &verbs.SendWR{Opcode: verbs.OpWrite, RemoteAddr: to.Addr, RKey: to.RKey}, p, nil)
}

// WriteImm is Write that also gives the peer a [Message], with an immediate.
func (b *Blocking) WriteImm(ctx context.Context, p []byte, to Remote, imm uint32) error {
	return b.call(ctx, "write", &verbs.SendWR{Opcode: verbs.OpWriteImm, RemoteAddr: to.Addr, RKey: to.RKey, Imm: imm}, p, nil)
}

// Read fills p from the peer's memory. After an error p is as it was.
func (b *Blocking) Read(ctx context.Context, p []byte, from Remote) error {
	return b.call(ctx, "read", &verbs.SendWR{Opcode: verbs.OpRead, RemoteAddr: from.Addr, RKey: from.RKey}, nil, p)
}

// FetchAdd atomically adds delta to an aligned word of the peer's, and returns what that was before.
func (b *Blocking) FetchAdd(ctx context.Context, at Remote, delta uint64) (old uint64, err error) {
	return b.atomic(ctx, "fetch and add", &verbs.SendWR{Opcode: verbs.OpFetchAdd, RemoteAddr: at.Addr, RKey: at.RKey, CompareAdd: delta})
}

// CompareSwap atomically stores swap in an aligned word of the peer's if that equals compare, and returns what it was before.
func (b *Blocking) CompareSwap(ctx context.Context, at Remote, compare, swap uint64) (old uint64, err error) {
	return b.atomic(ctx, "compare and swap", &verbs.SendWR{Opcode: verbs.OpCompareSwap, RemoteAddr: at.Addr, RKey: at.RKey, CompareAdd: compare, Swap: swap})
}

func (b *Blocking) atomic(ctx context.Context, op string, wr *verbs.SendWR) (uint64, error) {
	var old [8]byte
	if wr.RemoteAddr%8 != 0 { // the peer would end the connection for it
		return 0, &OpError{Op: op, Err: fault.Invalid("%#x is not aligned to 8 bytes", wr.RemoteAddr)}
	}
	err := b.call(ctx, op, wr, nil, old[:])
	return binary.NativeEndian.Uint64(old[:]), err
}

// call carries out a request that has a payload or a result.
func (b *Blocking) call(ctx context.Context, op string, wr *verbs.SendWR, payload, result []byte) error {
	if n := len(payload) + len(result); n > framing.MaxMessage {
		return &OpError{Op: op, Err: fault.Invalid("%d bytes are more than the %d that a request can have", n, framing.MaxMessage)}
	}
	s, err := b.slot(ctx)
	if err != nil {
		return b.failed(op, err)
	}
	if err := b.sends.postCopy(s, *wr, payload, len(result)); err != nil {
		b.sends.release(s)
		return b.failed(op, err)
	}
	wc, err := b.sends.await(ctx, s)
	if err != nil && ended(ctx, err) {
		go b.sends.abandon(s)
		return &OpError{Op: op, Err: err, InFlight: true}
	}
	defer b.sends.release(s)
	if err = cmp.Or(err, wc.Err()); err != nil {
		return b.failed(op, err)
	}
	copy(result, s.staging.bytes)
	return nil
}

// Do carries out any request, on the program's own registered memory and with no copy. It is always signalled.
//
// Only the end of a QP takes memory back from a device. So if ctx ends while the request is in flight, Do ends
// the QP, which fails all other calls, and the request may have been carried out in part. To wait instead,
// use [context.WithoutCancel].
func (b *Blocking) Do(ctx context.Context, wr verbs.SendWR) (verbs.WC, error) {
	op := wr.Opcode.String()
	s, err := b.slot(ctx)
	if err != nil {
		return verbs.WC{}, b.failed(op, err)
	}
	defer b.sends.release(s)
	if err := b.sends.post(s, wr, false); err != nil {
		return verbs.WC{}, b.failed(op, err)
	}
	wc, err := b.sends.await(ctx, s)
	if err != nil && ended(ctx, err) {
		b.sends.abort(errors.New("a call of Do was cancelled in flight, which ends the QP"))
		wc, _ = b.sends.await(context.WithoutCancel(ctx), s)
		wc.ID = wr.ID
		return wc, &OpError{Op: op, Status: wc.Status, Err: err, InFlight: true}
	}
	wc.ID = wr.ID
	return wc, b.failed(op, cmp.Or(err, wc.Err()))
}

func (b *Blocking) slot(ctx context.Context) (*slot, error) {
	if err := cmp.Or(ctx.Err(), b.start()); err != nil {
		return nil, err
	}
	return b.sends.acquire(ctx)
}

// ended reports whether err is that of ctx.
func ended(ctx context.Context, err error) bool { return errors.Is(err, ctx.Err()) }

// Message describes what [Blocking.RecvMsg] has received.
type Message struct {
	Len    int
	Imm    uint32
	HasImm bool
	// Written marks a write with an immediate. Its Len bytes are where the peer aimed them, and not in the slice.
	Written bool
}

// Recv waits for the next message, copies it to p and returns its length. If it does not fit, the error
// matches [io.ErrShortBuffer], and the message stays for the next call. A write with an immediate counts as an empty message.
func (b *Blocking) Recv(ctx context.Context, p []byte) (int, error) {
	m, err := b.RecvMsg(ctx, p)
	if err != nil || m.Written {
		return 0, err
	}
	return m.Len, nil
}

// RecvMsg is Recv that gives the immediate too. With [io.ErrShortBuffer] it describes the message that stays.
func (b *Blocking) RecvMsg(ctx context.Context, p []byte) (m Message, err error) {
	if err = cmp.Or(ctx.Err(), b.start()); err == nil && b.closed.Load() {
		err = ErrClosed
	} else if err == nil {
		m, err = b.receives.next(ctx, p)
	}
	if err = b.failed("receive", err); errors.Is(err, io.EOF) {
		return m, io.EOF
	}
	return m, err
}

// failed returns nil for nil. It explains a status, or the refusal of a queue that has failed, by what ended the QP.
func (b *Blocking) failed(op string, err error) error {
	if err == nil {
		return nil
	}
	status, completed := errors.AsType[verbs.Status](err)
	if !completed && !errors.Is(err, ErrFull) {
		return &OpError{Op: op, Err: err}
	}
	cause := b.qp.Err()
	switch {
	case errors.Is(cause, verbs.RetryExcErr):
		cause = peerLost(cause)
	case errors.Is(cause, verbs.LocLenErr) && op == "receive":
		cause = fmt.Errorf("%w; see BlockingAttr.MaxMessage", cause)
	case cause == nil && b.closed.Load():
		cause = ErrClosed
	case cause == nil && completed:
		cause = b.cause()
	}
	return &OpError{Op: op, Status: status, Err: cmp.Or(cause, err)}
}
