package provider

import (
	"cmp"
	"fmt"

	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// SRQ is a receive queue that QPs share.
type SRQ struct {
	object
	tag
	queue *qp.RecvQueue
	num   uint32
}

// CreateSRQ returns a shared receive queue.
func (pd *PD) CreateSRQ(attr verbs.SRQAttr) (*SRQ, error) {
	s := new(SRQ)
	s.describe = func() string { return fmt.Sprintf("%+v", attr) }
	return made(s, pd.dev.create(&s.object, kindSRQ, []*object{&pd.object}, func() (func() error, error) {
		return always(s.destroy), s.init(pd, attr)
	}))
}

func (s *SRQ) init(pd *PD, attr verbs.SRQAttr) (err error) {
	card := pd.dev.card()
	if err := cmp.Or(card.Check(like.MaxSRQWR, "max_wr", uint64(attr.MaxWR)), card.Check(like.MaxSRQSGE, "max_sge", uint64(attr.MaxSGE))); err != nil {
		return err
	}
	s.queue, err = qp.NewShared(pd.domain, attr, func() { s.dev.shim.Raise(kmodshim.Event{Type: verbs.EventSRQLimit, Owner: s}) })
	if err == nil {
		s.queue.SetCheck(s.dev.check)
		s.queue.Card = card
	}
	return err
}

func (s *SRQ) destroy() {
	s.queue.Close()
	s.dev.shim.Withdraw(s)
}

// PostRecv posts receives. An error is a *PostError.
func (s *SRQ) PostRecv(wrs ...verbs.RecvWR) error {
	return posted(progress.PostShared(s.queue, wrs))
}

// Query returns the queue's attributes.
func (s *SRQ) Query() verbs.SRQAttr { return s.queue.Query() }

// Resize changes how many receives the queue holds.
func (s *SRQ) Resize(maxWR uint32) error {
	return s.dev.traced(s.queue.Modify(&maxWR, nil), "ibv_modify_srq(%v, max_wr=%d)", s.name(), maxWR)
}

// SetLimit asks for one verbs.EventSRQLimit, when fewer than limit receives remain.
func (s *SRQ) SetLimit(limit uint32) error {
	return s.dev.traced(s.queue.Modify(nil, &limit), "ibv_modify_srq(%v, srq_limit=%d)", s.name(), limit)
}

// Close closes a queue that no QP uses.
func (s *SRQ) Close() error { return s.close() }
