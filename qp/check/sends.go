package check

import (
	"time"

	"golang.org/x/sys/unix"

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
	all.Lock()
	defer all.Unlock()
	c.number, c.signaled, *q.sends.Push() = q.posts, signaled, c
	q.posts++
	if w.Has(verbs.SendFence) {
		q.fenced = c.number
	}
	if fetches {
		c.role = result
	}
	q.SendCQ.expect(c)
	judgeRoused(false)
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
		c.to, c.peerShown = Handle{w.Dest().GID, w.Handle()}, q.shown
	} else {
		c.joinRemote(w)
	}
	if !q.Full || !carries && !fetches {
		return
	}
	c.since, c.polls = q.Now(), all.polls
	c.due = c.since + q.delay(c.number, w)
	if q.SendCQ == nil || !q.SendCQ.queue.Armed() {
		c.limit = c.since + all.patience(c.since)
	} else if c.due > c.since { // whoever is to poll may be asleep already
		c.limit = c.since + time.Millisecond/2
	}
	if q.dice(watching, c.number).sampled(c.number) {
		c.thread = unix.Gettid()
	}
	if fetches {
		c.watchStart(c.thread, 0)
	}
	c.shape, c.expendable = shape{w.Op, w.Total}, w.Op == verbs.OpWrite && w.Count == 0 && !signaled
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
		to = address{c.to.To, w.Dest().QPN}
	}
	// An unreliable protocol may let its receiver run out now and then.
	if peer := all.qps[to]; peer != nil && peer.Receives != nil && (peer.Receives.posts == 0 || reliable && peer.Receives.claims.Len() == 0) {
		q.errorf(report.NoReceive, c.posted(), place{}, "%v is posted before its receive, and would not be sent again", c)
	}
}

// Wait returns how long the request that has so many unfinished ones ahead of it must still wait, or 0.
func (q *QP) Wait(ahead int) time.Duration {
	all.Lock()
	defer all.Unlock()
	c := *q.sends.At(q.sends.Head() + uint32(ahead))
	unpolled := c.polls == all.polls && c.limit > c.since
	if c.started || q.hurried || c.due == c.since && !unpolled {
		return 0
	}
	now, until := q.Now(), c.due
	if unpolled {
		until = max(until, c.limit)
	}
	if unpolled && now >= until {
		all.spend(c.since, now)
		q.markSleeper(c)
	} else if unpolled && !q.waiting {
		q.waiting, all.waiting = true, append(all.waiting, q)
	}
	return max(0, until-now)
}

// markSleeper follows a request's wait for a poll that has not come.
func (q *QP) markSleeper(c *Claim) {
	if c.thread != 0 && sleepsLong(c.thread) {
		for other := range q.unstarted() {
			other.slept = other.thread == c.thread
		}
	}
}

// Start comes after that, each time that the request is sent from its first byte.
func (q *QP) Start(ahead int) {
	all.Lock()
	defer all.Unlock()
	c := *q.sends.At(q.sends.Head() + uint32(ahead))
	if c.role == source {
		for i := range c.uses {
			if a := c.uses[i].area; a != nil {
				yield(a.extent, false)
			}
		}
		if c.afterResult && !c.started {
			c.takeSums()
		} else if q.Type == verbs.UD && q.shown != c.peerShown { // UCX takes a request that crosses its own for the answer
			c.inspectAs(q.warnf)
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
	if peer := all.qps[q.peer]; peer != nil {
		return all.heard - peer.arrivals, peer.shown
	}
	return all.heard, 0
}

// Finished hears of the end of each request, in order. It returns the tag for its completion, if it has one.
func (q *QP) Finished(status verbs.Status) *Claim {
	all.Lock()
	defer all.Unlock()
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

// judgeUnpolled judges a send that has left, and whose completion has not been polled, if the program has done a deed. The peer may
// have answered by other means than RDMA, unless the program has only slept, or the peer is in this process and has not polled the message.
func (c *Claim) judgeUnpolled(rule report.Rule, where place, deed string, done func() bool) {
	q := c.qp
	if c.role != source || !c.signaled || c.excused || !q.live || !q.connected() {
		return
	} else if heard, peerShown := q.foreign(); heard != c.heard || peerShown != c.peerShown || !done() {
		return
	}
	text := deed + " before its completion has been polled, and the peer has not answered"
	if c.slept || all.qps[q.peer] != nil && c.op != verbs.OpWrite && c.op != verbs.OpWriteImm {
		q.errorf(rule, c.posted(), where, text, c)
	} else {
		q.warnf(rule, c.posted(), where, text+" by RDMA", c)
	}
	c.excused = true
}
