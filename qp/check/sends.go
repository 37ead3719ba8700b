package check

import (
	"time"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Posted hears of each request of the send queue, in order. One that carries has a payload, and one that fetches a result.
func (q *QP) Posted(w *queue.SendWQE, carries, fetches, signaled bool) {
	c := &Claim{checker: q.Checker, qp: q, op: w.Op, id: w.ID, user: q.User}
	if q.Full {
		c.stack = Here()
	}
	process.Lock()
	defer process.Unlock()
	c.number, c.signaled, *q.sends.Push() = q.posts, signaled, c
	q.posts++
	if w.Has(verbs.SendFence) {
		q.fenced = c.number
	}
	if fetches {
		c.role = result
	}
	q.SendCQ.expect(c)
	if !q.live {
		return
	}
	if carries || fetches {
		c.take(w.List())
	}
	if carries {
		c.sumPayload(w)
	}
	if q.Type == verbs.UD {
		c.to = w.Dest().GID
	} else {
		c.joinRemote(w)
	}
	if !q.Full || !carries && !fetches {
		return
	}
	c.since, c.polls = q.Now(), process.polls
	c.due = c.since + q.delay(c.number, w)
	if q.SendCQ == nil || !q.SendCQ.queue.Armed() {
		c.limit = c.since + process.patience(c.since)
	} else if c.due > c.since { // whoever is to poll may be asleep already
		c.limit = c.since + time.Millisecond/2
	}
	if fetches && q.dice(watching, c.number).sampled(c.number) {
		c.watchStart(c.thread, 0)
	}
	if carries && w.Op != verbs.OpWrite {
		q.judgeReceiver(c, w)
	}
}

// judgeReceiver judges a message that cannot wait for a receive, if its receiver is in this process.
func (q *QP) judgeReceiver(c *Claim, w *queue.SendWQE) {
	reliable, to := q.Type == verbs.RC, q.peer
	if reliable && q.Attr.RNRRetry != 0 {
		return
	} else if q.Type == verbs.UD {
		to = address{c.to, w.Dest().QPN}
	}
	// An unreliable protocol may let its receiver run out now and then.
	if peer := process.qps[to]; peer != nil && peer.Receives != nil && (peer.Receives.posts == 0 || reliable && peer.Receives.claims.Len() == 0) {
		q.errorf(report.NoReceive, c.posted(), place{}, "%v is posted before its receive, and would not be sent again", c)
	}
}

// Wait returns how long the request that has so many unfinished ones ahead of it must still wait, or 0.
func (q *QP) Wait(ahead int) time.Duration {
	process.Lock()
	defer process.Unlock()
	c := *q.sends.At(q.sends.Head() + uint32(ahead))
	unpolled := c.polls == process.polls && c.limit > c.since
	if c.started || q.hurried || c.due == c.since && !unpolled {
		return 0
	}
	now, until := q.Now(), c.due
	if unpolled {
		until = max(until, c.limit)
	}
	if unpolled && now >= until {
		process.spend(c.since, now)
	} else if unpolled && !q.waiting {
		q.waiting, process.waiting = true, append(process.waiting, q)
	}
	return max(0, until-now)
}

// Start comes after that, each time that the request is sent from its first byte.
func (q *QP) Start(ahead int) {
	process.Lock()
	defer process.Unlock()
	c := *q.sends.At(q.sends.Head() + uint32(ahead))
	if c.role == source {
		for i := range c.uses {
			if a := c.uses[i].area; a != nil {
				yield(a.extent, false)
			}
		}
		if c.afterResult && !c.started {
			c.takeSums()
		} else if q.Full {
			c.inspect()
		}
	}
	c.started = true
	c.heard, c.peerShown = q.foreign()
}

// foreign counts what the process has heard, less what this QP has sent to it. If the peer is in
// the process, it also counts the receives that have been polled there.
func (q *QP) foreign() (heard, peerShown uint64) {
	if peer := process.qps[q.peer]; peer != nil {
		return process.heard - peer.arrivals, peer.shown
	}
	return process.heard, 0
}

// Finished hears of the end of each request, in order. It returns the tag for its completion, if it has one.
func (q *QP) Finished(status verbs.Status) *Claim {
	process.Lock()
	defer process.Unlock()
	c := *q.sends.Pop()
	c.status = status
	switch {
	case status != verbs.Success:
		c.drop()
		if status == verbs.LocLenErr || status == verbs.LocProtErr || status == verbs.RemAccessErr || status == verbs.RemInvReqErr {
			q.failure = c
		}
	case c.role == result:
		q.arrived(c, c.length)
	case !q.Full:
		if c.changed() || c.keyGone() {
			q.errorf(report.SendBuffer, place{}, place{}, "the buffer of %v changed, or was deregistered, before its completion; a card may read it until then", c)
		}
		c.release()
	case !c.signaled || q.SendCQ == nil:
		c.release()
	}
	return c
}

func (c *Claim) keyGone() bool {
	for i := range c.uses {
		if _, ok := c.user.Resolve(c.uses[i].sge, 0); !ok && c.uses[i].area != nil {
			return true
		}
	}
	return false
}

// judgeReuse looks at a send buffer as its completion is polled. The peer may have answered by other means than
// RDMA, unless it is in this process and has not polled the message yet.
func (c *Claim) judgeReuse() {
	const text = "the buffer of %v changed before its completion was polled, and the peer had not answered"
	q := c.qp
	if heard, peerShown := q.foreign(); c.excused || heard != c.heard || peerShown != c.peerShown || !q.live || !q.connected() || !c.changed() {
		return
	}
	if process.qps[q.peer] != nil && c.op != verbs.OpWrite && c.op != verbs.OpWriteImm {
		q.errorf(report.SendBuffer, c.posted(), place{}, text, c)
	} else {
		q.warnf(report.SendBuffer, c.posted(), place{}, text+" by RDMA", c)
	}
}
