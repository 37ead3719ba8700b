package provider

import (
	"context"
	"fmt"
	"io"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// receives keeps a QP's receives posted, and gives their messages to one caller at a time. A posted receive
// cannot be withdrawn, so none belongs to a caller, who can then leave at any moment.
type receives struct {
	qp    *QP
	inbox staging
	size  int // of each receive, whose ID is its offset in the inbox

	turn    chan struct{} // has a token while somebody uses the rest
	oldest  [1]verbs.WC
	holding bool // that has been polled, and not delivered; a failure never is
	list    [1]verbs.SGE
}

func (r *receives) init(qp *QP, inbox staging, count, size int) error {
	r.qp, r.inbox, r.size, r.turn = qp, inbox, size, make(chan struct{}, 1)
	for i := range count {
		if err := r.post(i * size); err != nil {
			return err
		}
	}
	return nil
}

func (r *receives) post(offset int) error {
	r.list[0] = r.inbox.sge(offset, r.size)
	_, err := r.qp.shim.PostRecv([]verbs.RecvWR{{ID: uint64(offset), SGList: r.list[:]}})
	return err
}

func (r *receives) next(ctx context.Context, p []byte) (Message, error) {
	if len(r.inbox.bytes) == 0 {
		return Message{}, fault.Invalid("the QP's MaxRecvWR is 0")
	}
	if err := take(ctx, r.turn); err != nil {
		return Message{}, err
	}
	defer func() { <-r.turn }()
	if !r.holding {
		if _, err := r.qp.recvCQ.shim.Wait(ctx, r.oldest[:]); err != nil {
			return Message{}, err
		}
		r.holding = true
	}
	wc := &r.oldest[0]
	if wc.Status != verbs.Success {
		return Message{}, wc.Status
	}
	m := Message{Len: int(wc.ByteLen), Imm: wc.Imm, HasImm: wc.Flags&verbs.WCWithImm != 0, Written: wc.Opcode == verbs.WCRecvWriteImm}
	if !m.Written {
		if m.Len > len(p) {
			return m, fmt.Errorf("%w: the message has %d bytes, and there is room for %d", io.ErrShortBuffer, m.Len, len(p))
		}
		copy(p, r.inbox.bytes[wc.ID:][:m.Len])
	}
	r.holding = false
	_ = r.post(int(wc.ID)) // only a closed QP refuses, which the next call reports
	return m, nil
}
