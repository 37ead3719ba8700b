package provider

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// CQ is a completion queue.
type CQ struct {
	object
	tag
	shim  *progress.CQ
	taken atomic.Bool // by a Blocking
}

// CQInitAttr describes a CQ to create.
type CQInitAttr struct {
	Size          int
	Channel       *CompChannel // where ReqNotify's events go
	Timestamps    bool         // set WC.Timestamp
	IgnoreOverrun bool         // when full, drop the oldest completion rather than fail
}

// CreateCQ returns a CQ that holds size completions. One more fails it and its QPs.
func (d *Device) CreateCQ(size int) (*CQ, error) { return d.CreateCQEx(CQInitAttr{Size: size}) }

// CreateCQEx is CreateCQ with all of its choices.
func (d *Device) CreateCQEx(attr CQInitAttr) (*CQ, error) {
	c, config := new(CQ), queue.CQConfig{Size: attr.Size, IgnoreOverrun: attr.IgnoreOverrun}
	if d.trace != nil {
		config.Stamp = qp.TraceCompletions(d.trace)
	}
	if record := config.Stamp; attr.Timestamps {
		config.Stamp = func(e *queue.CQE) {
			now, arrived := time.Now(), e.Timestamp
			e.Timestamp = clockAt(now)
			if arrived != 0 { // a frame's, by the system's time
				e.Timestamp -= time.Duration(now.UnixNano()) - arrived
			}
			if record != nil {
				record(e)
			}
		}
	}
	c.describe = func() string { return fmt.Sprint("cqe=", attr.Size) }
	var channel *progress.Channel
	var uses []*object
	if attr.Channel != nil {
		channel, uses = &attr.Channel.shim, []*object{&attr.Channel.object}
	}
	err := d.create(&c.object, kindCQ, uses, func() (_ func() error, err error) {
		if err := d.card().Check(like.MaxCQE, "cqe", uint64(max(attr.Size, 0))); err != nil {
			return nil, err
		}
		c.shim, err = d.shim.NewCQ(config, channel, c)
		return always(func() {
			c.shim.Close()
			d.shim.Withdraw(c)
		}), err
	})
	return made(c, err)
}

func made[T any](object *T, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	return object, nil
}

// Poll moves completions into wcs, oldest first, and returns how many. It never blocks.
func (c *CQ) Poll(wcs []verbs.WC) int {
	if c.taken.Load() {
		return 0
	}
	return c.shim.Poll(wcs)
}

// Wait is Poll that waits for at least one completion. It spins for a moment
// while completions come quickly, and otherwise sleeps.
func (c *CQ) Wait(ctx context.Context, wcs []verbs.WC) (int, error) {
	if c.taken.Load() {
		return 0, errIsBlocking
	}
	return c.shim.Wait(ctx, wcs)
}

// Next waits for one completion. If its request failed, the error is its Status.
func (c *CQ) Next(ctx context.Context) (verbs.WC, error) {
	var one [1]verbs.WC
	if _, err := c.Wait(ctx, one[:]); err != nil {
		return verbs.WC{}, err
	}
	return one[0], one[0].Err()
}

// ReqNotify asks for one event on the CQ's channel at the next completion, or at
// the next solicited or failed one. Poll afterwards for those that came before.
func (c *CQ) ReqNotify(solicitedOnly bool) error {
	err := c.shim.Arm(solicitedOnly)
	if c.dev.trace != nil {
		return c.dev.traced(err, "ibv_req_notify_cq(%v, solicited_only=%t)", c.name(), solicitedOnly)
	}
	return err
}

// Size returns how many completions the CQ holds, or 0 once it is closed.
func (c *CQ) Size() (size int) {
	_ = c.shim.With(func(q *queue.CQ) error {
		size = q.Size()
		return nil
	})
	return size
}

// Resize changes the size, which must fit the completions that wait.
func (c *CQ) Resize(size int) error {
	err := c.dev.card().Check(like.MaxCQE, "cqe", uint64(max(size, 0)))
	if err == nil {
		err = c.shim.With(func(q *queue.CQ) error { return q.Resize(size) })
	}
	return c.dev.traced(err, "ibv_resize_cq(%v, cqe=%d)", c.name(), size)
}

// Moderate holds each event until count completions have come or period has
// passed since the first. With either at zero, events are not held.
func (c *CQ) Moderate(count int, period time.Duration) error {
	if count < 0 || period < 0 {
		return fault.Invalid("a count of %d or a period of %v is negative", count, period)
	}
	return c.dev.traced(c.shim.With(func(q *queue.CQ) error {
		q.Moderate(count, period)
		return nil
	}), "ibv_modify_cq(%v, cq_count=%d cq_period=%v)", &c.object, count, period)
}

// Close closes a CQ that no QP uses, and fails those who wait on it.
func (c *CQ) Close() error { return c.close() }

// CompChannel gathers the events of many CQs. For one, CQ.Wait is simpler.
type CompChannel struct {
	object
	shim progress.Channel
}

// CreateCompChannel returns a completion channel.
func (d *Device) CreateCompChannel() (*CompChannel, error) {
	ch := new(CompChannel)
	return made(ch, d.create(&ch.object, kindChannel, nil, func() (func() error, error) { return always(ch.shim.Close), nil }))
}

// Wait returns the CQ of the next event. Events need no acknowledgement.
func (ch *CompChannel) Wait(ctx context.Context) (*CQ, error) {
	c, err := ch.shim.Wait(ctx)
	if err != nil {
		return nil, err
	}
	return c.Owner.(*CQ), nil
}

// Close closes a channel that no CQ uses, and fails those who wait on it.
func (ch *CompChannel) Close() error { return ch.close() }
